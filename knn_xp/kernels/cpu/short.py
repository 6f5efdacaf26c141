"""Sums in the order of `knn_xp.metrics.ordered_sum` for rows of up to 32 columns, a stack of rows at a time."""

from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.matrix import Matrix, eight_values
from knn_xp.kernels.cpu.stacks import for_each_row, row_totals
from knn_xp.kernels.cpu.vectors import absolute

# What is summed: the terms of the norms 1 and 2, products, or the squares of the stack's own values.
SIZES, SQUARED_GAPS, PRODUCTS, SQUARES = range(1, 5)


@inline
def short_row(rows: Matrix, row: int) -> tuple[Any, ...]:
    """Return a row as `short_sums` takes it."""
    own = (row * rows.width,)
    one = two = three = four = eight_values(rows, own, np.int64(0))
    if rows.width > 8:
        two = eight_values(rows, own, np.int64(8))
    if rows.width > 16:
        three, four = eight_values(rows, own, np.int64(16)), eight_values(rows, own, np.int64(24))
    return one, two, three, four


@inline
def short_sums(term: int, ours: tuple[Any, ...], rows: Matrix, starts: tuple[int, ...]) -> Any:
    """Return a sum for each row of a stack. Lanes past the width would only add zeros, and are left out."""
    lanes = _eight_terms(term, ours[0], rows, starts, np.int64(0))
    if rows.width > 16:
        lanes = lanes + _eight_terms(term, ours[2], rows, starts, np.int64(16))
    if rows.width > 8:
        upper = _eight_terms(term, ours[1], rows, starts, np.int64(8))
        if rows.width > 24:
            upper = upper + _eight_terms(term, ours[3], rows, starts, np.int64(24))
        lanes = lanes + upper
    return row_totals(lanes)


@inline
def _eight_terms(term: int, own: Any, rows: Matrix, starts: tuple[int, ...], column: int) -> Any:
    ours, theirs = for_each_row(own), eight_values(rows, starts, column)
    if term == SIZES:
        return absolute(ours - theirs)
    if term == SQUARED_GAPS:
        return (ours - theirs) * (ours - theirs)
    return ours * theirs if term == PRODUCTS else theirs * theirs
