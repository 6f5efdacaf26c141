"""Each metric's deciding distance, and the bound that lets a screen stand in for it.

The deciding distance is one fixed sequence of IEEE float64 operations, which every kernel repeats bit for
bit. ``docs/exactness.md`` states it and derives the bounds.
"""

import math
import numbers
from typing import Any, NamedTuple

from knn_xp.compat import Array, as_float64, divide, item_size, namespace, power, sqrt

LANES = 32
# Sums outside this range may have lost terms to underflow or overflow, and are redone on scaled values.
SAFE_SUMS = (2.0**-400, 2.0**400)

NAMES = ("euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming")
_ALIASES = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_ORDERS = {"manhattan": 1.0, "euclidean": 2.0, "chebyshev": math.inf}


class Reach(NamedTuple):
    """How far apart in a screen's norm two rows can be: ``factor * (distance + offset)``, or its root."""

    factor: float
    offset: float
    root: bool

    def __call__(self, distances: Array) -> Array:
        reach = self.factor * (distances + self.offset)
        return namespace(reach).sqrt(reach) if self.root else reach


class Metric(NamedTuple):
    """A distance. ``p`` is the order of the norm behind it, with 0 for a count of differences."""

    name: str
    p: float

    @property
    def needs_pow(self) -> bool:
        """Whether terms take a library's power. Kernels have only products and roots, which all round alike."""
        return self.name == "minkowski" and not (1 < self.p <= 8 and self.p % 0.5 == 0)

    @property
    def norm(self) -> float:
        """The order of the norm in which kernels screen: 0, 1, 2 or infinity."""
        return self.p if self.name != "minkowski" else 1.0 if self.p < 2 else 2.0

    def distance(self, left: Array, right: Array) -> Array:
        """Return the deciding distances between rows of shape (..., columns), broadcast together."""
        xp, width = namespace(left), left.shape[-1]
        left, right = _widen(left, right, self.name)
        if self.name == "cosine":
            return _cosine(left, right)
        if self.name == "hamming":
            return divide(xp.astype(xp.count_nonzero(left != right, axis=-1), xp.float64), width)
        gaps = left - right
        if self.name == "chebyshev":
            return xp.astype(xp.max(xp.abs(gaps), axis=-1), xp.float64)
        if self.name == "manhattan":
            return ordered_sum(xp.abs(gaps))
        sums = self._sum_of_powers(gaps)
        if self.name == "sqeuclidean":
            return sums
        distances = self._root(sums)
        if gaps.dtype == xp.float64 and xp.any(unsafe := _unsafe(sums)):
            scaled, largest = _scaled_by_largest(gaps[unsafe])
            redone = largest * self._root(self._sum_of_powers(scaled))
            distances[unsafe] = xp.where(xp.isinf(largest), largest, redone)
        return distances

    def _sum_of_powers(self, gaps: Array) -> Array:
        if self.p == 2:
            return ordered_sum(gaps * gaps)
        sizes = namespace(gaps).abs(gaps)
        if self.needs_pow:
            return ordered_sum(power(sizes, self.p))
        terms = math.prod([sizes] * (int(self.p) - 1), start=sizes)
        return ordered_sum(terms * sqrt(sizes) if self.p % 1 else terms)

    def _root(self, sums: Array) -> Array:
        return sqrt(sums) if self.p == 2 else power(sums, 1 / self.p, as_in_c=not self.needs_pow)

    def reach(self, width: int, norm: float) -> Reach:
        """Bound the ``norm`` of the difference of two rows by their deciding distance.

        For cosine the rows are first scaled to length 1. ``norm`` is ``self.norm`` or 2.
        """
        # Each term is rounded a few times, and passes through at most `width` additions.
        rounding = (width + 64) * 2.0**-50
        if self.name == "cosine":
            return Reach(2.0, 4 * rounding, root=True)
        if self.name == "hamming":
            return Reach(width * (1 + rounding), 0.0, root=False)
        if self.name == "minkowski":
            # The root magnifies errors when p < 1, and its exponent 1/p is itself rounded.
            rounding = math.expm1(min(700.0, (rounding + 2.0**-40) / min(self.p, 1.0)))
        between_norms = max(1.0, width ** min(1.0, 1 / norm - 1 / self.p))
        return Reach(between_norms * (1 + rounding), width * 2.0**-1020, root=self.name == "sqeuclidean")

    def spread(self, width: int) -> float:
        """Bound how many times longer in ``self.norm`` a difference can be than another that is no nearer."""
        return 1.0 if self.norm == self.p else float(width ** (1 / self.norm - 1 / self.p)) * (1 + 2.0**-20)


