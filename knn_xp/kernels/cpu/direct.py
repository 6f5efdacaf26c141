"""Search without a screen, for jobs too small to repay one."""

import math

import numpy as np

from knn_xp.compat import HOST
from knn_xp.kernels.cpu.distance import Matrix, Measure, as_matrix, copied_bytes, distance, measure_of
from knn_xp.kernels.cpu.heap import precedes, replace_worst, sort_heap
from knn_xp.kernels.cpu.jit import inline, kernel
from knn_xp.metrics import Metric
from knn_xp.search.plan import Plan, Setting, share_work
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours, no_neighbours


class DirectKernel:
    """The deciding distance of every pair."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        # Other metrics give a bad row away by its distance, which saves a pass over the rows.
        if setting.metric.name == "hamming":
            require_finite(rows)
        self._rows, self._matrix = rows, as_matrix(rows)
        self._measure, self._resources = measure_of(setting.metric), setting.resources

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        return copied_bytes(rows)

    def tiling(self, queries: int, k: int) -> tuple[int, int]:
        rows, width = self._rows.shape
        return share_work(queries, rows * (4 + width / 8) + 60 * k, 16 * width + 96 * k, 8, self._resources)

    def arrange(self, queries: np.ndarray) -> None:
        return None

    def nearest(self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int]) -> Neighbours:
        best = no_neighbours(HOST, len(queries), k)
        first, last = (len(self._rows) * edge // part[1] for edge in (part[0], part[0] + 1))
        if not _nearest(self._measure, as_matrix(queries), self._matrix, first, last, radii, *best):
            require_finite(self._rows)
        return best


def distance_matrix(metric: Metric, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the deciding distance from each row of ``left`` to each of ``right``, on the calling thread."""
    distances = np.empty((len(left), len(right)))
    _fill(measure_of(metric), as_matrix(left), as_matrix(right), distances)
    return distances


@inline
def _cached_rows(rows: Matrix) -> int:
    return 1 + (1 << 17) // (rows.width * rows.item_size)


@kernel
def _fill(measure: Measure, left: Matrix, right: Matrix, distances: np.ndarray) -> None:
    count, tile = distances.shape[1], _cached_rows(right)
    for start in range(0, count, tile):
        for i in range(len(distances)):
            for j in range(start, min(start + tile, count)):
                distances[i, j] = distance(measure, left, i, right, j)


@kernel
def _nearest(
    measure: Measure,
    queries: Matrix,
    rows: Matrix,
    first: int,
    last: int,
    radii: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> bool:
    """Fill in the nearest of rows ``first`` to ``last``, and tell whether every distance was finite."""
    (count, k), tile, finite = distances.shape, _cached_rows(rows), True
    for start in range(first, last, tile):
        for query in range(count):
            best, best_rows = distances[query], indices[query]
            radius = min(radii[query], best[0])
            for row in range(start, min(start + tile, last)):
                apart = distance(measure, queries, query, rows, row)
                finite &= apart < math.inf
                if apart <= radius and precedes(apart, row, best[0], best_rows[0]):
                    replace_worst(best, best_rows, k, apart, row)
                    radius = min(radius, best[0])
    for query in range(count):
        sort_heap(distances[query], indices[query])
    return finite
