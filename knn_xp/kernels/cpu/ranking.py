"""Selection by (distance, row number) inside a kernel: cheap thresholds first, then a sort of the few left."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import VECTOR_BITS, helper, inline
from knn_xp.kernels.cpu.network import sort_keys
from knn_xp.kernels.cpu.vectors import (
    SHORT,
    cast,
    count_bits,
    lane_of,
    lanes_above,
    larger_size,
    largest_size,
    least,
    load,
    load_eight,
    load_short,
    maximum,
    minimum,
    read_as,
    splat,
    splat_eight,
    splat_short,
    store,
    where_less,
)
from knn_xp.metrics import LANES
from knn_xp.search.select import NO_ROW

# A ranking is float64 scratch with this many rows: listed distances and rows, the same sorted, and sort keys.
# Their length is a multiple of 32.
RANKING_ROWS = 5
# So few rows are sorted fastest by comparing every pair.
_FEW = 32 if VECTOR_BITS == 512 else 12
_PLACES = np.arange(SHORT, dtype=np.int32)
LAST_KEY = 2**31 - 1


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
def covering_abreast(bounds: np.ndarray, count: int, k: int) -> Any:
    """Do `covering` in each lane of ``count`` short vectors, at least ``k`` of them."""
    bits, none = bounds.view(np.int32), splat_short(0, np.int32)
    if 1 < k <= 8:
        return read_as(_kth_of_few(bits, count, k), np.float32)
    smallest = enough = load_short(bits, 0)
    for start in range(SHORT, count * SHORT, SHORT):
        smallest, enough = (
            minimum(smallest, load_short(bits, start)),
            maximum(enough, load_short(bits, start)),
        )
    too_low, covered = smallest - 1, none + count
    if k == 1:
        return read_as(smallest, np.float32)
    # The last few bits of a bound are finer than its margins.
    while lanes_above(covered, k + (k >> 4)) & lanes_above(enough - too_low, 32):
        trial, even, odd = too_low + ((enough - too_low) >> 1), none + count, none
        for start in range(0, (count - 1) * SHORT, 2 * SHORT):
            even = where_less(trial, load_short(bits, start), even - 1, even)
            odd = where_less(trial, load_short(bits, start + SHORT), odd - 1, odd)
        if count & 1:
            even = where_less(trial, load_short(bits, (count - 1) * SHORT), even - 1, even)
        within, wanted = even + odd, none + k
        too_low, enough = (
            where_less(within, wanted, trial, too_low),
            where_less(within, wanted, enough, trial),
        )
        covered = where_less(within, wanted, covered, within)
    return read_as(enough, np.float32)


@inline
def _kth_of_few(bits: np.ndarray, count: int, k: int) -> Any:
    """Return each lane's k-th least, for k up to 8, by passing every vector down a sorted row of registers."""
    a = b = c = d = e = f = g = h = splat_short(LAST_KEY, np.int32)
    # Starting with 8 - k that are less than any leaves the k-th in the last register.
    for start in range((k - 8) * SHORT, count * SHORT, SHORT):
        new = load_short(bits, start) if start >= 0 else splat_short(-1, np.int32)
        h, g, f = minimum(h, maximum(g, new)), minimum(g, maximum(f, new)), minimum(f, maximum(e, new))
        e, d, c = minimum(e, maximum(d, new)), minimum(d, maximum(c, new)), minimum(c, maximum(b, new))
        b, a = minimum(b, maximum(a, new)), minimum(a, new)
    return h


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
    is_first = best_rows[0] == NO_ROW
    if is_first and count == 1:
        best[0], best_rows[0] = distances[0], rows[0]
        return
    if not is_first:
        worst, worst_row, kept = best[-1], best_rows[-1], np.uint64(0)
        for place in range(np.uint64(count)):
            distance, row = distances[place], rows[place]
            distances[kept], rows[kept] = distance, row
            kept += np.uint64(_precedes(distance, row, worst, worst_row))
        count = int(np.int64(kept))
    ranked, ranked_rows, fresh = ranking[2], ranking[3].view(np.int64), min(count, k)
    if count <= _FEW:
        # The first answers need no merge, so they can go straight to their places.
        if is_first:
            _place_by_rank(distances, rows, count, best, best_rows)
            return
        _place_by_rank(distances, rows, count, ranked, ranked_rows)
    else:
        _sort(distances, rows, count, ranked, ranked_rows, ranking[4].view(np.int32))
    if is_first:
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
def _place_by_rank(
    distances: np.ndarray, rows: np.ndarray, count: int, ranked: np.ndarray, ranked_rows: np.ndarray
) -> None:
    """Sort distinct rows by counting those that precede each, and write as many as there is room for."""
    # Distances order as their bits do.
    bits, room = distances.view(np.int64), len(ranked)
    for start in range(0, count, 8):
        own, own_rows = load_eight(bits, start), load_eight(rows, start)
        ranks = own - own
        for other in range(np.uint64(count)):
            limit = where_less(splat_eight(rows[other], np.int64), own_rows, own + 1, own)
            ranks = where_less(splat_eight(bits[other], np.int64), limit, ranks + 1, ranks)
        for lane in range(np.uint64(min(8, count - start))):
            rank, place = np.uint64(lane_of(ranks, lane)), np.uint64(start) + lane
            if rank < room:
                ranked[rank], ranked_rows[rank] = distances[place], rows[place]