_PLAIN = {
    name: Metric(name, 0.0 if name == "hamming" else _ORDERS.get(name, 2.0))
    for name in NAMES
    if name != "minkowski"
}


def get_metric(name: Any, p: float | None = None) -> Metric:
    """Return the metric called ``name``. ``p`` is the order of ``"minkowski"``, 2 by default."""
    known = _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else None
    if known not in NAMES:
        raise ValueError(f"metric must be one of {', '.join(map(repr, NAMES))}, but is {name!r}.")
    if known != "minkowski":
        metric = _PLAIN[known]
        if p is not None and p != metric.p:
            raise ValueError(
                f"p={p!r} has no effect with metric={name!r}; use metric='minkowski', or drop p."
            )
        return metric
    order = 2.0 if p is None else p
    if isinstance(order, bool) or not isinstance(order, numbers.Real) or not float(order) > 0:
        raise ValueError(f"p must be a number above 0, but is {p!r}.")
    return Metric(next((name for name, value in _ORDERS.items() if value == order), known), float(order))


def ordered_sum(terms: Array) -> Array:
    """Sum the last axis into float64, in the one order that every backend and kernel uses.

    Term i is added to lane i mod 32, from the first term to the last. The upper half of the lanes is then
    added to the lower half until one is left. Whole numbers sum exactly in any order.
    """
    xp, width = namespace(terms), terms.shape[-1]
    if terms.dtype != xp.float64:
        return xp.astype(xp.sum(terms, axis=-1, dtype=terms.dtype), xp.float64)
    count = min(LANES, 1 << (width - 1).bit_length()) // (1 if width > LANES else 2) or 1
    lanes = xp.asarray(terms[..., :count], copy=True)
    for start in range(count, width, count):
        stop = min(start + count, width)
        lanes[..., : stop - start] += terms[..., start:stop]
    while count > 1:
        count //= 2
        lanes = lanes[..., :count] + lanes[..., count : 2 * count]
    return lanes[..., 0]


def unit_rows(rows: Array) -> Array:
    """Scale float64 rows to length 1, leaving rows of zeros as they are."""
    xp = namespace(rows)
    scaled, _ = _scaled_by_largest(rows)
    lengths = xp.sqrt(xp.sum(scaled * scaled, axis=-1, keepdims=True))
    return scaled / xp.where(lengths > 0, lengths, 1.0)


def _widen(left: Array, right: Array, name: str) -> tuple[Array, Array]:
    xp = namespace(left)
    # Bytes differ by at most 383, so int32 holds these sums exactly, with half the memory traffic.
    small = item_size(left) == item_size(right) == 1 and left.shape[-1] <= 14_000
    whole = small and not any(xp.isdtype(rows.dtype, "real floating") for rows in (left, right))
    if whole and name not in ("cosine", "minkowski"):
        return xp.astype(left, xp.int32), xp.astype(right, xp.int32)
    return as_float64(left), as_float64(right)


def _unsafe(sums: Array) -> Array:
    return (sums < SAFE_SUMS[0]) | (sums > SAFE_SUMS[1])


def _scaled_by_largest(rows: Array) -> tuple[Array, Array]:
    xp = namespace(rows)
    largest = xp.max(xp.abs(rows), axis=-1, keepdims=True)
    return rows / xp.where(largest > 0, largest, 1.0), largest[..., 0]


def _in_safe_range(rows: Array) -> tuple[Array, Array]:
    xp = namespace(rows)
    squares = ordered_sum(rows * rows)
    if xp.any(unsafe := _unsafe(squares)):
        rows = xp.where(unsafe[..., None], _scaled_by_largest(rows)[0], rows)
        squares = ordered_sum(rows * rows)
    return rows, squares


def _cosine(left: Array, right: Array) -> Array:
    xp = namespace(left)
    (left, left_squares), (right, right_squares) = _in_safe_range(left), _in_safe_range(right)
    products, squares = ordered_sum(left * right), left_squares * right_squares
    # Squaring first leaves whole numbers with a single rounding, so that equal angles tie exactly.
    ratio = products * products / xp.where(squares > 0, squares, 1.0)
    size = sqrt(xp.where(ratio < 1, ratio, 1.0))
    return 1 - xp.where(products < 0, -size, size)
