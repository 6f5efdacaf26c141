"""Quick estimates of a norm of differences, which tell a direct search the few rows worth deciding."""

import math

import numpy as np

from knn_xp.kernels.cpu.distance import (
    COSINE,
    EUCLIDEAN,
    HAMMING,
    Matrix,
    Measure,
    accumulate,
    combine,
    fetch_ahead,
    values,
)
from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.vectors import load, root, splat, store
from knn_xp.metrics import LANES

NEVER, IN_FLOAT32, ACROSS_ROWS = range(3)
# The widest rows that are estimated across rows, and the scratch that takes for each row or query.
NARROW = 2 * LANES


@inline
def way_to_estimate(measure: Measure, queries: Matrix, count: int, rows: Matrix) -> int:
    """Choose how to estimate distances from ``count`` queries at a time."""
    if measure.metric == COSINE or measure.metric == HAMMING or rows.width > 1 << 16:
        return NEVER
    # Turning a panel of rows on its side takes as long as measuring it for a few queries.
    if rows.width <= NARROW and count >= 3 + rows.width // (2 if rows.item_size == 1 else 4):
        return ACROSS_ROWS
    return IN_FLOAT32 if queries.item_size == rows.item_size == 4 and rows.width > 16 else NEVER


@inline
def estimate_limit(limit: float, width: int) -> float:
    """Return the highest estimate for a row no farther than one whose distance or estimate is ``limit``."""
    # An estimate errs by under (width + 32) * 2**-23 of itself, and by underflow. It overflows past 2**63.
    return limit * (1 + 3 * (width + 32) * 2.0**-23) + 2.0**-48 if limit < 2.0**60 else math.inf


@helper
def in_float32(
    measure: Measure, left: Matrix, i: int, right: Matrix, first: int, estimates: np.ndarray
) -> None:
    """Estimate from one float32 row to those from ``first`` on, with a quarter of the work of float64."""
    width = left.width
    for place in range(len(estimates)):
        lanes, start = splat(0, np.float32), (first + place) * width
        for column in range(0, width, LANES):
            fetch_ahead(Matrix(right.data, 4, width), first + place, column)
            ours = load(left.data, np.float32, i * width + column, width - column)
            gaps = ours - load(right.data, np.float32, start + column, width - column)
            lanes = accumulate(measure.norm, lanes, gaps)
        estimates[place] = combine(measure.norm, lanes)
    if measure.metric == EUCLIDEAN:
        for place in range(len(estimates)):
            estimates[place] = math.sqrt(estimates[place])


@inline
def _widen(rows: Matrix, first: int, count: int, wide: np.ndarray) -> None:
    for place in range(count):
        for column in range(0, rows.width, LANES):
            store(wide, place * NARROW + column, values(rows, first + place, column))


@helper
def across_rows(
    measure: Measure,
    queries: Matrix,
    base: int,
    rows: Matrix,
    span: tuple[int, int],
    estimates: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Estimate from the queries at ``base`` on to a span of narrow rows, with one row in each lane.

    ``scratch`` has shape (3, 32 * NARROW), and each row of ``estimates`` has room for whole panels.
    """
    asked, wide, columns = scratch[0], scratch[1], scratch[2]
    _widen(queries, base, len(estimates), asked)
    for first in range(span[0], span[1], LANES):
        count = min(LANES, span[1] - first)
        _widen(rows, first, count, wide)
        for column in range(rows.width):
            for lane in range(count):
                columns[np.uint64(column * LANES + lane)] = wide[np.uint64(lane * NARROW + column)]
        for query in range(len(estimates)):
            lanes = splat(0, np.float64)
            for column in range(rows.width):
                gaps = (
                    load(columns, np.float64, column * LANES, count)
                    - asked[np.uint64(query * NARROW + column)]
                )
                lanes = accumulate(measure.norm, lanes, gaps)
            store(estimates[query], first - span[0], root(lanes) if measure.metric == EUCLIDEAN else lanes)
