"""The inner loops of `abreast`, `scouting` and `winners`: 16 queries against a few rows, with sums in registers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.compare import COMPARISONS, FLOATS, NATIVE, WORDS, Loop, cases
from knn_xp.kernels.cpu.formats import (
    BELOW,
    MAX_FLOAT32,
    QUERY_TERMS,
    ROW_TERMS,
    SQUARES_FLOAT32,
    SQUARES_UINT8,
    SUM_FLOAT32,
    TOTAL,
)
from knn_xp.kernels.cpu.jit import VECTOR_BITS
from knn_xp.kernels.cpu.ranking import LAST_KEY
from knn_xp.kernels.cpu.vectors import F32, I32, I64, SHORT, address, larger_lanes, lesser
from knn_xp.metrics import LANES

# Rows taken at once: as many as there are registers for their sums or, if each is apart, for their addresses.
_AT_ONCE = {True: 16, False: 8} if VECTOR_BITS == 512 else {True: 4, False: 4}
AT_ONCE = _AT_ONCE[False]
# The comparisons of rows that lie in panels, and of those that lie one after another.
_LAYOUTS = {
    True: set(COMPARISONS) - {SQUARES_UINT8},
    False: set(COMPARISONS) & {SQUARES_UINT8, SQUARES_FLOAT32, SUM_FLOAT32, MAX_FLOAT32},
}
# The term that follows a group's own: how far each query looks.
RADIUS = QUERY_TERMS
_PIECES = range(0, SHORT, NATIVE)


@intrinsic
def keep_rows(typer: Any, sizes: Any, arrays: Any) -> Any:
    """Score rows against a group of queries, append those that survive for any of them, and return the new count.

    ``sizes`` is (comparison, words, in panels, first, last, first slot, count), and ``arrays`` is (row words, row
    terms, query words, query terms, scores, slots). Row words lie in panels or row after row, row terms in panels,
    and the queries' words and terms 16 abreast. A row survives unless its score exceeds a query's radius plus
    both slacks, squared for Euclidean scores. Only rows in panels have slack.
    The last few rows read and appended may lie past ``last``.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        comparison, words, in_panels, first, last, first_slot, count = cgutils.unpack_tuple(
            builder, values[0]
        )
        *pointers, scores, slots = _pointers(context, builder, arrays, values[1])
        kept = cgutils.alloca_once_value(builder, count)
        numbers = [2 * number + layout for layout, offered in _LAYOUTS.items() for number in sorted(offered)]
        for case in cases(builder, builder.add(builder.mul(comparison, I64(2)), in_panels), numbers):
            loop = _RowLoop(builder, case // 2, words, bool(case % 2), pointers)
            with cgutils.for_range_slice(builder, first, last, I64(loop.at_once)) as (row, _):
                slot = builder.add(row, first_slot)
                builder.store(loop.keep(row, slot, builder.load(kept), scores, slots), kept)
        return builder.load(kept)

    return types.int64(types.UniTuple(types.int64, 7), arrays), generate


@intrinsic
def lowest_scores(typer: Any, sizes: Any, arrays: Any) -> Any:
    """Write each query's lowest score in each run of `AT_ONCE` rows, which lie one after another.

    ``sizes`` is (comparison, words, runs), and ``arrays`` is the first four of `keep_rows` and one for the result.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        comparison, words, runs = cgutils.unpack_tuple(builder, values[0])
        *pointers, lowest = _pointers(context, builder, arrays, values[1])
        for case in cases(builder, comparison, sorted(_LAYOUTS[False])):
            loop = _RowLoop(builder, case, words, False, pointers)
            with cgutils.for_range(builder, runs) as run:
                rows = [scores for scores, _ in loop.scores(builder.mul(run.index, I64(AT_ONCE)))]
                pieces = [_lowest(builder, piece) for piece in zip(*rows, strict=True)]
                loop.write(pieces, lowest, run.index)

    return types.void(types.UniTuple(types.int64, 3), arrays), generate


@intrinsic
def two_lowest(typer: Any, sizes: Any, arrays: Any) -> Any:
    """Write three vectors: each query's lowest key, its second lowest, and the first row of the lowest one's run.

    A key is the bits of a score, with the last few replaced by the row's place in its run of `AT_ONCE`. Of keys that
    differ only in those, the first row's counts as the lowest.
    The arguments are as for `lowest_scores`, with rows in place of runs. The last run is read whole.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        comparison, words, rows = cgutils.unpack_tuple(builder, values[0])
        *pointers, result = _pointers(context, builder, arrays, values[1])
        whole = builder.and_(rows, I64(-AT_ONCE))
        for case in cases(builder, comparison, sorted(_LAYOUTS[False])):
            loop = _RowLoop(builder, case, words, False, pointers)
            last = loop.spread(I32(LAST_KEY))
            kept = [[cgutils.alloca_once_value(builder, last) for _ in _PIECES] for _ in range(3)]
            # The whole runs, then the rest, in which rows past the end get the last key.
            with cgutils.for_range(builder, I64(2)) as turn:
                is_rest = builder.trunc(turn.index, ir.IntType(1))
                start, stop = builder.select(is_rest, whole, I64(0)), builder.select(is_rest, rows, whole)
                tags = [loop.tag(row, builder.sub(stop, start)) for row in range(AT_ONCE)]
                with cgutils.for_range_slice(builder, start, stop, I64(AT_ONCE)) as (first, _):
                    loop.keep_two(first, tags, kept)
            for place, vector in enumerate(kept):
                loop.write([builder.bitcast(builder.load(piece), FLOATS) for piece in vector], result, place)

    return types.void(types.UniTuple(types.int64, 3), arrays), generate


def _two_of(builder: Any, ranked: list[list[Any]]) -> list[Any]:
    """Return the lowest two keys of some lists, each of one key or of two in order."""
    if len(ranked) == 1:
        return ranked[0]
    half = len(ranked) // 2
    (one, *ours), (other, *theirs) = _two_of(builder, ranked[:half]), _two_of(builder, ranked[half:])
    seconds = (*ours, *theirs, larger_lanes(builder, one, other))
    return [lesser(builder, one, other), _lowest(builder, seconds)]


def _lowest(builder: Any, scores: tuple[Any, ...]) -> Any:
    half = len(scores) // 2
    return (
        lesser(builder, _lowest(builder, scores[:half]), _lowest(builder, scores[half:]))
        if half
        else scores[0]
    )


def _pointers(context: Any, builder: Any, kinds: Any, arrays: Any) -> list[Any]:
    return [
        address(context, builder, kind, array, I32, I64(0))
        for kind, array in zip(kinds, cgutils.unpack_tuple(builder, arrays), strict=True)
    ]


class _RowLoop(Loop):
    """Writes the loops over rows for one comparison."""

    def __init__(self, builder: Any, number: int, words: Any, in_panels: bool, pointers: list[Any]) -> None:
        super().__init__(builder, number, words)
        self.row_step, self.word_step = (I64(1), I64(LANES)) if in_panels else (words, I64(1))
        self.in_panels, self.at_once = in_panels, _AT_ONCE[in_panels]
        self.row_words, self.row_terms, self.query_words, query_terms = pointers
        self.of_queries = [
            [self.read(query_terms, FLOATS, term, SHORT, piece) for term in range(RADIUS + 1)]
            for piece in _PIECES
        ]

    def scores(self, first: Any) -> Iterator[tuple[list[Any], Callable[[int], Any]]]:
        """Yield the scores of each row from ``first`` on, and a function that reads its terms."""
        builder = self.builder
        run, lane = builder.and_(first, I64(-LANES)), builder.and_(first, I64(LANES - 1))
        words = self.at(self.row_words, I32, run, self.words, builder.mul(lane, self.row_step))
        rows = [self.at(words, I32, row, self.row_step) for row in range(self.at_once)]
        starts = [self.start(terms[TOTAL]) for _ in rows for terms in self.of_queries]
        sums = iter(self.add_up(starts, functools.partial(self.operands, rows)))
        terms = self.at(self.row_terms, F32, run, ROW_TERMS, lane)
        for row in range(self.at_once):
            of_row = functools.partial(self.term, self.at(terms, F32, row, 1))
            yield [self.score(next(sums), of_row, own.__getitem__) for own in self.of_queries], of_row

    def term(self, terms: Any, term: int) -> Any:
        return self.spread(self.read(terms, F32, term, LANES))

    def write(self, scores: list[Any], target: Any, place: Any) -> None:
        for piece, score in zip(_PIECES, scores, strict=True):
            self.builder.store(score, self.at(target, FLOATS, place, SHORT, piece), align=4)

    def keep(self, first: Any, slot: Any, count: Any, kept_scores: Any, slots: Any) -> Any:
        builder = self.builder
        for row, (scores, of_row) in enumerate(self.scores(first)):
            survives = self.survives(scores, of_row)
            # Every row is written, and overwritten by the next unless it counts, so no branch can go wrong.
            self.write(scores, kept_scores, count)
            builder.store(builder.trunc(builder.add(slot, I64(row)), I32), self.at(slots, I32, count, 1))
            count = builder.add(count, builder.zext(survives, I64))
        return count

    def tag(self, row: int, rows: Any) -> Any:
        present = self.builder.icmp_signed("<", I64(row), rows)
        return self.spread(self.builder.select(present, I32(row), I32(LAST_KEY)))

    def keep_two(self, first: Any, tags: list[Any], kept: list[list[Any]]) -> None:
        builder, bits = self.builder, self.spread(I32(LAST_KEY & -AT_ONCE))
        rows = [scores for scores, _ in self.scores(first)]
        for scores, (lowest, second, run) in zip(
            zip(*rows, strict=True), zip(*kept, strict=True), strict=True
        ):
            keys = [
                [builder.or_(builder.and_(builder.bitcast(score, WORDS), bits), tag)]
                for score, tag in zip(scores, tags, strict=True)
            ]
            old, new = [builder.load(lowest), builder.load(second)], _two_of(builder, keys)
            here = self.spread(builder.trunc(first, I32))
            better = builder.icmp_signed("<", builder.or_(new[0], self.spread(I32(AT_ONCE - 1))), old[0])
            builder.store(builder.select(better, here, builder.load(run)), run)
            builder.store(builder.select(better, new[0], old[0]), lowest)
            builder.store(_two_of(builder, [old, new])[1], second)

    def survives(self, scores: list[Any], of_row: Callable[[int], Any]) -> Any:
        builder, close = self.builder, []
        for score, own in zip(scores, self.of_queries, strict=True):
            reach = builder.fadd(own[RADIUS], own[BELOW])
            reach = builder.fadd(of_row(BELOW), reach) if self.in_panels else reach
            limit = builder.fmul(reach, reach) if self.comparison.squared else reach
            close.append(builder.fcmp_unordered("<=", score, limit))
        lanes = builder.bitcast(functools.reduce(builder.or_, close), ir.IntType(NATIVE))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    def operands(self, rows: list[Any], word: Any) -> list[tuple[Any, Any]]:
        kind = self.comparison.kind
        queries = [self.read(self.query_words, kind, word, SHORT, piece) for piece in _PIECES]
        theirs = [self.spread(self.read(row, kind.element, word, self.word_step)) for row in rows]
        return [(row, query) for row in theirs for query in queries]
