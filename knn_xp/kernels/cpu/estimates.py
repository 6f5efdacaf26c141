"""Distances between float32 rows in float32, from differences."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.distance import COSINE, EUCLIDEAN, HAMMING, MAX_NORM, MINKOWSKI, Measure, accumulate
from knn_xp.kernels.cpu.formats import summation
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import CACHED_BYTES, Matrix
from knn_xp.kernels.cpu.stacks import STACK, for_each_row, load_16, row_sizes, row_totals, stack_at, zeros_16
from knn_xp.kernels.cpu.vectors import cast, prefetch, root, store_first
from knn_xp.search.embedding import MOST_COLUMNS


@inline
def can_estimate(measure: Measure, queries: Matrix, rows: Matrix) -> bool:
    norm_of_differences = measure.metric not in (MINKOWSKI, COSINE, HAMMING)
    return norm_of_differences and queries.item_size == rows.item_size == 4 and rows.width <= MOST_COLUMNS


@inline
def estimate_limit(limit: float, width: int) -> float:
    """Return the highest estimate for a row no farther than one whose distance or estimate is ``limit``."""
    # An estimate is summed in 16 lanes. It also errs by underflow, and overflows past 2**63.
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
    """
    euclidean = Measure(EUCLIDEAN, 2, 4)
    if measure.metric != EUCLIDEAN:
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
            if len(right.data) > CACHED_BYTES:
                # Rows are read side by side, which the processor cannot foresee.
                for line in range(0, min(16, width - column) * STACK * 4, 64):
                    prefetch(right.data, 4 * (starts[0] + STACK * (width + column)) + line + 2048)
            theirs = load_16(right.data, np.float32, starts, width, column)
            lanes = accumulate(norm, lanes, _repeated(left, i, column) - theirs)
            if len(following):
                next_lanes = accumulate(norm, next_lanes, _repeated(left, i + 1, column) - theirs)
        store_first(estimates, place, _finished(measure, lanes), count - place)
        if len(following):
            store_first(following, place, _finished(measure, next_lanes), count - place)


@inline
def _repeated(rows: Matrix, row: int, column: int) -> Any:
    return for_each_row(load_16(rows.data, np.float32, (row * rows.width,), rows.width, column))


@inline
def _finished(measure: Measure, lanes: Any) -> Any:
    sums = row_sizes(lanes) if measure.norm == MAX_NORM else row_totals(lanes)
    return cast(root(sums) if measure.metric == EUCLIDEAN else sums, np.float64)
