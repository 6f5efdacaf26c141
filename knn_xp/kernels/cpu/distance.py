"""The deciding distance of ``knn_xp.metrics``, operation for operation, from one row to many."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.stacks import STACK, for_each_row, load_8, load_16, row_totals, stack_at, zeros_8
from knn_xp.kernels.cpu.vectors import (
    absolute,
    cast,
    lanes_above,
    larger_size,
    largest_size,
    load,
    lowest_bit,
    nonzero,
    paired_products,
    prefetch,
    root,
    splat,
    splat_short,
    store_first,
    total,
)
from knn_xp.metrics import LANES, NAMES, SAFE_SUMS, Metric

EUCLIDEAN, COSINE, HAMMING = (NAMES.index(name) for name in ("euclidean", "cosine", "hamming"))
_LEAST_SAFE, _MOST_SAFE = SAFE_SUMS
_LARGEST_UNSAFE = math.nextafter(_LEAST_SAFE, 0)
# Norms are the orders 1 and 2, and these for a count of differences and for the maximum.
COUNT_NORM, MAX_NORM = 0, 3
_FETCHED_AHEAD = 6
# A stack of bytes pays up to this many columns for each row in it.
_STACKED_BYTES = 32
CACHED_BYTES = 1 << 20
# This many squares of bytes fit int32.
MOST_BYTE_COLUMNS = 32768
_HELD = frozenset(map(np.dtype, (np.uint8, np.float32, np.float64)))


class Measure(NamedTuple):
    """A metric as kernels take it: its place in ``NAMES``, and its norm."""

    metric: int
    norm: int


def measure_of(metric: Metric) -> Measure:
    return Measure(NAMES.index(metric.name), int(min(metric.p, MAX_NORM)))


class Matrix(NamedTuple):
    """Contiguous rows of uint8, float32 or float64, as raw bytes, so that one kernel serves all three."""

    data: np.ndarray
    item_size: int
    width: int


def held_dtype(dtype: np.dtype) -> np.dtype:
    """Return the narrowest dtype that kernels read and that holds every value of ``dtype`` as float64 would."""
    if dtype.itemsize == 1 and dtype.kind in "ub":
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


def copied_bytes(rows: np.ndarray) -> int:
    """Return the memory that `as_matrix` takes for each row."""
    dtype = held_dtype(rows.dtype)
    return 0 if rows.flags.c_contiguous and rows.dtype == dtype else rows.shape[1] * dtype.itemsize


def as_held(rows: np.ndarray) -> np.ndarray:
    """Return contiguous rows in a dtype that kernels read."""
    if rows.dtype in _HELD and rows.flags.c_contiguous:
        return rows
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(rows, held_dtype(rows.dtype))


def as_matrix(rows: np.ndarray) -> Matrix:
    rows = as_held(rows)
    # Numba would compile again for writeable arrays.
    data = np.frombuffer(rows.data.toreadonly(), np.uint8)
    return Matrix(data, rows.itemsize, rows.shape[1])


@inline
def cached_rows(rows: Matrix) -> int:
    """Return how many rows stay in the cache while others pass over them."""
    return 1 + (1 << 17) // (rows.width * rows.item_size)


@inline
def values(rows: Matrix, row: int, column: int) -> Any:
    """Return up to 32 values of a row as float64, padded with zeros."""
    position, count = row * rows.width + column, rows.width - column
    if rows.item_size == 4:
        return cast(load(rows.data, np.float32, position, count), np.float64)
    if rows.item_size == 8:
        return load(rows.data, np.float64, position, count)
    return cast(load(rows.data, np.uint8, position, count), np.float64)


@inline
def fetch_ahead(rows: Matrix, row: int, column: int, ahead: int = 4096) -> None:
    """Ask for the values that a pass over the rows will soon need. Busy loops outrun the processor's own guess."""
    start = (row * rows.width + column) * rows.item_size + ahead
    prefetch(rows.data, start)
    prefetch(rows.data, start + 64)
    if rows.item_size == 8:
        prefetch(rows.data, start + 128)
        prefetch(rows.data, start + 192)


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
    if _in_bytes(left, right):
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
def _in_bytes(left: Matrix, right: Matrix) -> bool:
    # Sums over bytes are exact in any order.
    return left.item_size + right.item_size == 2 and left.width <= MOST_BYTE_COLUMNS


