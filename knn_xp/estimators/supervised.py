"""What classifiers and regressors share: fitting with targets, and weighing each neighbour's vote."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from knn_xp.compat import Array
from knn_xp.estimators.base import Base
from knn_xp.estimators.checks import check_items
from knn_xp.estimators.targets import Output, Targets
from knn_xp.estimators.training import Searcher
from knn_xp.labels import check_sample_weight, gather
from knn_xp.scaling import Scaling
from knn_xp.search.index import Queries
from knn_xp.search.select import Neighbours
from knn_xp.vote import Weights, check_rules, vote_weights

# Turns an output's number, its neighbours' values and their votes into one answer for each query.
Count: TypeAlias = Callable[[int, Array, Array], Array]


@dataclass(eq=False, repr=False, kw_only=True)
class Supervised(Base):
    """Fitting with targets. A subclass says how to read them, and another how to find the voters."""

    weights: Weights = "uniform"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Remember the rows and their targets.

        Parameters
        ----------
        X : array of shape (rows, columns) or (images, height, width)
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            Multiplies each row's vote. A row of weight 0 takes no part in predictions.
        """
        items = check_items(X, self.metric)
        return self._fit_targets(X, items, self._read_targets(y, sample_weight, items.shape[0]))

    def _fit_targets(self, X: Any, items: Array, targets: Targets, scaling: Scaling | None = None) -> Self:
        self._check_vote(targets)
        self._fit(X, items, scaling)
        self._targets: Any = targets
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, **extra: Any) -> Self:
        if not self.__sklearn_is_fitted__():
            items = check_items(X, self.metric)
            return self._fit_targets(X, items, self._read_targets(y, sample_weight, items.shape[0], **extra))
        rows = self._training.checked_copy(self._check_like_training(X))
        self._targets.add(self._read_targets(y, sample_weight, len(rows), adding=True, **extra))
        self._add(rows)
        return self

    def _read_targets(
        self, y: Any, sample_weight: Any, rows: int, adding: bool = False, **extra: Any
    ) -> Targets:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if sample_weight is not None:
            sample_weight = check_sample_weight(sample_weight, rows, allow_all_zero=adding)
        return self._make_targets(y, sample_weight, rows, adding, **extra)

    def _check_vote(self, targets: Any) -> None:
        check_rules(self.weights)

    @abstractmethod
    def _make_targets(self, y: Any, sample_weight: np.ndarray | None, rows: int, adding: bool) -> Targets:
        """Check ``y``, the targets of ``rows`` rows, which with ``adding`` will join those already fitted."""

    @abstractmethod
    def _poll(self, searcher: Searcher, queries: Queries, count: Count) -> Sequence[Array]:
        """Find each query's neighbours and ``count`` their votes, with one array for each output."""


def cast_votes(
    outputs: list[Output], found: Neighbours, weights: Weights, count: Count, present: Array | None = None
) -> tuple[Array, ...]:
    """Weigh each query's neighbours and ``count`` them for each output. ``present`` is 0 for padding."""
    answers = []
    for number, (values, row_scales) in enumerate(outputs):
        scales = present
        if row_scales is not None:
            scales = gather(row_scales, found.indices) * (1.0 if present is None else present)
        answers.append(
            count(number, gather(values, found.indices), vote_weights(found.distances, weights, scales))
        )
    return tuple(answers)
