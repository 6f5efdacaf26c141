"""Vectors that hold a few columns of each of several rows, one row after another.

Summing the lanes of one short row takes longer than its arithmetic. The rows of a stack share those steps.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.jit import VECTOR_BITS
from knn_xp.kernels.cpu.vectors import (
    I32,
    I64,
    Vector,
    add_lanes,
    address,
    broadcast,
    filling,
    folding,
    joined,
    larger_lanes,
    load_lanes,
    pick,
)

# The rows in a stack.
STACK = 8 if VECTOR_BITS == 512 else 4


@intrinsic
def stack_at(typer: Any, listed: Any, first: Any, place: Any, count: Any, width: Any) -> Any:
    """Return where the rows from ``place`` on start: those ``listed``, or if none are those from ``first`` on.

    There are ``count`` in all, and the last is repeated to fill the stack.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, first, place, count, width = values
        last, starts = builder.sub(count, I64(1)), cgutils.alloca_once(builder, ir.ArrayType(I64, STACK))

        def steps(start: Any, step: Any, end: Any) -> Iterator[Any]:
            for _ in range(STACK):
                yield builder.select(builder.icmp_signed("<", start, end), start, end)
                start = builder.add(start, step)

        length = context.make_array(listed)(context, builder, array).nitems
        with builder.if_else(builder.icmp_signed(">", length, I64(0))) as (in_a_list, in_a_run):
            with in_a_list:
                entries = (
                    address(context, builder, listed, array, I32, at) for at in steps(place, I64(1), last)
                )
                rows = [builder.mul(builder.sext(builder.load(entry), I64), width) for entry in entries]
                builder.store(cgutils.pack_array(builder, rows), starts)
            with in_a_run:
                start, end = (builder.mul(builder.add(first, row), width) for row in (place, last))
                builder.store(cgutils.pack_array(builder, list(steps(start, width, end))), starts)
        return builder.load(starts)

    return types.UniTuple(types.int64, STACK)(listed, *[types.int64] * 4), generate


def _loader(lanes: int) -> Any:
    """Make an operation that reads ``lanes`` columns of rows with a tuple of ``starts``, and zeros past their width."""

    @intrinsic
    def load(typer: Any, array: Any, dtype: Any, starts: Any, width: Any, column: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind, count = (
                context.get_value_type(Vector(dtype.dtype, lanes)),
                builder.sub(values[3], values[4]),
            )
            pieces = [
                load_lanes(context, builder, array, values[0], kind, builder.add(start, values[4]), count)
                for start in cgutils.unpack_tuple(builder, values[2])
            ]
            return joined(builder, pieces)

        return Vector(dtype.dtype, lanes * len(starts))(
            array, dtype, starts, types.int64, types.int64
        ), generate

    return load


@intrinsic
def for_each_row(typer: Any, vector: Any) -> Any:
    """Repeat one row's lanes to make a stack."""
    lanes = [*range(vector.lanes)] * STACK
    result = Vector(vector.dtype, len(lanes))
    return result(vector), lambda context, builder, _, values: pick(builder, lanes, values[0])


@intrinsic
def spread_16(typer: Any, array: Any, starts: Any, column: Any) -> Any:
    """Read one column of rows with a tuple of ``starts``, and fill 16 lanes with each value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(array.dtype)
        places = (builder.add(start, values[2]) for start in cgutils.unpack_tuple(builder, values[1]))
        read = (builder.load(address(context, builder, array, values[0], kind, place)) for place in places)
        return joined(builder, [broadcast(builder, value, 16) for value in read])

    return Vector(array.dtype, 16 * len(starts))(array, starts, types.int64), generate


def _zeros(lanes: int) -> Any:
    """Make an operation that returns a stack of zeros with ``lanes`` for each row."""

    @intrinsic
    def zeros(typer: Any, dtype: Any) -> Any:
        result = Vector(dtype.dtype, lanes * STACK)
        return result(dtype), lambda context, builder, _, values: context.get_value_type(result)(None)

    return zeros


one_for_each_row = filling(STACK)
row_totals, row_sizes = folding(add_lanes, STACK), folding(larger_lanes, STACK)
load_8, load_16, zeros_8, zeros_16 = _loader(8), _loader(16), _zeros(8), _zeros(16)
