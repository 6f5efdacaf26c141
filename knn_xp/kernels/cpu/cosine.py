"""The deciding cosine distance of ``knn_xp.metrics``, operation for operation, from one row to many."""

from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import (
    CACHED_BYTES,
    Matrix,
    fetch_ahead,
    first_values,
    in_bytes,
    next_stack,
    row_at,
    sized,
    values,
)
from knn_xp.kernels.cpu.ranges import is_safe, largest_value, unsafe_lanes
from knn_xp.kernels.cpu.short import PRODUCTS, SQUARES, short_row, short_sums
from knn_xp.kernels.cpu.stacks import STACK, one_for_each_row
from knn_xp.kernels.cpu.vectors import (
    add_products,
    cast,
    load,
    lowest_bit,
    minimum,
    paired_products,
    root,
    splat,
    splat_short,
    store_first,
    total,
    where_less,
    with_lane,
)
from knn_xp.metrics import LANES


@helper
def measure_cosines(
    left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, distances: np.ndarray
) -> None:
    """Do `knn_xp.kernels.cpu.distance.measure_rows` for cosine."""
    count, own, ours = len(distances), _squared_length(left, i), short_row(left, i)
    ahead = 2 * (len(right.data) > CACHED_BYTES)
    products = squares = one_for_each_row(0, np.float64)
    plain = is_safe(own) or not _needs_scaling(left, i)
    for place in range(0, count, STACK):
        members = min(STACK, count - place)
        if left.width <= LANES and members > 1:
            starts = next_stack(right, listed, first, place, count)
            products = short_sums(np.int64(PRODUCTS), ours, right, starts)
            squares = short_sums(np.int64(SQUARES), ours, right, starts)
        else:
            for lane in range(members):
                row, later = row_at(right, listed, first, place + lane), min(place + lane + ahead, count - 1)
                product, square = _sums(left, i, right, row, listed[later] if len(listed) else first + later)
                products, squares = with_lane(products, lane, product), with_lane(squares, lane, square)
        unsafe = (unsafe_lanes(squares) if plain else -1) & ((1 << members) - 1)
        both = squares * own
        while unsafe:
            lane, unsafe = lowest_bit(unsafe), unsafe & (unsafe - 1)
            row = listed[place + lane] if len(listed) else first + place + lane
            if not plain or _needs_scaling(right, row):
                product, square = _scaled_sums(left, i, right, row)
                products, both = with_lane(products, lane, product), with_lane(both, lane, square)
        store_first(distances, place, _finished(products, both), members)


@inline
def _needs_scaling(rows: Matrix, row: int) -> bool:
    """Tell whether scaling could mend a squared length that is not safe. Below float64, it is 0 or not finite."""
    return rows.item_size == 8 and largest_value(rows, row) != 0


@inline
def _finished(products: Any, squares: Any) -> Any:
    """Return distances, given the products of both rows' squared lengths. A NaN stays one."""
    zeros, ones = one_for_each_row(0, np.float64), one_for_each_row(1, np.float64)
    ratios = products * products / where_less(zeros, squares, squares, squares + ones)
    sizes = root(minimum(ones, ratios))
    return where_less(products, zeros, ones + sizes, ones - sizes)


@helper
def _squared_length(rows: Matrix, row: int) -> float:
    return _sums(rows, row, rows, row, row)[1]


@inline
def _sums(left: Matrix, i: int, right: Matrix, j: int, later: int) -> tuple[float, float]:
    """Return the dot product of two rows, and the second one's with itself. A ``later`` row is fetched meanwhile."""
    width = left.width
    if in_bytes(left, right):
        products = squares = splat_short(0, np.int32)
        for column in range(0, width, LANES):
            ours = cast(load(left.data, np.uint8, i * width + column, width - column), np.int16)
            theirs = cast(load(right.data, np.uint8, j * width + column, width - column), np.int16)
            products, squares = (
                products + paired_products(ours, theirs),
                squares + paired_products(theirs, theirs),
            )
        return float(total(products)), float(total(squares))
    dots = lengths = splat(0, np.float64)
    whole = width & -LANES if left.item_size == right.item_size == 4 else 0
    for column in range(0, whole, LANES):
        if later != j:
            fetch_ahead(sized(right, 4), later, column, 0)
        # Products of float32 values are exact in float64, so fusing them with the sums changes no bit.
        ours = first_values(sized(left, 4), i, column, np.int64(LANES))
        theirs = first_values(sized(right, 4), j, column, np.int64(LANES))
        dots, lengths = add_products(dots, ours, theirs), add_products(lengths, theirs, theirs)
    for column in range(whole, width, LANES):
        if later != j:
            fetch_ahead(right, later, column, 0)
        ours, theirs = values(left, i, column), values(right, j, column)
        dots, lengths = dots + ours * theirs, lengths + theirs * theirs
    return total(dots), total(lengths)


@helper
def _scaled_sums(left: Matrix, i: int, right: Matrix, j: int) -> tuple[float, float]:
    """Return two rows' dot product and the product of their squared lengths, with each scaled into the safe range."""
    left_divisor, right_divisor = _divisor(left, i), _divisor(right, j)
    products = left_squares = right_squares = splat(0, np.float64)
    for column in range(0, left.width, LANES):
        ours, theirs = values(left, i, column) / left_divisor, values(right, j, column) / right_divisor
        products = products + ours * theirs
        left_squares, right_squares = left_squares + ours * ours, right_squares + theirs * theirs
    return total(products), total(left_squares) * total(right_squares)


@inline
def _divisor(rows: Matrix, row: int) -> float:
    largest = 0.0 if is_safe(_squared_length(rows, row)) else largest_value(rows, row)
    return largest if largest > 0 else 1.0
