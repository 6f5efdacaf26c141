"""Turning votes into labels and class probabilities."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from knn_xp.compat import HOST, Array, Place, namespace, place_of, to_host
from knn_xp.estimators.base import can_grow
from knn_xp.estimators.checks import check_comparable, check_discrete, check_label_table
from knn_xp.estimators.supervised import Supervised
from knn_xp.estimators.targets import ClassTargets
from knn_xp.labels import check_present, check_sample_weight, decode_labels, join_labels
from knn_xp.vote import check_rules, probabilities, winners


@dataclass(eq=False, repr=False, kw_only=True)
class Classifying(ClassifierMixin, Supervised):
    ties: str = "lowest"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def classes_(self) -> Any:
        """The sorted labels, on the host. With several outputs, a list of such arrays."""
        return self._targets.classes if self.outputs_2d_ else self._targets.classes[0]

    @property
    def outputs_2d_(self) -> bool:
        """Whether there are several outputs."""
        self._check_fitted()
        return bool(self._targets.row_shape)

    @available_if(can_grow)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, with the result of fitting all the rows at once.

        New labels may appear at any time. Those in ``classes`` get a column of `predict_proba` at once.
        """
        return self._partial_fit(X, y, sample_weight, classes=classes)

    def predict(self, X: Any) -> Any:
        """Return each query's label, of shape (queries,) or (queries, outputs).

        With ``X=None`` each training row is labelled by the others. Numbers come back where the queries were,
        and text on the host.
        """
        return self._predict(X)

    def predict_proba(self, X: Any) -> Any:
        """Return each class's share of the votes, of shape (queries, classes), or a list of those."""

        def count(output: int, codes: Array, votes: Array) -> Array:
            return probabilities(codes, votes, len(self._targets.classes[output]))

        shares = self._poll(*self._prepare(X), count)
        return list(shares) if self.outputs_2d_ else shares[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of queries with every output right. ``X=None`` scores by leave-one-out."""
        predicted = self._predict(X, HOST)
        truth = check_label_table(y, len(predicted))
        if truth.shape != predicted.shape:
            raise ValueError(f"y has shape {truth.shape}, but the predictions have {predicted.shape}.")
        check_present(truth)
        check_comparable(predicted, truth, "y")
        weights = None if sample_weight is None else check_sample_weight(sample_weight, len(truth))
        return float(np.average((predicted == truth).reshape(len(truth), -1).all(axis=1), weights=weights))

    def _predict(self, X: Any, place: Place | None = None) -> Any:
        def count(output: int, codes: Array, votes: Array) -> Array:
            return winners(codes, votes, len(self._targets.classes[output]), self.ties)[0]

        check_rules(self.weights, self.ties)
        codes = self._poll(*self._prepare(X, place), count)
        labels = [decode_labels(*pair) for pair in zip(self._answers(), codes, strict=True)]
        if not self.outputs_2d_:
            return labels[0]
        if any(isinstance(column, np.ndarray) for column in labels):
            return join_labels([to_host(column)[:, None] for column in labels], axis=1)
        with place_of(labels[0]).current():
            return namespace(labels[0]).stack(labels, axis=1)

    def _answers(self) -> list[np.ndarray]:
        """Return the label that each code stands for, for each output."""
        return list(self._targets.classes)

    def _make_targets(
        self, y: Any, sample_weight: np.ndarray | None, rows: int, adding: bool, classes: Any = None
    ) -> ClassTargets:
        labels = check_label_table(y, rows)
        check_discrete(labels)
        # Added rows may lack a class that `class_weight` names, and the targets that they join apply it.
        class_weight = None if adding else getattr(self, "class_weight", None)
        return ClassTargets(
            labels, sample_weight, class_weight, classes if classes is None or labels.ndim == 2 else [classes]
        )

    def _check_vote(self, targets: ClassTargets) -> None:
        check_rules(self.weights, self.ties)
