"""Fill tiles of the distance matrix: pair by pair, or from the sums of ``panels``."""

import math

import numpy as np

from knn_xp.kernels.cpu import panels
from knn_xp.kernels.cpu.distance import Matrix, Measure, as_matrix, cached_rows, measure_of, measure_rows
from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS, helper, kernel
from knn_xp.metrics import LANES, Metric
from knn_xp.pairwise.formula import Formula
from knn_xp.pairwise.tiles import Block, put_tile, require_finite_distances
from knn_xp.search.plan import NotFinite


class DirectKernelFiller:
    """The deciding distance of every pair."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def prepare(self, span: slice, rows: np.ndarray) -> Block:
        return Block(span, rows)

    def fill(self, left: Block, right: Block, matrix: np.ndarray) -> None:
        tile = distance_matrix(self._metric, left.rows, right.rows)
        require_finite_distances(tile)
        put_tile(matrix, left, right, tile)


class PanelFiller:
    """A formula's sums for every pair, then the deciding distance of those that it leaves in doubt."""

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
        formula, sums = self._formula, self._sums(left, right)
        rule = formula.weight, formula.ceiling, self._divisor, formula.root
        terms, corner = (left.own, left.doubt, right.own, right.doubt), (left.span.start, right.span.start)
        if not _finish(sums, terms, rule, self._measure, left.rows, right.rows, matrix, corner):
            raise NotFinite

    def share_in_doubt(self, left: np.ndarray, right: np.ndarray) -> float:
        """Estimate, from a panel of rows of each array, the share of pairs that would be done again."""
        # An odd step sees both kinds of row where they alternate.
        samples = left[:: len(left) // LANES | 1][:LANES], right[:: -(len(right) // LANES | 1)][:LANES]
        ours, theirs = (self.prepare(slice(0, len(rows)), rows) for rows in samples)
        sums = self._sums(ours, theirs)[: len(ours.own), : len(theirs.own)]
        scores = ours.own[:, None] + theirs.own + self._formula.weight * sums
        return 1 - float(np.mean(scores > ours.doubt[:, None] + theirs.doubt))

    def _sums(self, left: Block, right: Block) -> np.ndarray:
        sums = np.empty((len(left.values) * LANES, len(right.values) * LANES))
        panels.add_up(self._kind, left.values, len(left.own), right.values, self._formula.slab, sums)
        return sums


def distance_matrix(metric: Metric, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the deciding distance from each row of ``left`` to each of ``right``, on the calling thread."""
    distances = np.empty((len(left), len(right)))
    _fill(measure_of(metric), as_matrix(left), as_matrix(right), distances)
    return distances


@kernel
def _fill(measure: Measure, left: Matrix, right: Matrix, distances: np.ndarray) -> None:
    count, tile = distances.shape[1], cached_rows(right)
    unlisted = distances.reshape(-1)[:0].view(np.int32)
    for start in range(0, count, tile):
        for i in range(len(distances)):
            measure_rows(measure, left, i, right, unlisted, start, distances[i, start : start + tile])


@kernel
def _finish(
    sums: np.ndarray,
    terms: tuple[np.ndarray, ...],
    rule: tuple[float, float, float, bool],
    measure: Measure,
    left: Matrix,
    right: Matrix,
    matrix: np.ndarray,
    corner: tuple[int, int],
) -> bool:
    """Write a tile's distances from ``corner`` on, and tell whether all are finite."""
    (left_own, left_doubt, right_own, right_doubt), (weight, ceiling, divisor, root) = terms, rule
    length = len(right_own)
    for i in range(len(left_own)):
        own, doubt, doubted = left_own[i], left_doubt[i], 0
        scores, distances = sums[i], matrix[corner[0] + i, corner[1] : corner[1] + length]
        for j in range(length):
            score = own + right_own[j] + weight * scores[j]
            trusted = score > doubt + right_doubt[j]
            doubted += not trusted
            scores[j] = score if trusted else math.nan
        if root:
            for j in range(length):
                distances[j] = math.sqrt(scores[j])
        elif divisor != 1:
            for j in range(length):
                distances[j] = scores[j] / divisor
        else:
            for j in range(length):
                distances[j] = ceiling if scores[j] > ceiling else scores[j]
        if doubted and not _redo(measure, left, i, right, distances, doubted):
            return False
    return True


@helper
def _redo(measure: Measure, left: Matrix, i: int, right: Matrix, distances: np.ndarray, count: int) -> bool:
    """Replace the ``count`` NaN distances of row ``i``, and tell whether all are finite."""
    j, unlisted = 0, distances[:0].view(np.int32)
    for _ in range(count):
        while distances[j] >= 0:
            j += 1
        measure_rows(measure, left, i, right, unlisted, j, distances[j : j + 1])
        if not distances[j] < math.inf:
            return False
    return True
