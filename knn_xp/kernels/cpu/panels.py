"""Sums over the columns of all pairs of two sets of rows, blocked in registers as a matrix product is.

Rows are packed 32 to a panel, which stores word 0 of each, then word 1, and so on. A word is one float, or
two 16-bit whole numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.compare import dot_int16
from knn_xp.kernels.cpu.distance import MAX_NORM
from knn_xp.kernels.cpu.jit import VECTOR_BITS, helper, kernel
from knn_xp.kernels.cpu.matrix import Matrix, values
from knn_xp.kernels.cpu.ranges import is_safe
from knn_xp.kernels.cpu.vectors import I64, address, broadcast, call, load, prefetch, splat, store, total
from knn_xp.metrics import LANES

# Sums are of a norm's terms, numbered as in `Measure`, or of products.
PRODUCTS = MAX_NORM + 1
# This many rows meet two vectors of others at a time, which takes half the registers.
GROUP = 8 if VECTOR_BITS == 512 else 4


def pack(rows: Matrix, centre: np.ndarray, unit: bool, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return centred rows as words of shape (panels, words, 32), and their squared lengths."""
    count, in_a_word = len(rows.data) // (rows.width * rows.item_size), 1 + (dtype == np.int16)
    packed = np.empty((-(-count // LANES), -(-rows.width // in_a_word), LANES * in_a_word), dtype)
    squares = np.zeros(count)
    _pack(rows, centre, unit, np.empty((LANES + 1, LANES)), packed, squares)
    return packed.view(np.int32) if dtype == np.int16 else packed, squares


@kernel
def _pack(
    rows: Matrix, centre: np.ndarray, unit: bool, scratch: np.ndarray, packed: np.ndarray, squares: np.ndarray
) -> None:
    width, scales = rows.width, scratch[LANES]
    for panel in range(len(packed)):
        first = panel * LANES
        count = min(LANES, len(squares) - first)
        for lane in range(count):
            scales[lane] = 1.0
            if unit:
                sums = splat(0, np.float64)
                for column in range(0, width, LANES):
                    some = values(rows, first + lane, column)
                    sums = sums + some * some
                length = total(sums)
                scales[lane] = 1 / math.sqrt(length) if is_safe(length) else math.nan
        for column in range(0, width, LANES):
            middle = load(centre, np.float64, column, width - column)
            for lane in range(LANES):
                some = splat(0, np.float64)
                if lane < count:
                    some = values(rows, first + lane, column) * scales[lane] - middle
                    squares[first + lane] += total(some * some)
                store(scratch, lane * LANES, some)
                # Rows are read side by side, which the processor cannot foresee, so ask for the next panel's.
                ahead = ((first + LANES) * width + column * LANES + lane * LANES) * rows.item_size
                for line in range(0, LANES * rows.item_size, 64):
                    prefetch(rows.data, ahead + line)
            if packed.itemsize == 2:
                for word in range(min(LANES // 2, packed.shape[1] - column // 2)):
                    target = packed[panel, column // 2 + word]
                    for lane in range(LANES):
                        target[2 * lane] = scratch[lane, 2 * word]
                        target[2 * lane + 1] = scratch[lane, 2 * word + 1]
            else:
                for word in range(min(LANES, width - column)):
                    target = packed[panel, column + word]
                    for lane in range(LANES):
                        target[lane] = scratch[lane, word]


@helper
def add_up(kind: int, left: np.ndarray, row: int, right: np.ndarray, slab: int, sums: np.ndarray) -> None:
    """Sum the `GROUP` rows of ``left`` from ``row`` on against all of ``right``, ``slab`` words at a time.

    ``sums`` is float64, with a column for every place in the panels of ``right``.
    """
    words = left.shape[1]
    for start in range(0, words, slab):
        ours = (row // LANES * words + start) * LANES + row % LANES
        for panel in range(len(right)):
            theirs, size = (panel * words + start) * LANES, min(slab, words - start)
            _add_block((kind, ours, theirs, size, panel * LANES, sums.shape[1], start), left, right, sums)


def _size_of_gap(builder: Any, ours: Any, theirs: Any) -> Any:
    return call(builder, "fabs.{}", ours.type, builder.fsub(ours, theirs))


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _add_product(builder: Any, sums: Any, ours: Any, theirs: Any) -> Any:
    return call(builder, "fmuladd.{}", sums.type, ours, theirs, sums)


def _add_square(builder: Any, sums: Any, ours: Any, theirs: Any) -> Any:
    gaps = builder.fsub(ours, theirs)
    return _add_product(builder, sums, gaps, gaps)


def _add_difference(builder: Any, sums: Any, ours: Any, theirs: Any) -> Any:
    more = builder.fadd(sums, ir.Constant(sums.type, [1.0] * sums.type.count))
    return builder.select(builder.fcmp_unordered("!=", ours, theirs), more, sums)


_FLOAT_STEPS: dict[int, Callable[..., Any]] = {
    0: _add_difference,
    1: lambda builder, sums, ours, theirs: builder.fadd(sums, _size_of_gap(builder, ours, theirs)),
    2: _add_square,
    MAX_NORM: lambda builder, sums, ours, theirs: _larger(builder, sums, _size_of_gap(builder, ours, theirs)),
    PRODUCTS: _add_product,
}


@intrinsic
def _add_block(typer: Any, sizes: Any, left: Any, right: Any, sums: Any) -> Any:
    """Sum a group of rows against one panel over one slab, and join that to the slabs before it, if any."""
    whole = left.dtype == types.int32

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind, ours, theirs, words, target, stride, earlier = cgutils.unpack_tuple(builder, arguments[0])
        word, lanes = context.get_value_type(left.dtype), VECTOR_BITS // left.dtype.bitwidth
        vector, wide = ir.VectorType(word, lanes), ir.VectorType(ir.DoubleType(), lanes)
        ours = address(context, builder, left, arguments[1], word, ours)
        theirs = address(context, builder, right, arguments[2], word, theirs)
        target = address(context, builder, sums, arguments[3], wide.element, target)

        def at(start: Any, row: Any, step: Any, column: Any, element: Any) -> Any:
            return builder.bitcast(
                builder.gep(start, [builder.add(builder.mul(row, step), column)]), element.as_pointer()
            )

        def block(number: int, advance: Callable[..., Any], first: Any) -> None:
            columns = [first, builder.add(first, I64(lanes))]
            held = [[cgutils.alloca_once_value(builder, vector(None)) for _ in columns] for _ in range(GROUP)]
            with cgutils.for_range(builder, words) as loop:
                others = [
                    builder.load(at(theirs, loop.index, I64(LANES), c, vector), align=4) for c in columns
                ]
                for row, slots in enumerate(held):
                    own = builder.load(at(ours, loop.index, I64(LANES), I64(row), word))
                    own = broadcast(builder, own, lanes)
                    for other, slot in zip(others, slots, strict=True):
                        builder.store(advance(builder, builder.load(slot), own, other), slot)
            with builder.if_else(builder.icmp_signed(">", earlier, I64(0))) as branches:
                for joining, branch in zip((True, False), branches, strict=True):
                    with branch:
                        for row, slots in enumerate(held):
                            for column, slot in zip(columns, slots, strict=True):
                                put(
                                    number,
                                    joining,
                                    builder.load(slot),
                                    at(target, I64(row), stride, column, wide),
                                )

        def put(number: int, joining: bool, result: Any, place: Any) -> None:
            result = (builder.sitofp if whole else builder.fpext)(result, wide)
            if joining:
                before = builder.load(place, align=8)
                result = (
                    _larger(builder, before, result) if number == MAX_NORM else builder.fadd(before, result)
                )
            builder.store(result, place, align=8)

        for number, advance in ({PRODUCTS: dot_int16} if whole else _FLOAT_STEPS).items():
            with (
                builder.if_then(builder.icmp_signed("==", kind, I64(number))),
                cgutils.for_range_slice(builder, I64(0), I64(LANES), I64(2 * lanes)) as (first, _),
            ):
                block(number, advance, first)

    return types.void(types.UniTuple(types.int64, 7), left, right, sums), generate
