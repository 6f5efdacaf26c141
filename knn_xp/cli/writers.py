"""Predictions as CSV or JSON Lines, a batch at a time."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.cli.scoring import Answers

_FORMULA_STARTS = frozenset("=+-@\uff1d\uff0b\uff0d\uff20")


@dataclass(frozen=True)
class Writer:
    """Turns answers into text.

    Attributes
    ----------
    classes : ndarray or None
        The labels that the columns of probabilities stand for; None for regression.
    training_names, training_labels : ndarray or None
        Given if neighbours are to be listed.
    """

    classes: np.ndarray | None
    training_names: np.ndarray | None = None
    training_labels: np.ndarray | None = None

    def csv(self, names: list[str], answers: Answers, first: bool) -> str:
        """One line a row, after a header if this is the `first` batch."""
        columns: dict[str, Iterable[Any]] = {"name": _as_text(names), "label": _cells(answers.labels)}
        if answers.shares is not None:
            columns["share"] = _cells(answers.shares)
        if answers.probabilities is not None and self.classes is not None:
            for label, column in zip(self.classes.tolist(), answers.probabilities.T, strict=True):
                columns[f"probability_{label}"] = _cells(column)
        for part, values in self._neighbours(answers):
            for rank, column in enumerate(values.T, 1):
                columns[f"neighbour_{rank}_{part}"] = _cells(column)
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([columns] if first else [])
        writer.writerows(zip(*columns.values(), strict=True))
        return text.getvalue()

    def jsonl(self, names: list[str], answers: Answers, first: bool) -> str:
        """One JSON object a row."""
        columns: dict[str, list[Any]] = {"name": names, "label": answers.labels.tolist()}
        if answers.shares is not None:
            columns["share"] = answers.shares.tolist()
        if answers.probabilities is not None and self.classes is not None:
            columns["probabilities"] = _objects(self.classes.tolist(), answers.probabilities.tolist())
        if parts := {part: values.tolist() for part, values in self._neighbours(answers)}:
            rows = zip(*parts.values(), strict=True)
            columns["neighbours"] = [_objects(list(parts), zip(*row, strict=True)) for row in rows]
        encode = json.JSONEncoder(ensure_ascii=False).encode
        return "".join(
            encode(row) + "\n" for row in _objects(list(columns), zip(*columns.values(), strict=True))
        )

    def _neighbours(self, answers: Answers) -> Iterator[tuple[str, np.ndarray]]:
        if self.training_names is not None and self.training_labels is not None:
            yield "name", self.training_names[answers.neighbours.indices]
            yield "label", self.training_labels[answers.neighbours.indices]
            yield "distance", answers.neighbours.distances


def _objects(keys: list[Any], rows: Iterable[Iterable[Any]]) -> list[dict[Any, Any]]:
    return [dict(zip(keys, row, strict=True)) for row in rows]


def _as_text(cells: list[str]) -> list[str]:
    """Put an apostrophe before anything that a spreadsheet would run as a formula."""
    # The csv module may leave a carriage return unquoted, which would start a new row.
    return [
        ("'" + cell if cell.lstrip()[:1] in _FORMULA_STARTS else cell).replace("\r", "\n") for cell in cells
    ]


def _cells(column: np.ndarray) -> list[str]:
    if column.dtype.kind not in "biuf":
        return _as_text(list(map(str, column.tolist())))
    # Labels and shares take few values, and spelling a number costs more than looking it up.
    values, positions = np.unique(column, return_inverse=True)
    return np.array(list(map(str, values.tolist())), object)[positions].tolist()