@inline
def _in_fours(
    norm: int, left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> int:
    """Do `pair_sum` for four rows at a time, which share the work on row ``i``. Return how many were done."""
    count, from_afar = len(sums) & -4, len(right.data) > CACHED_BYTES
    following = _four_rows(listed, first, 0)
    for place in range(0, count, 4):
        rows, following = following, _four_rows(listed, first, place + 4)
        one = two = three = four = splat(0, np.float64)
        for column in range(0, left.width, LANES):
            if from_afar:
                for row in following:
                    fetch_ahead(right, row, column, 0)
            ours = values(left, i, column)
            one = accumulate(norm, one, ours - values(right, rows[0], column))
            two = accumulate(norm, two, ours - values(right, rows[1], column))
            three = accumulate(norm, three, ours - values(right, rows[2], column))
            four = accumulate(norm, four, ours - values(right, rows[3], column))
        sums[place], sums[place + 1] = combine(norm, one), combine(norm, two)
        sums[place + 2], sums[place + 3] = combine(norm, three), combine(norm, four)
    return count


@inline
def _four_rows(listed: np.ndarray, first: int, place: int) -> tuple[Any, ...]:
    if not len(listed):
        return first + place, first + place + 1, first + place + 2, first + place + 3
    at = min(place, len(listed) - 4)
    return np.int64(listed[at]), np.int64(listed[at + 1]), np.int64(listed[at + 2]), np.int64(listed[at + 3])


@inline
def _row_at(rows: Matrix, listed: np.ndarray, first: int, place: int) -> int:
    """Return the row to measure next. Listed rows are scattered, so a later one is fetched meanwhile."""
    if not len(listed):
        if 64 < rows.width * rows.item_size <= 1024:
            _fetch(rows, first + place + 2 * _FETCHED_AHEAD)
        return first + place
    _fetch(rows, listed[min(place + _FETCHED_AHEAD, len(listed) - 1)])
    return listed[place]


@inline
def _fetch(rows: Matrix, row: int) -> None:
    size = rows.width * rows.item_size
    for byte in range(0, min(size, 1024), 64):
        prefetch(rows.data, row * size + byte)


@inline
def _next_stack(rows: Matrix, listed: np.ndarray, first: int, place: int, count: int) -> tuple[int, ...]:
    """Do `_row_at` for a stack."""
    if len(rows.data) > CACHED_BYTES:
        size = rows.width * rows.item_size
        for ahead in range(place + STACK, min(len(listed), place + 2 * STACK)):
            _fetch(rows, listed[ahead])
        for byte in range(0, 0 if len(listed) else STACK * size, 64):
            prefetch(rows.data, (first + place) * size + byte + 4096)
    return stack_at(listed, first, place, count, rows.width)


@inline
def _short_squares(
    size: int, left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> None:
    """Do a Euclidean `pair_sum` for rows of up to 32 columns, in a loop where their item ``size`` is a constant.

    Lanes are joined as in `total`, except for those past the width, which would only add zeros.
    """
    rows, count, own = Matrix(right.data, size, right.width), len(sums), (i * left.width,)
    one = two = three = four = _eight_values(left, own, np.int64(0))
    if rows.width > 8:
        two = _eight_values(left, own, np.int64(8))
    if rows.width > 16:
        three, four = _eight_values(left, own, np.int64(16)), _eight_values(left, own, np.int64(24))
    for place in range(0, count, STACK):
        starts = _next_stack(rows, listed, first, place, count)
        lanes = _eight_squares(one, rows, starts, np.int64(0))
        if rows.width > 16:
            lanes = lanes + _eight_squares(three, rows, starts, np.int64(16))
        if rows.width > 8:
            upper = _eight_squares(two, rows, starts, np.int64(8))
            if rows.width > 24:
                upper = upper + _eight_squares(four, rows, starts, np.int64(24))
            lanes = lanes + upper
        store_first(sums, place, row_totals(lanes), count - place)


@inline
def _eight_squares(ours: Any, rows: Matrix, starts: tuple[int, ...], column: int) -> Any:
    gaps = for_each_row(ours) - _eight_values(rows, starts, column)
    return gaps * gaps


@inline
def _eight_values(rows: Matrix, starts: tuple[int, ...], column: int) -> Any:
    if rows.item_size == 4:
        return cast(load_8(rows.data, np.float32, starts, rows.width, column), np.float64)
    if rows.item_size == 8:
        return load_8(rows.data, np.float64, starts, rows.width, column)
    return cast(load_8(rows.data, np.uint8, starts, rows.width, column), np.float64)


@inline
def _byte_squares(
    left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, sums: np.ndarray
) -> None:
    width, count = left.width, len(sums)
    for place in range(0, count, STACK):
        starts, squares = _next_stack(right, listed, first, place, count), zeros_8(np.int32)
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
    count, norm = len(distances), measure.norm
    for place in range(min(len(listed), _FETCHED_AHEAD) if len(right.data) > CACHED_BYTES else 0):
        _fetch(right, listed[place])
    if measure.metric == COSINE:
        for place in range(count):
            distances[place] = _cosine(left, i, right, _row_at(right, listed, first, place))
        return
    job = left, i, right, listed, first, distances
    if count == 1 and measure.metric == EUCLIDEAN:
        # A lone row is quicker without the vectors, whose writes and reads would wait for each other.
        row = listed[0] if len(listed) else first
        squares = pair_sum(np.int64(2), left, i, right, np.int64(row))
        safe = _LEAST_SAFE <= squares <= _MOST_SAFE or max(left.item_size, right.item_size) < 8
        distances[0] = math.sqrt(squares) if safe else _scaled_euclidean(left, i, right, np.int64(row))
        return
    if norm == 2 and _in_bytes(left, right) and left.width <= _STACKED_BYTES * min(count, STACK):
        _byte_squares(*job)
    elif norm == 2 and left.width <= LANES and right.item_size == 4:
        _short_squares(np.int64(4), *job)
    elif norm == 2 and left.width <= LANES and right.item_size == 8:
        _short_squares(np.int64(8), *job)
    else:
        for place in range(0 if _in_bytes(left, right) or count < 4 else _in_fours(norm, *job), count):
            distances[place] = pair_sum(norm, left, i, right, _row_at(right, listed, first, place))
    if measure.metric != EUCLIDEAN:
        finish_sums(measure, left.width, distances)
        return
    for start in range(0, count, 8):
        sums = load_8(distances, np.float64, (np.int64(0),), count, start)
        store_first(distances, start, root(sums), count - start)
        # Below float64, only equal rows have a sum outside the safe range, and rescaling leaves them at 0.
        if max(left.item_size, right.item_size) == 8:
            safe = lanes_above(sums, _LARGEST_UNSAFE) & ~lanes_above(sums, _MOST_SAFE)
            unsafe = ~safe & ((1 << min(8, count - start)) - 1)
            while unsafe:
                place, unsafe = start + lowest_bit(unsafe), unsafe & (unsafe - 1)
                distances[place] = _scaled_euclidean(
                    left, i, right, listed[place] if len(listed) else first + place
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


@helper
def _scaled_euclidean(left: Matrix, i: int, right: Matrix, j: int) -> float:
    lanes = splat(0, np.float64)
    for column in range(0, left.width, LANES):
        lanes = larger_size(lanes, absolute(values(left, i, column) - values(right, j, column)))
    largest: float = largest_size(lanes)
    if not 0 < largest < math.inf:
        return largest
    lanes = splat(0, np.float64)
    for column in range(0, left.width, LANES):
        gaps = (values(left, i, column) - values(right, j, column)) / largest
        lanes = lanes + gaps * gaps
    return largest * math.sqrt(total(lanes))


@helper
def _divisor(rows: Matrix, row: int, squares: float) -> float:
    """Return what brings a row with this sum of squares into the safe range."""
    if _LEAST_SAFE <= squares <= _MOST_SAFE:
        return 1.0
    lanes = splat(0, np.float64)
    for column in range(0, rows.width, LANES):
        lanes = larger_size(lanes, absolute(values(rows, row, column)))
    largest: float = largest_size(lanes)
    return largest if largest > 0 else 1.0


@inline
def _byte_products(left: Matrix, i: int, right: Matrix, j: int) -> tuple[float, float, float]:
    """Return the dot product of two rows of bytes, and each one's with itself."""
    products = left_squares = right_squares = splat_short(0, np.int32)
    for column in range(0, left.width, LANES):
        ours = cast(load(left.data, np.uint8, i * left.width + column, left.width - column), np.int16)
        theirs = cast(load(right.data, np.uint8, j * left.width + column, left.width - column), np.int16)
        products = products + paired_products(ours, theirs)
        left_squares = left_squares + paired_products(ours, ours)
        right_squares = right_squares + paired_products(theirs, theirs)
    return float(total(products)), float(total(left_squares)), float(total(right_squares))


@inline
def _products(left: Matrix, i: int, right: Matrix, j: int) -> tuple[float, float, float]:
    """Do `_byte_products` for any rows, each scaled into the safe range if it is outside."""
    left_divisor = right_divisor = 1.0
    for attempt in range(2):
        product_lanes = left_lanes = right_lanes = splat(0, np.float64)
        for column in range(0, left.width, LANES):
            ours, theirs = values(left, i, column), values(right, j, column)
            if attempt:
                ours, theirs = ours / left_divisor, theirs / right_divisor
            product_lanes = product_lanes + ours * theirs
            left_lanes, right_lanes = left_lanes + ours * ours, right_lanes + theirs * theirs
        product, left_squares, right_squares = total(product_lanes), total(left_lanes), total(right_lanes)
        if min(left_squares, right_squares) >= _LEAST_SAFE and max(left_squares, right_squares) <= _MOST_SAFE:
            break
        left_divisor, right_divisor = _divisor(left, i, left_squares), _divisor(right, j, right_squares)
    return product, left_squares, right_squares


@inline
def _cosine(left: Matrix, i: int, right: Matrix, j: int) -> float:
    pair = left, i, right, j
    product, left_squares, right_squares = (
        _byte_products(*pair) if _in_bytes(left, right) else _products(*pair)
    )
    squares = left_squares * right_squares
    if not squares > 0:
        return 1.0 if squares == 0 else math.nan
    size = math.sqrt(min(product * product / squares, 1.0))
    return 1 + size if product < 0 else 1 - size
