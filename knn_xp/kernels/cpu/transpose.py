"""Turn rows on their side, in squares as wide as a cache line: 16 words of 32 bits, or 8 of 64."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.jit import entry_of, helper, inline, kernel
from knn_xp.kernels.cpu.vectors import I32, I64, SHORT, address, call, lanes_below, pick, prefetch

_LINE = 64


@helper
def transpose(
    source: np.ndarray, first: int, rows: int, stride: int, width: int, target: np.ndarray, at: int, step: int
) -> None:
    """Write word w of the 16 rows from ``first`` on, side by side, at ``target[at + w * step]``, for w < ``width``.

    Both arrays are flat int32, and rows are ``stride`` words apart. Past row ``rows - 1``, that row is repeated.
    """
    for word in range(0, width, SHORT):
        _square(
            source, (word, first, rows - 1, stride, min(SHORT, width - word), at + word * step, step), target
        )


@inline
def set_abreast(source: np.ndarray, first: int, rows: int, width: int, target: np.ndarray) -> None:
    """Do `transpose` from whole rows to one vector after another."""
    transpose(source, first, rows, width, width, target, np.int64(0), np.int64(SHORT))


def can_turn(rows: np.ndarray, dtype: np.dtype) -> bool:
    """Tell whether `put_turned` can copy these rows to ``dtype``: each column is a run, and a row fills a line."""
    size, (down, across) = rows.itemsize, rows.strides
    return (
        rows.dtype == dtype
        and down == size in (4, 8)
        and across % size == 0
        and rows.shape[1] * size >= _LINE
    )


def put_turned(target: np.ndarray, source: np.ndarray) -> None:
    """Copy rows that are stored by columns to rows in C order."""
    dtype, word = (np.int32, types.int32) if source.itemsize == 4 else (np.int64, types.int64)
    entry_of(_turn, types.Array(word, 2, "A", readonly=True), word[:, ::1])(
        source.view(dtype), target.view(dtype)
    )


@kernel
def _turn(source: np.ndarray, target: np.ndarray) -> None:
    (count, width), lanes = target.shape, _LINE // target.itemsize
    stride = source.strides[1] // target.itemsize
    for start in range(0, width, lanes):
        # The last square overlaps the one before, so that it stays within the rows.
        column = min(start, width - lanes)
        for row in range(0, count, lanes):
            for lane in range(lanes):
                prefetch(source, (column + lane) * source.strides[1] + row * target.itemsize + 4 * _LINE)
            sizes = row, column, width - 1, stride, min(lanes, count - row), row * width + column, width
            _square(source, sizes, target)


@intrinsic
def _square(typer: Any, source: Any, sizes: Any, target: Any) -> Any:
    item, lanes = ir.IntType(target.dtype.bitwidth), 8 * _LINE // target.dtype.bitwidth
    line, masked_load = ir.VectorType(item, lanes), f"masked.load.v{lanes}i{item.width}.p0"

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word, first, last, stride, count, at, step = cgutils.unpack_tuple(builder, values[1])

        def pointer(kind: Any, array: Any, start: Any, index: Any, distance: Any) -> Any:
            position = builder.add(start, builder.mul(index, distance))
            return builder.bitcast(address(context, builder, kind, array, item, position), line.as_pointer())

        present, vectors, middle = lanes_below(builder, count, lanes), [], lanes // 2
        for lane in range(lanes):
            row = builder.add(first, I64(lane))
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            start = pointer(source, values[0], word, row, stride)
            vectors.append(call(builder, masked_load, line, start, I32(1), present, line(None)))
        # Interleaving the first half of the vectors with the second, log2(lanes) times over, transposes them.
        halves = [[lane // 2 + start + lanes * (lane % 2) for lane in range(lanes)] for start in (0, middle)]
        for _ in range(middle.bit_length()):
            vectors = [pick(builder, half, *vectors[i::middle]) for i in range(middle) for half in halves]
        for place, vector in enumerate(vectors):
            with builder.if_then(builder.icmp_signed(">", count, I64(place)), likely=True):
                builder.store(vector, pointer(target, values[2], at, I64(place), step), align=4)

    return types.void(source, types.UniTuple(types.int64, 7), target), generate
