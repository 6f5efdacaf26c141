"""The memory in which groups of 16 queries are searched abreast."""

from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge
from knn_xp.kernels.cpu.deferred import Deferred, deferred_in, deferred_words, most_deferred
from knn_xp.kernels.cpu.formats import Format, term_place
from knn_xp.kernels.cpu.jit import cut, inline, shared, whole_vectors
from knn_xp.kernels.cpu.keeping import RADIUS
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.ranking import RANKING_ROWS
from knn_xp.kernels.cpu.vectors import SHORT
from knn_xp.metrics import LANES

# A group's memory starts with its terms, its radii and its count, a vector each.
COUNT, _HEADER = (RADIUS + 1) * SHORT, (RADIUS + 2) * SHORT
# Rows are dealt into this many sets for each neighbour, so that few sets hold two of the nearest.
SETS = 8
_MOST_GROUPS = 16
# The words that `line_start` may skip.
LINE = 16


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
    deferred: Deferred


class Group(NamedTuple):
    """Flat views of a group's memory. Entry i of its list has ``slots[i]``, and 16 ``scores`` from ``16 * i`` on."""

    terms: np.ndarray
    words: np.ndarray
    scores: np.ndarray
    slots: np.ndarray


class Scratch(NamedTuple):
    """Memory that groups use in turn: for each entry the queries it survives for, one query's lists, and sets."""

    owners: np.ndarray
    places: np.ndarray
    slots: np.ndarray
    lows: np.ndarray
    minima: np.ndarray


class Room(NamedTuple):
    """The sizes of a search's memory.

    They are its groups, the words of each and those they share, a ranking's length, and `most_deferred`.
    """

    groups: int
    size: int
    shared: int
    length: int
    deferred: int


def room_for(queries: int, rows: int, words: int, k: int, memory: int, *, in_turn: bool) -> Room:
    """Return sizes that take about ``memory`` bytes at most.

    Groups go through the rows together, which shares their trips from memory, unless they go ``in_turn``.
    """
    # A list that has just been tightened holds a little over k rows for each query.
    capacity = whole_vectors(max(160, min(rows + LANES, 3 * min(queries, SHORT) * k + 256, memory // 256)))
    size, length = _HEADER + SHORT * words + (SHORT + 1) * capacity, capacity + LANES
    deferred = most_deferred(k, memory)
    each = size + deferred_words(SHORT, deferred)
    groups = 1 if in_turn else max(1, min(-(-queries // SHORT), _MOST_GROUPS, memory // (8 * each)))
    return Room(groups, size, 4 * length + SHORT * min(capacity, SETS * k), length, deferred)


@shared
def words_in(room: Room) -> int:
    deferred = deferred_words(SHORT * room.groups, room.deferred)
    return LINE + room.groups * room.size + room.shared + 2 * RANKING_ROWS * room.length + deferred


@inline
def divide(memory: np.ndarray, room: Room) -> tuple[np.ndarray, np.ndarray, np.ndarray, Deferred]:
    """Cut int32 memory into the last four fields of a `Search`."""
    groups, rest = cut(memory[line_start(memory) :], room.groups * room.size)
    common, rest = cut(rest, room.shared)
    ranking, rest = cut(rest, 2 * RANKING_ROWS * room.length)
    return (
        groups.reshape(room.groups, room.size),
        common,
        ranking.view(np.float64).reshape(RANKING_ROWS, room.length),
        deferred_in(rest, SHORT * room.groups, room.deferred),
    )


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
def of_row(search: Search, slot: int, term: int) -> np.float32:
    if not len(search.row_terms):
        return np.float32(0)
    return search.row_terms[np.uint64(term_place(slot, term))]


@inline
def scratch_of(search: Search) -> Scratch:
    memory, size = search.shared, search.ranking.shape[1]
    floats = memory.view(np.float32)
    return Scratch(memory, memory[size:], memory[2 * size :], floats[3 * size :], floats[4 * size :])
