"""Turn rows of 32-bit words on their side, 16 rows at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.vectors import I32, I64, SHORT, address, broadcast, call, pick

_ROW = ir.VectorType(I32, SHORT)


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


@intrinsic
def _square(typer: Any, source: Any, sizes: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word, first, last, stride, count, at, step = cgutils.unpack_tuple(builder, values[1])

        def pointer(kind: Any, array: Any, start: Any, index: Any, distance: Any) -> Any:
            position = builder.add(start, builder.mul(index, distance))
            return builder.bitcast(address(context, builder, kind, array, I32, position), _ROW.as_pointer())

        present = builder.icmp_signed(
            "<", ir.Constant(_ROW, list(range(SHORT))), broadcast(builder, builder.trunc(count, I32), SHORT)
        )
        vectors = []
        for lane in range(SHORT):
            row = builder.add(first, I64(lane))
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            start = pointer(source, values[0], word, row, stride)
            vectors.append(call(builder, "masked.load.v16i32.p0", _ROW, start, I32(1), present, _ROW(None)))
        # Interleaving the first eight vectors with the last eight, four times over, transposes them.
        halves = [[lane // 2 + start + SHORT * (lane % 2) for lane in range(SHORT)] for start in (0, 8)]
        for _ in range(4):
            vectors = [pick(builder, half, vectors[i], vectors[i + 8]) for i in range(8) for half in halves]
        for place, vector in enumerate(vectors):
            with builder.if_then(builder.icmp_signed(">", count, I64(place)), likely=True):
                builder.store(vector, pointer(target, values[2], at, I64(place), step), align=4)

    return types.void(source, types.UniTuple(types.int64, 7), target), generate
