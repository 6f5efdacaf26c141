"""Search without a screen, for jobs too small to repay one."""

import math

import numpy as np

from knn_xp.kernels.cpu.distance import (
    Matrix,
    Measure,
    as_matrix,
    copied_bytes,
    measure_of,
    measure_rows,
)
from knn_xp.kernels.cpu.estimate import (
    ACROSS_ROWS,
    IN_FLOAT32,
    NARROW,
    NEVER,
    across_rows,
    estimate_limit,
    in_float32,
    way_to_estimate,
)
from knn_xp.kernels.cpu.jit import inline, kernel
from knn_xp.kernels.cpu.ranking import (
    RANKING_ROWS,
    clear,
    covering,
    keep_best,
    listed,
    minima_for,
)
from knn_xp.kernels.cpu.vectors import (
    absolute,
    cast,
    lanes_above,
    larger_size,
    largest_size,
    load,
    lowest_bit,
    minimum,
    splat,
    store,
)
from knn_xp.metrics import LANES, Metric
from knn_xp.search.plan import Plan, Setting, share_work
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours

# Queries that share each trip of the rows from memory.
_TOGETHER = LANES


class DirectKernel:
    """The distance of every pair: the deciding one, or first an estimate."""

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
        work = direct_work(rows, width, k)
        return share_work(queries, work, 16 * width + 256 * k + 8192, _TOGETHER, self._resources)

    def arrange(self, queries: np.ndarray) -> None:
        return None

    def nearest(self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int]) -> Neighbours:
        first, last = len(self._rows) * part[0] // part[1], len(self._rows) * (part[0] + 1) // part[1]
        best, finite = nearest_directly(
            self._measure, as_matrix(queries), self._matrix, first, last, radii, k
        )
        if not finite:
            require_finite(self._rows)
        return best


def direct_work(rows: int, width: int, k: int) -> float:
    """Return roughly the nanoseconds that one query takes."""
    return rows * (1 + width / 16) + 20 * k + 100


def nearest_directly(
    measure: Measure, queries: Matrix, rows: Matrix, first: int, last: int, radii: np.ndarray, k: int
) -> tuple[Neighbours, bool]:
    """Return the nearest of rows ``first`` to ``last``, and whether every distance was finite."""
    count = len(radii)
    best = Neighbours(np.empty((count, k)), np.empty((count, k), np.int64))
    tile = -(-max(1, min(last - first, max(1024, 4 * k))) // LANES) * LANES
    # One allocation is measurably faster on small jobs than one for each use.
    scratch = np.empty((RANKING_ROWS + 1 + min(count, _TOGETHER), tile))
    # Named tuples take Numba longer to recognise than a small search takes.
    return best, _nearest(
        *measure, *queries, *rows, first, last, radii, *best, scratch, np.empty((3, LANES * NARROW))
    )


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
    unlisted = distances.reshape(-1)[:0].view(np.int32)
    for start in range(0, count, tile):
        for i in range(len(distances)):
            measure_rows(measure, left, i, right, unlisted, start, distances[i, start : start + tile])


@kernel
def _nearest(
    metric: int,
    norm: int,
    query_data: np.ndarray,
    query_size: int,
    width: int,
    row_data: np.ndarray,
    row_size: int,
    _: int,
    first: int,
    last: int,
    radii: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    scratch: np.ndarray,
    panel: np.ndarray,
) -> bool:
    measure, k, tile = Measure(metric, norm), distances.shape[1], scratch.shape[1]
    queries, rows = Matrix(query_data, query_size, width), Matrix(row_data, row_size, width)
    ranking, spare, measured = scratch[:RANKING_ROWS], scratch[RANKING_ROWS], scratch[RANKING_ROWS + 1 :]
    chosen, (exact, listed_rows) = spare.view(np.int32), listed(ranking)
    cached, finite = _cached_rows(rows), True
    for base in range(0, len(radii), len(measured)):
        members = range(base, min(base + len(measured), len(radii)))
        way = way_to_estimate(measure, queries, len(members), rows) if last - first > 4 * k else NEVER
        for query in members:
            clear(distances[query], indices[query])
        for start in range(first, last, tile):
            count = min(tile, last - start)
            if way == ACROSS_ROWS:
                across_rows(
                    measure, queries, base, rows, (start, start + count), measured[: len(members)], panel
                )
            for done in range(0, 0 if way == ACROSS_ROWS else count, cached):
                for query in members:
                    piece = measured[query - base, done : min(done + cached, count)]
                    if way == IN_FLOAT32:
                        in_float32(measure, queries, query, rows, start + done, piece)
                    else:
                        measure_rows(measure, queries, query, rows, chosen[:0], start + done, piece)
            for query in members:
                own, radius = measured[query - base, :count], min(radii[query], distances[query, -1])
                limit = _limit(own, radius, k, spare.view(np.float32))
                found, largest = _shortlist(
                    own, start, estimate_limit(limit, width) if way != NEVER else limit, ranking
                )
                if way != NEVER and found:
                    for place in range(found):
                        chosen[place] = listed_rows[place]
                    measure_rows(measure, queries, query, rows, chosen[:found], start, exact[:found])
                keep_best(distances[query], indices[query], ranking, found)
                finite &= largest < math.inf
    return finite


@inline
def _limit(measured: np.ndarray, radius: float, k: int, minima: np.ndarray) -> float:
    """Return ``radius`` or, if there is none yet, a value that ``k`` rows reach once rounded to float32."""
    groups, whole = minima_for(k), len(measured) // LANES
    if radius < math.inf or whole < groups:
        return radius
    for group in range(groups):
        lowest = splat(math.inf, np.float64)
        for start in range(group * LANES, whole * LANES, groups * LANES):
            lowest = minimum(load(measured, np.float64, start, LANES), lowest)
        store(minima, group * LANES, cast(lowest, np.float32))
    return float(covering(minima, groups * LANES, k))


@inline
def _shortlist(measured: np.ndarray, first: int, radius: float, ranking: np.ndarray) -> tuple[int, float]:
    """List for ranking the rows within ``radius``. Return how many, and the largest distance of all."""
    # Rounding to float32 keeps distances in order, so it can only lengthen the list.
    limit, count = np.float32(radius), len(measured)
    distances, rows = listed(ranking)
    found, sizes = np.uint64(0), splat(0, np.float64)
    for start in range(0, count, LANES):
        some = load(measured, np.float64, start, count - start)
        sizes = larger_size(sizes, absolute(some))
        close = ~lanes_above(cast(some, np.float32), limit) & ((1 << min(LANES, count - start)) - 1)
        while close:
            place = start + lowest_bit(close)
            close &= close - 1
            distances[found], rows[found] = measured[np.uint64(place)], first + place
            found += np.uint64(1)
    return int(np.int64(found)), largest_size(sizes)
