"""The deciding distance of ``knn_xp.metrics``, operation for operation, from one row to many."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.cosine import measure_cosines
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import (
    CACHED_BYTES,
    Matrix,
    fetch_ahead,
    fetch_first,
    first_values,
    in_bytes,
    next_stack,
    row_at,
    sized,
    values,
)
from knn_xp.kernels.cpu.powers import measure_powers, rescaled
from knn_xp.kernels.cpu.ranges import is_safe, unsafe_lanes
from knn_xp.kernels.cpu.short import short_row, short_sums
from knn_xp.kernels.cpu.stacks import STACK, for_each_row, load_8, load_16, row_totals, zeros_8
from knn_xp.kernels.cpu.vectors import (
    absolute,
    cast,
    larger_size,
    largest_size,
    load,
    lowest_bit,
    nonzero,
    paired_products,
    root,
    splat,
    splat_short,
    store_first,
    total,
)
from knn_xp.metrics import LANES, NAMES, Metric

EUCLIDEAN, MINKOWSKI, COSINE, HAMMING = map(NAMES.index, ("euclidean", "minkowski", "cosine", "hamming"))
# Norms are the orders 1 and 2, and these for a count of differences and for the maximum.
COUNT_NORM, MAX_NORM = 0, 3
# A stack of bytes pays up to this many columns for each row in it.
_STACKED_BYTES = 32
# The processor foresees the rest of a row once it has been asked for this many columns, but too late if the rows
# are beyond every cache.
_FETCHED_COLUMNS, _FAR_BYTES, _CLOSE_ROWS = 256, 1 << 24, 128


class Measure(NamedTuple):
    """A metric as kernels take it: its place in ``NAMES``, its norm, and twice its order if that is finite."""

    metric: int
    norm: int
    halves: int


class _Four(NamedTuple):
    """Rows that are measured together, and those ``following``, which are fetched in step if it ``streams``."""

    rows: tuple[int, ...]
    following: tuple[int, ...]
    streams: bool


def measure_of(metric: Metric) -> Measure:
    halves = int(2 * metric.p) if metric.p < math.inf else 0
    return Measure(NAMES.index(metric.name), int(min(metric.norm, MAX_NORM)), halves)


@inline
def accumulate(norm: int, lanes: Any, gaps: Any) -> Any:
    if norm == 2:
        return lanes + gaps * gaps
    if norm == 1:
        return lanes + absolute(gaps)
    if norm == COUNT_NORM:
        return lanes + nonzero(gaps)
    return larger_size(lanes, absolute(gaps))


@inline
def combine(norm: int, lanes: Any) -> Any:
    """Finish `accumulate`. The Euclidean norm is left squared."""
    return largest_size(lanes) if norm == MAX_NORM else total(lanes)


@inline
def pair_sum(norm: int, left: Matrix, i: int, right: Matrix, j: int) -> float:
    """Return the norm of the difference of two rows, or its square if that is Euclidean."""
    width = left.width
    if in_bytes(left, right):
        counts, squares = splat(0, np.int32), splat_short(0, np.int32)
        for column in range(0, width, LANES):
            ours = load(left.data, np.uint8, i * width + column, width - column)
            theirs = load(right.data, np.uint8, j * width + column, width - column)
            if norm == 2:
                gaps = cast(ours, np.int16) - cast(theirs, np.int16)
                squares = squares + paired_products(gaps, gaps)
            else:
                counts = accumulate(norm, counts, cast(ours, np.int32) - cast(theirs, np.int32))
        return float(total(squares) if norm == 2 else combine(norm, counts))
    lanes = splat(0, np.float64)
    for column in range(0, width, LANES):
        lanes = accumulate(norm, lanes, values(left, i, column) - values(right, j, column))
    return combine(norm, lanes)


@inline
def _in_fours(
    norm: int, left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> int:
    """Do `pair_sum` for four rows at a time, which share the work on row ``i``. Return how many were done."""
    count, from_afar = len(sums) & -4, len(right.data) > CACHED_BYTES
    is_far, is_long = len(right.data) > _FAR_BYTES, left.width > _FETCHED_COLUMNS
    following = _four_rows(listed, first, np.int64(0))
    for place in range(0, count, 4):
        rows, following = following, _four_rows(listed, first, place + 4)
        zeros = splat(0, np.float64)
        lanes, column = (zeros, zeros, zeros, zeros), 0
        # Listed rows that lie close together are probably a tile that is in the cache.
        streams = is_far and (not len(listed) or (is_long and abs(following[0] - rows[0]) > _CLOSE_ROWS))
        for ahead in range(0, min(left.width, _FETCHED_COLUMNS) if from_afar and not streams else 0, LANES):
            for row in following:
                fetch_ahead(right, row, ahead, 0)
        four = _Four(rows, following, streams)
        if norm == 2 and left.item_size == right.item_size == 4:
            lanes, column = _whole_vectors(lanes, sized(left, 4), i, sized(right, 4), four)
        elif norm == 2 and left.item_size == right.item_size == 8:
            lanes, column = _whole_vectors(lanes, sized(left, 8), i, sized(right, 8), four)
        for rest in range(column, left.width, LANES):
            lanes = _four_more(norm, lanes, left, i, right, four, rest, left.width - rest)
        for member, own in enumerate(lanes):
            sums[place + member] = combine(norm, own)
    return count


@inline
def _whole_vectors(
    lanes: tuple[Any, ...], left: Matrix, i: int, right: Matrix, four: _Four
) -> tuple[tuple[Any, ...], int]:
    """Add squares in a loop that tests no dtype or row's end. Return the lanes, and the first column left."""
    for column in range(0, left.width & -LANES, LANES):
        lanes = _four_more(np.int64(2), lanes, left, i, right, four, column, np.int64(LANES))
    return lanes, left.width & -LANES


