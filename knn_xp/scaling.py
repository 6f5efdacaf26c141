"""Column scaling, learnt from the training rows and then applied to any rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.compat import HOST, Array, as_float64, move, place_of, slices, to_host
from knn_xp.inputs import as_array, as_queries, as_rows, check_finite

METHODS = ("none", "minmax", "standard")

# Fixed, because the size of the blocks decides the order in which sums are rounded.
_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True, eq=False)
class Scaling:
    """Maps each value to ``(value - offset) / spread``, in float64.

    Attributes
    ----------
    method : {"none", "minmax", "standard"}
    offset, spread : ndarray with the shape of one row, or None for "none"
    """

    method: str = "none"
    offset: np.ndarray | None = None
    spread: np.ndarray | None = None

    def apply(self, X: Any) -> Array:
        """Return ``X`` scaled, in its own shape, and on its own device if that has float64."""
        if self.offset is None or self.spread is None:
            return X
        given = as_array(X, "X")
        rows, _ = as_queries(given, self.offset.shape)
        place = place_of(rows)
        place = place if place is HOST or place.has_float64 else HOST
        with np.errstate(over="ignore"), place.current():
            scaled = as_float64(move(rows, place), copy=True)
            scaled -= move(self.offset.reshape(-1), place)
            scaled /= move(self.spread.reshape(-1), place)
            return place.xp.reshape(scaled, given.shape)


def learn_scaling(X: Any, method: str = "none") -> Scaling:
    """Measure the columns of the training rows. The result is the same for any backend, dtype or layout.

    >>> learn_scaling([[0, 7], [10, 7]], "minmax").apply([[5, 7], [20, 8]])
    array([[0.5, 0. ],
           [2. , 1. ]])

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
    method : {"none", "minmax", "standard"}
        "minmax" maps each column to the range 0 to 1, and "standard" to mean 0 and standard deviation 1.
        A constant column is only shifted to 0.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"scale must be one of {', '.join(map(repr, METHODS))}, but is {method!r}.")
    if method == "none":
        return Scaling()
    rows, item_shape = as_rows(X, "X")
    if rows.shape[0] == 0:
        raise ValueError("X has 0 rows, but at least one training row is needed.")
    check_finite(rows, "X")
    low, high = np.full(rows.shape[1], np.inf), np.full(rows.shape[1], -np.inf)
    for block in _blocks(rows):
        low, high = np.minimum(low, block.min(axis=0)), np.maximum(high, block.max(axis=0))
    with np.errstate(over="ignore"):
        offset, spread = low, np.where(high > low, high - low, 1.0)
    if np.isinf(spread).any():
        raise ValueError(f"Column {spread.argmax()} of X spans more than 1.8e308, so it cannot be scaled.")
    if method == "standard":
        # Moments are taken between 0 and 1, where squares neither overflow nor lose a small spread.
        count = rows.shape[0]
        mean = sum(((block - low) / spread).sum(axis=0) for block in _blocks(rows)) / count
        squares = sum(np.square((block - low) / spread - mean).sum(axis=0) for block in _blocks(rows))
        deviation = spread * np.sqrt(squares / count)
        offset, spread = low + spread * mean, np.where(deviation > 0, deviation, spread)
    return Scaling(method, offset.reshape(item_shape), spread.reshape(item_shape))


def _blocks(rows: Array) -> Iterator[np.ndarray]:
    for block in slices(rows.shape[0], _BLOCK_VALUES // rows.shape[1]):
        yield np.ascontiguousarray(to_host(rows[block, ...]), dtype=np.float64)
