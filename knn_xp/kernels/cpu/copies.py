"""Find the sets of equal rows, and turn the nearest sets into the nearest rows."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.distance import COUNT_NORM, pair_sum
from knn_xp.kernels.cpu.jit import Steady, inline
from knn_xp.kernels.cpu.matrix import Matrix, as_matrix, copied_bytes
from knn_xp.kernels.cpu.ranking import clear
from knn_xp.kernels.cpu.vectors import (
    SHORT,
    lanes_above,
    load,
    load_short,
    nonzero,
    prefetch,
    read_as,
    splat,
    total,
    where_less,
)
from knn_xp.metrics import LANES
from knn_xp.resources import Resources
from knn_xp.search.embedding import Embedding
from knn_xp.search.engines import Cost
from knn_xp.search.select import NO_ROW, Neighbours

THIN_ROW = Cost(9, 0.15)
# The bytes in a vector of 32-bit words.
_LONG_STEP = 4 * LANES
_ODD = 0x2545F4914F6CDD1D
_KEYS = np.cos(np.arange(1.0, SHORT + 1)).view(np.int64) * _ODD


class EqualRows:
    """Rows in sets of equal ones. Set i is ``members[starts[i]:starts[i + 1]]``, and begins with ``firsts[i]``."""

    def __init__(self, rows: np.ndarray) -> None:
        count, lists = _sets_of(rows, 1)
        self.firsts, self.starts, self.members = lists[0, :count], lists[1, : count + 1], lists[2, :-1]

    def with_copies(self, found: Neighbours, k: int) -> Neighbours:
        """Turn the nearest ``k`` sets, or all if there are fewer, into the nearest ``k`` rows."""
        count, sets = found.indices.shape
        best = Neighbours(np.empty((count, k)), np.empty((count, k), np.int64))
        _list_copies(*found, self.starts, self.members, *best, np.empty((2, sets), np.int64))
        return best


def _sets_of(rows: np.ndarray, step: int) -> tuple[int, np.ndarray]:
    """Do `_find_sets` for every ``step``-th row."""
    if step > 1 and copied_bytes(rows):
        rows, step = rows[::step], 1
    count = -(-len(rows) // step)
    table, lists = (
        np.zeros((1 << (3 * count // 2).bit_length(), 2), np.int32),
        np.empty((4, count + 1), np.int32),
    )
    return _find_sets(as_matrix(rows), step, table, lists), lists


def birthday_step(count: int) -> int:
    """Return the step of a sample that, by the birthday effect, shows rows that have more than a few copies."""
    return 1 + math.isqrt(count) // 2


def sampling_step(count: int, width: int, work: float, memory: int) -> int:
    """Return the step of a sample that would show repeated rows, or 0 if ``work`` nanoseconds cannot repay it."""
    step, each = birthday_step(count), THIN_ROW(width)
    size = -(-count // step)
    return 0 if work < max(12 * (2500 + size * each), 2 * count * each) or 8 * size * width > memory else step


def distinct_rows(rows: np.ndarray, step: int) -> int:
    """Estimate the distinct rows from every ``step``-th. Unless that shows many copies, the estimate is all."""
    size, (distinct, lists) = -(-len(rows) // step), _sets_of(rows, step)
    if distinct >= size - 2:
        return len(rows)
    # The rows seen once and twice tell how many were not seen (Chao's estimate), however common some others are.
    _, once, twice = np.bincount(lists[1, 1 : distinct + 1] - lists[1, :distinct], minlength=3)[:3].tolist()
    unseen = min(once * (step - 1), once * (once - 1) // (2 * twice) if twice else len(rows))
    return int(min(distinct + unseen, len(rows) - 1))


def worth_thinning(rows: np.ndarray, work: float, memory: int) -> bool:
    """Tell whether a search of ``work`` nanoseconds should leave out repeated rows, if it can afford to look."""
    step = sampling_step(len(rows), rows.shape[1], work, memory)
    return step > 0 and distinct_rows(rows, step) < len(rows)


def first_copies(rows: np.ndarray, copies: int, embedding: Embedding, resources: Resources) -> np.ndarray:
    """Do `knn_xp.search.copies.first_copies` with a hash table."""
    distinct = EqualRows(rows)
    if copies == 1:
        return distinct.firsts
    ranks = np.arange(len(rows)) - distinct.starts[:-1].repeat(np.diff(distinct.starts))
    return np.sort(distinct.members[ranks < copies])


@Steady
def _find_sets(rows: Matrix, step: int, table: np.ndarray, lists: np.ndarray) -> int:
    """Fill in the firsts, starts and members of the sets, and return how many there are.

    Each entry of ``table`` holds a hash and, counting from 1, its set's number.
    """
    firsts, starts, members, sets = lists[0], lists[1], lists[2], lists[3, :-1]
    count, last, ahead = 0, len(table) - 1, 1 + 2048 // (32 + rows.width * rows.item_size)
    for first in range(0, len(sets), ahead):
        # Hashing some rows first lets their entries arrive meanwhile.
        block = range(first, min(first + ahead, len(sets)))
        for row in block:
            sets[row] = digest = _hash(rows, row * step)
            prefetch(table, 8 * (digest & last))
        for row in block:
            digest = int(np.int64(sets[row]))
            slot = digest & last
            while table[slot, 1] and table[slot, 0] != digest:
                slot = (slot + 1) & last
            number = int(np.int64(table[slot, 1])) - 1
            # Hashes only propose copies.
            if number < 0 or differ(rows, row * step, firsts[np.uint64(number)] * step):
                number, firsts[count], starts[count] = count, row, 0
                count += 1
                table[slot, 0], table[slot, 1] = digest, count
            sets[row] = number
            starts[np.uint64(number)] += 1
    for number in range(1, count):
        starts[number] += starts[number - 1]
    starts[count] = len(sets)
    for row in range(len(sets) - 1, -1, -1):
        own = np.uint32(sets[row])
        starts[own] -= 1
        members[np.uint32(starts[own])] = row
    return count


@inline
def _hash(rows: Matrix, row: int) -> int:
    """Return 31 bits that depend on every value of a row and on its place, but not on the sign of a zero."""
    size, bits = rows.width * rows.item_size, 0
    own, keys, whole = rows.data[row * size :], load_short(_KEYS, 0), size & -_LONG_STEP
    if whole:
        sums = keys
        for byte in range(0, whole, _LONG_STEP):
            prefetch(own, byte + 4096)
            prefetch(own, byte + 4160)
            sums, keys = (
                sums + _mixed(load(own, np.int32, byte >> 2, LANES), keys),
                keys + load_short(_KEYS, 0),
            )
        # The rest of the row takes the first keys again.
        bits = total(sums) * _ODD
    for byte in range(whole, size, LANES):
        prefetch(own, byte + 4096)
        few_keys = read_as(load(_KEYS, np.uint8, byte - whole, LANES), np.int64)
        bits += total(_mixed(read_as(load(own, np.uint8, byte, size - byte), np.int32), few_keys))
    return int(((bits ^ (bits >> 32)) * _ODD >> 33) & 0x7FFFFFFF)


@inline
def _mixed(words: Any, keys: Any) -> Any:
    # A negative zero of either size has one word that is not zero, and that is the least int32.
    zeros = words - words
    keyed = read_as(where_less(words, zeros + (1 - 2**31), zeros, words), np.int64) + keys
    return keyed + (keyed & 0xFFFFFFFF) * ((keyed >> 32) & 0xFFFFFFFF)


@inline
def differ(rows: Matrix, row: int, other: int) -> bool:
    """Tell whether two rows differ in any value. Equal rows nearly always have equal bytes, which is quicker to see."""
    size, gaps, few_gaps = rows.width * rows.item_size, splat(0, np.int32), splat(0, np.uint8)
    ours, theirs, whole = rows.data[row * size :], rows.data[other * size :], size & -_LONG_STEP
    for word in range(0, whole >> 2, LANES):
        gaps = gaps | (load(ours, np.int32, word, LANES) - load(theirs, np.int32, word, LANES))
    for byte in range(whole, size, LANES):
        few_gaps = few_gaps | (
            load(ours, np.uint8, byte, size - byte) - load(theirs, np.uint8, byte, size - byte)
        )
    in_bytes = lanes_above(nonzero(gaps), 0) | lanes_above(nonzero(few_gaps), 0)
    return bool(in_bytes and pair_sum(np.int64(COUNT_NORM), rows, row, rows, other))


@Steady
def _list_copies(
    distances: np.ndarray,
    sets: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    best: np.ndarray,
    best_rows: np.ndarray,
    scratch: np.ndarray,
) -> None:
    k, (heap, cursors) = best.shape[1], (scratch[0], scratch[1])
    for query in range(len(sets)):
        near, own, rows = distances[query], sets[query], best_rows[query]
        filled = place = 0
        while filled < k and place < len(own) and own[place] != NO_ROW:
            tied, before = 1, filled
            while (
                place + tied < len(own) and near[place + tied] == near[place] and own[place + tied] != NO_ROW
            ):
                tied += 1
            if tied == 1:
                copies = members[starts[own[place]] : starts[own[place] + 1]][: k - filled]
                for copy in range(len(copies)):
                    rows[np.uint64(filled + copy)] = copies[copy]
                filled += len(copies)
            else:
                filled += _interleave(
                    own[place : place + tied], starts, members, heap, cursors, rows[filled:]
                )
            best[query, before:filled] = near[place]
            place += tied
        clear(best[query, filled:], rows[filled:])


@inline
def _interleave(
    sets: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    heap: np.ndarray,
    cursors: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill ``rows`` with the lowest members of equally near sets, and return how many there was room for."""
    # A key is a set's next row above its place. Sets come in the order of their first rows, which is a heap.
    size, filled = len(sets), 0
    for place in range(size):
        cursors[place] = starts[sets[place]]
        heap[place] = np.int64(members[cursors[place]]) << 32 | place
    while size and filled < len(rows):
        rows[filled], place = heap[0] >> 32, heap[0] & 0xFFFFFFFF
        filled, cursors[place] = filled + 1, cursors[place] + 1
        if cursors[place] < starts[sets[place] + 1]:
            key = np.int64(members[cursors[place]]) << 32 | place
        else:
            size, key = size - 1, heap[size - 1]
        hole, child = 0, 1
        while child < size:
            child += child + 1 < size and heap[child + 1] < heap[child]
            if key < heap[child]:
                break
            heap[hole], hole, child = heap[child], child, 2 * child + 1
        heap[hole] = key
    return filled
