"""Digit matrices: text files with one line of 0s and 1s for each row of pixels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from knn_xp.io.dataset import BATCH_BYTES, describe_shape
from knn_xp.io.source import Source

# A matrix holds only ASCII characters, so UTF-16 and byte-order marks add nothing but these bytes.
_PADDING = b"\x00\xef\xbb\xbf\xfe\xff"
_SPACING = b" \t,"
_BLANK_OUT = bytes.maketrans(b"1", b"0")
_TO_PIXELS = bytes.maketrans(b"01", b"\x00\x01")
_NOT_PIXELS = _PADDING + _SPACING + b"\r\n"


def starts_like_matrix(head: bytes, shape: tuple[int, ...] | None) -> bool:
    """Tell a digit matrix from a table by its first line, which is one run of digits, mostly 0 and 1.

    With spaces between its digits it is also a table, unless it is as wide as the expected `shape`.
    """
    first = next(iter(head.translate(None, _PADDING).strip().splitlines()), b"").strip()
    if shape and len(packed := first.translate(None, _SPACING)) == shape[1]:
        first = packed
    bits = first.count(b"0") + first.count(b"1")
    return first.isalnum() and bits >= max(2, len(first) * 0.9)


def read_matrices(folder: Source, names: list[str], shape: tuple[int, ...] | None) -> Iterator[np.ndarray]:
    """Yield uint8 stacks of shape (n, height, width), which hold the named files in order.

    Every matrix must have the given `shape`; by default, the commonest among the first few.
    """
    shape = shape or _commonest_shape(folder, names[:5])
    # Files differ only in which digits are 1, so with those blanked out one check serves nearly all.
    checked = b""
    contents: list[bytes] = []
    held = 0
    for count, name in enumerate(names, 1):
        content = folder.read_item(name)
        layout = content.translate(_BLANK_OUT)
        if layout != checked or not layout:
            _check(content, shape, folder.child(name))
            checked = layout
        contents.append(content)
        held += len(content)
        if held >= BATCH_BYTES or count == len(names):
            pixels = bytearray().join(contents).translate(_TO_PIXELS, _NOT_PIXELS)
            yield np.frombuffer(pixels, np.uint8).reshape(-1, *shape)
            contents, held = [], 0


def _pixel_lines(content: bytes, file: Source) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers."""
    lines = []
    for number, line in enumerate(content.translate(None, _PADDING).splitlines(), 1):
        if other := re.search(rb"[^01 \t,]", line):
            raise ValueError(
                f"{file}, line {number}, column {other.start() + 1}: "
                f"found {other[0].decode('latin-1')!a} where a digit matrix has 0 or 1"
            )
        if pixels := line.translate(None, _SPACING):
            lines.append((number, pixels))
    if not lines:
        raise ValueError(f"{file}: the file is empty")
    return lines


def _commonest_shape(folder: Source, names: list[str]) -> tuple[int, int]:
    files = [_pixel_lines(folder.read_item(name), folder.child(name)) for name in names]
    heights = Counter(map(len, files))
    widths = Counter(len(pixels) for lines in files for _, pixels in lines)
    return heights.most_common(1)[0][0], widths.most_common(1)[0][0]


def _check(content: bytes, shape: tuple[int, ...], file: Source) -> None:
    lines = _pixel_lines(content, file)
    expected = f"the other matrices are {describe_shape(shape)}"
    for number, pixels in lines:
        if len(pixels) != shape[1]:
            raise ValueError(f"{file}, line {number}: {len(pixels)} digits instead of {shape[1]}")
    if len(lines) != shape[0]:
        raise ValueError(f"{file}, line {lines[-1][0]}: ends after {len(lines)} rows, but {expected}")
