"""Search rows as they are, for jobs that would not repay preparing them."""

import functools
import math

import numpy as np

from knn_xp.kernels.cpu.copies import Distinct, worth_thinning
from knn_xp.kernels.cpu.distance import Matrix, as_matrix, copied_bytes
from knn_xp.kernels.cpu.jit import NARROWER
from knn_xp.kernels.cpu.singly import TOGETHER, nearest_singly
from knn_xp.kernels.cpu.staging import nearest_abreast, words_of
from knn_xp.kernels.cpu.vectors import SHORT
from knn_xp.metrics import Metric
from knn_xp.search.plan import Plan, Setting, share_work
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours

# The nanoseconds, values in either array and bytes of a small job.
_MOST_WORK, _MOST_VALUES, _MEMORY = 2e5, 1 << 20, 1 << 25


class DirectKernel:
    """The distance of every pair: the deciding one, or first an estimate."""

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
    if distinct := worth_thinning(X, work) and Distinct(X):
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
    singly, abreast = _costs(
        metric, span[1] - span[0], rows.width, max(queries.item_size, rows.item_size), count, k
    )
    # A group takes the memory of 16 queries, however few it has.
    if abreast < singly and 512 * rows.width < memory and span[0] < span[1]:
        return best, nearest_abreast(metric, queries, rows, span, radii, best, memory)
    return best, nearest_singly(metric, queries, rows, span, radii, best)


def direct_work(metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int) -> float:
    """Return roughly the nanoseconds that each of a batch of queries takes."""
    return min(_costs(metric, rows, width, item_bytes, batch, k))


def selection_work(rows: int, k: int) -> float:
    """Return the nanoseconds that a query among 16 abreast takes to pick its nearest from their scores."""
    return 40 + k * (4 + 6 * math.log2(1 + rows / (SHORT * k)))


@functools.lru_cache(64)
def _costs(metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int) -> tuple[float, float]:
    """Return `direct_work` for queries that go singly, and for those that go abreast."""
    fetch = rows * width * item_bytes * (0.025 if rows * width * item_bytes > 1 << 20 else 0.008)
    if metric.name == "cosine":
        return rows * (10 + (0.04 if item_bytes == 1 else 0.1) * NARROWER * width) + fetch / min(
            batch, TOGETHER
        ) + 20 * k, math.inf
    decide = (1.5 if width <= 16 and metric.p == 2 else 3) + (
        0.023 if item_bytes == 1 else 0.06
    ) * NARROWER * width
    estimate = 2 + 0.022 * NARROWER * width if item_bytes == 4 and width > 16 and rows > 4 * k else math.inf
    singly = min(rows * decide, rows * estimate + k * decide) + fetch / min(batch, TOGETHER) + 20 * k + 100
    if metric.name == "hamming" or width > 1 << 16:
        return singly, math.inf
    words = words_of(metric, width, item_bytes == 1)
    groups = -(-batch // SHORT) * ((rows + 30) * (0.9 + 0.17 * words) * NARROWER + 600)
    coding = (fetch + rows * (2 * (words < width) + 0.015 * width)) / min(batch, 256)
    select = selection_work(rows, k) * (SHORT / min(batch, SHORT)) ** 0.5 + k * decide * (item_bytes > 1)
    return singly, groups / batch + coding + select + 3000 / batch
