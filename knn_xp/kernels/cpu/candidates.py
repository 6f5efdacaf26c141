"""The rows that survive the screen: held back while bounds may still rule them out, then verified."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge, highest_scores, lower_bounds, score_limits, upper_bounds
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, OWN, Format, term_place
from knn_xp.kernels.cpu.jit import cut, helper, inline, shared, whole_vectors
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.ranking import RANKING_ROWS, covering, minima_for
from knn_xp.kernels.cpu.vectors import (
    count_bits,
    lanes_above,
    load,
    lowest_bit,
    minimum,
    splat,
    store,
    where_less,
)
from knn_xp.kernels.cpu.verify import Candidates, settle
from knn_xp.metrics import LANES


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
    ranking: np.ndarray


class Scored(NamedTuple):
    """One query's scores for a run of panels from ``first`` on, with what turns them into bounds."""

    form: Format
    floor: np.float32
    query_terms: np.ndarray
    panel_terms: np.ndarray
    first: int
    scores: np.ndarray


@shared
def pending_words(queries: int, k: int) -> int:
    return whole_vectors(2 * RANKING_ROWS * (capacity(k) + LANES) + queries * (5 + 3 * capacity(k)))


@inline
def pending_in(memory: np.ndarray, queries: int, k: int) -> Pending:
    """Lay out `pending_words` of float32 memory."""
    size = capacity(k)
    ranking, rest = cut(memory, 2 * RANKING_ROWS * (size + LANES))
    counters, rest = cut(rest, 4 * queries)
    radii, rest = cut(rest, queries)
    lists, longs = rest[: 3 * queries * size].reshape(3, queries, size), counters.view(np.int64)
    return Pending(
        lists[0],
        lists[1],
        lists[2].view(np.int32),
        longs[:queries],
        longs[queries:],
        radii,
        ranking.view(np.float64).reshape(RANKING_ROWS, size + LANES),
    )


@shared
def capacity(k: int) -> int:
    return 6 * k + 5 * LANES


@inline
def _term(scored: Scored, place: int, term: int) -> Any:
    """Return a term of a panel's rows, each added to the query's."""
    position = term_place((scored.first + place) * LANES, term)
    return load(scored.panel_terms, np.float32, position, LANES) + scored.query_terms[term]


@inline
def _scores(scored: Scored, place: int) -> Any:
    return load(scored.scores, np.float32, place * LANES, LANES)


@inline
def _highest_scores(scored: Scored, place: int) -> Any:
    return highest_scores(scored.form, _scores(scored, place), _term(scored, place, OWN))


@inline
def narrow_radius(pending: Pending, query: int, scored: Scored, marks: int, k: int) -> int:
    """Where very many rows survive, first tighten the radius by their upper bounds. Return the marks that stay."""
    marked, groups, minima = count_bits(marks), minima_for(k), pending.ranking[0].view(np.float32)
    crowded = pending.radii[query] == math.inf or marked > 2 * k + 4
    if not (crowded and marked >= groups and scored.query_terms[ABOVE] < math.inf):
        return marks
    left = marks
    for group in range(groups):
        # Each lane keeps the best scoring of its rows, so the 32 bounds belong to 32 different rows.
        best = slack = splat(math.inf, np.float32)
        for _ in range((marked + group) // groups if groups > 1 else marked):
            place = lowest_bit(left)
            left &= left - 1
            scores = _highest_scores(scored, place)
            best, slack = minimum(scores, best), where_less(scores, best, _term(scored, place, ABOVE), slack)
        store(minima, group * LANES, upper_bounds(scored.form, scored.floor, best, slack))
    radius = pending.radii[query] = min(pending.radii[query], covering(minima, groups * LANES, k))
    left, staying = marks, 0
    for _ in range(marked):
        place = lowest_bit(left)
        left &= left - 1
        limits = score_limits(scored.form, _term(scored, place, BELOW) + radius)
        staying |= (lanes_above(_scores(scored, place), limits) != 0xFFFFFFFF) << place
    return staying


@inline
def collect(pending: Pending, query: int, scored: Scored, marks: int, rows: int) -> int:
    """List the survivors of the marked panels until the query's trigger is reached. Return the marks left."""
    lows, highs, slots = pending.lows[query], pending.highs[query], pending.slots[query]
    count, radius, trigger = pending.counts[query], pending.radii[query], pending.triggers[query]
    while marks and count < trigger:
        place = lowest_bit(marks)
        marks &= marks - 1
        first_slot = (scored.first + place) * LANES
        panel_lows = lower_bounds(scored.form, _scores(scored, place), _term(scored, place, BELOW))
        close = ~lanes_above(panel_lows, radius) & ((1 << min(LANES, rows - first_slot)) - 1)
        # The whole panel's bounds go to the end of the list, and the survivors' then move up.
        end = count
        store(lows, end, panel_lows)
        highest = _highest_scores(scored, place)
        store(highs, end, upper_bounds(scored.form, scored.floor, highest, _term(scored, place, ABOVE)))
        while close:
            lane = lowest_bit(close)
            close &= close - 1
            source, target = np.uint64(end + lane), np.uint64(count)
            lows[target], highs[target], slots[target] = lows[source], highs[source], first_slot + lane
            count += 1
    pending.counts[query] = count
    return marks


@inline
def prune(pending: Pending, query: int, k: int) -> None:
    """Tighten a query's radius to the k-th upper bound, and drop the candidates whose lower bound is beyond it."""
    lows, highs, slots, count = (
        pending.lows[query],
        pending.highs[query],
        pending.slots[query],
        pending.counts[query],
    )
    if count < k or (count <= k + 2 + (k >> 3) and pending.radii[query] < math.inf):
        return
    radius = pending.radii[query] = min(pending.radii[query], covering(highs, count, k))
    kept = np.uint64(0)
    for place in range(np.uint64(count)):
        low = lows[place]
        lows[kept], highs[kept], slots[kept] = low, highs[place], slots[place]
        kept += np.uint64(low <= radius)
    pending.counts[query] = kept


@helper
def settle_pending(
    pending: Pending,
    query: int,
    judge: Judge,
    queries: Matrix,
    row_of_query: int,
    best: np.ndarray,
    best_rows: np.ndarray,
) -> int:
    """Verify a query's candidates into its answers. Return how many that took."""
    slots = pending.slots[query, : pending.counts[query]]
    # Upper bounds are of no more use, so their memory can serve as scratch.
    candidates = Candidates(
        pending.lows[query], slots, pending.highs[query].view(np.int32), pending.radii[query]
    )
    pending.radii[query], verified = settle(
        candidates, pending.ranking, judge, queries, row_of_query, best, best_rows
    )
    pending.counts[query] = 0
    return verified
