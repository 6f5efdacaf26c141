"""An estimator's labels or target numbers, and how much each training row's vote counts."""

import copy
from typing import Any, NamedTuple

import numpy as np

from knn_xp.caching import cached_property
from knn_xp.compat import HOST, Array, Place, move
from knn_xp.estimators.checks import check_comparable
from knn_xp.labels import Labels, encode_labels, host_labels, join_labels, row_scales


class Output(NamedTuple):
    """Each training row's class code or target numbers, and the factor on its vote if those differ."""

    values: Array
    scales: Array | None


class Targets:
    """Targets that can be added to. They are joined when next needed, so adding costs only the new rows.

    Parameters
    ----------
    values : ndarray of shape (rows,) or (rows, outputs)
    sample_weight : ndarray of shape (rows,), or None
    """

    def __init__(self, values: np.ndarray, sample_weight: np.ndarray | None) -> None:
        self._parts = [(values, sample_weight)]
        self._outputs: list[Output] = []
        self._moved: tuple[Place, list[Output]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_moved": None}

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self._parts[0][0].shape[1:]

    def joined(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return all the values and sample weights. Rows that came without a weight have 1."""
        parts = self._parts
        if len(parts) > 1:
            weights = None
            if any(given is not None for _, given in parts):
                weights = np.concatenate(
                    [np.ones(len(part)) if given is None else given for part, given in parts]
                )
            parts = self._parts = [(join_labels([part for part, _ in parts]), weights)]
        return parts[0]

    @cached_property
    def voters(self) -> np.ndarray | None:
        """The numbers of the rows that have some weight, or None if all do."""
        weights = self.joined()[1]
        return None if weights is None or weights.all() else np.flatnonzero(weights)

    def outputs(self, place: Place) -> list[Output]:
        """Return what there is to vote on, in ``place``."""
        if not self._outputs:
            self._outputs = self._prepare()
        if place is HOST:
            return self._outputs
        moved = self._moved
        if moved is None or moved[0] != place:
            outputs = [
                Output(move(values, place), None if scales is None else move(scales, place))
                for values, scales in self._outputs
            ]
            moved = self._moved = place, outputs
        return moved[1]

    def add(self, other: Any) -> None:
        """Append the rows of ``other``, of this same class, or raise and change nothing."""
        self._check_shape(other)
        self._parts.append(other.joined())
        self._outputs, self._moved = [], None
        vars(self).pop("voters", None)

    def _check_shape(self, other: "Targets") -> None:
        if other.row_shape != self.row_shape:
            raise ValueError(
                f"Each row of y has shape {other.row_shape}, but earlier rows had {self.row_shape}."
            )

    def _prepare(self) -> list[Output]:
        return [Output(*self.joined())]


class ClassTargets(Targets):
    """Labels, with one output for each column.

    Attributes
    ----------
    classes : list of ndarray
        Each output's sorted classes: the labels, and any more that were announced in ``classes``.
    class_weights : list
        Each output's ``class_weight``.
    """

    def __init__(
        self, labels: np.ndarray, sample_weight: np.ndarray | None, class_weight: Any, classes: Any = None
    ) -> None:
        super().__init__(labels.copy(), sample_weight)
        encoded = [encode_labels(column, len(labels)) for column in _columns(labels)]
        self.classes = [output.classes for output in encoded]
        if classes is not None:
            self.classes = self._united([host_labels(each) for each in classes], "classes")
        given = class_weight if isinstance(class_weight, list) else [class_weight] * len(encoded)
        if len(given) != len(encoded):
            raise ValueError(f"class_weight lists {len(given)} outputs, but y has {len(encoded)}.")
        self.class_weights = [copy.copy(each) for each in given]
        self._outputs = self._weighted(encoded)

    def add(self, other: Any) -> None:
        self._check_shape(other)
        self.classes = self._united(other.classes, "y")
        super().add(other)

    def _united(self, classes: list[np.ndarray], name: str) -> list[np.ndarray]:
        if len(classes) != len(self.classes) or not all(more.ndim == 1 and more.size for more in classes):
            raise ValueError(f"{name} must list some labels for each of the {len(self.classes)} outputs.")
        united = []
        for known, more in zip(self.classes, classes, strict=True):
            check_comparable(known, more, name)
            united.append(encode_labels(join_labels([known, more]), len(known) + len(more)).classes)
        return united

    def _prepare(self) -> list[Output]:
        return self._weighted([encode_labels(column, len(column)) for column in _columns(self.joined()[0])])

    def _weighted(self, encoded: list[Labels]) -> list[Output]:
        outputs = []
        for (seen, codes), classes, class_weight in zip(
            encoded, self.classes, self.class_weights, strict=True
        ):
            if len(seen) < len(classes):
                codes = np.searchsorted(classes, seen.astype(classes.dtype)).astype(np.int64)[codes]
            outputs.append(Output(codes, row_scales(Labels(classes, codes), self.joined()[1], class_weight)))
        return outputs


def _columns(labels: np.ndarray) -> np.ndarray:
    return labels.reshape(len(labels), -1).T
