"""Finding all rows within a radius. The answers are ragged, so they are gathered and voted on the host."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.neighbors._base import RadiusNeighborsMixin

from knn_xp.compat import HOST, Array, move, to_host
from knn_xp.estimators.base import Base, check_mode
from knn_xp.estimators.supervised import Count, Supervised, cast_votes
from knn_xp.estimators.training import Searcher
from knn_xp.inputs import as_array
from knn_xp.search.index import Queries
from knn_xp.search.radius import Within
from knn_xp.search.select import Neighbours
from knn_xp.vote import check_rules

_PAIR_BYTES = 64
# Below this many cells, padding costs less than another round of array calls.
_FEW_CELLS = 1 << 14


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
        return (
            (_ragged(distances, offsets), _ragged(indices, offsets))
            if return_distance
            else _ragged(indices, offsets)
        )

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return `radius_neighbors` as a SciPy CSR matrix of shape (queries, rows), of ones or distances."""
        check_mode(mode)
        return self._graph(self._all_within(X, radius, sort_results), mode)

    def _all_within(self, X: Any, radius: Any, nearest_first: bool) -> Within:
        distances, indices, offsets = zip(*self._steps_within(*self._prepare(X), radius), strict=True)
        counts = np.concatenate([np.diff(step) for step in offsets])
        found = Within(
            np.concatenate(distances),
            np.concatenate(indices),
            np.cumulative_sum(counts, include_initial=True),
        )
        if nearest_first:
            return found
        graph = sparse.csr_array(found, shape=(len(counts), self.n_samples_fit_))
        graph.sort_indices()
        return Within(graph.data, graph.indices.astype(np.int64, copy=False), found.offsets)

    def _steps_within(self, searcher: Searcher, queries: Queries, radius: Any) -> Iterator[Within]:
        """Search a few queries at a time, as many as should keep their pairs within the memory limit."""
        count, pairs = queries.rows.shape[0], searcher.batch_bytes // _PAIR_BYTES
        radii = _check_radii(self.radius if radius is None else radius, count)
        start, size = 0, max(1, pairs // self.n_samples_fit_)
        with self._progress(count) as (most, advance):
            while start < count:
                stop = min(start + min(size, most), count)
                own_radii = radii[start:stop] if radii.ndim else radii
                found = searcher.index.search_radius(
                    to_host(queries.rows[start:stop, ...]), float(own_radii.max())
                )
                size = max(1, min(64 * size, pairs * (stop - start) // (len(found.indices) + stop - start)))
                if radii.ndim:
                    found = _only(found, found.distances <= np.repeat(own_radii, np.diff(found.offsets)))
                if queries.are_training_rows:
                    found = _only(
                        found, found.indices != np.repeat(np.arange(start, stop), np.diff(found.offsets))
                    )
                advance(stop - start)
                start = stop
                yield found


class VotingByRadius(ByRadius, Supervised):
    def _poll(self, searcher: Searcher, queries: Queries, count: Count) -> Sequence[Array]:
        check_rules(self.weights)
        outputs, sample_weight = self._targets.outputs(HOST), self._targets.joined()[1]
        total, start = queries.rows.shape[0], 0
        # Counting for no queries at all gives the shape of the answers, even if nobody has a neighbour.
        nobody = Neighbours(np.ones((0, 1)), np.zeros((0, 1), np.int64))
        answers = [
            np.zeros((total, *form.shape[1:]), form.dtype)
            for form in cast_votes(outputs, nobody, None, count)
        ]
        lonely = np.ones(total, bool)
        for within in self._steps_within(searcher, queries, None):
            if sample_weight is not None:
                within = _only(within, sample_weight[within.indices] > 0)
            for members, found, present in _rectangles(within, padded=not callable(self.weights)):
                lonely[start + members] = False
                for answer, part in zip(
                    answers, cast_votes(outputs, found, self.weights, count, present), strict=True
                ):
                    answer[start + members] = part
            start += len(within.offsets) - 1
        if lonely.any():
            self._answer_lonely(answers, lonely)
        return [move(answer, queries.place) for answer in answers]

    @abstractmethod
    def _answer_lonely(self, answers: list[np.ndarray], lonely: np.ndarray) -> None:
        """Fill in the answers of the queries that have no neighbour, which are zero so far."""


def _rectangles(within: Within, *, padded: bool) -> Iterator[tuple[np.ndarray, Neighbours, np.ndarray]]:
    """Yield groups of queries that have neighbours, those as a matrix, and 0 where that is padding.

    A weight function might compare a query's distances, so for those only equal counts share a group.
    """
    counts = np.diff(within.offsets)
    sizes = np.frexp(np.maximum(counts, _FEW_CELLS // len(counts)))[1] if padded else counts
    (found,) = np.nonzero(counts)
    order = found[np.argsort(sizes[found], kind="stable")]
    for members in np.split(order, 1 + np.flatnonzero(np.diff(sizes[order]))) if len(order) else ():
        last = counts[members, None] - 1
        columns = np.arange(last.max() + 1)
        cells = within.offsets[members, None] + np.minimum(columns, last)
        yield members, Neighbours(within.distances[cells], within.indices[cells]), 1.0 * (columns <= last)


def _check_radii(radius: Any, queries: int) -> np.ndarray:
    radii = to_host(as_array(radius, "radius")).astype(np.float64)
    if radii.shape not in ((), (queries,)) or not np.all(radii >= 0):
        raise ValueError(
            f"radius must be 0 or more, once or for each of {queries} queries, but is {radius!r}."
        )
    return radii


def _only(found: Within, kept: np.ndarray) -> Within:
    offsets = np.cumulative_sum(kept, include_initial=True)[found.offsets]
    return Within(found.distances[kept], found.indices[kept], offsets)


def _ragged(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    parts = (values[start:stop] for start, stop in itertools.pairwise(offsets.tolist()))
    return np.fromiter(parts, dtype=object, count=len(offsets) - 1)
