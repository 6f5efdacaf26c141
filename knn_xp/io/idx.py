"""IDX, the format of MNIST: two zero bytes, a type, a rank, each axis's length, then the values."""

from __future__ import annotations

import struct

import numpy as np

from knn_xp.io.binary import StoredArray
from knn_xp.io.source import Source

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def starts_like_idx(head: bytes) -> bool:
    """Whether a file opens with an IDX signature."""
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _TYPES


def open_idx(source: Source) -> StoredArray:
    """Read and check the header."""
    head = source.head(4 + 4 * 255)
    if not starts_like_idx(head):
        raise ValueError(f"{source}: not an IDX file, as it starts with the bytes [{head[:4].hex(' ')}]")
    rank = head[3]
    if len(head) < 4 + 4 * rank:
        raise ValueError(f"{source}: the IDX header is cut off at byte {len(head)} of {4 + 4 * rank}")
    shape = struct.unpack_from(f">{rank}I", head, 4)
    return StoredArray(source, 4 + 4 * rank, np.dtype(_TYPES[head[2]]), shape)


def labels_beside(images: Source) -> Source | None:
    """Find ``train-labels-idx1-ubyte`` for ``train-images-idx3-ubyte``, either of them gzipped or not."""
    name = images.name[:-3] if images.gzipped else images.name
    for old, new in (("images", "labels"), ("idx3", "idx1"), ("idx2", "idx1")):
        name = name.replace(old, new).replace(old.upper(), new.upper())
    if images.name.startswith(name):
        return None
    candidates = (images.sibling(name + ending) for ending in ("", ".gz", ".GZ"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)
