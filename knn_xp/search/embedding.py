"""Map rows to points that are never farther apart than the rows, with each point's rounding error.

A point's *slack* bounds its distance from where exact arithmetic would have put it. ``docs/exactness.md``
derives each term.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.compat import Array, as_float64, matmul, move, namespace, place_of, squared_lengths
from knn_xp.metrics import unit_rows

# Typical coordinates are near 1. Clipping the rest keeps float32 sums of squares finite, and only ever
# brings points closer together.
CLIP = 2.0**40
# Covers everything that underflow or flush-to-zero can do to a point.
UNDERFLOW = 2.0**-48
# The error bounds assume that this many roundings stay far below 1.
MOST_COLUMNS = 1 << 16


@dataclass(frozen=True, eq=False)
class Embedding:
    """The map ``clip((row - centre) * scale, low, high)``, then a projection if there are ``axes``.

    Attributes
    ----------
    centre : ndarray of shape (columns,), float64
    scale : float
        Between 2**-900 and 2**900. Distances between points are in units of ``1 / scale``.
    unit : bool
        Whether rows are first scaled to length 1, for cosine.
    axes : ndarray of shape (columns, count), float32, or None
        Its spectral norm is at most 1.
    remainder : bool
        Whether a last coordinate holds the length of what the axes leave out.
    """

    centre: np.ndarray
    scale: float
    unit: bool = False
    low: float = -CLIP
    high: float = CLIP
    axes: np.ndarray | None = None
    remainder: bool = False

    @property
    def width(self) -> int:
        return len(self.centre) if self.axes is None else self.axes.shape[1] + self.remainder

    def centred(self, rows: Array) -> Array:
        """Return the float64 points before any projection."""
        place = place_of(rows)
        xp = place.xp
        values = as_float64(rows, copy=not self.unit)
        if self.unit:
            values = unit_rows(values)
        values -= move(self.centre, place)
        values *= self.scale
        if xp is np:
            return np.clip(values, self.low, self.high, out=values)
        return xp.where(values < self.low, self.low, xp.where(values > self.high, self.high, values))

    def points(self, rows: Array) -> tuple[Array, Array]:
        """Return the float64 points of ``rows`` and their slack, in the Euclidean norm."""
        xp = namespace(rows)
        values = self.centred(rows)
        squares = squared_lengths(values)
        if self.axes is None:
            return values, 2.0**-51 * xp.sqrt(squares) + UNDERFLOW
        # Other libraries may round the operands of a float32 product, so they project in float64.
        points, slack = self.project(np.astype(values, np.float32) if xp is np else values, squares)
        return xp.astype(points, xp.float64, copy=False), slack

    def project(self, values: Array, squares: Array) -> tuple[Array, Array]:
        """Project centred ``values``, given their squared lengths. Both may be rounded to float32."""
        place = place_of(values)
        xp = place.xp
        points = matmul(values, xp.astype(move(self.axes, place), values.dtype, copy=False))
        roundoff = float(xp.finfo(values.dtype).eps) / 2
        slack = projection_slack(xp, squares, values.shape[1], points.shape[1], self.width, roundoff)
        if not self.remainder:
            return points, slack
        kept = xp.astype(xp.sum(points * points, axis=1), xp.float64)
        rest, slack = remainder_and_slack(xp, squares, kept, slack)
        return xp.concat([points, xp.astype(rest, points.dtype)[:, None]], axis=1), slack


def projection_slack(xp: Any, squares: Array, columns: int, axes: int, width: int, roundoff: float) -> Array:
    """Bound the error in projecting points of these squared lengths. Kernels call this too, with one number."""
    # A dot product errs by (columns * roundoff) * |row| * |axis| in any order of summation, and there is one for
    # each axis. The last term covers rounding the values, the squares and the remainder.
    error = 1.1 * columns * roundoff * math.sqrt(axes) + (columns / 16 + axes + 32) * 2.0**-24
    return error * xp.sqrt(squares) + 2 * math.sqrt(width) * UNDERFLOW


def remainder_and_slack(xp: Any, squares: Array, kept: Array, slack: Array) -> tuple[Array, Array]:
    """Return the length of what the axes leave out, given the squares that they keep, and the slack with it."""
    lengths, rest = xp.sqrt(squares), xp.sqrt(xp.maximum(squares, kept) - kept)
    # The difference of squares is off by at most `doubt`, so its root by min(sqrt(doubt), doubt / root).
    doubt = slack * (2 * lengths + slack)
    return rest, xp.hypot(slack, doubt / xp.maximum(rest, xp.sqrt(doubt))) + 2.0**-22 * lengths


def contracted(axes: np.ndarray) -> np.ndarray:
    """Return nearly orthonormal ``axes`` in float32, shrunk so that they provably lengthen no vector."""
    rounded = axes.astype(np.float32).astype(np.float64)
    # The largest absolute row sum of the Gram matrix bounds its largest eigenvalue. Rounding the result
    # changes the spectral norm by at most 2**-24 times the Frobenius norm, which is at most sqrt(count).
    stretch = math.sqrt(np.abs(rounded.T @ rounded).sum(axis=1).max())
    return (rounded / max(1.0, stretch * (1 + 2.0**-22 * math.sqrt(axes.shape[1])))).astype(np.float32)
