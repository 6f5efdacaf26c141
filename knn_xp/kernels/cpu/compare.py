"""The screen's inner loop: a panel of 32 rows against a group of queries, with every sum held in registers.

A panel stores word 0 of its 32 rows, then word 1, and so on, so one vector instruction advances 8 or 16 pairs.
The loop is written as LLVM instructions, because no compiler finds the integer dot products by itself.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu import formats
from knn_xp.kernels.cpu.formats import BELOW, INT8_LEVELS, OWN, STEP, TOTAL
from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS, HAS_POPCOUNT, HAS_VNNI, VECTOR_BITS
from knn_xp.kernels.cpu.vectors import F32, I8, I16, I32, I64, address, broadcast, call
from knn_xp.metrics import LANES

# As many queries as leave registers for the panel's words and a temporary.
GROUP = 8 if VECTOR_BITS == 512 else 2
# The most panels scored at once.
TILE = 32

_NATIVE = VECTOR_BITS // 32
_WORDS, _FLOATS = ir.VectorType(I32, _NATIVE), ir.VectorType(F32, _NATIVE)
_BYTES, _SHORTS = ir.VectorType(I8, 4 * _NATIVE), ir.VectorType(I16, 2 * _NATIVE)


def _filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _on_bytes(builder: Any, name: str, *words: Any) -> Any:
    return call(builder, name + ".{}", _BYTES, *(builder.bitcast(word, _BYTES) for word in words))


def dot_int16(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    if HAS_VNNI:
        return call(builder, f"x86.avx512.vpdpwssd.{VECTOR_BITS}", _WORDS, sums, row, query)
    name = "x86.avx512.pmaddw.d.512" if VECTOR_BITS == 512 else "x86.avx2.pmadd.wd"
    return builder.add(
        sums, call(builder, name, _WORDS, *(builder.bitcast(word, _SHORTS) for word in (row, query)))
    )


def _dot_int8(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    if HAS_VNNI:
        words = (builder.bitcast(word, _WORDS) for word in (unsigned, signed))
        return call(builder, f"x86.avx512.vpdpbusd.{VECTOR_BITS}", _WORDS, sums, *words)
    name = "x86.avx512.pmaddubs.w.512" if VECTOR_BITS == 512 else "x86.avx2.pmadd.ub.sw"
    pairs = call(builder, name, _SHORTS, *(builder.bitcast(word, _BYTES) for word in (unsigned, signed)))
    return dot_int16(builder, sums, pairs, _filled(_SHORTS, 1))


def _each_byte(builder: Any, words: Any) -> list[Any]:
    words = builder.bitcast(words, _WORDS)
    return [
        builder.and_(builder.lshr(words, _filled(_WORDS, bits)), _filled(_WORDS, 255))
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
    return builder.add(sums, builder.bitcast(differing, _WORDS))


def _count_bits(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    if HAS_POPCOUNT:
        return builder.add(sums, call(builder, "ctpop.{}", _WORDS, builder.xor(row, query)))
    return builder.add(sums, builder.bitcast(_on_bytes(builder, "ctpop", builder.xor(row, query)), _WORDS))


def _max_uint8(builder: Any, largest: Any, row: Any, query: Any) -> Any:
    gaps = builder.sub(_on_bytes(builder, "umax", row, query), _on_bytes(builder, "umin", row, query))
    return builder.bitcast(_on_bytes(builder, "umax", largest, gaps), _WORDS)


def _multiply_add(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    return call(builder, "fmuladd.{}", _FLOATS, left, right, sums)


def _dot_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    return _multiply_add(builder, row, query, sums)


def _squares_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    gaps = builder.fsub(row, query)
    return _multiply_add(builder, gaps, gaps, sums)


def _sum_float32(builder: Any, sums: Any, row: Any, query: Any) -> Any:
    return builder.fadd(sums, call(builder, "fabs.{}", _FLOATS, builder.fsub(row, query)))


def _max_float32(builder: Any, largest: Any, row: Any, query: Any) -> Any:
    gaps = call(builder, "fabs.{}", _FLOATS, builder.fsub(row, query))
    return builder.select(builder.fcmp_ordered(">", largest, gaps), largest, gaps)


class _Comparison(NamedTuple):
    advance: Callable[..., Any]
    kind: Any
    squared: bool = False
    from_product: bool = False
    # If set, `advance` sums each byte apart, and this many words can be added before a byte could overflow.
    in_bytes: int = 0


_BIT_RUN = 0 if HAS_POPCOUNT else 31
_COMPARISONS = {
    formats.SUM_UINT8: _Comparison(_shared_uint8, _WORDS, from_product=True),
    formats.SQUARES_FLOAT32: _Comparison(_squares_float32, _FLOATS, squared=True),
    formats.SQUARES_BITS: _Comparison(_count_bits, _WORDS, squared=True, in_bytes=_BIT_RUN),
    formats.SUM_FLOAT32: _Comparison(_sum_float32, _FLOATS),
    formats.SUM_BITS: _Comparison(_count_bits, _WORDS, in_bytes=_BIT_RUN),
    formats.MAX_FLOAT32: _Comparison(_max_float32, _FLOATS),
    formats.MAX_UINT8: _Comparison(_max_uint8, _WORDS),
    formats.COUNT_UINT8: _Comparison(_count_uint8, _WORDS, in_bytes=255),
}
if HAS_INTEGER_PRODUCTS:
    _COMPARISONS[formats.DOT_INT8] = _Comparison(_dot_int8, _WORDS, squared=True, from_product=True)
    _COMPARISONS[formats.DOT_INT16] = _Comparison(dot_int16, _WORDS, squared=True, from_product=True)
else:
    _COMPARISONS[formats.DOT_FLOAT32] = _Comparison(_dot_float32, _FLOATS, squared=True, from_product=True)


@intrinsic
def score_panels(typer: Any, sizes: Any, arrays: Any) -> Any:
    """Score up to 32 panels against a group of queries, and mark the panels in which a query has a survivor.

    ``sizes`` is (comparison, words, members, first, last), and ``arrays`` is (panel words, panel terms, query
    words, query terms, reaches, group, scores, marks). ``group`` starts with ``members`` query numbers. A row
    survives if its score is at most the query's reach plus the row's slack, squared for Euclidean scores. Then
    bit ``panel - first`` is set in ``marks[member]``, and ``scores[member, panel - first]`` holds the 32 scores.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        comparison, words, members, first, last = cgutils.unpack_tuple(builder, values[0])
        pointers = [
            address(context, builder, kind, array, I32, I64(0))
            for kind, array in zip(arrays, cgutils.unpack_tuple(builder, values[1]), strict=True)
        ]
        done = builder.append_basic_block("done")
        alone = builder.zext(builder.icmp_signed("==", members, I64(1)), I64)
        switch = builder.switch(builder.add(builder.mul(comparison, I64(2)), alone), done)
        for number in _COMPARISONS:
            for group in (GROUP, 1):
                block = builder.append_basic_block()
                switch.add_case(I64(2 * number + (group == 1)), block)
                builder.position_at_end(block)
                _PanelLoop(builder, number, words, pointers).build(group, members, first, last)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.UniTuple(types.int64, 5), arrays), generate


