"""What readers are asked for, and what they return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from knn_xp.io.columns import Columns
    from knn_xp.io.style import ImageStyle

BATCH_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows read from a file or a folder.

    Attributes
    ----------
    X : ndarray of shape (n, features), (n, height, width) or (n, height, width, 3)
        A ``.npy`` file is mapped read-only rather than loaded.
    y : ndarray of shape (n,) or None
        Numbers if every label is one, otherwise text. None if the input has no labels.
    names : list of n str
        File names, a table's row names, or else row numbers counted from 0.
    columns : Columns or None
        The part that each column of a table plays.
    notes : tuple of str
        How the input was read, and anything that was converted or left out.
    expected_rows : int or None
        Of a batch, about how many rows the whole input has.
    """

    X: np.ndarray
    y: np.ndarray | None
    names: list[str]
    columns: Columns | None = None
    notes: tuple[str, ...] = ()
    expected_rows: int | None = None

    @property
    def feature_names(self) -> list[str] | None:
        """The header of each column of `X`, or None without a header."""
        return (self.columns.feature_names or None) if self.columns else None

    def take(self, rows: np.ndarray) -> Dataset:
        """Return the rows with the given numbers."""
        y = None if self.y is None else self.y[rows]
        return replace(self, X=self.X[rows], y=y, names=[self.names[row] for row in rows])


@dataclass(frozen=True)
class Template:
    """The form of the training data, which other inputs are matched to.

    Attributes
    ----------
    shape : tuple of int
        The shape of one training row.
    columns : Columns or None
        Set if the training data was a table.
    style : ImageStyle or None
        Set if the training rows are images.
    """

    shape: tuple[int, ...]
    columns: Columns | None = None
    style: ImageStyle | None = None


@dataclass(frozen=True)
class Request:
    """How to read one input; `read_dataset` describes the options that users give.

    Attributes
    ----------
    labelled : bool
        False when labels are not wanted, so that missing ones are no fault.
    whole : bool
        True when every batch will be kept, so that a mapped file need not be cut up.
    like : Template or None
        What to match the input to.
    """

    label: str | int | None = None
    labels: str | None = None
    ignore: tuple[str | int, ...] = ()
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    exact_labels: bool = False
    labelled: bool = True
    whole: bool = False
    like: Template | None = None


def row_numbers(start: int, count: int) -> list[str]:
    """Name rows that have no names of their own."""
    return list(map(str, range(start, start + count)))


def describe_shape(shape: tuple[int, ...]) -> str:
    """Write a shape as people do: ``32 x 32``."""
    return " x ".join(map(str, shape))


def list_some(items: list[str], most: int = 5) -> str:
    """Quote the first few items for a message."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(repr(item[:60]) for item in items[:most]) + more
