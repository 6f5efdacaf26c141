"""A Numba type of 32 numbers, which LLVM maps to whatever vector registers the processor has.

Every operation is the plain IEEE one, lane by lane. Positions count elements from the start of an array's
memory, read as the vector's dtype.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from knn_xp.kernels.cpu.jit import VECTOR_BITS
from knn_xp.metrics import LANES

I1, I8, I16, I32, I64, F32 = (*(ir.IntType(bits) for bits in (1, 8, 16, 32, 64)), ir.FloatType())
# The lanes of a short vector. As 32-bit words they fill one cache line.
SHORT = 16


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes)
        )


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call an LLVM intrinsic. ``{}`` in its name stands for the type of its first argument."""
    signature = ir.FunctionType(result, [value.type for value in values])
    name = name.format(_suffix(values[0].type)) if "{}" in name else name
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), values)


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def pick(builder: Any, lanes: Any, first: Any, second: Any = None) -> Any:
    """Return the given lanes of one vector, or of two laid end to end."""
    chosen = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, first if second is None else second, chosen)


def joined(builder: Any, pieces: list[Any]) -> Any:
    """Lay vectors end to end. Their number is a power of two."""
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.count)
        pieces = [pick(builder, both, *pieces[at : at + 2]) for at in range(0, len(pieces), 2)]
    return pieces[0]


def broadcast(builder: Any, value: Any, count: int = LANES) -> Any:
    return pick(
        builder, [0] * count, builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    )


def address(context: Any, builder: Any, array_type: Any, array: Any, element: Any, position: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, element.as_pointer()), [position])


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32), lanes))


def _is_float(vector: Any) -> bool:
    return not isinstance(vector.type.element, ir.IntType)


