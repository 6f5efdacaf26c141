"""Turning votes into weighted means."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from knn_xp.compat import HOST, Array, Place
from knn_xp.estimators.base import can_grow
from knn_xp.estimators.supervised import Supervised
from knn_xp.estimators.targets import Targets
from knn_xp.labels import check_sample_weight, check_targets
from knn_xp.vote import weighted_mean


class Regressing(RegressorMixin, Supervised):
    @available_if(can_grow)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add rows, with the result of fitting all the rows at once."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """Return the neighbours' weighted mean, of shape (queries,) or (queries, outputs), in float64.

        It comes back where the queries were. With ``X=None`` each training row is predicted from the others.
        """
        return self._predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R squared, averaged over the outputs. ``X=None`` scores by leave-one-out."""
        predicted = self._predict(X, HOST)
        weights = None if sample_weight is None else check_sample_weight(sample_weight, len(predicted))
        return float(r2_score(check_targets(y, len(predicted)), predicted, sample_weight=weights))

    def _predict(self, X: Any, place: Place | None = None) -> Array:
        def count(output: int, targets: Array, votes: Array) -> Array:
            return weighted_mean(targets, votes)

        return self._poll(*self._prepare(X, place), count)[0]

    def _make_targets(self, y: Any, sample_weight: np.ndarray | None, rows: int, adding: bool) -> Targets:
        return Targets(check_targets(y, rows), sample_weight)