class _PanelLoop:
    """Writes the loop of `score_panels` for one comparison."""

    def __init__(self, builder: Any, number: int, words: Any, pointers: list[Any]) -> None:
        self.builder, self.number, self.words = builder, number, words
        self.comparison = _COMPARISONS[number]
        self.panel_words, self.panel_terms, self.query_words, self.query_terms = pointers[:4]
        self.reaches, self.group, self.scores, self.marks = pointers[4:]

    def at(self, pointer: Any, kind: Any, index: Any, stride: Any, offset: Any = 0) -> Any:
        """Return a pointer to a ``kind`` at word ``index * stride + offset``."""
        builder = self.builder
        index, stride, offset = (
            I64(value) if isinstance(value, int) else value for value in (index, stride, offset)
        )
        return builder.bitcast(
            builder.gep(pointer, [builder.add(builder.mul(index, stride), offset)]), kind.as_pointer()
        )

    def read(self, pointer: Any, kind: Any, index: Any, stride: Any, offset: Any = 0) -> Any:
        return self.builder.load(self.at(pointer, kind, index, stride, offset), align=4)

    def spread(self, value: Any) -> Any:
        return broadcast(self.builder, value, _NATIVE)

    def build(self, group: int, members: Any, first: Any, last: Any) -> None:
        builder, kind = self.builder, self.comparison.kind
        pieces = range(0, LANES, _NATIVE)
        # A short group is filled up with its first member.
        places = (
            builder.select(builder.icmp_signed(">", members, I64(place)), I64(place), I64(0))
            for place in range(group)
        )
        queries = [builder.zext(self.read(self.group, I32, place, 1), I64) for place in places]
        starts = [self.start(query) for query in queries]
        sums = [[cgutils.alloca_once(builder, kind) for _ in pieces] for _ in queries]
        with cgutils.for_range_slice(builder, first, last, I64(1)) as (panel, _):
            for start, row_sums in zip(starts, sums, strict=True):
                for slot in row_sums:
                    builder.store(start, slot)
            panel_words = self.at(self.panel_words, I32, panel, builder.mul(self.words, I64(LANES)))
            self.add_up(panel_words, queries, sums)
            judged = [
                [
                    self.judge(builder.load(slot), panel, piece, query)
                    for slot, piece in zip(row_sums, pieces, strict=True)
                ]
                for query, row_sums in zip(queries, sums, strict=True)
            ]
            # A margin's sign bit is set where the row is too far, so an AND over them finds any survivor.
            too_far = [functools.reduce(builder.and_, (margin for _, margin in pairs)) for pairs in judged]
            with builder.if_then(self.any_survivor(functools.reduce(builder.and_, too_far)), likely=False):
                place = builder.sub(panel, first)
                for member, pairs in enumerate(judged):
                    scores = self.at(self.scores, F32, member, TILE * LANES)
                    for piece, (score, _) in zip(pieces, pairs, strict=True):
                        builder.store(score, self.at(scores, _FLOATS, place, LANES, piece), align=4)
                    marks = self.at(self.marks, I64, member, 2)
                    mark = builder.shl(builder.zext(self.any_survivor(too_far[member]), I64), place)
                    builder.store(builder.or_(builder.load(marks), mark), marks)

    def add_up(self, panel_words: Any, queries: list[Any], sums: list[list[Any]]) -> None:
        builder, run = self.builder, I64(self.comparison.in_bytes)
        if not self.comparison.in_bytes:
            self.advance(panel_words, queries, sums, I64(0), self.words)
            return
        with cgutils.for_range_slice(builder, I64(0), self.words, run) as (first, _):
            partial = [[cgutils.alloca_once_value(builder, _WORDS(None)) for _ in slots] for slots in sums]
            last = builder.add(first, run)
            last = builder.select(builder.icmp_signed("<", last, self.words), last, self.words)
            self.advance(panel_words, queries, partial, first, last)
            for slot, part in zip(itertools.chain(*sums), itertools.chain(*partial), strict=True):
                builder.store(_add_bytes(builder, builder.load(slot), builder.load(part)), slot)

    def advance(
        self, panel_words: Any, queries: list[Any], sums: list[list[Any]], first: Any, last: Any
    ) -> None:
        builder, kind = self.builder, self.comparison.kind
        with cgutils.for_range_slice(builder, first, last, I64(1)) as (index, _):
            rows = [self.read(panel_words, kind, index, LANES, piece) for piece in range(0, LANES, _NATIVE)]
            for query, slots in zip(queries, sums, strict=True):
                word = self.spread(self.read(self.query_words, kind.element, query, self.words, index))
                for row, slot in zip(rows, slots, strict=True):
                    builder.store(self.comparison.advance(builder, builder.load(slot), row, word), slot)

    def start(self, query: Any) -> Any:
        if self.number != formats.DOT_INT8:
            return self.comparison.kind(None)
        summed = self.builder.fptosi(self.read(self.query_terms, F32, query, TOTAL + 1, TOTAL), I32)
        return self.spread(self.builder.mul(summed, I32(-INT8_LEVELS)))

    def judge(self, sums: Any, panel: Any, piece: int, query: Any) -> tuple[Any, Any]:
        """Return scores, and the bits of a float that is negative where the row is too far."""
        builder, comparison = self.builder, self.comparison

        def of_rows(term: int) -> Any:
            return self.read(self.panel_terms, _FLOATS, panel, TOTAL * LANES, term * LANES + piece)

        def of_query(term: int) -> Any:
            return self.read(self.query_terms, F32, query, TOTAL + 1, term)

        if self.number == formats.MAX_UINT8:
            sums, *others = _each_byte(builder, sums)
            for other in others:
                sums = call(builder, "umax.{}", _WORDS, sums, other)
        score = builder.sitofp(sums, _FLOATS) if comparison.kind is _WORDS else sums
        if comparison.from_product:
            own = builder.fadd(of_rows(OWN), self.spread(of_query(OWN)))
            twice = builder.fmul(of_rows(STEP), _filled(_FLOATS, -2.0))
            score = _multiply_add(builder, builder.fmul(score, self.spread(of_query(STEP))), twice, own)
        reach = builder.fadd(of_rows(BELOW), self.spread(self.read(self.reaches, F32, query, 1)))
        if comparison.squared:
            return score, builder.bitcast(_multiply_add(builder, reach, reach, builder.fneg(score)), _WORDS)
        return score, builder.bitcast(builder.fsub(reach, score), _WORDS)

    def any_survivor(self, margins: Any) -> Any:
        close = self.builder.bitcast(
            self.builder.icmp_signed(">=", margins, _WORDS(None)), ir.IntType(_NATIVE)
        )
        return self.builder.icmp_unsigned("!=", close, close.type(0))
