"""Finding all rows within a radius. The answers are ragged, so they are gathered and voted on the host."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.neighbors._base import RadiusNeighborsMixin

from knn_xp.compat import HOST, Array, move, to_host
from knn_xp.estimators import ragged
from knn_xp.estimators.base import Base, check_mode
from knn_xp.estimators.matrix import MatrixIndex
from knn_xp.estimators.supervised import Count, Supervised, cast_votes
from knn_xp.estimators.training import Searcher
from knn_xp.inputs import as_array
from knn_xp.metrics import Metric
from knn_xp.search.engines import wants_kernels
from knn_xp.search.index import Index, Queries
from knn_xp.search.radius import Within
from knn_xp.search.select import no_neighbours
from knn_xp.vote import check_rules

_PAIR_BYTES = 64
# Differences below which the whole distance matrix is quicker than a search that has to find its room.
_SMALL_JOB = 1 << 17


# scikit-learn's own functions recognise a neighbour search by its mixin, whose searches are replaced here.
@dataclass(eq=False, repr=False)
class ByRadius(Base, RadiusNeighborsMixin):
    radius: float = 1.0

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Find the training rows at most ``radius`` from each query.

        Parameters
        ----------
        X : array of shape (queries, columns), optional
            Without it, each training row is searched for, leaving itself out.
        radius : float or array of shape (queries,), optional
        return_distance : bool
        sort_results : bool
            Whether to order by (distance, row number), rather than by row number.

        Returns
        -------
        distances, indices : object ndarrays of shape (queries,)
            Each holds one NumPy array a query. Only the indices unless ``return_distance``.
        """
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        distances, indices, offsets = self._all_within(X, radius, sort_results)
        indices = ragged.split(indices, offsets)
        return (ragged.split(distances, offsets), indices) if return_distance else indices

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return `radius_neighbors` as a SciPy CSR matrix of shape (queries, rows), of ones or distances."""
        check_mode(mode)
        return self._graph(self._all_within(X, radius, sort_results), mode)

    def _all_within(self, X: Any, radius: Any, nearest_first: bool) -> Within:
        return ragged.joined(list(self._steps_within(*self._prepare(X), radius, nearest_first)))

    def _steps_within(
        self, searcher: Searcher, queries: Queries, radius: Any, nearest_first: bool
    ) -> Iterator[Within]:
        """Search a few queries at a time, as many as should keep their pairs within the memory limit."""
        count, pairs = queries.rows.shape[0], searcher.batch_bytes // _PAIR_BYTES
        radii = _check_radii(self.radius if radius is None else radius, count)
        start, size = 0, max(1, pairs // self.n_samples_fit_)
        with self._progress(count) as (most, advance):
            while start < count:
                stop = min(start + min(size, most), count)
                own_radii = radii[start:stop] if radii.ndim else radii
                some = to_host(queries.rows[start:stop, ...])
                found = _search(searcher.index, some, float(own_radii.max()), nearest_first, self.engine)
                size = max(1, min(64 * size, pairs * len(some) // (len(found.indices) + len(some))))
                if radii.ndim:
                    found = ragged.only(found, found.distances <= ragged.per_pair(found, own_radii))
                if queries.are_training_rows:
                    found = ragged.only(
                        found, found.indices != ragged.per_pair(found, np.arange(start, stop))
                    )
                advance(stop - start)
                start = stop
                yield found


class VotingByRadius(ByRadius, Supervised):
    def _poll(self, searcher: Searcher, queries: Queries, count: Count) -> Sequence[Array]:
        check_rules(self.weights)
        outputs, sample_weight = self._targets.outputs(HOST), self._targets.joined()[1]
        total, start = queries.rows.shape[0], 0
        answers: list[np.ndarray] = []
        lonely = np.ones(total, bool)

        def record(members: np.ndarray, parts: tuple[np.ndarray, ...]) -> None:
            if not answers:
                answers.extend(np.zeros((total, *part.shape[1:]), part.dtype) for part in parts)
            for answer, part in zip(answers, parts, strict=True):
                answer[members] = part
            lonely[members] = False

        for within in self._steps_within(searcher, queries, None, nearest_first=True):
            if sample_weight is not None:
                within = ragged.only(within, sample_weight[within.indices] > 0)
            # A weight function might compare a query's distances, so it must not see padding.
            for members, found, present in ragged.rectangles(within, padded=not callable(self.weights)):
                record(start + members, cast_votes(outputs, found, self.weights, count, present))
            start += len(within.offsets) - 1
        if not answers:
            # A vote of no queries at all gives the shape of the answers.
            record(np.arange(0), cast_votes(outputs, no_neighbours(HOST, 0, 1), None, count))
        if lonely.any():
            self._answer_lonely(answers, lonely)
        return [move(answer, queries.place) for answer in answers]

    @abstractmethod
    def _answer_lonely(self, answers: list[np.ndarray], lonely: np.ndarray) -> None:
        """Fill in the answers of the queries that have no neighbour, which are zero so far."""


def _search(
    index: Index | MatrixIndex, queries: np.ndarray, radius: float, nearest_first: bool, engine: str
) -> Within:
    """Return the rows within ``radius``, in the order of (distance, row number) or else of row number."""
    rows = index.rows
    if isinstance(index, MatrixIndex):
        found = index.within(queries, radius)
    elif isinstance(rows, np.ndarray) and len(queries) * rows.size <= _SMALL_JOB:
        found = ragged.within_matrix(_all_distances(index.setting.metric, queries, rows, engine), radius)
    else:
        found = index.search_radius(queries, radius)
        return found if nearest_first else ragged.by_row(found, len(index))
    return ragged.by_distance(found) if nearest_first else found


def _all_distances(metric: Metric, queries: np.ndarray, rows: np.ndarray, engine: str) -> np.ndarray:
    """Return the very distances that a search reports, which `pairwise_distances` only comes close to."""
    if not metric.needs_pow and wants_kernels(engine, len(queries) * rows.size):
        from knn_xp.kernels.cpu.pairwise import distance_matrix

        return distance_matrix(metric, queries, rows)
    # With the columns outermost in memory, NumPy's loops are long ones however narrow the rows are.
    with np.errstate(all="ignore"):
        return metric.distance(np.asfortranarray(queries)[:, None], np.asfortranarray(rows))


def _check_radii(radius: Any, queries: int) -> np.ndarray:
    radii = to_host(as_array(radius, "radius")).astype(np.float64)
    if radii.shape not in ((), (queries,)) or not (radii >= 0).all():
        raise ValueError(
            f"radius must be 0 or more, once or for each of {queries} queries, but is {radius!r}."
        )
    return radii
