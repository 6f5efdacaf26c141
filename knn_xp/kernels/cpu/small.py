"""Search without an index, where even planning would take a good part of the job."""

import numpy as np

from knn_xp.kernels.cpu.copies import EqualRows, sampling_step, shows_copies
from knn_xp.kernels.cpu.costs import direct_work
from knn_xp.kernels.cpu.crew import threads_for, usual_threads
from knn_xp.kernels.cpu.direct import follow, route_for
from knn_xp.kernels.cpu.distance import as_held, held_dtype
from knn_xp.kernels.cpu.jit import kernel
from knn_xp.metrics import Metric
from knn_xp.search.select import Neighbours

# The nanoseconds, values in either array and bytes of a small job.
_MOST_WORK, _MOST_VALUES, _MEMORY = 1e6, 1 << 22, 1 << 25


class SmallSearch:
    """A search for given shapes and dtypes. With ``own``, the queries are the rows and leave themselves out."""

    def __init__(
        self,
        metric: Metric,
        shape: tuple[int, ...],
        count: int,
        dtypes: tuple[np.dtype, np.dtype],
        k: int,
        own: bool,
    ) -> None:
        (rows, width), sizes = shape, [held_dtype(dtype).itemsize for dtype in dtypes]
        self._k, self._wanted, self._own = k, k + own, own
        work = count * direct_work(metric, rows, width, max(sizes), count, k + own)
        # A Hamming distance does not show that a value was NaN.
        self.fits = (
            metric.name != "hamming" and max(count, rows) * width <= _MOST_VALUES and work <= _MOST_WORK
        )
        self._step, self._shared = sampling_step(rows, width, work, _MEMORY), threads_for(work, 2) > 1
        self._job = metric, count, width, *sizes

    def __call__(self, X: np.ndarray, queries: np.ndarray) -> Neighbours | None:
        """Return the answers, if all the values are plainly finite."""
        queries, X, distinct = as_held(queries), as_held(X), None
        if self._step and shows_copies(X, self._step):
            distinct = EqualRows(X)
            X = X.take(distinct.firsts, axis=0)
        rows, threads = len(X), usual_threads() if self._shared else 1
        best, finite = follow(
            route_for(self._job, 0, rows, min(self._wanted, rows), threads, _MEMORY // threads), queries, X
        )
        if not finite:
            return None
        if distinct:
            best = distinct.with_copies(best, self._wanted)
        if not self._own:
            return best
        others = Neighbours(np.empty((len(queries), self._k)), np.empty((len(queries), self._k), np.int64))
        _without_self(*best, *others)
        return others


@kernel
def _without_self(
    distances: np.ndarray, indices: np.ndarray, others: np.ndarray, other_rows: np.ndarray
) -> None:
    """Do `knn_xp.search.select.without_self` where the queries are all the rows."""
    for query in range(len(others)):
        past_self = np.uint64(0)
        for place in range(np.uint64(others.shape[1])):
            past_self |= np.uint64(indices[query, place] == query)
            others[query, place] = distances[query, place + past_self]
            other_rows[query, place] = indices[query, place + past_self]
