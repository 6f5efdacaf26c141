"""Screen, verify and select for groups of 16 queries, one in each lane of a vector.

A group keeps the scores of every row that survives for any of its queries. When its list is full, and at the
end, all 16 radii are tightened at once. That leaves little to do for each query but to verify its nearest rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import floor_of, highest_scores, score_limits, screen_radius, upper_bounds
from knn_xp.kernels.cpu.crowds import drop_spare_copies
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, OWN
from knn_xp.kernels.cpu.groups import COUNT, SETS, Group, Search, group_of, of_row, scratch_of
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.keeping import RADIUS, keep_rows
from knn_xp.kernels.cpu.ranking import clear, covering_abreast
from knn_xp.kernels.cpu.settling import settle_deferred, settle_group
from knn_xp.kernels.cpu.transpose import set_abreast
from knn_xp.kernels.cpu.vectors import SHORT, lanes_above, load_short, minimum, splat_short, store
from knn_xp.metrics import LANES

# What `advance` does after its last row: nothing, tighten the radii, or complete the answers.
PAUSE, TIGHTEN, FINISH = range(3)


class Run(NamedTuple):
    """Row codes as `keep_rows` takes them, of which row 0 is in ``first_slot``. Both arrays are flat."""

    words: np.ndarray
    terms: np.ndarray
    in_panels: bool
    first_slot: int


@inline
def begin(search: Search, group: Group, first: int, radii: np.ndarray, words: np.ndarray, code: int) -> None:
    """Start a group on the queries from ``first`` on, whose ``words`` begin at row ``code``. It still needs terms."""
    members, width = min(SHORT, len(radii) - first), search.form.words
    set_abreast(words, code, code + members, width, group.words)
    clear(
        search.distances[first : first + members].reshape(-1),
        search.indices[first : first + members].reshape(-1),
    )
    for lane in range(SHORT):
        group.terms[RADIUS * SHORT + lane] = screen_radius(
            search.judge, radii[first + min(lane, members - 1)]
        )
    group.terms.view(np.int32)[COUNT] = 0


@helper
def advance(search: Search, number: int, first: int, run: Run, spans: np.ndarray, then: int) -> int:
    """Take a group, whose queries start at ``first``, through some rows. Return how many pairs it verified.

    ``spans`` holds the start and stop of each span of the run in turn. Starts are multiples of `AT_ONCE`, and in
    panels of 32. Groups that go together must `FINISH` in order, and have their answers once the last has.
    """
    group, form, verified = group_of(search, number), search.form, 0
    count, capacity = int(np.int64(group.terms.view(np.int32)[COUNT])), len(group.slots)
    arrays = run.words, run.terms, group.words, group.terms, group.scores, group.slots
    most_wanted = min(SHORT, len(search.distances) - first) * search.distances.shape[1]
    start = stop = taken = 0
    while True:
        while start >= stop and taken < len(spans):
            start, stop, taken = spans[taken], spans[taken + 1], taken + 2
        end, is_last = min(stop, start + ((capacity - count) & -LANES)), start >= stop
        if not is_last and end >= min(stop, start + LANES + capacity // 8):
            sizes = form.comparison, form.words, np.int64(run.in_panels), start, end, run.first_slot, count
            start, before, count = end, count, keep_rows(sizes, arrays)
            while count > before and group.slots[count - 1] >= run.first_slot + end:
                count -= 1
            continue
        if not is_last or then != PAUSE:
            if count >= search.distances.shape[1]:
                tighten(search, group, group.scores, count)
            count = _drop_far_rows(search, group, count)
            if count > max(capacity // 2, most_wanted):
                count = drop_spare_copies(search, group, count)
            if 2 * count > capacity or (is_last and then == FINISH):
                verified += settle_group(search, number, first, count, is_last and then == FINISH)
                count = 0
        if is_last:
            group.terms.view(np.int32)[COUNT] = count
            left = len(search.distances) - first
            if then == FINISH and (number + 1 == len(search.groups) or left <= SHORT):
                settle_deferred(search, first - number * SHORT, number * SHORT + min(left, SHORT))
            return verified


@inline
def _of_queries(group: Group, term: int) -> Any:
    return load_short(group.terms, term * SHORT)


@inline
def tighten(search: Search, group: Group, scores: np.ndarray, count: int) -> None:
    """Bring each radius down to an upper bound that k rows are within, given ``count`` vectors of ``scores``.

    Those are the list's or, if rows have no slack, any in which a lane holds no row twice.
    """
    form, floor, k = search.form, floor_of(search.judge), search.distances.shape[1]
    minima, sets = scratch_of(search).minima, min(count, SETS * k, len(group.slots))
    own, above = _of_queries(group, OWN), _of_queries(group, ABOVE)
    for first in range(sets):
        lowest, place = splat_short(math.inf, np.float32), first
        while place < count:
            values = load_short(scores, place * SHORT)
            if len(search.row_terms):
                slot = group.slots[np.uint64(place)]
                highest = highest_scores(form, values, own + of_row(search, slot, OWN))
                values = upper_bounds(form, floor, highest, above + of_row(search, slot, ABOVE))
            # A NaN, the score of a pair that has no bounds, is never the minimum.
            lowest, place = minimum(values, lowest), place + sets
        store(minima, first * SHORT, lowest)
    radii = covering_abreast(minima, sets, k)
    if not len(search.row_terms):
        # Without terms of the rows' own, bounds are in the order of the scores.
        radii = upper_bounds(form, floor, radii, above)
    store(group.terms, RADIUS * SHORT, minimum(radii, _of_queries(group, RADIUS)))


@inline
def _drop_far_rows(search: Search, group: Group, count: int) -> int:
    """Shorten the list to the rows that survive for some query, and note for which."""
    reach, owners, kept = (
        _of_queries(group, RADIUS) + _of_queries(group, BELOW),
        scratch_of(search).owners,
        np.uint64(0),
    )
    for place in range(count):
        scores, slot = load_short(group.scores, place * SHORT), group.slots[np.uint64(place)]
        close = lanes_above(scores, score_limits(search.form, reach + of_row(search, slot, BELOW))) ^ 0xFFFF
        store(group.scores, np.int64(kept) * SHORT, scores)
        group.slots[kept], owners[kept] = slot, close
        kept += np.uint64(close != 0)
    return int(np.int64(kept))
