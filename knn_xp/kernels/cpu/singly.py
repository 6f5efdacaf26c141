"""Search rows that have not been prepared one query at a time, with the columns in the lanes of a vector."""

import math

import numpy as np

from knn_xp.kernels.cpu.distance import COSINE, Measure, measure_rows
from knn_xp.kernels.cpu.estimates import can_estimate, estimate, estimate_limit
from knn_xp.kernels.cpu.jit import inline, layer, shared, whole_vectors
from knn_xp.kernels.cpu.matrix import Matrix, cached_rows
from knn_xp.kernels.cpu.ranking import RANKING_ROWS, clear, covering, keep_best, listed, minima_for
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
from knn_xp.metrics import LANES

# Queries that share each trip of the rows from memory.
TOGETHER = 32
_CACHED_TILES = 1 << 20


def singly_figures(count: int, rows: int, k: int, memory: int) -> tuple[tuple[float, ...], int]:
    """Return the figures that `nearest_singly` takes for so many queries and rows, and its words of memory."""
    height = RANKING_ROWS + 1 + min(count, TOGETHER)
    # Each tile ends in a merge of k answers, so for a large k it is as long as the cache and memory allow.
    longest = min(32 * k, min(memory // 2, _CACHED_TILES) // (8 * height))
    tile = whole_vectors(max(1, min(rows, max(1024, 4 * k, longest))))
    return (height, tile), 2 * height * tile


@layer
def nearest_singly(
    figures: np.ndarray,
    measure: Measure,
    queries: Matrix,
    rows: Matrix,
    first: int,
    last: int,
    radii: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    memory: np.ndarray,
) -> bool:
    """Fill in the answers from a span of the rows, and tell whether every distance was finite."""
    height, tile, k, width = int(figures[0]), int(figures[1]), distances.shape[1], rows.width
    scratch = memory[: 2 * height * tile].view(np.float64).reshape(height, tile)
    ranking, spare, measured = scratch[:RANKING_ROWS], scratch[RANKING_ROWS], scratch[RANKING_ROWS + 1 :]
    chosen, (exact, listed_rows) = spare.view(np.int32), listed(ranking)
    cached, finite = cached_rows(rows), True
    estimates = estimates_pay(last - first, width, k) and can_estimate(measure, queries, rows)
    for base in range(0, len(radii), len(measured)):
        members = range(base, min(base + len(measured), len(radii)))
        for query in members:
            clear(distances[query], indices[query])
        for start in range(first, last, tile):
            count = min(tile, last - start)
            for done in range(0, count, cached):
                end = min(done + cached, count)
                for query in members:
                    piece = measured[query - base, done:end]
                    if not estimates:
                        measure_rows(measure, queries, query, rows, chosen[:0], start + done, piece)
                    elif (query - base) % 2 == 0:
                        following = (
                            measured[query - base + 1, done:end] if query + 1 in members else spare[:0]
                        )
                        estimate(measure, queries, query, rows, start + done, piece, following)
            for query in members:
                own, radius = measured[query - base, :count], min(radii[query], distances[query, -1])
                limit = _limit(own, radius, k, spare.view(np.float32))
                found, largest = _shortlist(
                    own, start, estimate_limit(measure, limit, width) if estimates else limit, ranking
                )
                if estimates and found:
                    for place in range(found):
                        chosen[place] = listed_rows[place]
                    measure_rows(measure, queries, query, rows, chosen[:found], start, exact[:found])
                if estimates and measure.metric == COSINE:
                    # Rows with no estimate are all listed, and most are only zeros.
                    largest = 0.0
                    for place in range(found):
                        largest += exact[place]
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


@shared
def estimates_pay(rows: int, width: int, k: int) -> bool:
    return rows > 4 * k and width > 8
