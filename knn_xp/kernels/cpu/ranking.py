"""Selection by (distance, row number) inside a kernel: cheap thresholds first, then a sort of the few left."""

import math

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.vectors import (
    count_bits,
    lanes_above,
    larger_size,
    largest_size,
    least,
    load,
    minimum,
    splat,
    where_less,
)
from knn_xp.metrics import LANES
from knn_xp.search.select import NO_ROW

# A ranking is float64 scratch with this many rows: listed distances and rows, the same sorted, and buckets.
RANKING_ROWS = 5
# So few rows are sorted fastest by insertion alone.
_FEW = 4


@inline
def minima_for(k: int) -> int:
    """Return how many vectors of running minima leave the k-th of them close to the k-th of all values."""
    return (2 * k + LANES - 1) // LANES


@helper
def covering(bounds: np.ndarray, count: int, k: int) -> np.float32:
    """Return a value that at least ``k`` of the first ``count`` bounds do not exceed, and few more than ``k``."""
    if count == LANES:
        # One vector can rank all its values at once, with no branch to mispredict.
        values = load(bounds, np.float32, 0, LANES)
        none = covered_lanes = splat(0, np.float32)
        for place in range(LANES):
            covered_lanes = where_less(
                values, splat(bounds[place], np.float32), covered_lanes, covered_lanes + 1
            )
        return least(where_less(covered_lanes, none + k, none + math.inf, values))
    # Floats that are not negative order as their bits do, so this bisects the bits.
    smallest, largest = splat(0x7FFFFFFF, np.int32), splat(0, np.int32)
    for start in range(0, count, LANES):
        bits = load(bounds, np.int32, start, count - start)
        largest = larger_size(largest, bits)
        # Padding is zero, and a true zero is so far below the rest that it would only slow the search.
        smallest = minimum(smallest, (bits - 1) & 0x7FFFFFFF)
    too_low, enough = np.int64(least(smallest)), np.int64(largest_size(largest))
    too_low = min(too_low, enough - 1)
    trial = too_low + 1 if k == 1 else (too_low + enough) >> 1
    while enough - too_low > 1:
        covered = count
        for start in range(0, count, LANES):
            covered -= count_bits(lanes_above(load(bounds, np.int32, start, count - start), trial))
        too_low, enough = (too_low, trial) if covered >= k else (trial, enough)
        if k <= covered <= k + (k >> 3):
            break
        trial = (too_low + enough) >> 1
    return np.int32(enough).view(np.float32)


@inline
def clear(best: np.ndarray, best_rows: np.ndarray) -> None:
    for place in range(len(best)):
        best[place], best_rows[place] = math.inf, NO_ROW


@inline
def listed(ranking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where `keep_best` expects distances and their rows."""
    return ranking[0], ranking[1].view(np.int64)


@inline
def _precedes(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@helper
def keep_best(best: np.ndarray, best_rows: np.ndarray, ranking: np.ndarray, count: int) -> None:
    """Merge the first ``count`` listed rows into a query's sorted answers."""
    (distances, rows), k = listed(ranking), len(best)
    worst, worst_row, kept = best[-1], best_rows[-1], np.uint64(0)
    for place in range(np.uint64(count)):
        distance, row = distances[place], rows[place]
        distances[kept], rows[kept] = distance, row
        kept += np.uint64(_precedes(distance, row, worst, worst_row))
    if not kept:
        return
    ranked, ranked_rows = ranking[2, :kept], ranking[3].view(np.int64)
    _sort(distances[:kept], rows, ranked, ranked_rows, ranking[4].view(np.int32))
    fresh = min(int(np.int64(kept)), k)
    if best_rows[0] == NO_ROW:
        for target in range(np.uint64(fresh)):
            best[target], best_rows[target] = ranked[target], ranked_rows[target]
        return
    # Find which rows stay, so that the merge can run from the back in place.
    while fresh > 1 and _precedes(
        best[k - fresh], best_rows[k - fresh], ranked[fresh - 1], ranked_rows[fresh - 1]
    ):
        fresh -= 1
    old = k - fresh
    while fresh:
        before = max(old - 1, 0)
        moves = (old > 0) & _precedes(
            ranked[fresh - 1], ranked_rows[fresh - 1], best[before], best_rows[before]
        )
        best[old + fresh - 1] = best[before] if moves else ranked[fresh - 1]
        best_rows[old + fresh - 1] = best_rows[before] if moves else ranked_rows[fresh - 1]
        old, fresh = old - moves, fresh - 1 + moves


@inline
def _sort(
    distances: np.ndarray, rows: np.ndarray, ranked: np.ndarray, ranked_rows: np.ndarray, starts: np.ndarray
) -> None:
    """Sort into ``ranked``: roughly by spreading over buckets, then exactly by Shell's method."""
    count = np.uint64(len(distances))
    if count <= _FEW:
        for place in range(count):
            ranked[place], ranked_rows[place] = distances[place], rows[place]
    fullest = len(distances) if count <= _FEW else _spread(distances, rows, ranked, ranked_rows, starts)
    gap = np.uint64(fullest // 8 | 1 if fullest > 32 else 1)
    while fullest > 1:
        for place in range(gap, count):
            distance, row, hole = ranked[place], ranked_rows[place], np.uint64(place)
            while hole >= gap and _precedes(distance, row, ranked[hole - gap], ranked_rows[hole - gap]):
                ranked[hole], ranked_rows[hole] = ranked[hole - gap], ranked_rows[hole - gap]
                hole -= gap
            ranked[hole], ranked_rows[hole] = distance, row
        if gap == 1:
            break
        gap = np.uint64(np.int64(gap) * 3 // 8 | 1)


@inline
def _spread(
    distances: np.ndarray, rows: np.ndarray, ranked: np.ndarray, ranked_rows: np.ndarray, starts: np.ndarray
) -> int:
    """Copy into ``ranked`` bucket by bucket, and return the size of the fullest."""
    count, largest, summed = np.uint64(len(distances)), 0.0, 0.0
    for place in range(count):
        largest, summed = max(largest, distances[place]), summed + distances[place]
    # Neighbours crowd towards the farthest, so the buckets cover only a few times the mean gap to it.
    last = 2 * len(distances) - 1
    density = last / min(5 * (largest - summed / len(distances)), largest)
    for bucket in range(last + 1):
        starts[bucket] = 0
    for place in range(count):
        starts[_bucket(distances[place], largest, density, last)] += 1
    fullest = end = 0
    for bucket in range(last + 1):
        size = starts[bucket]
        starts[bucket], fullest, end = end, max(fullest, size), end + size
    for place in range(count):
        slot = _bucket(distances[place], largest, density, last)
        target = np.uint32(starts[slot])
        ranked[target], ranked_rows[target] = distances[place], rows[place]
        starts[slot] += 1
    return fullest


@inline
def _bucket(distance: float, largest: float, density: float, last: int) -> np.uint64:
    """Return a bucket that never falls as distance grows. Degenerate scales put every row in the last."""
    steps = (largest - distance) * density
    return np.uint64(last - (int(min(steps, last)) if 0 < density < math.inf and steps > 0 else 0))
