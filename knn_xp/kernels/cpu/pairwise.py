"""Fill tiles of the distance matrix: pair by pair, or from the sums of ``panels``."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float64, int64

from knn_xp.kernels.cpu import panels
from knn_xp.kernels.cpu.crew import board_with, claim, dismiss, invite, usual_threads
from knn_xp.kernels.cpu.distance import COSINE, Measure, measure_of, measure_rows
from knn_xp.kernels.cpu.estimates import can_estimate, estimate
from knn_xp.kernels.cpu.jit import BYTES, HAS_INTEGER_PRODUCTS, entry_of, helper, inline, kernel
from knn_xp.kernels.cpu.matrix import Matrix, as_held, as_matrix, cached_rows
from knn_xp.kernels.cpu.vectors import (
    cast,
    count_bits,
    lanes_above,
    load,
    minimum,
    root,
    splat,
    store,
    store_first,
    where_less,
)
from knn_xp.metrics import LANES, Metric
from knn_xp.pairwise.formula import Formula
from knn_xp.pairwise.tiles import Block, put_tile
from knn_xp.search.plan import NotFinite

# An estimate errs by under (columns + 32) * 2**-23 of itself, which is within 1e-4 up to this width.
_MOST_ESTIMATED = 768
# Between these, nothing in it overflowed, and what underflowed is under 2**-50 of its sum.
_LEAST_ESTIMATE, _LARGEST_ESTIMATE = 2.0**-30, 2.0**60
_LARGEST = float(np.finfo(np.float64).max)
_UINT8, _INT64 = np.dtype(np.uint8), np.dtype(np.int64)


class DirectKernelFiller:
    """Every pair on its own: its deciding distance or, if it ``may_round``, a close estimate."""

    holds_a_tile = True

    def __init__(self, metric: Metric, *, may_round: bool) -> None:
        self._figures = np.array([*measure_of(metric), may_round], np.int64)

    def prepare(self, span: slice, rows: np.ndarray) -> Block:
        return Block(span, rows)

    def fill(self, left: Block, right: Block, matrix: np.ndarray) -> None:
        tile, finite = self.measure(left.rows, right.rows)
        if not finite:
            raise NotFinite
        put_tile(matrix, left, right, tile)

    def measure(self, left: np.ndarray, right: np.ndarray, work: float = 0) -> tuple[np.ndarray, bool]:
        """Return the distances and whether all are finite, on the threads that ``work`` nanoseconds can keep busy."""
        left, right, threads = as_held(left), as_held(right), usual_threads(work)
        distances, tally = np.empty((len(left), len(right))), np.empty(2, _INT64)
        ours, theirs = np.frombuffer(left, _UINT8), np.frombuffer(right, _UINT8)
        finite = _entry()(
            0,
            board_with(threads - 1, work),
            threads,
            tally,
            self._figures,
            ours,
            theirs,
            left.itemsize,
            right.itemsize,
            left.shape[1],
            distances,
        )
        return distances, finite


class PanelFiller:
    """A formula's sums for every pair, then the deciding distance of those that it leaves in doubt."""

    holds_a_tile = False

    def __init__(self, metric: Metric, width: int, formula: Formula) -> None:
        self._measure, self._formula = measure_of(metric), formula
        self._kind = panels.PRODUCTS if formula.expands else self._measure.norm
        in_pairs = formula.exact and formula.expands and HAS_INTEGER_PRODUCTS
        self._dtype = np.int16 if in_pairs else np.float32 if formula.single else np.float64
        self._divisor = float(width if metric.name == "hamming" else 1)

    def prepare(self, span: slice, rows: np.ndarray) -> Block:
        formula, held = self._formula, as_matrix(rows)
        packed, squares = panels.pack(held, formula.centre, formula.unit, self._dtype)
        return Block(span, held, packed, *formula.terms(squares))

    def fill(self, left: Block, right: Block, matrix: np.ndarray) -> None:
        if self._fill(left, right, matrix) < 0:
            raise NotFinite

    def share_in_doubt(self, left: np.ndarray, right: np.ndarray) -> float:
        """Estimate, from a panel of rows of each array, the share of pairs that would be done again."""
        # An odd step sees both kinds of row where they alternate.
        samples = left[:: len(left) // LANES | 1][:LANES], right[:: -(len(right) // LANES | 1)][:LANES]
        ours, theirs = (self.prepare(slice(0, len(rows)), rows) for rows in samples)
        matrix = np.empty((len(ours.own), len(theirs.own)))
        return self._fill(ours, theirs, matrix) / matrix.size

    def _fill(self, left: Block, right: Block, matrix: np.ndarray) -> int:
        formula, sums = self._formula, np.empty((panels.GROUP, len(right.values) * LANES))
        rule = (
            formula.weight,
            formula.ceiling,
            self._divisor,
            formula.root,
            formula.single and not formula.exact,
        )
        terms, corner = (left.own, left.doubt, right.own, right.doubt), (left.span.start, right.span.start)
        summed = self._kind, formula.slab, left.values, right.values, sums
        return int(_fill_tile(summed, terms, rule, self._measure, left.rows, right.rows, matrix, corner))


def distance_matrix(metric: Metric, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the deciding distance from each row of ``left`` to each of ``right``, on the calling thread."""
    return DirectKernelFiller(metric, may_round=False).measure(left, right)[0]


@functools.cache
def _entry() -> Callable[..., bool]:
    crew = int64, int64[::1], int64, int64[::1]
    return entry_of(_fill, *crew, int64[::1], BYTES, BYTES, int64, int64, int64, float64[:, ::1])


@kernel
def _fill(
    seat: int,
    board: np.ndarray,
    seats: int,
    tally: np.ndarray,
    figures: np.ndarray,
    left_data: np.ndarray,
    right_data: np.ndarray,
    left_size: int,
    right_size: int,
    width: int,
    distances: np.ndarray,
) -> bool:
    """Fill in ``distances`` in shares of its longer side, and tell whether all are finite."""
    measure, (height, length) = Measure(figures[0], figures[1], figures[2]), distances.shape
    left, right = Matrix(left_data, left_size, width), Matrix(right_data, right_size, width)
    # The error in an estimated cosine distance does not shrink with the distance.
    is_close = width <= _MOST_ESTIMATED and measure.metric != COSINE
    estimates = figures[3] > 0 and is_close and can_estimate(measure, left, right)
    least, most = (_LEAST_ESTIMATE, _LARGEST_ESTIMATE) if estimates else (0.0, _LARGEST)
    down, across = (seats, 1) if 2 * height >= length else (1, seats)
    if not seat:
        tally[0], tally[1] = 0, True
    invited, tile = invite(board, 0 if seat else seats - 1), cached_rows(right)
    while True:
        task = claim(tally)
        if task >= seats:
            break
        band, strip = task % down, task // down
        top, bottom = height * band // down, height * (band + 1) // down
        last = length * (strip + 1) // across
        for start in range(length * strip // across, last, tile):
            stop = min(last, start + tile)
            for i in range(top, bottom):
                own, doubted = distances[i, start:stop], 0
                if not estimates:
                    measure_rows(measure, left, i, right, own[:0].view(np.int32), start, own)
                elif (i - top) % 2 == 0:
                    following = distances[i + 1, start:stop] if i + 1 < bottom else own[:0]
                    estimate(measure, left, i, right, start, own, following)
                for j in range(len(own)):
                    trusted = (own[j] >= least) & (own[j] <= most)
                    own[j], doubted = own[j] if trusted else math.nan, doubted + (not trusted)
                if doubted and not _redo(measure, left, i, right, start, own, np.int64(doubted)):
                    tally[1] = False
    dismiss(board, invited)
    return bool(tally[1])


@kernel
def _fill_tile(
    summed: tuple[Any, ...],
    terms: tuple[np.ndarray, ...],
    rule: tuple[float, float, float, bool, bool],
    measure: Measure,
    left: Matrix,
    right: Matrix,
    matrix: np.ndarray,
    corner: tuple[int, int],
) -> int:
    """Write a tile's distances from ``corner`` on. Return how many were in doubt, or -1 if one is not finite."""
    (kind, slab, ours, theirs, sums), (left_own, left_doubt, right_own, right_doubt) = summed, terms
    length, redone = len(right_own), 0
    for i in range(len(left_own)):
        if i % panels.GROUP == 0:
            panels.add_up(kind, ours, i, theirs, slab, sums)
        own, distances, doubted = (
            sums[i % panels.GROUP],
            matrix[corner[0] + i, corner[1] : corner[1] + length],
            0,
        )
        for j in range(0, length, LANES):
            scores = load(right_own, np.float64, j, length - j) + left_own[i]
            scores = scores + load(own, np.float64, j, LANES) * rule[0]
            limits = load(right_doubt, np.float64, j, length - j) + left_doubt[i]
            doubted += count_bits(~lanes_above(scores, limits) & ((1 << min(LANES, length - j)) - 1))
            some = where_less(limits, scores, _finished(rule, scores), splat(math.nan, np.float64))
            store(own, j, some)
            store_first(distances, j, cast(some, matrix.dtype), length - j)
        if doubted:
            # The matrix may be float32, so pairs are not measured into it.
            if not _redo(measure, left, i, right, np.int64(0), own, np.int64(doubted)):
                return -1
            for j in range(length):
                distances[j] = own[j]
            redone += doubted
    return redone


@inline
def _finished(rule: tuple[float, float, float, bool, bool], scores: Any) -> Any:
    _, ceiling, divisor, is_root, rounded = rule
    if is_root:
        return cast(root(cast(scores, np.float32)), np.float64) if rounded else root(scores)
    return scores / divisor if divisor != 1 else minimum(scores, ceiling)


@helper
def _redo(
    measure: Measure, left: Matrix, i: int, right: Matrix, first: int, distances: np.ndarray, count: int
) -> bool:
    """Measure the ``count`` NaN distances from row ``i`` to those from ``first`` on. Tell whether all are finite."""
    j, unlisted, finite = 0, distances[:0].view(np.int32), True
    for _ in range(count):
        while distances[j] >= 0:
            j += 1
        measure_rows(measure, left, i, right, unlisted, first + j, distances[j : j + 1])
        finite, j = finite & (distances[j] < math.inf), j + 1
    return finite
