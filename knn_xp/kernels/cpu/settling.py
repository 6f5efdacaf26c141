"""Turn the rows that survive for a group of queries into their answers."""

import numpy as np

from knn_xp.kernels.cpu.bounds import lower_bounds, row_in, screen_radius
from knn_xp.kernels.cpu.deferred import measure_deferred
from knn_xp.kernels.cpu.distance import MINKOWSKI, finish_sums
from knn_xp.kernels.cpu.formats import ABOVE, BELOW
from knn_xp.kernels.cpu.groups import Group, Search, group_of, of_row, scratch_of
from knn_xp.kernels.cpu.jit import inline, layer
from knn_xp.kernels.cpu.keeping import RADIUS
from knn_xp.kernels.cpu.ranking import keep_best, listed
from knn_xp.kernels.cpu.vectors import (
    SHORT,
    count_bits,
    lanes_above,
    load,
    load_short,
    lowest_bit,
    minimum,
    splat_short,
    store,
)
from knn_xp.kernels.cpu.verify import Candidates, goes_in_rounds, settle
from knn_xp.metrics import LANES

# The scores of codes without slack are whole numbers, which float32 holds exactly below this.
_EXACT_SCORES = 2.0**24
_LARGEST_SCORE = float(np.finfo(np.float32).max)


@inline
def _list_places(owners: np.ndarray, count: int, lane: int, places: np.ndarray) -> int:
    """List the entries that survive for one query, and return how many there are."""
    found = 0
    for start in range(0, count, LANES):
        own = lanes_above(load(owners, np.int32, start, count - start) & (1 << lane), 0)
        end = found + count_bits(own)
        # Writing a few too many costs less than a loop whose length cannot be foreseen.
        while True:
            for spare in range(4):
                places[np.uint64(found + spare)] = start + lowest_bit(own)
                own &= own - 1
            found += 4
            if not own:
                break
        found = end
    return found


@layer
def settle_group(search: Search, number: int, first: int, count: int, is_last: bool) -> int:
    """Move every query's survivors into its answers, or if it `is_last` defer them. Return how many there were."""
    judge, k, verified = search.judge, search.distances.shape[1], 0
    owners, places, slots, lows, _ = scratch_of(search)
    group, deferred = group_of(search, number), search.deferred
    for lane in range(min(SHORT, len(search.distances) - first)):
        best, best_rows = search.distances[first + lane], search.indices[first + lane]
        found, radius = _list_places(owners, count, lane, places), group.terms[RADIUS * SHORT + lane]
        own = np.uint64(number * SHORT + lane)
        deferred.counts[own] = 0
        exact = group.terms[ABOVE * SHORT + lane] == 0 and judge.measure.metric != MINKOWSKI
        if exact and _list_exact_scores(search, group, lane, places, found):
            keep_best(best, best_rows, search.ranking, found)
            checked = found
            if not is_last:
                radius = min(radius, np.float32(screen_radius(judge, best[-1])))
        elif is_last and found <= deferred.rows.shape[1]:
            checked = deferred.counts[own] = found
            for place in range(np.uint64(found)):
                deferred.rows[own, place] = row_in(judge, group.slots[np.uint32(places[place])])
        else:
            for place in range(np.uint64(found)):
                slots[place] = group.slots[np.uint32(places[place])]
            if goes_in_rounds(judge, found, k):
                _list_lows(search, group, lane, places, found, lows)
            candidates = Candidates(lows, slots[:found], places, radius)
            radius, checked = settle(
                candidates, search.ranking, judge, search.queries, first + lane, best, best_rows
            )
        group.terms[RADIUS * SHORT + lane], verified = radius, verified + checked
    return verified


@layer
def settle_deferred(search: Search, first: int, count: int) -> None:
    """Complete the answers of the ``count`` queries from ``first`` on, which were the last to go together."""
    deferred, (distances, rows) = search.deferred, listed(search.ranking)
    measure_deferred(deferred, search.judge, search.queries, first, count)
    for own in range(np.uint64(count)):
        found, query = deferred.counts[own], np.uint64(first) + own
        for place in range(np.uint64(found)):
            distances[place], rows[place] = deferred.distances[own, place], deferred.rows[own, place]
        if found:
            keep_best(search.distances[query], search.indices[query], search.ranking, np.int64(found))


@inline
def _list_exact_scores(search: Search, group: Group, lane: int, places: np.ndarray, found: int) -> bool:
    """List deciding distances straight from the scores, and tell whether those were all exact."""
    (distances, rows), exact = listed(search.ranking), True
    for place in range(np.uint64(found)):
        entry = np.uint64(places[place])
        score, slot = group.scores[entry * np.uint64(SHORT) + np.uint64(lane)], group.slots[entry]
        distances[place], rows[place] = score, row_in(search.judge, slot)
        exact &= (score < _EXACT_SCORES) & (of_row(search, slot, ABOVE) == 0)
    finish_sums(search.judge.measure, search.queries.width, distances[:found])
    return exact


@inline
def _list_lows(
    search: Search, group: Group, lane: int, places: np.ndarray, found: int, lows: np.ndarray
) -> None:
    slack = search.ranking[0].view(np.float32)
    for place in range(found):
        lows[place] = group.scores[places[place] * SHORT + lane]
        slack[place] = of_row(search, group.slots[places[place]], BELOW) + group.terms[BELOW * SHORT + lane]
    for start in range(0, found, SHORT):
        # A score that overflowed stands for no more than the largest float32, and a NaN for any distance.
        scores = minimum(splat_short(_LARGEST_SCORE, np.float32), load_short(lows, start))
        store(lows, start, lower_bounds(search.form, scores, load_short(slack, start)))