@inline
def _sort(
    distances: np.ndarray,
    rows: np.ndarray,
    count: int,
    ranked: np.ndarray,
    ranked_rows: np.ndarray,
    keys: np.ndarray,
) -> None:
    """Sort into ``ranked``: nearly by short keys, then exactly by Shell's method."""
    places = _sort_roughly(distances, count, keys)
    descents, before, row_before = 0, -math.inf, 0
    for place in range(np.uint64(count)):
        source = np.uint64(keys[place] & places)
        distance, row = ranked[place], ranked_rows[place] = distances[source], rows[source]
        descents += _precedes(distance, row, before, row_before)
        before, row_before = distance, row
    # A row can only be out of place within its run of equal rounded distances.
    longest = run = 1
    for place in range(1, count if descents else 0):
        run = run + 1 if keys[place] ^ keys[place - 1] <= places else 1
        longest = max(longest, run)
    gap = np.uint64(longest * 3 // 8 | 1 if longest > SHORT else 1)
    while descents:
        for place in range(gap, np.uint64(count)):
            distance, row, hole = ranked[place], ranked_rows[place], np.uint64(place)
            while hole >= gap and _precedes(distance, row, ranked[hole - gap], ranked_rows[hole - gap]):
                ranked[hole], ranked_rows[hole] = ranked[hole - gap], ranked_rows[hole - gap]
                hole -= gap
            ranked[hole], ranked_rows[hole] = distance, row
        if gap == 1:
            break
        gap = np.uint64(np.int64(gap) * 3 // 8 | 1)


@inline
def _sort_roughly(distances: np.ndarray, count: int, keys: np.ndarray) -> int:
    """Sort keys that hold a rounded distance above its place in the list. Return the mask of the places."""
    bits = 4
    while count > 1 << bits:
        bits += 1
    largest = splat(0, np.float64)
    for start in range(0, count, LANES):
        largest = larger_size(largest, load(distances, np.float64, start, count - start))
    most = float(LAST_KEY >> bits)
    scale, ends = most / largest_size(largest), splat_short(count, np.int32)
    for start in range(0, count, SHORT):
        # The clip also catches the NaN that comes of zero or infinite distances.
        steps = minimum(maximum(load_short(distances, start) * scale, 0), most)
        places = load_short(_PLACES, 0) + start
        key = cast(steps, np.int32) << bits | places
        store(keys, start, where_less(places, ends, key, splat_short(LAST_KEY, np.int32)))
    sort_keys(keys, (count + SHORT - 1) & -SHORT)
    return (1 << bits) - 1
