"""NumPy's ``.npy`` and ``.npz`` files. Nothing in them is ever unpickled."""

from __future__ import annotations

import io
import tokenize

import numpy as np
from numpy.lib import format as npy_format

from knn_xp.io.binary import StoredArray
from knn_xp.io.columns import LABEL_HEADERS
from knn_xp.io.dataset import Request, list_some
from knn_xp.io.source import Source

MAGIC = b"\x93NUMPY"


def open_npy(source: Source) -> StoredArray:
    """Read and check the header."""
    offset, shape, fortran_order, dtype = _header(source)
    if dtype.kind not in "biufUS":
        raise ValueError(f"{source}: holds values of type {dtype}; save plain numbers, or text for labels")
    return StoredArray(source, offset, dtype, shape, fortran_order)


def _header(source: Source) -> tuple[int, tuple[int, ...], bool, np.dtype]:
    head = io.BytesIO(source.head(2**16))
    try:
        first_version = npy_format.read_magic(head) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(head)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{source}: not a valid .npy file: {str(error).splitlines()[0][:100]}") from None
    return head.tell(), shape, fortran_order, dtype


def open_npz(archive: Source, request: Request) -> tuple[StoredArray, StoredArray | None]:
    """Choose the rows and their labels among the arrays of ``data.npz``, or of ``data.npz/x_train``."""
    chosen = "" if archive.member == "." else archive.member.removesuffix(".npy")
    root = archive.sibling("") if chosen else archive
    keys = [name.removesuffix(".npy") for name in root.files() if name.endswith(".npy")]
    listing = f"the arrays are {list_some(keys, 10)}"

    def array(key: str) -> StoredArray:
        if key not in keys:
            raise ValueError(f"{root}: has no array {key!r}; {listing}")
        return open_npy(root.child(key + ".npy"))

    def axes(key: str) -> int:
        _, shape, _, _ = _header(root.child(key + ".npy"))
        return len(shape)

    if not chosen:
        named = [key for key in keys if key.lower() in ("x", "data", "images", "features")]
        tables = named or [key for key in keys if len(keys) == 1 or axes(key) > 1]
        if len(tables) != 1:
            raise ValueError(f"{root}: say which array holds the rows, as in {root.child('NAME')}; {listing}")
        chosen = tables[0]
    if not request.labelled:
        return array(chosen), None
    if request.label is not None:
        return array(chosen), array(str(request.label))
    others = [key for key in keys if key != chosen]
    partners = {chosen.lower().replace("x", "y", 1), chosen.lower().replace("images", "labels")}
    labels = [key for key in others if key.lower() in partners]
    labels = labels or [key for key in others if key.lower() in ("y", *LABEL_HEADERS)]
    labels = labels or [key for key in others if keys == ["arr_0", "arr_1"]]
    return array(chosen), array(labels[0]) if len(labels) == 1 else None