def load_lanes(
    context: Any, builder: Any, array_type: Any, array: Any, kind: Any, position: Any, count: Any
) -> Any:
    """Read a vector whose lanes from ``count`` on are zero, touching nothing past the array's end."""
    start = address(context, builder, array_type, array, kind.element, position)
    start, loaded = builder.bitcast(start, kind.as_pointer()), cgutils.alloca_once(builder, kind)
    lanes, size = lanes_below(builder, count, kind.count), context.get_abi_sizeof(kind.element)

    def masked() -> Any:
        # A load that reaches into an unmapped page is very slow even if it is masked, so idle pieces go to the start.
        piece, pieces = ir.VectorType(kind.element, min(kind.count, 64 // size)), []
        for first in range(0, kind.count, piece.count):
            skip = builder.select(
                builder.icmp_signed(">", count, I64(first)), I64(first // piece.count), I64(0)
            )
            place = builder.gep(builder.bitcast(start, piece.as_pointer()), [skip])
            wanted = pick(builder, range(first, first + piece.count), lanes)
            pieces.append(
                call(builder, f"masked.load.{_suffix(piece)}.p0", piece, place, I32(1), wanted, piece(None))
            )
        return joined(builder, pieces)

    if VECTOR_BITS == 512 and kind.count < LANES:
        return masked()
    with builder.if_else(builder.icmp_signed(">=", count, I64(kind.count))) as (whole, partial):
        with whole:
            builder.store(builder.load(start, align=1), loaded)
        with partial:
            room = I1(0)
            if VECTOR_BITS < 512:
                # Only AVX-512 masks loads cheaply. Elsewhere it is faster to read too much and clear it.
                held = context.make_array(array_type)(context, builder, array)
                end = builder.mul(builder.add(position, I64(kind.count)), I64(size))
                room = builder.icmp_signed("<=", end, builder.mul(held.nitems, held.itemsize))
            with builder.if_else(room, likely=True) as (inside, at_the_end):
                with inside:
                    builder.store(builder.select(lanes, builder.load(start, align=1), kind(None)), loaded)
                with at_the_end:
                    builder.store(masked(), loaded)
    return builder.load(loaded)


@intrinsic
def load(typer: Any, array: Any, dtype: Any, position: Any, count: Any) -> Any:
    """Read up to 32 elements. Lanes from ``count`` on are zero."""
    result = Vector(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return load_lanes(context, builder, array, values[0], context.get_value_type(result), *values[2:])

    return result(array, dtype, types.int64, types.int64), generate


def _loading(lanes: int) -> Any:
    """Make an operation that reads so many elements of an array's own dtype."""

    def read(typer: Any, array: Any, position: Any) -> Any:
        result = Vector(array.dtype, lanes)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = context.get_value_type(result)
            start = address(context, builder, array, values[0], kind.element, values[1])
            return builder.load(builder.bitcast(start, kind.as_pointer()), align=1)

        return result(array, types.int64), generate

    return intrinsic(read)


load_short, load_eight = _loading(SHORT), _loading(8)


@intrinsic
def store(typer: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write all the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = values[2].type
        start = address(context, builder, array, values[0], kind.element, values[1])
        builder.store(values[2], builder.bitcast(start, kind.as_pointer()), align=1)

    return types.void(array, types.int64, vector), generate


@intrinsic
def store_first(typer: Any, array: Any, position: Any, vector: Any, count: Any) -> Any:
    """Write the lanes below ``count`` to an array of their dtype."""
    if array.dtype != vector.dtype:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = values[2].type
        start = builder.bitcast(
            address(context, builder, array, values[0], kind.element, values[1]), kind.as_pointer()
        )
        name, lanes = f"masked.store.{_suffix(kind)}.p0", lanes_below(builder, values[3], kind.count)
        with builder.if_else(builder.icmp_signed(">=", values[3], I64(kind.count))) as (whole, partial):
            with whole:
                builder.store(values[2], start, align=1)
            with partial:
                call(builder, name, ir.VoidType(), values[2], start, I32(1), lanes)

    return types.void(array, types.int64, vector, types.int64), generate


@intrinsic
def prefetch(typer: Any, array: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = address(context, builder, array, values[0], I8, values[1])
        call(builder, "prefetch.p0", ir.VoidType(), start, I32(0), I32(3), I32(1))

    return types.void(array, types.int64), generate


def filling(lanes: int) -> Any:
    """Make an operation that returns a vector with a value in every lane."""

    def fill(typer: Any, value: Any, dtype: Any) -> Any:
        signature = Vector(dtype.dtype, lanes)(dtype.dtype, dtype)
        return signature, lambda context, builder, _, values: broadcast(builder, values[0], lanes)

    return intrinsic(fill)


splat, splat_short, splat_eight = filling(LANES), filling(SHORT), filling(8)


@intrinsic
def lane_of(typer: Any, vector: Any, lane: Any) -> Any:
    return vector.dtype(vector, types.int64), lambda context, builder, _, values: builder.extract_element(
        *values
    )


@intrinsic
def with_lane(typer: Any, vector: Any, lane: Any, value: Any) -> Any:
    """Return a vector with one lane replaced."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_element(values[0], values[2], values[1])

    return vector(vector, types.int64, vector.dtype), generate


@intrinsic
def cast(typer: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane. Whole numbers are unsigned when they widen, and floats must be whole and in range."""
    source, target = vector.dtype, dtype.dtype
    wider = target.bitwidth > source.bitwidth

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, kind = values[0], context.get_value_type(signature.return_type)
        if isinstance(source, types.Float) and isinstance(target, types.Float):
            return (builder.fpext if wider else builder.fptrunc)(value, kind)
        if isinstance(source, types.Float):
            return builder.fptosi(value, kind)
        if isinstance(target, types.Float):
            return builder.uitofp(value, kind)
        return (builder.zext if wider else builder.trunc)(value, kind)

    return Vector(target, vector.lanes)(vector, dtype), generate


def _lanewise(build: Callable[..., Any], arity: int) -> Any:
    """Make an operation on vectors of one type. A plain number as second operand fills every lane."""

    def unary(typer: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, _, values: build(builder, *values)

    def binary(typer: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(
                builder, values[0], values[1] if right == left else broadcast(builder, values[1], left.lanes)
            )

        return left(left, left if isinstance(right, Vector) else left.dtype), generate

    return intrinsic(unary if arity == 1 else binary)


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda builder, left, right: getattr(builder, "f" * _is_float(left) + name)(left, right)


def _choosing(comparison: str) -> Callable[..., Any]:
    def build(builder: Any, left: Any, right: Any) -> Any:
        compare = builder.fcmp_ordered if _is_float(left) else builder.icmp_signed
        return builder.select(compare(comparison, left, right), left, right)

    return build


lesser = _choosing("<")


def _absolute(builder: Any, vector: Any) -> Any:
    if _is_float(vector):
        return call(builder, "fabs.{}", vector.type, vector)
    return call(builder, "abs.{}", vector.type, vector, I1(0))


def _nonzero(builder: Any, vector: Any) -> Any:
    compare = builder.fcmp_unordered if _is_float(vector) else builder.icmp_signed
    zero = vector.type(None)
    return builder.select(
        compare("!=", vector, zero), broadcast(builder, vector.type.element(1), vector.type.count), zero
    )


def larger_lanes(builder: Any, left: Any, right: Any) -> Any:
    # Floats without a sign order as their bits do, with NaN on top, so this keeps a NaN where `maximum` may not.
    bits = ir.VectorType(I64 if isinstance(left.type.element, ir.DoubleType) else I32, left.type.count)
    larger = call(builder, "smax.{}", bits, builder.bitcast(left, bits), builder.bitcast(right, bits))
    return builder.bitcast(larger, left.type)


def _mirror(builder: Any, vector: Any) -> Any:
    half = range(LANES // 2)
    return pick(builder, [*half, *(LANES + lane for lane in half)], vector, builder.fneg(vector))


absolute = _lanewise(_absolute, 1)
nonzero = _lanewise(_nonzero, 1)
rint = _lanewise(lambda builder, vector: call(builder, "rint.{}", vector.type, vector), 1)
root = _lanewise(lambda builder, vector: call(builder, "sqrt.{}", vector.type, vector), 1)
mirror = _lanewise(_mirror, 1)  # The first 16 lanes, then their negatives.
minimum = _lanewise(lesser, 2)
maximum = _lanewise(_choosing(">"), 2)
larger_size = _lanewise(larger_lanes, 2)


def _register(symbol: Callable[..., Any], name: str) -> None:
    @type_callable(symbol)
    def result_type(context: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) else None

    @lower_builtin(symbol, Vector, types.Any)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (left, right), (kind, right_kind) = values, signature.args
        if right_kind != kind:
            right = broadcast(builder, context.cast(builder, right, right_kind, kind.dtype), kind.lanes)
        return _arithmetic(name)(builder, left, right)


_register(operator.add, "add")
_register(operator.sub, "sub")
_register(operator.mul, "mul")
_register(operator.truediv, "div")
_register(operator.and_, "and_")
_register(operator.or_, "or_")
_register(operator.lshift, "shl")
_register(operator.rshift, "ashr")


def folding(combine: Callable[..., Any], rows: int = 1) -> Any:
    """Make a reduction that combines the upper half of the lanes with the lower until one is left.

    With several ``rows``, it does so within each of that many equal runs of lanes, and returns a vector.
    """

    def reduce(typer: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            lanes = values[0]
            while half := lanes.type.count // (2 * rows):
                sides = ([at for at in range(lanes.type.count) if at // half % 2 == side] for side in (0, 1))
                lanes = combine(builder, *(pick(builder, side, lanes) for side in sides))
            return lanes if rows > 1 else builder.extract_element(lanes, I32(0))

        return (Vector(vector.dtype, rows) if rows > 1 else vector.dtype)(vector), generate

    return intrinsic(reduce)


add_lanes = _arithmetic("add")
total, largest_size, least = folding(add_lanes), folding(larger_lanes), folding(lesser)


@intrinsic
def paired_products(typer: Any, left: Any, right: Any) -> Any:
    """Multiply int16 lanes into int32 and add neighbours, which most processors do in one instruction."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        products = builder.mul(*(builder.sext(value, ir.VectorType(I32, left.lanes)) for value in values))
        return builder.add(*(pick(builder, range(parity, left.lanes, 2), products) for parity in (0, 1)))

    return Vector(types.int32, left.lanes // 2)(left, right), generate


@intrinsic
def add_products(typer: Any, sums: Any, left: Any, right: Any) -> Any:
    """Return ``sums + left * right``, in one rounding where the processor can. That is the same for exact products."""
    return sums(sums, left, right), lambda context, builder, _, values: call(
        builder, "fmuladd.{}", values[0].type, values[1], values[2], values[0]
    )


@intrinsic
def read_as(typer: Any, vector: Any, dtype: Any) -> Any:
    """Read a vector's bits as lanes of another dtype."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(result)
    )


@intrinsic
def where_less(typer: Any, left: Any, right: Any, if_less: Any, otherwise: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = builder.fcmp_ordered if _is_float(values[0]) else builder.icmp_signed
        return builder.select(compare("<", *values[:2]), *values[2:])

    return if_less(left, right, if_less, otherwise), generate


@intrinsic
def lanes_above(typer: Any, vector: Any, limit: Any) -> Any:
    """Return a whole number whose bit i is set if lane i exceeds ``limit``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = builder.fcmp_ordered if _is_float(values[0]) else builder.icmp_signed
        limits = values[1] if limit == vector else broadcast(builder, values[1], vector.lanes)
        return builder.zext(builder.bitcast(compare(">", values[0], limits), ir.IntType(vector.lanes)), I64)

    return types.int64(vector, vector if isinstance(limit, Vector) else vector.dtype), generate


@intrinsic
def count_bits(typer: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, values: builder.ctpop(values[0])


@intrinsic
def lowest_bit(typer: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.cttz(values[0], I1(0))


@intrinsic
def highest_bit(typer: Any, bits: Any) -> Any:
    """Return the position of the highest set bit, of which there must be one."""
    return types.int64(types.int64), lambda context, builder, _, values: builder.sub(
        I64(63), builder.ctlz(values[0], I1(1))
    )
