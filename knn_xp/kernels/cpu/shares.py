"""Cut a search into tasks for a `crew`: blocks of queries, each against one part of the rows.

The search's int32 memory holds a tally, each seat's own words, and the answers from all parts but the first.
"""

from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.crew import add_at_once, claim
from knn_xp.kernels.cpu.groups import LINE
from knn_xp.kernels.cpu.jit import helper, inline, layer, whole_vectors
from knn_xp.kernels.cpu.ranking import RANKING_ROWS, keep_best, listed
from knn_xp.search.select import NO_ROW

# In the tally: the tasks claimed, the rows that may still be verified, and the tasks that went wrong.
_CLAIMED, _LEFT, _FAULTS, _TALLY = 0, 1, 2, 2 * LINE


class Shares(NamedTuple):
    """The queries in a block, the parts of the rows, the seats, and the words of memory for each seat."""

    block: int
    parts: int
    seats: int
    words: int


class Task(NamedTuple):
    """The queries from ``start`` on, with room for their answers from one ``part`` of the rows."""

    start: int
    part: int
    distances: np.ndarray
    indices: np.ndarray


def shares_of(count: int, k: int, block: int, parts: int, threads: int, words: int) -> tuple[Shares, int]:
    """Return the shares for tasks that each need so many ``words``, and the words of the whole search."""
    # At the end, the first seat's memory holds a ranking to merge the parts in.
    words = whole_vectors(max(words, 2 * RANKING_ROWS * whole_vectors(k) * (parts > 1)))
    seats = min(threads, -(-count // block) * parts)
    return Shares(block, parts, seats, words), _TALLY + seats * words + 4 * (parts - 1) * count * k


@layer
def own_memory(seat: int, shares: Shares, memory: np.ndarray) -> np.ndarray:
    return memory[_TALLY + seat * shares.words :][: shares.words]


@inline
def seats_to_open(seat: int, shares: Shares, memory: np.ndarray, allowance: int) -> int:
    """Return the helpers to `invite`. The first seat also starts the tally, with an ``allowance`` to `spend`."""
    if seat:
        return 0
    tally = _tally(memory)
    tally[_CLAIMED], tally[_LEFT], tally[_FAULTS] = 0, allowance, 0
    return shares.seats - 1


@inline
def spend(memory: np.ndarray, amount: int) -> int:
    """Take from the allowance, and return what was left before."""
    return int(add_at_once(_tally(memory), _LEFT, -amount))


@inline
def report(memory: np.ndarray, fault: bool) -> bool:
    """Say whether a task went wrong, and tell whether all so far have gone well."""
    return not (add_at_once(_tally(memory), _FAULTS, np.int64(fault)) or fault)


@inline
def next_task(shares: Shares, memory: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> Task:
    """Claim a task that no other seat has. Once none is left, it has no queries."""
    number = claim(_tally(memory))
    start, part = min(number // shares.parts * shares.block, len(distances)), number % shares.parts
    if part:
        distances, indices = _answers_of(part, shares, memory, distances.shape)
    return Task(start, part, distances[start : start + shares.block], indices[start : start + shares.block])


@helper
def merge_parts(shares: Shares, memory: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> None:
    """Merge the answers from later parts into those from the first, once every task is done."""
    count, k = distances.shape
    for part in range(1, shares.parts):
        others, other_rows = _answers_of(part, shares, memory, distances.shape)
        own = memory[_TALLY:][: 2 * RANKING_ROWS * whole_vectors(k)]
        ranking = own.view(np.float64).reshape(RANKING_ROWS, whole_vectors(k))
        near, near_rows = listed(ranking)
        for query in range(count):
            filled = 0
            for place in range(k):
                near[place], near_rows[place] = others[query, place], other_rows[query, place]
                filled += near_rows[place] != NO_ROW
            keep_best(distances[query], indices[query], ranking, np.int64(filled))


@layer
def _tally(memory: np.ndarray) -> np.ndarray:
    return memory[:_TALLY].view(np.int64)


@inline
def _answers_of(
    part: int, shares: Shares, memory: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    size = shape[0] * shape[1]
    own = memory[_TALLY + shares.seats * shares.words + 4 * (part - 1) * size :].view(np.int64)
    return own[:size].view(np.float64).reshape(shape), own[size : 2 * size].reshape(shape)
