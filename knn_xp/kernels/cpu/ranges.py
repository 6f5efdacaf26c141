"""Tell which sums of squares lie in `knn_xp.metrics.SAFE_SUMS`, clear of underflow and overflow."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import Matrix, values
from knn_xp.kernels.cpu.vectors import absolute, lanes_above, larger_size, largest_size, splat
from knn_xp.metrics import LANES, SAFE_SUMS

_LEAST_SAFE, _MOST_SAFE = SAFE_SUMS
_LARGEST_UNSAFE = math.nextafter(_LEAST_SAFE, 0)


@inline
def is_safe(squares: float) -> bool:
    return _LEAST_SAFE <= squares <= _MOST_SAFE


@inline
def unsafe_lanes(squares: Any) -> int:
    """Return a whole number whose bit i is clear only if lane i `is_safe`."""
    return int(~lanes_above(squares, _LARGEST_UNSAFE) | lanes_above(squares, _MOST_SAFE))


@helper
def largest_value(rows: Matrix, row: int) -> float:
    """Return the largest size in a row, or NaN if it holds one."""
    sizes = splat(0, np.float64)
    for column in range(0, rows.width, LANES):
        sizes = larger_size(sizes, absolute(values(rows, row, column)))
    return float(largest_size(sizes))