@inline
def _four_more(
    norm: int,
    lanes: tuple[Any, ...],
    left: Matrix,
    i: int,
    right: Matrix,
    four: _Four,
    column: int,
    count: int,
) -> tuple[Any, ...]:
    rows, following, streams = four
    if streams:
        for row in following:
            fetch_ahead(right, row, column, 0)
    ours = first_values(left, i, column, count)
    return (
        accumulate(norm, lanes[0], ours - first_values(right, rows[0], column, count)),
        accumulate(norm, lanes[1], ours - first_values(right, rows[1], column, count)),
        accumulate(norm, lanes[2], ours - first_values(right, rows[2], column, count)),
        accumulate(norm, lanes[3], ours - first_values(right, rows[3], column, count)),
    )


@inline
def _four_rows(listed: np.ndarray, first: int, place: int) -> tuple[Any, ...]:
    if not len(listed):
        return first + place, first + place + 1, first + place + 2, first + place + 3
    at = min(place, len(listed) - 4)
    return np.int64(listed[at]), np.int64(listed[at + 1]), np.int64(listed[at + 2]), np.int64(listed[at + 3])


@inline
def _short_sums(
    norm: int, left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> None:
    """Do `pair_sum` in the norm 1 or 2 for rows of up to 32 columns."""
    count, ours = len(sums), short_row(left, i)
    for place in range(0, count, STACK):
        starts = next_stack(right, listed, first, place, count)
        store_first(sums, place, short_sums(norm, ours, right, starts), count - place)


@inline
def _byte_squares(
    left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> None:
    width, count = left.width, len(sums)
    for place in range(0, count, STACK):
        starts, squares = next_stack(right, listed, first, place, count), zeros_8(np.int32)
        for column in range(0, width, 16):
            ours = for_each_row(cast(load_16(left.data, np.uint8, (i * width,), width, column), np.int16))
            gaps = ours - cast(load_16(right.data, np.uint8, starts, width, column), np.int16)
            squares = squares + paired_products(gaps, gaps)
        store_first(sums, place, cast(row_totals(squares), np.float64), count - place)


@helper
def measure_rows(
    measure: Measure,
    left: Matrix,
    i: int,
    right: Matrix,
    listed: np.ndarray,
    first: int,
    distances: np.ndarray,
) -> None:
    """Fill in the deciding distances from one row to the ``listed`` rows, or if none are to those from ``first`` on.

    Except for Hamming, a distance is not finite if either of its rows is not.
    """
    count, norm, halves = len(distances), measure.norm, measure.halves
    job = left, i, right, listed, first, distances
    fetch_first(right, listed)
    if measure.metric == COSINE:
        measure_cosines(*job)
        return
    if measure.metric == MINKOWSKI:
        measure_powers(halves, *job)
        return
    if count == 1 and measure.metric == EUCLIDEAN:
        # A lone row is quicker without the vectors, whose writes and reads would wait for each other.
        row = listed[0] if len(listed) else first
        squares = pair_sum(np.int64(2), left, i, right, np.int64(row))
        safe = is_safe(squares) or max(left.item_size, right.item_size) < 8
        distances[0] = math.sqrt(squares) if safe else rescaled(halves, left, i, right, np.int64(row))
        return
    if norm == 2 and in_bytes(left, right) and left.width <= _STACKED_BYTES * min(count, STACK):
        _byte_squares(*job)
    elif norm == 2 and left.width <= LANES and right.item_size == 4:
        _short_sums(np.int64(2), left, i, sized(right, 4), listed, first, distances)
    elif norm == 2 and left.width <= LANES and right.item_size == 8:
        _short_sums(np.int64(2), left, i, sized(right, 8), listed, first, distances)
    elif norm == 1 and left.width <= LANES // (1 + in_bytes(left, right)) and count > 2:
        _short_sums(np.int64(1), *job)
    else:
        for place in range(0 if in_bytes(left, right) or count < 4 else _in_fours(norm, *job), count):
            distances[place] = pair_sum(norm, left, i, right, row_at(right, listed, first, place))
    if measure.metric != EUCLIDEAN:
        finish_sums(measure, left.width, distances)
        return
    for start in range(0, count, 8):
        sums = load_8(distances, np.float64, (np.int64(0),), count, start)
        store_first(distances, start, root(sums), count - start)
        # Below float64, only equal rows have a sum outside the safe range, and rescaling leaves them at 0.
        if max(left.item_size, right.item_size) == 8:
            unsafe = unsafe_lanes(sums) & ((1 << min(8, count - start)) - 1)
            while unsafe:
                place, unsafe = start + lowest_bit(unsafe), unsafe & (unsafe - 1)
                distances[place] = rescaled(
                    halves, left, i, right, listed[place] if len(listed) else first + place
                )


@inline
def finish_sums(measure: Measure, width: int, sums: np.ndarray) -> None:
    """Turn what `pair_sum` returns into deciding distances, if it is in the safe range."""
    if measure.metric == HAMMING:
        for place in range(len(sums)):
            sums[place] /= width
    elif measure.metric == EUCLIDEAN:
        for place in range(len(sums)):
            sums[place] = math.sqrt(sums[place])
