"""scikit-learn's ball tree, for its metrics on few columns, where measuring every pair is far slower."""

from collections.abc import Iterator

import numpy as np
from sklearn.neighbors import BallTree

from knn_xp.caching import cached_property
from knn_xp.compat import slices
from knn_xp.estimators import ragged
from knn_xp.estimators.matrix import MatrixIndex
from knn_xp.estimators.metric import MetricChoice
from knn_xp.search.radius import Within
from knn_xp.search.select import Neighbours, merge

_MOST_COLUMNS = 8
# Near half a turn a haversine grows only with the square of this excess, which must still outdo its rounding.
_WIDENING = 1 + 2.0**-20


def suits_a_tree(metric: MetricChoice, columns: int) -> bool:
    """Tell whether a ball tree prunes well here, and may: it relies on the triangle inequality."""
    if metric.name == "minkowski":
        return columns <= _MOST_COLUMNS and 1 <= (metric.p or 2) < np.inf
    if metric.name == "haversine":
        return columns == 2
    return columns <= _MOST_COLUMNS and metric.name in ("seuclidean", "mahalanobis") and bool(metric.params)


class TreeIndex(MatrixIndex):
    """The tree finds and measures the candidates, and our own selection settles their ties."""

    @cached_property
    def _tree(self) -> BallTree:
        name, params = self._metric.effective()
        arrays = {key: value if key == "p" else np.array(value, np.float64) for key, value in params.items()}
        return BallTree(self.rows, metric=name, **arrays)

    def within(self, queries: np.ndarray, radius: float) -> Within:
        # The tree rounds the radius to a form of its own, so it looks further and the distances decide.
        reach = radius * _WIDENING
        if self._metric.name == "haversine" and reach >= np.pi:
            # Past half a turn, that form would shrink again.
            reach = np.inf
        indices, distances = self._tree.query_radius(queries, reach, return_distance=True)
        offsets = np.cumulative_sum([len(rows) for rows in indices], include_initial=True)
        found = Within(np.concatenate(distances), np.concatenate(indices), offsets)
        return ragged.by_row(ragged.only(found, found.distances <= radius), len(self.rows))

    def _nearest(self, queries: np.ndarray, k: int, spare: int = 1) -> Iterator[Neighbours]:
        """Ask for ``spare`` rows beyond the k-th, and again for more where the last of them ties with it."""
        count = min(k + spare, len(self.rows))
        for block in slices(len(queries), self.resources.for_batch // (96 * count)):
            distances, indices = self._tree.query(queries[block], count)
            tied = (distances[:, -1] == distances[:, k - 1]) & (count < len(self.rows))
            found = merge(Neighbours(distances, indices.astype(np.int64, copy=False)), k=k)
            del distances, indices
            if tied.any():
                redone = self._nearest(queries[block][tied], k, 8 * spare)
                found.indices[tied] = np.concatenate([part.indices for part in redone])
            yield found
