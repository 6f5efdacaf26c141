"""Distances between float32 rows in float32: norms from differences, and cosines from products."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.distance import COSINE, EUCLIDEAN, HAMMING, MAX_NORM, MINKOWSKI, Measure, accumulate
from knn_xp.kernels.cpu.formats import summation
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import CACHED_BYTES, Matrix
from knn_xp.kernels.cpu.stacks import (
    STACK,
    for_each_row,
    load_16,
    one_for_each_row,
    row_sizes,
    row_totals,
    stack_at,
    zeros_16,
)
from knn_xp.kernels.cpu.vectors import add_products, cast, maximum, prefetch, root, store_first, where_less
from knn_xp.search.embedding import MOST_COLUMNS


@inline
def can_estimate(measure: Measure, queries: Matrix, rows: Matrix) -> bool:
    return (
        measure.metric not in (MINKOWSKI, HAMMING)
        and queries.item_size == rows.item_size == 4
        and rows.width <= MOST_COLUMNS
    )


@inline
def estimate_limit(measure: Measure, limit: float, width: int) -> float:
    """Return the highest estimate for a row no farther than one whose distance or estimate is ``limit``."""
    # An estimate is summed in 16 lanes. That of a norm also errs by underflow, and overflows past 2**63.
    if measure.metric == COSINE:
        return limit + 3 * summation(width // 16)
    return limit * (1 + 3 * summation(width // 16)) + 2.0**-48 if limit < 2.0**60 else math.inf


@helper
def estimate(
    measure: Measure,
    left: Matrix,
    i: int,
    right: Matrix,
    first: int,
    estimates: np.ndarray,
    following: np.ndarray,
) -> None:
    """Estimate from one float32 row to those from ``first`` on, with a quarter of the work of float64.

    Unless ``following`` is empty, it gets those from row ``i + 1``, for which the others are not read again.
    A cosine that float32 cannot hold is NaN.
    """
    euclidean = Measure(EUCLIDEAN, 2, 4)
    if measure.metric == COSINE:
        _cosines(left, i, right, first, estimates, following)
    elif measure.metric != EUCLIDEAN:
        _in_stacks(measure, left, i, right, first, estimates, following)
    elif len(following):
        _in_stacks(euclidean, left, i, right, first, estimates, following)
    else:
        _in_stacks(euclidean, left, i, right, first, estimates, following[:0])


@inline
def _in_stacks(
    measure: Measure,
    left: Matrix,
    i: int,
    right: Matrix,
    first: int,
    estimates: np.ndarray,
    following: np.ndarray,
) -> None:
    norm, width, count, unlisted = measure.norm, left.width, len(estimates), estimates[:0].view(np.int32)
    for place in range(0, count, STACK):
        starts = stack_at(unlisted, first, place, count, width)
        lanes = next_lanes = zeros_16(np.float32)
        for column in range(0, width, 16):
            theirs = _next_columns(right, starts, column)
            lanes = accumulate(norm, lanes, _repeated(left, i, column) - theirs)
            if len(following):
                next_lanes = accumulate(norm, next_lanes, _repeated(left, i + 1, column) - theirs)
        store_first(estimates, place, _finished(measure, lanes), count - place)
        if len(following):
            store_first(following, place, _finished(measure, next_lanes), count - place)


@inline
def _cosines(
    left: Matrix, i: int, right: Matrix, first: int, estimates: np.ndarray, following: np.ndarray
) -> None:
    width, count, unlisted = left.width, len(estimates), estimates[:0].view(np.int32)
    own, next_own = _inverse_of_length(left, i), _inverse_of_length(left, i + (len(following) > 0))
    for place in range(0, count, STACK):
        starts = stack_at(unlisted, first, place, count, width)
        squares = products = next_products = zeros_16(np.float32)
        for column in range(0, width, 16):
            theirs = _next_columns(right, starts, column)
            squares = add_products(squares, theirs, theirs)
            products = add_products(products, _repeated(left, i, column), theirs)
            if len(following):
                next_products = add_products(next_products, _repeated(left, i + 1, column), theirs)
        inverses = _inverse_lengths(row_totals(squares))
        store_first(estimates, place, _cosine(row_totals(products), inverses, own), count - place)
        if len(following):
            store_first(
                following, place, _cosine(row_totals(next_products), inverses, next_own), count - place
            )


@inline
def _inverse_of_length(rows: Matrix, row: int) -> Any:
    squares = zeros_16(np.float32)
    for column in range(0, rows.width, 16):
        squares = add_products(squares, _repeated(rows, row, column), _repeated(rows, row, column))
    return _inverse_lengths(row_totals(squares))


@inline
def _inverse_lengths(squares: Any) -> Any:
    """Return NaN where underflow or overflow could spoil a product."""
    low, high = one_for_each_row(2.0**-60, np.float32), one_for_each_row(2.0**120, np.float32)
    inverses, unknown = (
        one_for_each_row(1, np.float32) / root(squares),
        one_for_each_row(math.nan, np.float32),
    )
    return where_less(low, squares, where_less(squares, high, inverses, unknown), unknown)


@inline
def _cosine(products: Any, inverses: Any, own: Any) -> Any:
    distances = one_for_each_row(1, np.float32) - products * inverses * own
    return cast(maximum(one_for_each_row(0, np.float32), distances), np.float64)


@inline
def _next_columns(rows: Matrix, starts: tuple[int, ...], column: int) -> Any:
    if len(rows.data) > CACHED_BYTES:
        # Rows are read side by side, which the processor cannot foresee.
        for line in range(0, min(16, rows.width - column) * STACK * 4, 64):
            prefetch(rows.data, 4 * (starts[0] + STACK * (rows.width + column)) + line + 2048)
    return load_16(rows.data, np.float32, starts, rows.width, column)


@inline
def _repeated(rows: Matrix, row: int, column: int) -> Any:
    return for_each_row(load_16(rows.data, np.float32, (row * rows.width,), rows.width, column))


@inline
def _finished(measure: Measure, lanes: Any) -> Any:
    sums = row_sizes(lanes) if measure.norm == MAX_NORM else row_totals(lanes)
    return cast(root(sums) if measure.metric == EUCLIDEAN else sums, np.float64)
