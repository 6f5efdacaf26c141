"""Data sets made of an array of rows and, apart from it, their labels."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from knn_xp.io.binary import StoredArray
from knn_xp.io.dataset import Dataset, Request, describe_shape, row_numbers


def read_array(rows: StoredArray, labels: StoredArray | None, request: Request) -> Iterator[Dataset]:
    """Yield the rows with their labels."""
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"{rows.source}: holds text, where rows of numbers are needed")
    y = None if labels is None else label_vector(labels)
    like = request.like
    # An array shaped like one training row is that row, not a set of shorter ones.
    lone = like is not None and rows.shape in (like.shape, (math.prod(like.shape),)) and rows.shape[-1] > 1
    count = 1 if lone else rows.shape[0]
    if labels is not None and y is not None and len(y) != count:
        raise ValueError(f"{labels.source}: has {len(y):,} labels, but {rows.source} has {count:,} rows")
    start = 0
    for X in [rows.load()[None]] if lone else [rows.load()] if request.whole else rows.batches():
        check_finite(X, str(rows.source), start)
        stop = start + len(X)
        names = row_numbers(start, len(X))
        yield Dataset(
            X[:, None] if X.ndim == 1 else X, None if y is None else y[start:stop], names, expected_rows=count
        )
        start = stop


def label_vector(labels: StoredArray) -> np.ndarray:
    """Load an array that holds one label a row."""
    if math.prod(labels.shape) != labels.shape[0]:
        raise ValueError(
            f"{labels.source}: has the shape {describe_shape(labels.shape)}, where one label a row is needed"
        )
    y = np.asarray(labels.load()).ravel()
    check_finite(y, str(labels.source), 0)
    return np.char.decode(y, "utf-8") if y.dtype.kind == "S" else y.astype(y.dtype.newbyteorder("="))


def check_finite(values: np.ndarray, place: str, first_row: int) -> None:
    """Name the first row that holds a NaN or an infinity."""
    # The extremes show both, and need no temporary array as large as a mapped file.
    if values.dtype.kind == "f" and not (np.isfinite(values.min()) and np.isfinite(values.max())):
        row = next(row for row in range(len(values)) if not np.isfinite(values[row]).all())
        raise ValueError(
            f"{place}, row {first_row + row} (counted from 0): holds NaN or infinity; "
            "fill in the value or remove the row"
        )
