"""A seeded split into training and test rows, on any backend."""

import math
import numbers
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from knn_xp.compat import move, place_of, take_rows
from knn_xp.labels import host_labels


def train_test_split(
    X: Any,
    y: Any,
    *,
    test_size: float = 0.2,
    random_state: int | np.random.RandomState | np.random.Generator | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Shuffle the rows and hold some out. A seed gives the same split on every backend, and in scikit-learn.

    >>> X_train, X_test, y_train, y_test = train_test_split([[1], [2], [3], [4]], list("abcd"), random_state=0)
    >>> len(X_train), len(X_test)
    (3, 1)

    Parameters
    ----------
    X, y : arrays, data frames or lists with the same number of rows
    test_size : float or int
        The share of rows to hold out, rounded up, or their number.
    random_state : int, RandomState or Generator, optional

    Returns
    -------
    X_train, X_test, y_train, y_test
    """
    X, y = X if hasattr(X, "shape") else np.asarray(X), y if hasattr(y, "shape") else host_labels(y)
    if not X.shape or X.shape[:1] != y.shape[:1]:
        raise ValueError(
            f"X and y must have the same number of rows, but have shapes {X.shape} and {y.shape}."
        )
    count, held_out = X.shape[0], 0
    if isinstance(test_size, numbers.Integral):
        held_out = int(test_size)
    elif isinstance(test_size, numbers.Real) and 0 < test_size < 1:
        held_out = math.ceil(test_size * count)
    if not 0 < held_out < count:
        raise ValueError(
            f"test_size={test_size!r} must be a share between 0 and 1, or a number of rows, that leaves at least "
            f"one of the {count} rows on each side."
        )
    seeded = isinstance(random_state, np.random.RandomState | np.random.Generator)
    order = (random_state if seeded else np.random.RandomState(random_state)).permutation(count)  # type: ignore[arg-type, union-attr]
    train, test = order[held_out:], order[:held_out]
    return _take(X, train), _take(X, test), _take(y, train), _take(y, test)


def _take(values: Any, rows: np.ndarray) -> Any:
    if hasattr(values, "iloc"):
        return values.iloc[rows]
    return take_rows(values, move(rows, place_of(values))) if is_array_api_obj(values) else values[rows]
