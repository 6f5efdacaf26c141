"""Screen, verify and select for groups of 16 queries, one in each lane of a vector.

A group keeps the scores of every row that survives for any of its queries. When its list is full, and at the
end, all 16 radii are tightened at once. That leaves little to do for each query but to verify its nearest rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import (
    Judge,
    floor_of,
    highest_scores,
    lower_bounds,
    row_in,
    score_limits,
    screen_radius,
    upper_bounds,
)
from knn_xp.kernels.cpu.distance import finish_sums
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, OWN, Format, term_place
from knn_xp.kernels.cpu.jit import helper, inline, layer, shared, whole_vectors
from knn_xp.kernels.cpu.keeping import RADIUS, keep_rows
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.ranking import RANKING_ROWS, clear, covering_abreast, keep_best, listed
from knn_xp.kernels.cpu.transpose import set_abreast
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

# What `advance` does after its last row: nothing, tighten the radii, or complete the answers.
PAUSE, TIGHTEN, FINISH = range(3)
# A group's memory starts with its terms, its radii and its count, a vector each.
_COUNT, _HEADER = (RADIUS + 1) * SHORT, (RADIUS + 2) * SHORT
# Rows are dealt into this many sets for each neighbour, so that few sets hold two of the nearest.
_SETS = 8
_MOST_GROUPS = 16
# The words that `line_start` may skip.
LINE = 16
# The scores of codes without slack are whole numbers, which float32 holds exactly below this.
_EXACT_SCORES = 2.0**24
_LARGEST_SCORE = float(np.finfo(np.float32).max)


class Run(NamedTuple):
    """Row codes as `keep_rows` takes them, of which row 0 is in ``first_slot``. Both arrays are flat."""

    words: np.ndarray
    terms: np.ndarray
    in_panels: bool
    first_slot: int


class Search(NamedTuple):
    """A block of queries with room for their answers, and the memory that `divide` gives.

    ``row_terms`` are those of all the rows, laid out as in panels, or empty if rows have no slack.
    """

    form: Format
    judge: Judge
    row_terms: np.ndarray
    queries: Matrix
    distances: np.ndarray
    indices: np.ndarray
    groups: np.ndarray
    shared: np.ndarray
    ranking: np.ndarray


class Group(NamedTuple):
    """Flat views of a group's memory. Entry i of its list has ``slots[i]``, and 16 ``scores`` from ``16 * i`` on."""

    terms: np.ndarray
    words: np.ndarray
    scores: np.ndarray
    slots: np.ndarray


class _Scratch(NamedTuple):
    """Memory that groups use in turn: for each entry the queries it survives for, one query's lists, and sets."""

    owners: np.ndarray
    places: np.ndarray
    slots: np.ndarray
    lows: np.ndarray
    minima: np.ndarray


class Room(NamedTuple):
    """The sizes of a search's memory: its groups, the words of each and those they share, and a ranking's length."""

    groups: int
    size: int
    shared: int
    length: int


