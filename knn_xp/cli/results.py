"""How predictions compare with the true labels."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.cli.console import table

MOST_CLASSES_SHOWN = 30
_MOST_CLASSES_IN_A_MATRIX = 1000


@dataclass(frozen=True)
class Comparison:
    """True and predicted labels, as positions in `classes`, which holds those that either has."""

    classes: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, predicted: np.ndarray) -> "Comparison":
        """Compare two arrays of labels. If only one holds text, the other's numbers are spelt out."""
        classes, codes = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
        return cls(classes, codes[: len(truth)], codes[len(truth) :])

    @property
    def mistakes(self) -> np.ndarray:
        """The numbers of the misclassified rows."""
        return np.flatnonzero(self.truth != self.predicted)

    def matrix(self) -> np.ndarray:
        """Counts of shape (true class, predicted class)."""
        count = len(self.classes)
        return np.bincount(self.truth * count + self.predicted, minlength=count**2).reshape(count, count)

    def figures(self) -> dict[str, Any]:
        """Everything that is reported, ready for JSON. A ratio of 0 to 0 is None."""
        total, errors = len(self.truth), len(self.mistakes)
        support, chosen, right = (
            np.bincount(codes, minlength=len(self.classes)).tolist()
            for codes in (self.truth, self.predicted, self.truth[self.truth == self.predicted])
        )
        per_class = [
            {
                "label": label,
                "total": rows,
                "errors": rows - hits,
                "precision": hits / picks if picks else None,
                "recall": hits / rows if rows else None,
                "f1": 2 * hits / (rows + picks),
            }
            for label, rows, picks, hits in zip(self.classes.tolist(), support, chosen, right, strict=True)
        ]
        return {
            "total": total,
            "errors": errors,
            "error_rate": errors / total,
            "accuracy": (total - errors) / total,
            "classes": self.classes.tolist(),
            "confusion_matrix": self.matrix().tolist()
            if len(self.classes) <= _MOST_CLASSES_IN_A_MATRIX
            else None,
            "per_class": per_class,
        }

    def commonest_mistakes(self) -> list[tuple[Any, Any, int]]:
        """The true label, predicted label and count of the most frequent confusions."""
        truth, predicted = (
            self.classes[codes[self.mistakes]].tolist() for codes in (self.truth, self.predicted)
        )
        return [(*pair, count) for pair, count in Counter(zip(truth, predicted, strict=True)).most_common(20)]

    def report(self) -> str:
        """The figures, for people."""
        figures = self.figures()
        rows = figures["per_class"]
        if len(rows) <= MOST_CLASSES_SHOWN:
            matrix = [
                [row["label"], *counts] for row, counts in zip(rows, figures["confusion_matrix"], strict=True)
            ]
            confusions = "Confusion matrix (rows are true labels, columns are predictions)\n"
            confusions += table([["", *figures["classes"]], *matrix])
            heading = "Per class"
        else:
            confusions = "Commonest mistakes\n" + table(
                [["true", "predicted", "count"], *self.commonest_mistakes()]
            )
            heading = f"The {MOST_CLASSES_SHOWN} of {len(rows):,} classes with most errors (--json has all)"
            rows = sorted(rows, key=lambda row: -row["errors"])[:MOST_CLASSES_SHOWN]
        per_class = table([list(rows[0]), *(_class_cells(**row) for row in rows)])
        return (
            f"{confusions}\n\n{heading}\n{per_class}\n\n"
            f"{figures['errors']} error{'s' * (figures['errors'] != 1)} of {figures['total']}: "
            f"error rate {figures['error_rate']:.2%}, accuracy {figures['accuracy']:.2%}"
        )


def _class_cells(label: object, total: int, errors: int, **ratios: float | None) -> list[object]:
    return [label, total, errors, *("-" if ratio is None else f"{ratio:.1%}" for ratio in ratios.values())]


@dataclass(frozen=True)
class Residuals:
    """True and predicted values of a regression."""

    truth: np.ndarray
    predicted: np.ndarray

    def figures(self) -> dict[str, Any]:
        """Everything that is reported, ready for JSON. R² is None if the true values are all equal."""
        errors = self.predicted - self.truth
        squared, spread = float(np.mean(errors**2)), float(np.var(self.truth, dtype=np.float64))
        return {
            "total": len(errors),
            "mean_absolute_error": float(np.mean(np.abs(errors))),
            "root_mean_squared_error": squared**0.5,
            "r2": 1 - squared / spread if spread else None,
        }

    def report(self) -> str:
        """The figures, for people."""
        figures = self.figures()
        r2 = "undefined" if figures["r2"] is None else f"{figures['r2']:.4f}"
        return (
            f"{figures['total']} rows: mean absolute error {figures['mean_absolute_error']:.6g}, "
            f"root mean squared error {figures['root_mean_squared_error']:.6g}, R2 {r2}"
        )
