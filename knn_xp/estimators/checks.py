"""Input checks that run on any backend, in the words that code written for scikit-learn looks for."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from knn_xp.compat import Array
from knn_xp.inputs import as_array
from knn_xp.labels import host_labels


class InputError(ValueError, TypeError):
    """Both at once, where scikit-learn raises one and the rest of knn_xp the other."""


def check_items(X: Any, metric: Any) -> Array:
    """Return ``X`` as an array of shape (rows, columns) or (images, height, width), with no empty axis."""
    if metric == "precomputed" and hasattr(X, "toarray"):
        raise InputError(
            "X is a sparse graph of distances, which is not supported. Pass the full matrix of distances, or "
            "use scikit-learn's estimator for this step. (.toarray() would put absent pairs at distance 0.)"
        )
    try:
        items = as_array(X, "X")
    except TypeError as error:
        is_complex = "dtype is complex" in str(error)
        raise InputError("Complex data not supported: " * is_complex + str(error)) from None
    shape = tuple(items.shape)
    if len(shape) < 2:
        raise ValueError(
            f"Expected 2D array, but X has shape {shape}. Reshape your data with .reshape(-1, 1) if it is "
            "one column, or with .reshape(1, -1) if it is one row."
        )
    if 0 in shape:
        lacking = "sample(s)" if shape[0] == 0 else "feature(s)"
        raise ValueError(f"Found array with 0 {lacking} (shape={shape}) while a minimum of 1 is required.")
    return items


def check_label_table(y: Any, rows: int) -> np.ndarray:
    """Return labels on the host, of shape (rows,), or (rows, outputs) if there are several outputs."""
    if hasattr(y, "toarray"):
        raise TypeError("y is sparse, which is not supported; pass a dense array (.toarray()).")
    labels = host_labels(y)
    if labels.dtype == object and labels.ndim == 1 and labels.size and np.ndim(labels[0]):
        labels = host_labels([list(row) if isinstance(row, tuple) else row for row in labels])
    if labels.ndim not in (1, 2) or len(labels) != rows or not labels.size:
        raise ValueError(f"y must have shape ({rows},) or ({rows}, outputs), but has shape {labels.shape}.")
    if labels.shape[1:] == (1,):
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. Pass y.ravel() instead.",
            DataConversionWarning,
            stacklevel=2,
        )
        return labels[:, 0]
    return labels


def check_discrete(labels: np.ndarray) -> None:
    """Refuse labels that look like measurements."""
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold labels.")
    if labels.dtype.kind == "f" and (odd := np.isinf(labels) | (labels > np.floor(labels))).any():
        raise ValueError(
            f"Unknown label type: continuous. y holds {labels[odd][0]}, but a classifier needs whole numbers "
            "or text. To predict numbers, use a regressor."
        )


def check_comparable(known: np.ndarray, labels: np.ndarray, name: str) -> None:
    """Refuse to mix text, bytes and numbers, which never compare equal and which NumPy would join as text."""
    old, new = known.flat[0], labels.flat[0]
    if any(isinstance(old, kind) != isinstance(new, kind) for kind in (str, bytes)):
        raise InputError(
            f"{name} holds labels like {labels.item(0)!r}, but the classes are like {known.item(0)!r}. "
            "Use text for both, bytes for both, or numbers for both."
        )