def room_for(queries: int, rows: int, words: int, k: int, memory: int, *, in_turn: bool) -> Room:
    """Return sizes that take about ``memory`` bytes at most.

    Groups go through the rows together, which shares their trips from memory, unless they go ``in_turn``.
    """
    # A list that has just been tightened holds a little over k rows for each query.
    capacity = whole_vectors(max(160, min(rows + LANES, 3 * min(queries, SHORT) * k + 256, memory // 256)))
    size, length = _HEADER + SHORT * words + (SHORT + 1) * capacity, capacity + LANES
    groups = 1 if in_turn else max(1, min(-(-queries // SHORT), _MOST_GROUPS, memory // (8 * size)))
    return Room(groups, size, 4 * length + SHORT * min(capacity, _SETS * k), length)


@shared
def words_in(room: Room) -> int:
    return LINE + room.groups * room.size + room.shared + 2 * RANKING_ROWS * room.length


@inline
def divide(memory: np.ndarray, room: Room) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut int32 memory into the last three fields of a `Search`."""
    groups, rest = cut(memory[line_start(memory) :], room.groups * room.size)
    common, rest = cut(rest, room.shared)
    ranking = rest[: 2 * RANKING_ROWS * room.length].view(np.float64)
    return groups.reshape(room.groups, room.size), common, ranking.reshape(RANKING_ROWS, room.length)


@inline
def cut(memory: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    return memory[:size], memory[size:]


@inline
def line_start(memory: np.ndarray) -> int:
    """Return where a cache line first starts in memory of 32-bit words. From there, no vector straddles two."""
    return int(-np.int64(memory.ctypes.data) % 64 // 4)


@inline
def group_of(search: Search, number: int) -> Group:
    memory, capacity = search.groups[number], search.ranking.shape[1] - LANES
    scores = _HEADER + SHORT * search.form.words
    slots = scores + SHORT * capacity
    return Group(
        memory[:_HEADER].view(np.float32),
        memory[_HEADER:scores],
        memory[scores:slots].view(np.float32),
        memory[slots : slots + capacity],
    )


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
    group.terms.view(np.int32)[_COUNT] = 0


@helper
def advance(search: Search, number: int, first: int, run: Run, spans: np.ndarray, then: int) -> int:
    """Take a group, whose queries start at ``first``, through some rows. Return how many pairs it verified.

    ``spans`` holds the start and stop of each span of the run in turn. Starts are multiples of 32.
    """
    group, form, verified = group_of(search, number), search.form, 0
    count, capacity = int(np.int64(group.terms.view(np.int32)[_COUNT])), len(group.slots)
    arrays = run.words, run.terms, group.words, group.terms, group.scores, group.slots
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
                _tighten(search, group, count)
            count = _drop_far_rows(search, group, count)
            if 2 * count > capacity or (is_last and then == FINISH):
                verified += _settle_group(search, group, first, count)
                count = 0
        if is_last:
            group.terms.view(np.int32)[_COUNT] = count
            return verified


@inline
def _of_queries(group: Group, term: int) -> Any:
    return load_short(group.terms, term * SHORT)


@inline
def _of_row(search: Search, slot: int, term: int) -> np.float32:
    if not len(search.row_terms):
        return np.float32(0)
    return search.row_terms[np.uint64(term_place(slot, term))]


@inline
def _scratch(search: Search) -> _Scratch:
    memory, size = search.shared, search.ranking.shape[1]
    floats = memory.view(np.float32)
    return _Scratch(memory, memory[size:], memory[2 * size :], floats[3 * size :], floats[4 * size :])


@inline
def _tighten(search: Search, group: Group, count: int) -> None:
    """Bring each radius down to an upper bound that k of the listed rows are within."""
    form, floor, k = search.form, floor_of(search.judge), search.distances.shape[1]
    minima, sets = _scratch(search).minima, min(count, _SETS * k)
    own, above = _of_queries(group, OWN), _of_queries(group, ABOVE)
    for first in range(sets):
        lowest, place = splat_short(math.inf, np.float32), first
        while place < count:
            values = load_short(group.scores, place * SHORT)
            if len(search.row_terms):
                slot = group.slots[np.uint64(place)]
                highest = highest_scores(form, values, own + _of_row(search, slot, OWN))
                values = upper_bounds(form, floor, highest, above + _of_row(search, slot, ABOVE))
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
        _scratch(search).owners,
        np.uint64(0),
    )
    for place in range(count):
        scores, slot = load_short(group.scores, place * SHORT), group.slots[np.uint64(place)]
        close = lanes_above(scores, score_limits(search.form, reach + _of_row(search, slot, BELOW))) ^ 0xFFFF
        store(group.scores, np.int64(kept) * SHORT, scores)
        group.slots[kept], owners[kept] = slot, close
        kept += np.uint64(close != 0)
    return int(np.int64(kept))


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
def _settle_group(search: Search, group: Group, first: int, count: int) -> int:
    """Move every query's survivors into its answers. Return how many were taken in."""
    judge, k, verified = search.judge, search.distances.shape[1], 0
    owners, places, slots, lows, _ = _scratch(search)
    for lane in range(min(SHORT, len(search.distances) - first)):
        best, best_rows = search.distances[first + lane], search.indices[first + lane]
        found, radius = _list_places(owners, count, lane, places), group.terms[RADIUS * SHORT + lane]
        if group.terms[ABOVE * SHORT + lane] == 0 and _list_exact_scores(search, group, lane, places, found):
            keep_best(best, best_rows, search.ranking, found)
            radius, checked = min(radius, np.float32(screen_radius(judge, best[-1]))), found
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


@inline
def _list_exact_scores(search: Search, group: Group, lane: int, places: np.ndarray, found: int) -> bool:
    """List deciding distances straight from the scores, and tell whether those were all exact."""
    (distances, rows), exact = listed(search.ranking), True
    for place in range(np.uint64(found)):
        entry = np.uint64(places[place])
        score, slot = group.scores[entry * np.uint64(SHORT) + np.uint64(lane)], group.slots[entry]
        distances[place], rows[place] = score, row_in(search.judge, slot)
        exact &= (score < _EXACT_SCORES) & (_of_row(search, slot, ABOVE) == 0)
    finish_sums(search.judge.measure, search.queries.width, distances[:found])
    return exact


@inline
def _list_lows(
    search: Search, group: Group, lane: int, places: np.ndarray, found: int, lows: np.ndarray
) -> None:
    slack = search.ranking[0].view(np.float32)
    for place in range(found):
        lows[place] = group.scores[places[place] * SHORT + lane]
        slack[place] = _of_row(search, group.slots[places[place]], BELOW) + group.terms[BELOW * SHORT + lane]
    for start in range(0, found, SHORT):
        # A score that overflowed stands for no more than the largest float32, and a NaN for any distance.
        scores = minimum(splat_short(_LARGEST_SCORE, np.float32), load_short(lows, start))
        store(lows, start, lower_bounds(search.form, scores, load_short(slack, start)))
