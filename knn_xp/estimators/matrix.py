"""Search by blocks of the distance matrix, for metrics that only scikit-learn or the caller can compute."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn.metrics import DistanceMetric, pairwise_distances
from sklearn.metrics.pairwise import PAIRWISE_BOOLEAN_FUNCTIONS

from knn_xp.compat import HOST, Array, move, place_of, slices, to_host
from knn_xp.estimators import ragged
from knn_xp.estimators.metric import MetricChoice
from knn_xp.inputs import as_queries, as_rows
from knn_xp.resources import choose_resources
from knn_xp.search.index import Queries
from knn_xp.search.radius import Within
from knn_xp.search.select import Neighbours, best_of_matrix


class MatrixIndex:
    """The part of `Index` that the estimators use. It runs on the host, and has the same tie rule.

    If ``X`` is only some of the training rows, ``numbers`` says which columns of precomputed distances apply.
    """

    def __init__(
        self,
        X: Array,
        metric: MetricChoice,
        n_jobs: int | None,
        memory_limit: Any,
        numbers: np.ndarray | None,
    ) -> None:
        self._metric, self._n_jobs, self._numbers = metric, n_jobs, numbers
        rows, self._item_shape = as_rows(X, "X")
        self.rows = np.array(self._checked(rows), order="C")
        self.resources = choose_resources(HOST, n_jobs, memory_limit)
        if metric.name == "precomputed" and numbers is None and rows.shape[0] != rows.shape[1]:
            raise ValueError(f"Precomputed matrix must be square, but X has shape {tuple(rows.shape)}.")

    def check_queries(self, queries: Array | None) -> Queries:
        if queries is None:
            return Queries(self.rows, HOST, lone=False, are_training_rows=True)
        rows, _ = as_queries(queries, self._item_shape, "X")
        return Queries(self._checked(rows), place_of(rows), lone=False, are_training_rows=False)

    def map_neighbours(
        self, queries: Queries, k: int, function: Callable[[Neighbours], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        parts = [function(found) for found in self._nearest(queries.rows, k)]
        return tuple(move(np.concatenate(answers), queries.place) for answers in zip(*parts, strict=True))

    def within(self, queries: np.ndarray, radius: float) -> Within:
        """Return the rows at most ``radius`` from each query, in row order."""
        return ragged.joined([ragged.within_matrix(block, radius) for block in self._distances(queries)])

    def _nearest(self, queries: np.ndarray, k: int) -> Iterator[Neighbours]:
        for distances in self._distances(queries):
            undefined = np.isnan(distances)
            found = best_of_matrix(
                np.where(undefined, np.inf, distances) if undefined.any() else distances, k
            )
            if np.take_along_axis(undefined, found.indices, axis=1).any():
                raise ValueError(
                    f"Some query has fewer than {k} training rows at a defined distance: metric="
                    f"{self._metric.name!r} gives NaN for the rest. Drop such rows, or use another metric."
                )
            yield found

    def _distances(self, queries: np.ndarray) -> Iterator[np.ndarray]:
        """Yield float64 distances from a few queries at a time to every training row."""
        name, params = self._metric.effective()
        dtype = bool if name in PAIRWISE_BOOLEAN_FUNCTIONS else np.float64
        rows = self.rows if name == "precomputed" else self.rows.astype(dtype, copy=False)
        for block in slices(len(queries), self.resources.memory // (48 * max(rows.shape))):
            some = queries[block].astype(dtype)
            if name == "precomputed":
                yield some if self._numbers is None else some[:, self._numbers]
            elif isinstance(name, DistanceMetric):
                yield np.asarray(name.pairwise(some, rows), np.float64)
            else:
                distances = pairwise_distances(some, rows, name, n_jobs=self._n_jobs, **params)
                yield distances.astype(np.float64, copy=False)

    def _checked(self, given: Array) -> np.ndarray:
        rows = to_host(given)
        self._metric.check_values(rows)
        if self._metric.name == "precomputed" and rows.min() < 0:
            raise ValueError(f"Negative values in data: X holds {rows.min()}, but should hold distances.")
        return rows
