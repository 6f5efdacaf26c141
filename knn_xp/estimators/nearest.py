"""Finding the k nearest rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.neighbors._base import KNeighborsMixin

from knn_xp.compat import HOST, Array, slices
from knn_xp.estimators.base import Base, check_mode
from knn_xp.estimators.checks import InputError
from knn_xp.estimators.supervised import Count, Supervised, cast_votes
from knn_xp.estimators.training import Searcher
from knn_xp.inputs import check_k
from knn_xp.search.index import Queries
from knn_xp.search.radius import Within
from knn_xp.search.select import Neighbours, renumber, without_self
from knn_xp.vote import check_rules, in_pieces


# scikit-learn's own functions recognise a neighbour search by its mixin, whose methods are all replaced here.
@dataclass(eq=False, repr=False)
class ByCount(Base, KNeighborsMixin):
    n_neighbors: int = 5

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Find each query's nearest training rows, ordered by (distance, row number).

        Parameters
        ----------
        X : array of shape (queries, columns), optional
            Without it, each training row is searched for, leaving itself out.
        n_neighbors : int, optional
        return_distance : bool

        Returns
        -------
        distances, indices : arrays of shape (queries, n_neighbors)
            Where the queries were. Only the indices unless ``return_distance``.
        """
        wanted = slice(0 if return_distance else 1, None)
        found = self._map_neighbours(*self._prepare(X), n_neighbors, lambda found: found[wanted])
        return found if return_distance else found[0]

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Return `kneighbors` as a SciPy CSR matrix of shape (queries, rows), of ones or of distances."""
        check_mode(mode)
        distances, indices = self._map_neighbours(*self._prepare(X, HOST), n_neighbors, tuple)
        offsets = np.arange(0, indices.size + 1, indices.shape[1])
        return self._graph(Within(distances.ravel(), indices.ravel(), offsets), mode)

    def _map_neighbours(
        self,
        searcher: Searcher,
        queries: Queries,
        n_neighbors: int | None,
        function: Callable[[Neighbours], tuple[Array, ...]],
    ) -> tuple[Array, ...]:
        """As ``Index.map_neighbours``, in steps small enough for a progress bar."""
        rows, leave_self_out, done = queries.rows, queries.are_training_rows, 0
        try:
            k = self.n_neighbors if n_neighbors is None else n_neighbors
            k = check_k(k, self.n_samples_fit_, leaving_one_out=leave_self_out)
        except ValueError as error:
            raise InputError(f"n_neighbors does not suit n_samples={self.n_samples_fit_}: {error}") from None
        if searcher.numbers is not None:
            k = max(1, min(k, searcher.numbers.shape[0] - leave_self_out))
            check_k(k, searcher.numbers.shape[0], leaving_one_out=leave_self_out)

        def visit(found: Neighbours) -> tuple[Array, ...]:
            nonlocal done
            count = found.indices.shape[0]
            found = renumber(found, 0, searcher.numbers)
            if leave_self_out:
                found = without_self(found, done + searcher.work.arange(count))
            done += count
            advance(count)
            return function(found)

        with self._progress(rows.shape[0]) as (most, advance):
            parts = [
                searcher.index.map_neighbours(
                    queries._replace(rows=rows[step, ...], are_training_rows=False), k + leave_self_out, visit
                )
                for step in slices(rows.shape[0], most)
            ]
        if len(parts) == 1:
            return parts[0]
        with queries.place.current():
            return tuple(map(queries.place.xp.concat, zip(*parts, strict=True)))


class VotingByCount(ByCount, Supervised):
    def _poll(self, searcher: Searcher, queries: Queries, count: Count) -> Sequence[Array]:
        check_rules(self.weights)
        if (voters := self._targets.voters) is not None:
            # Bagging leaves rows out by giving them no weight. They must not crowd out those that have some.
            searcher = self._training.among(searcher, voters, self._search_options())
        outputs = self._targets.outputs(searcher.work)

        def vote(found: Neighbours) -> tuple[Array, ...]:
            return cast_votes(outputs, found, self.weights, count)

        return self._map_neighbours(
            searcher, queries, None, lambda found: in_pieces(vote, found, self.weights, searcher.threads)
        )
