"""The rows that survive the screen: held back while bounds may still rule them out, then verified."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.distance import Matrix, Measure, distance
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, OWN, Format
from knn_xp.kernels.cpu.heap import precedes, replace_worst
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.vectors import count_bits, lanes_above, load, lowest_bit, prefetch
from knn_xp.metrics import LANES, Reach

_PREFETCHED_ROWS = 4


class Judge(NamedTuple):
    """What verifies a candidate. ``order`` gives the row in each slot of the panels, if they were reordered."""

    measure: Measure
    rows: Matrix
    order: np.ndarray
    reach: Reach
    scale: float
    stretch: float


class Pending(NamedTuple):
    """Each query's unverified candidates, with bounds on their distance in the screen's units.

    No row farther than a query's entry in ``radii`` can be among its nearest. Its list is pruned when its
    ``count`` reaches its ``trigger``.
    """

    lows: np.ndarray
    highs: np.ndarray
    slots: np.ndarray
    counts: np.ndarray
    triggers: np.ndarray
    radii: np.ndarray


def empty_pending(queries: int, k: int) -> Pending:
    shape = (queries, capacity(k))
    bounds = np.empty((2, *shape), np.float32)
    counters = np.empty((2, queries), np.int64)
    return Pending(
        bounds[0],
        bounds[1],
        np.empty(shape, np.int32),
        counters[0],
        counters[1],
        np.empty(queries, np.float32),
    )


def capacity(k: int) -> int:
    return 6 * k + 5 * LANES


@inline
def screen_radius(judge: Judge, deciding: float) -> float:
    """Return how far a row at this deciding distance can be in the screen's units, with room for rounding."""
    reach = judge.reach.factor * (deciding + judge.reach.offset)
    return (math.sqrt(reach) if judge.reach.root else reach) * judge.scale * judge.stretch


@inline
def collect(
    pending: Pending,
    query: int,
    form: Format,
    floor: float,
    query_terms: np.ndarray,
    panel_terms: np.ndarray,
    first_slot: int,
    scores: np.ndarray,
    mask: int,
) -> None:
    """Append a panel's survivors, given as the bits of ``mask``."""
    count = pending.counts[query]
    doubt, stretch = np.float32(3 * form.cancellation), np.float32(form.stretch**4)
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        low = max(scores[lane], np.float32(0))
        high = low + doubt * (panel_terms[OWN, lane] + query_terms[OWN])
        if form.norm == 2:
            low, high = np.sqrt(low), np.sqrt(high)
        pending.lows[query, count] = max(low - (panel_terms[BELOW, lane] + query_terms[BELOW]), np.float32(0))
        pending.highs[query, count] = (
            high + panel_terms[ABOVE, lane] + query_terms[ABOVE]
        ) * stretch + np.float32(floor)
        pending.slots[query, count] = first_slot + lane
        count += 1
    pending.counts[query] = count


@inline
def _covering(bounds: np.ndarray, count: int, k: int) -> np.float32:
    """Return a value that at least ``k`` of the first ``count`` bounds do not exceed, and few more than ``k``."""
    # Floats that are not negative order as their bits do, so this bisects the bits.
    too_low, enough = -1, 0x7F800000
    while enough - too_low > 1:
        trial, covered = (too_low + enough) >> 1, count
        for start in range(0, count, LANES):
            covered -= count_bits(lanes_above(load(bounds, np.int32, start, count - start), trial))
        too_low, enough = (too_low, trial) if covered >= k else (trial, enough)
        if k <= covered <= k + (k >> 3):
            break
    return np.int32(enough).view(np.float32)


@helper
def prune(pending: Pending, query: int, k: int) -> None:
    """Tighten a query's radius to the k-th upper bound, and drop the candidates whose lower bound is beyond it."""
    lows, highs, slots, count = (
        pending.lows[query],
        pending.highs[query],
        pending.slots[query],
        pending.counts[query],
    )
    if count < k:
        return
    radius = pending.radii[query] = min(pending.radii[query], _covering(highs, count, k))
    kept = np.uint64(0)
    for place in range(np.uint64(count)):
        low = lows[place]
        lows[kept], highs[kept], slots[kept] = low, highs[place], slots[place]
        kept += np.uint64(low <= radius)
    pending.counts[query] = kept


@helper
def settle(
    pending: Pending,
    query: int,
    judge: Judge,
    queries: Matrix,
    row_of_query: int,
    best: np.ndarray,
    best_rows: np.ndarray,
) -> int:
    """Verify a query's candidates into its heap, the most promising first. Return how many that took."""
    lows, slots, count, k = pending.lows[query], pending.slots[query], pending.counts[query], len(best)
    # Upper bounds are of no more use, so their memory can list the candidates of each round.
    chosen = pending.highs[query].view(np.int32)
    radius, row_bytes = pending.radii[query], judge.rows.width * judge.rows.item_size
    done, verified = np.float32(-1), 0
    limit = _covering(lows, count, k) if count > 2 * k else np.float32(math.inf)
    while done < radius:
        listed = 0
        for place in range(count):
            chosen[listed] = place
            listed += (lows[place] > done) & (lows[place] <= min(limit, radius))
        if len(judge.order):
            for place in chosen[:listed]:
                slots[place] = judge.order[slots[place]]
        for step in range(-_PREFETCHED_ROWS, listed):
            if step + _PREFETCHED_ROWS < listed:
                start = slots[chosen[step + _PREFETCHED_ROWS]] * row_bytes
                for byte in range(start, start + min(row_bytes, 1024), 64):
                    prefetch(judge.rows.data, byte)
            if step < 0 or lows[chosen[step]] > radius:
                continue
            row = slots[chosen[step]]
            apart = distance(judge.measure, queries, row_of_query, judge.rows, row)
            verified += 1
            if precedes(apart, row, best[0], best_rows[0]):
                replace_worst(best, best_rows, k, apart, row)
                radius = min(radius, np.float32(screen_radius(judge, best[0])))
        done, limit = limit, np.float32(math.inf)
    pending.radii[query], pending.counts[query] = radius, 0
    return verified
