"""The six public estimators."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from knn_xp.compat import HOST, Array
from knn_xp.estimators.base import Unsupervised, check_mode
from knn_xp.estimators.checks import check_comparable
from knn_xp.estimators.classifying import Classifying
from knn_xp.estimators.nearest import ByCount, VotingByCount
from knn_xp.estimators.radius import ByRadius, VotingByRadius
from knn_xp.estimators.regressing import Regressing
from knn_xp.estimators.targets import ClassTargets
from knn_xp.labels import join_labels
from knn_xp.scaling import Scaling


@dataclass(eq=False, repr=False, kw_only=True)
class NearestNeighbors(ByRadius, ByCount, Unsupervised):
    """Exact search for the nearest rows, or for those within a radius.

    >>> NearestNeighbors(n_neighbors=2).fit([[0], [1], [5]]).kneighbors([[4]])
    (array([[1., 3.]]), array([[2, 1]]))

    Parameters
    ----------
    n_neighbors, radius, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in scikit-learn.
    scale, engine, device, memory_limit, progress
        As for `KNeighborsClassifier`.
    """

    n_neighbors: int = 5
    radius: float = 1.0


@dataclass(eq=False, repr=False, kw_only=True)
class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ByCount, Unsupervised):
    """Turn rows into a sparse graph of their nearest training rows.

    >>> KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]]).transform([[4]]).toarray()
    array([[0., 3., 1.]])

    Parameters
    ----------
    mode : {"distance", "connectivity"}
        With "distance" each row gets one extra neighbour, since a training row finds itself.
    n_neighbors, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in scikit-learn.
    scale, engine, device, memory_limit, progress
        As for `KNeighborsClassifier`.
    """

    mode: str = "distance"
    n_neighbors: int = 5

    def transform(self, X: Any) -> Any:
        """Return a SciPy CSR matrix of shape (queries, rows)."""
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _fit(self, X: Any, items: Array, scaling: Scaling | None = None) -> None:
        check_mode(self.mode)
        super()._fit(X, items, scaling)


@dataclass(eq=False, repr=False)
class KNeighborsClassifier(Classifying, VotingByCount):
    """Label each query by a vote of its nearest training rows.

    >>> KNeighborsClassifier(3).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[0.9], [2.5]])
    array([0, 1])

    Parameters
    ----------
    n_neighbors, weights, metric, p, metric_params
        As in scikit-learn. Metrics that `Index` lacks, functions and "precomputed" run on the host.
    algorithm, leaf_size
        Accepted so that existing code runs. The search plans itself, and is always exact.
    ties : {"lowest", "nearest"}
        Whether a tied vote goes to the lowest class or to the one with the nearest member.
    class_weight : dict, "balanced", or a list of those with one for each output, optional
        Multiplies the votes for each class.
    scale : {"none", "minmax", "standard"}
        Column scaling, learnt from the training rows.
    engine, device, memory_limit, n_jobs
        As for `Index`. They can be changed after fitting.
    progress : bool
        Whether searches draw a progress bar on standard error.

    Attributes
    ----------
    classes_, outputs_2d_, effective_metric_, effective_metric_params_
    n_features_in_, feature_names_in_, n_samples_fit_
        As in scikit-learn.
    """

    class_weight: Any = field(default=None, kw_only=True)


@dataclass(eq=False, repr=False)
class KNeighborsRegressor(Regressing, VotingByCount):
    """Predict the mean target of each query's nearest training rows.

    >>> KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])

    Parameters
    ----------
    n_neighbors, weights, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in scikit-learn.
    scale, engine, device, memory_limit, progress
        As for `KNeighborsClassifier`.
    """


@dataclass(eq=False, repr=False)
class RadiusNeighborsClassifier(Classifying, VotingByRadius):
    """Label each query by a vote of the training rows within a radius.

    >>> RadiusNeighborsClassifier(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[2.5]])
    array([1])

    Parameters
    ----------
    outlier_label : label, "most_frequent", or a list with a label for each output, optional
        The answer for a query with no neighbour. Without one, such a query is an error.
    radius, weights, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in scikit-learn.
    ties, scale, engine, device, memory_limit, progress
        As for `KNeighborsClassifier`.
    """

    outlier_label: Any = field(default=None, kw_only=True)

    @property
    def outlier_label_(self) -> list[Any] | None:
        """For each output, the answer for a query with no neighbour."""
        self._check_fitted()
        return self._outlier_labels(self._targets)

    def _outlier_labels(self, targets: ClassTargets) -> list[Any] | None:
        given, outputs = self.outlier_label, len(targets.classes)
        if given is None:
            return None
        if isinstance(given, str) and given == "most_frequent":
            pairs = zip(targets.classes, targets.outputs(HOST), strict=True)
            return [classes[np.bincount(codes, scales).argmax()] for classes, (codes, scales) in pairs]
        labels = [given] * outputs if np.isscalar(given) else list(given)
        if len(labels) != outputs:
            raise ValueError(f"outlier_label lists {len(labels)} labels, but y has {outputs} outputs.")
        for classes, label in zip(targets.classes, labels, strict=True):
            if not np.isscalar(label):
                raise TypeError(f"outlier_label must be one label for each output, but holds {label!r}.")
            check_comparable(classes, np.array([label]), "outlier_label")
        return labels

    def _check_vote(self, targets: ClassTargets) -> None:
        super()._check_vote(targets)
        self._outlier_labels(targets)

    def _answers(self) -> list[np.ndarray]:
        """Return each output's classes, followed by its outlier label if that is not one of them."""
        known, labels = self._targets.classes, self.outlier_label_
        if labels is None:
            return list(known)
        return [
            classes if label in classes else join_labels([classes, np.array([label])])
            for classes, label in zip(known, labels, strict=True)
        ]

    def _answer_lonely(self, answers: list[np.ndarray], lonely: np.ndarray) -> None:
        if (labels := self.outlier_label_) is None:
            raise ValueError(
                f"No neighbors found within radius={self.radius} for {lonely.sum()} of {len(lonely)} "
                f"queries, first in row {lonely.argmax()}, so they have no class. Use a larger radius, or "
                "set outlier_label."
            )
        for answer, classes, label in zip(answers, self._targets.classes, labels, strict=True):
            is_label = classes == label
            if not is_label.any():
                warnings.warn(
                    f"Outlier label {label} is not in training classes, so outliers' probabilities are 0.",
                    stacklevel=2,
                )
            code = is_label.argmax() if is_label.any() else len(classes)
            answer[lonely] = is_label if answer.ndim == 2 else code


@dataclass(eq=False, repr=False)
class RadiusNeighborsRegressor(Regressing, VotingByRadius):
    """Predict the mean target of the training rows within a radius, or NaN with a warning if there are none.

    >>> RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])

    Parameters
    ----------
    radius, weights, algorithm, leaf_size, metric, p, metric_params, n_jobs
        As in scikit-learn.
    scale, engine, device, memory_limit, progress
        As for `KNeighborsClassifier`.
    """

    def _answer_lonely(self, answers: list[np.ndarray], lonely: np.ndarray) -> None:
        # Callers filter this warning by scikit-learn's wording.
        warnings.warn(
            "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=2
        )
        answers[0][lonely] = np.nan
