"""How a screen compares codes: the instructions that advance a sum by one word, and turn it into a score.

They are written as LLVM instructions, because no compiler finds the integer dot products by itself.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from knn_xp.kernels.cpu import formats
from knn_xp.kernels.cpu.formats import INT8_LEVELS, OWN, STEP
from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS, HAS_POPCOUNT, HAS_VNNI, VECTOR_BITS
from knn_xp.kernels.cpu.vectors import F32, I8, I16, I32, I64, broadcast, call

NATIVE = VECTOR_BITS // 32
WORDS, FLOATS = ir.VectorType(I32, NATIVE), ir.VectorType(F32, NATIVE)
_BYTES, _SHORTS = ir.VectorType(I8, 4 * NATIVE), ir.VectorType(I16, 2 * NATIVE)


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _on_bytes(builder: Any, name: str, *words: Any) -> Any:
    return call(builder, name + ".{}", _BYTES, *(builder.bitcast(word, _BYTES) for word in words))


def dot_int16(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpwssd.{VECTOR_BITS}", WORDS, sums, row, query)
    name = "x86.avx512.pmaddw.d.512" if VECTOR_BITS == 512 else "x86.avx2.pmadd.wd"
    return builder.add(
        sums, call(builder, name, WORDS, *(builder.bitcast(word, _SHORTS) for word in (row, query)))
    )


def _dot_int8(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    if HAS_VNNI:
        words = (builder.bitcast(word, WORDS) for word in (unsigned, signed))
        return call(builder, f"x86.avx512.vpdpbusd.{VECTOR_BITS}", WORDS, sums, *words)
    name = "x86.avx512.pmaddubs.w.512" if VECTOR_BITS == 512 else "x86.avx2.pmadd.ub.sw"
    pairs = call(builder, name, _SHORTS, *(builder.bitcast(word, _BYTES) for word in (unsigned, signed)))
    return dot_int16(builder, sums, pairs, _filled(_SHORTS, 1))


def _each_byte(builder: Any, words: Any) -> list[Any]:
    words = builder.bitcast(words, WORDS)
    return [
        builder.and_(builder.lshr(words, _filled(WORDS, bits)), _filled(WORDS, 255))
        for bits in (0, 8, 16, 24)
    ]


def _add_bytes(builder: Any, sums: Any, values: Any) -> Any:
    if HAS_INTEGER_PRODUCTS:
        return _dot_int8(builder, sums, values, _filled(_BYTES, 1))
    for byte in _each_byte(builder, values):
        sums = builder.add(sums, byte)
    return sums


def _shared_uint8(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    # |a - b| = a + b - 2 min(a, b) has the form of a squared distance, with the minimum as its product.
    return _add_bytes(builder, sums, _on_bytes(builder, "umin", row, query))


def _count_uint8(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    differing = _on_bytes(builder, "umin", builder.xor(row, query), _filled(_BYTES, 1))
    return builder.add(sums, builder.bitcast(differing, WORDS))


def _count_bits(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    if HAS_POPCOUNT:
        return builder.add(sums, call(builder, "ctpop.{}", WORDS, builder.xor(row, query)))
    return builder.add(sums, builder.bitcast(_on_bytes(builder, "ctpop", builder.xor(row, query)), WORDS))


def _max_uint8(builder: Any, largest: Any, row: Any, query: Any) -> Any:
    gaps = builder.sub(_on_bytes(builder, "umax", row, query), _on_bytes(builder, "umin", row, query))
    return builder.bitcast(_on_bytes(builder, "umax", largest, gaps), WORDS)


def _multiply_add(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    return call(builder, "fmuladd.{}", FLOATS, left, right, sums)


def _dot_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    return _multiply_add(builder, row, query, sums)


def _squares_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    gaps = builder.fsub(row, query)
    return _multiply_add(builder, gaps, gaps, sums)


def _sum_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    return builder.fadd(sums, call(builder, "fabs.{}", FLOATS, builder.fsub(row, query)))


def _max_float32(builder: Any, largest: Any, row: Any, query: Any) -> Any:
    gaps = call(builder, "fabs.{}", FLOATS, builder.fsub(row, query))
    return builder.select(builder.fcmp_ordered(">", largest, gaps), largest, gaps)


class _Comparison(NamedTuple):
    advance: Callable[..., Any]
    kind: Any
    squared: bool = False
    from_product: bool = False
    # If set, `advance` sums each byte apart, and this many words can be added before a byte could overflow.
    in_bytes: int = 0


_BIT_RUN = 0 if HAS_POPCOUNT else 31
COMPARISONS = {
    formats.SUM_UINT8: _Comparison(_shared_uint8, WORDS, from_product=True),
    formats.SQUARES_FLOAT32: _Comparison(_squares_float32, FLOATS, squared=True),
    formats.SQUARES_BITS: _Comparison(_count_bits, WORDS, squared=True, in_bytes=_BIT_RUN),
    formats.SUM_FLOAT32: _Comparison(_sum_float32, FLOATS),
    formats.SUM_BITS: _Comparison(_count_bits, WORDS, in_bytes=_BIT_RUN),
    formats.MAX_FLOAT32: _Comparison(_max_float32, FLOATS),
    formats.MAX_UINT8: _Comparison(_max_uint8, WORDS),
    formats.COUNT_UINT8: _Comparison(_count_uint8, WORDS, in_bytes=255),
}
if HAS_INTEGER_PRODUCTS:
    COMPARISONS[formats.DOT_INT8] = _Comparison(_dot_int8, WORDS, squared=True, from_product=True)
    COMPARISONS[formats.DOT_INT16] = _Comparison(dot_int16, WORDS, squared=True, from_product=True)
    COMPARISONS[formats.SQUARES_UINT8] = _Comparison(
        _dot_int8 if HAS_VNNI else dot_int16, WORDS, squared=True
    )
else:
    COMPARISONS[formats.DOT_FLOAT32] = _Comparison(_dot_float32, FLOATS, squared=True, from_product=True)


class Loop:
    """Writes the parts that the screen's inner loops share, for one comparison of codes of ``words`` words."""

    def __init__(self, builder: Any, number: int, words: Any) -> None:
        self.builder, self.number, self.words = builder, number, words
        self.comparison = COMPARISONS[number]

    def at(self, pointer: Any, kind: Any, index: Any, stride: Any, offset: Any = 0) -> Any:
        """Return a pointer to a ``kind`` at word ``index * stride + offset``."""
        builder = self.builder
        index, stride, offset = (
            I64(value) if isinstance(value, int) else value for value in (index, stride, offset)
        )
        position = builder.add(builder.mul(index, stride), offset)
        return builder.bitcast(
            builder.gep(builder.bitcast(pointer, I32.as_pointer()), [position]), kind.as_pointer()
        )

    def read(self, pointer: Any, kind: Any, index: Any, stride: Any, offset: Any = 0) -> Any:
        return self.builder.load(self.at(pointer, kind, index, stride, offset), align=4)

    def spread(self, value: Any) -> Any:
        return broadcast(self.builder, value, NATIVE)

    def start(self, total: Any) -> Any:
        """Return what a sum starts from, given a vector of its queries' ``TOTAL`` terms."""
        if self.number != formats.DOT_INT8:
            return self.comparison.kind(None)
        return self.builder.mul(self.builder.fptosi(total, WORDS), _filled(WORDS, -INT8_LEVELS))

    def add_up(self, starts: list[Any], operands: Callable[[Any], list[tuple[Any, Any]]]) -> list[Any]:
        """Return sums over all words. ``operands`` reads a word's vectors of (rows, queries), one for each sum."""
        builder, run = self.builder, I64(self.comparison.in_bytes)

        def advance(slots: list[Any], first: Any, last: Any) -> None:
            with cgutils.for_range_slice(builder, first, last, I64(1)) as (word, _):
                for slot, pair in zip(slots, operands(word), strict=True):
                    builder.store(self.comparison.advance(builder, builder.load(slot), *pair), slot)

        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        if not self.comparison.in_bytes:
            advance(sums, I64(0), self.words)
        else:
            with cgutils.for_range_slice(builder, I64(0), self.words, run) as (first, _):
                partial = [cgutils.alloca_once_value(builder, WORDS(None)) for _ in sums]
                last = builder.add(first, run)
                advance(
                    partial,
                    first,
                    builder.select(builder.icmp_signed("<", last, self.words), last, self.words),
                )
                for slot, part in zip(sums, partial, strict=True):
                    builder.store(_add_bytes(builder, builder.load(slot), builder.load(part)), slot)
        return [builder.load(slot) for slot in sums]

    def score(self, sums: Any, of_rows: Callable[[int], Any], of_queries: Callable[[int], Any]) -> Any:
        """Turn sums into scores, given functions that read a vector of either side's terms."""
        builder = self.builder
        if self.number == formats.MAX_UINT8:
            sums, *others = _each_byte(builder, sums)
            for other in others:
                sums = call(builder, "umax.{}", WORDS, sums, other)
        if self.number == formats.SQUARES_UINT8:
            own = builder.add(*(builder.bitcast(side(OWN), WORDS) for side in (of_rows, of_queries)))
            sums = builder.sub(own, builder.add(sums, sums))
        score = builder.sitofp(sums, FLOATS) if self.comparison.kind is WORDS else sums
        if not self.comparison.from_product:
            return score
        own = builder.fadd(of_rows(OWN), of_queries(OWN))
        twice = builder.fmul(of_rows(STEP), _filled(FLOATS, -2.0))
        return _multiply_add(builder, builder.fmul(score, of_queries(STEP)), twice, own)


def cases(builder: Any, chosen: Any, numbers: Iterable[int]) -> Iterator[int]:
    """Yield each of ``numbers``, with the builder placed in the branch that runs if it is the ``chosen`` one."""
    done = builder.append_basic_block("done")
    switch = builder.switch(chosen, done)
    for number in numbers:
        block = builder.append_basic_block()
        switch.add_case(I64(number), block)
        builder.position_at_end(block)
        yield number
        builder.branch(done)
    builder.position_at_end(done)
