"""Search rows as they are, for jobs that would not repay preparing them."""

import math

import numpy as np

from knn_xp.kernels.cpu.copies import EqualRows, worth_thinning
from knn_xp.kernels.cpu.costs import direct_work, singly_and_abreast
from knn_xp.kernels.cpu.distance import Matrix, as_matrix, copied_bytes
from knn_xp.kernels.cpu.singly import nearest_singly
from knn_xp.kernels.cpu.staging import nearest_abreast
from knn_xp.metrics import Metric
from knn_xp.search.plan import Plan, Setting, share_work
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours

# The nanoseconds, values in either array and bytes of a small job.
_MOST_WORK, _MOST_VALUES, _MEMORY = 2e5, 1 << 20, 1 << 25


class DirectKernel:
    """Every pair is compared, in a way that needs nothing to be known of the rows."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        # Other metrics come upon a bad row as they search, which saves a pass over the rows.
        if setting.metric.name == "hamming":
            require_finite(rows)
        self._rows, self._matrix = rows, as_matrix(rows)
        self._metric, self._resources = setting.metric, setting.resources

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        return copied_bytes(rows)

    def tiling(self, queries: int, k: int) -> tuple[int, int]:
        rows, width = self._rows.shape
        work = direct_work(self._metric, rows, width, self._matrix.item_size, queries, k)
        return share_work(queries, k, work, 16 * width + 256 * k + 8192, self._resources)

    def arrange(self, queries: np.ndarray) -> None:
        return None

    def nearest(self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int]) -> Neighbours:
        rows = len(self._rows)
        span, limits = (rows * part[0] // part[1], rows * (part[0] + 1) // part[1]), self._resources.for_tile
        best, finite = _nearest(self._metric, as_matrix(queries), self._matrix, span, radii, k, limits)
        if not finite:
            require_finite(self._rows)
        return best


def nearest_if_small(metric: Metric, X: np.ndarray, queries: np.ndarray, k: int) -> Neighbours | None:
    """Answer a job that could repay neither a plan nor a thread, if all its values are plainly finite."""
    (count, width), rows = queries.shape, len(X)
    # A Hamming distance does not show that a value was NaN.
    if metric.name == "hamming" or max(count, rows) * width > _MOST_VALUES:
        return None
    if (work := count * direct_work(metric, rows, width, X.itemsize, count, k)) > _MOST_WORK:
        return None
    radii = np.empty(count)
    radii.fill(math.inf)
    if distinct := worth_thinning(X, work, _MEMORY) and EqualRows(X):
        X = X.take(distinct.firsts, axis=0)
    best, finite = _nearest(
        metric, as_matrix(queries), as_matrix(X), (0, len(X)), radii, min(k, len(X)), _MEMORY
    )
    best = distinct.with_copies(best, k) if distinct else best
    return best if finite else None


def _nearest(
    metric: Metric,
    queries: Matrix,
    rows: Matrix,
    span: tuple[int, int],
    radii: np.ndarray,
    k: int,
    memory: int,
) -> tuple[Neighbours, bool]:
    """Return the nearest in a span of the rows, and whether every value was plainly finite."""
    count = len(radii)
    best = Neighbours(np.empty((count, k)), np.empty((count, k), np.int64))
    singly, abreast = singly_and_abreast(
        metric, span[1] - span[0], rows.width, max(queries.item_size, rows.item_size), count, k
    )
    # A group takes the memory of 16 queries, however few it has.
    if abreast < singly and 300 * rows.width < memory and span[0] < span[1]:
        return best, nearest_abreast(metric, queries, rows, span, radii, best, memory)
    return best, nearest_singly(metric, queries, rows, span, radii, best)
