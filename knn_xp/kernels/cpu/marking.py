"""The inner loop of `scan`: a panel of 32 rows against a few queries, with every sum held in registers.

A panel stores word 0 of its 32 rows, then word 1, and so on, so one vector instruction advances 8 or 16 pairs.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.compare import COMPARISONS, FLOATS, NATIVE, WORDS, Loop, cases
from knn_xp.kernels.cpu.formats import BELOW, QUERY_TERMS, ROW_TERMS, SQUARES_UINT8, TOTAL
from knn_xp.kernels.cpu.jit import VECTOR_BITS
from knn_xp.kernels.cpu.vectors import F32, I32, I64, address, call
from knn_xp.metrics import LANES

# As many queries as leave registers for the panel's words and a temporary.
GROUP = 8 if VECTOR_BITS == 512 else 2
# The most panels scored at once.
TILE = 32
_PIECES = range(0, LANES, NATIVE)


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
        alone = builder.zext(builder.icmp_signed("==", members, I64(1)), I64)
        numbers = [2 * number + lone for number in COMPARISONS if number != SQUARES_UINT8 for lone in (0, 1)]
        for case in cases(builder, builder.add(builder.mul(comparison, I64(2)), alone), numbers):
            _PanelLoop(builder, case // 2, words, pointers).build(
                1 if case % 2 else GROUP, members, first, last
            )

    return types.void(types.UniTuple(types.int64, 5), arrays), generate


class _PanelLoop(Loop):
    """Writes the loop of `score_panels` for one comparison."""

    def __init__(self, builder: Any, number: int, words: Any, pointers: list[Any]) -> None:
        super().__init__(builder, number, words)
        self.panel_words, self.panel_terms, self.query_words, self.query_terms = pointers[:4]
        self.reaches, self.group, self.scores, self.marks = pointers[4:]

    def of_query(self, query: Any, term: int) -> Any:
        return self.spread(self.read(self.query_terms, F32, query, QUERY_TERMS, term))

    def build(self, group: int, members: Any, first: Any, last: Any) -> None:
        builder = self.builder
        # A short group is filled up with its first member.
        places = (
            builder.select(builder.icmp_signed(">", members, I64(place)), I64(place), I64(0))
            for place in range(group)
        )
        queries = [builder.zext(self.read(self.group, I32, place, 1), I64) for place in places]
        starts = [self.start(self.of_query(query, TOTAL)) for query in queries for _ in _PIECES]
        with cgutils.for_range_slice(builder, first, last, I64(1)) as (panel, _):
            sums = iter(self.add_up(starts, functools.partial(self.operands, panel, queries)))
            judged = [[self.judge(next(sums), panel, piece, query) for piece in _PIECES] for query in queries]
            # A margin's sign bit is set where the row is too far, so an AND over them finds any survivor.
            too_far = [functools.reduce(builder.and_, (margin for _, margin in pairs)) for pairs in judged]
            with builder.if_then(self.any_survivor(functools.reduce(builder.and_, too_far)), likely=False):
                place = builder.sub(panel, first)
                for member, pairs in enumerate(judged):
                    scores = self.at(self.scores, F32, member, TILE * LANES)
                    for piece, (score, _) in zip(_PIECES, pairs, strict=True):
                        builder.store(score, self.at(scores, FLOATS, place, LANES, piece), align=4)
                    marks = self.at(self.marks, I64, member, 2)
                    mark = builder.shl(builder.zext(self.any_survivor(too_far[member]), I64), place)
                    builder.store(builder.or_(builder.load(marks), mark), marks)

    def operands(self, panel: Any, queries: list[Any], word: Any) -> list[tuple[Any, Any]]:
        kind = self.comparison.kind
        panel_words = self.at(self.panel_words, I32, panel, self.builder.mul(self.words, I64(LANES)))
        rows = [self.read(panel_words, kind, word, LANES, piece) for piece in _PIECES]
        asked = [
            self.spread(self.read(self.query_words, kind.element, query, self.words, word))
            for query in queries
        ]
        return [(row, query) for query in asked for row in rows]

    def judge(self, sums: Any, panel: Any, piece: int, query: Any) -> tuple[Any, Any]:
        """Return scores, and the bits of a float that is negative where the row is too far."""
        builder = self.builder

        def of_rows(term: int) -> Any:
            return self.read(self.panel_terms, FLOATS, panel, ROW_TERMS * LANES, term * LANES + piece)

        score = self.score(sums, of_rows, functools.partial(self.of_query, query))
        reach = builder.fadd(of_rows(BELOW), self.spread(self.read(self.reaches, F32, query, 1)))
        if self.comparison.squared:
            margin = call(builder, "fmuladd.{}", FLOATS, reach, reach, builder.fneg(score))
        else:
            margin = builder.fsub(reach, score)
        return score, builder.bitcast(margin, WORDS)

    def any_survivor(self, margins: Any) -> Any:
        close = self.builder.bitcast(self.builder.icmp_signed(">=", margins, WORDS(None)), ir.IntType(NATIVE))
        return self.builder.icmp_unsigned("!=", close, close.type(0))
