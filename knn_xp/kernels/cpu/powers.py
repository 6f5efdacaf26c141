"""The deciding Minkowski distance of ``knn_xp.metrics``, for an order that is a whole number of ``halves``."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline
from knn_xp.kernels.cpu.matrix import Matrix, row_at, values
from knn_xp.kernels.cpu.ranges import is_safe
from knn_xp.kernels.cpu.vectors import absolute, larger_size, largest_size, root, splat, total
from knn_xp.metrics import LANES


@helper
def measure_powers(
    halves: int, left: Matrix, i: int, right: Matrix, listed: np.ndarray, first: int, distances: np.ndarray
) -> None:
    """Do `knn_xp.kernels.cpu.distance.measure_rows` for Minkowski."""
    for place in range(len(distances)):
        row, lanes = np.int64(row_at(right, listed, first, place)), splat(0, np.float64)
        for column in range(0, left.width, LANES):
            lanes = lanes + _powers(halves, _sizes(left, i, right, row, column))
        sums = total(lanes)
        distances[place] = _root(halves, sums) if is_safe(sums) else rescaled(halves, left, i, right, row)


@helper
def rescaled(halves: int, left: Matrix, i: int, right: Matrix, j: int) -> float:
    """Return a distance whose sum is not safe, from differences that are divided by the largest."""
    lanes = splat(0, np.float64)
    for column in range(0, left.width, LANES):
        lanes = larger_size(lanes, _sizes(left, i, right, j, column))
    largest: float = largest_size(lanes)
    if not 0 < largest < math.inf:
        return largest
    lanes = splat(0, np.float64)
    for column in range(0, left.width, LANES):
        lanes = lanes + _powers(halves, _sizes(left, i, right, j, column) / largest)
    return largest * _root(halves, total(lanes))


@inline
def _sizes(left: Matrix, i: int, right: Matrix, j: int, column: int) -> Any:
    return absolute(values(left, i, column) - values(right, j, column))


@inline
def _powers(halves: int, sizes: Any) -> Any:
    terms = sizes
    for _ in range(1, halves >> 1):
        terms = terms * sizes
    return terms * root(sizes) if halves & 1 else terms


@inline
def _root(halves: int, sums: float) -> float:
    return math.sqrt(sums) if halves == 4 else math.pow(sums, 2 / halves)
