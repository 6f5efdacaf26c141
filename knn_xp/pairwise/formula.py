"""Quick scores for pairs of rows, and the least score that is provably close to the deciding distance."""

import math

import numpy as np

from knn_xp.compat import Array, Place, as_float64, move, namespace, squared_lengths
from knn_xp.metrics import SAFE_SUMS, Metric

_ROUNDOFF = 2.0**-53
# The error of a sum grows with its terms, so longer rows are summed in slabs of columns, joined in float64.
_SLAB = 512
_CENTRE_ROWS = 15
# Scores between these powers of a type's least and greatest numbers are clear of underflow and overflow.
_RANGES = {
    single: (float(limits.tiny) ** 0.75, float(limits.max) ** 0.75)
    for single, limits in ((True, np.finfo(np.float32)), (False, np.finfo(np.float64)))
}


class Formula:
    """A pair scores ``own + own + weight * sum``, and that is trusted if it exceeds ``doubt + doubt``.

    Parameters
    ----------
    expands : bool
        Whether the sum is over products of centred values, as in ``|x|**2 + |y|**2 - 2 x.y``, or over the
        metric's own terms, made from differences. Cosine always expands.
    may_round : bool
        Whether float32 rows may be summed in float32. Only kernels redo pairs cheaply enough for that.

    Attributes
    ----------
    exact : bool
        Whether both arrays hold bytes, for which float32 sums over a slab are exact.
    single : bool
        Whether sums over a slab are in float32.
    unit : bool
        Whether rows are scaled to length 1. The cosine distance is then half the squared Euclidean one.
    """

    def __init__(
        self, A: Array, B: Array, metric: Metric, work: Place, *, expands: bool, may_round: bool
    ) -> None:
        width, both = A.shape[1], _common_type(A, B)
        self.expands, self.unit, self.root = expands, metric.name == "cosine", metric.name == "euclidean"
        self._scale, self.ceiling = (0.5, 2.0) if self.unit else (1.0, math.inf)
        self.weight = self._scale * (-2 if expands else 1)
        self.exact = both in ("uint8", "int8", "bool") and not self.unit
        # Libraries other than NumPy may round the operands of a float32 product to TF32 or bfloat16.
        self.single = work.xp is np and (self.exact or (may_round and both == "float32"))
        # A sum of 256 squared differences of bytes, or of 1,024 products of centred bytes, is at most 2**24.
        longest = (1024 if expands else 256) if self.exact else _SLAB
        self.slab = -(-width // -(-width // longest)) if self.single or may_round else width

        least, self._largest = _RANGES[self.single]
        allowed = 0.98 * (1e-4 if both == "float32" else 1e-10) * (2 if self.root else 1)
        roundoff = 2.0**-24 if self.single else _ROUNDOFF
        error = 1.01 * ((self.slab + 2) * roundoff + (1.1 * width + 32) * _ROUNDOFF)
        self._share = self._scale * error / allowed if expands and not self.exact else 0.0
        self._floor = width * least + self.unit * 2 * (width + 16) * _ROUNDOFF / allowed
        if self.exact or metric.p != 2:
            self._floor = -1.0

        if expands and not self.exact:
            self.centre = self._median(max(A, B, key=lambda rows: rows.shape[0]), work)
        else:
            middle = 128.0 if both == "uint8" and self.exact else 0.0
            self.centre = work.xp.full(width, middle, dtype=work.xp.float64, device=work.device)

    def widened(self, rows: Array) -> Array:
        """Return a float64 copy. For cosine its rows have length 1, or are NaN and so never trusted."""
        xp = namespace(rows)
        values = as_float64(rows, copy=True)
        if self.unit:
            squares = squared_lengths(values)
            safe = (squares >= SAFE_SUMS[0]) & (squares <= SAFE_SUMS[1])
            values *= xp.where(safe, 1 / xp.sqrt(squares), xp.nan)[:, None]
        return values

    def terms(self, squares: Array) -> tuple[Array, Array]:
        """Return each row's ``own`` and ``doubt``, given its squared length after centring."""
        xp = namespace(squares)
        doubt = xp.where(squares < self._largest, self._share * squares + self._floor, xp.inf)
        return squares * (self._scale * self.expands), doubt

    def _median(self, rows: Array, work: Place) -> Array:
        """Return a point among the rows that a few outliers cannot drag away. It matters only to speed."""
        xp = work.xp
        sample = self.widened(move(rows[:: -(-rows.shape[0] // _CENTRE_ROWS), :], work))
        ranked = xp.sort(xp.where(xp.isnan(sample), 0.0, sample), axis=0, stable=False)
        return xp.asarray(ranked[sample.shape[0] // 2, :], copy=True)


def _common_type(A: Array, B: Array) -> str | None:
    """Return the name of the dtype of both arrays, if they share one that is treated specially."""
    ours, theirs = namespace(A), namespace(B)
    for name in ("float32", "uint8", "int8", "bool"):
        if A.dtype == getattr(ours, name) and B.dtype == getattr(theirs, name):
            return name
    return None
