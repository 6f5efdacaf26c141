"""The deciding distance of ``knn_xp.metrics``, operation for operation, for one pair of rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.vectors import absolute, cast, larger_size, largest_size, load, nonzero, splat, total
from knn_xp.metrics import LANES, NAMES, SAFE_SUMS, Metric

_EUCLIDEAN, _COSINE, _HAMMING = (NAMES.index(name) for name in ("euclidean", "cosine", "hamming"))
_LEAST_SAFE, _MOST_SAFE = SAFE_SUMS
# Norms, as the orders 0 (a count of differences), 1 and 2, and this for the maximum.
MAX_NORM = 3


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


def as_matrix(rows: np.ndarray) -> Matrix:
    rows = np.ascontiguousarray(rows, held_dtype(rows.dtype))
    data = np.frombuffer(rows, np.uint8)
    # Numba would compile again for writeable arrays.
    data.setflags(write=False)
    return Matrix(data, rows.itemsize, rows.shape[1])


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
def accumulate(norm: int, lanes: Any, gaps: Any) -> Any:
    if norm == 2:
        return lanes + gaps * gaps
    if norm == 1:
        return lanes + absolute(gaps)
    if norm == 0:
        return lanes + nonzero(gaps)
    return larger_size(lanes, absolute(gaps))


@inline
def combine(norm: int, lanes: Any) -> Any:
    """Finish `accumulate`. The Euclidean norm is left squared."""
    return largest_size(lanes) if norm == MAX_NORM else total(lanes)


@inline
def distance(measure: Measure, left: Matrix, i: int, right: Matrix, j: int) -> float:
    """Return the deciding distance. Except for Hamming, it is not finite if either row is not."""
    width, norm = left.width, measure.norm
    if measure.metric == _COSINE:
        return _cosine(left, i, right, j)  # type: ignore[no-any-return]
    # Sums over bytes are exact in any order, and at this width they fit int32.
    in_bytes = left.item_size + right.item_size == 2 and width <= 32768
    if in_bytes:
        counts = splat(0, np.int32)
        for column in range(0, width, LANES):
            ours = cast(load(left.data, np.uint8, i * width + column, width - column), np.int32)
            theirs = cast(load(right.data, np.uint8, j * width + column, width - column), np.int32)
            counts = accumulate(norm, counts, ours - theirs)
        result = float(combine(norm, counts))
    else:
        lanes = splat(0, np.float64)
        for column in range(0, width, LANES):
            lanes = accumulate(norm, lanes, values(left, i, column) - values(right, j, column))
        result = combine(norm, lanes)
    if measure.metric == _EUCLIDEAN:
        safe = _LEAST_SAFE <= result <= _MOST_SAFE or max(left.item_size, right.item_size) < 8 and result == 0
        return math.sqrt(result) if safe else _scaled_euclidean(left, i, right, j)
    return result / width if measure.metric == _HAMMING else result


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


@helper
def _cosine(left: Matrix, i: int, right: Matrix, j: int) -> float:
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
    squares = left_squares * right_squares
    if not squares > 0:
        return 1.0 if squares == 0 else math.nan
    size = math.sqrt(min(product * product / squares, 1.0))
    return 1 + size if product < 0 else 1 - size
