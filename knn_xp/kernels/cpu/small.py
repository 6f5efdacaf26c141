"""Search without an index, where no plan could save as much as it would take to make."""

import functools

import numpy as np

from knn_xp.compat import take_rows
from knn_xp.kernels.cpu.copies import EqualRows, birthday_step, distinct_rows, sampling_step
from knn_xp.kernels.cpu.costs import direct_work, selection_work
from knn_xp.kernels.cpu.crew import LONGEST_SHARE, threads_for, usual_threads
from knn_xp.kernels.cpu.direct import follow, route_for
from knn_xp.kernels.cpu.engine import COMPILED
from knn_xp.kernels.cpu.jit import kernel
from knn_xp.kernels.cpu.matrix import as_held, copied_bytes, held_dtype
from knn_xp.metrics import Metric
from knn_xp.search.select import Neighbours
from knn_xp.search.small import SMALL_MEMORY
from knn_xp.search.zeros import spare_zeros, worth_looking

# The nanoseconds of work that two threads get done while a prepared screen is still being called.
_CALLING_A_SCREEN = 2.5e4
# Fewer rows take less time to search than their copies take to list.
_FEWEST_THINNED = 512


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
        (rows, width), (row_size, query_size) = shape, (held_dtype(dtype).itemsize for dtype in dtypes)
        self._job, self._k, self._wanted = (metric, count, width, row_size, query_size), k, k + own
        work = count * direct_work(metric, rows, width, max(row_size, query_size), count, k + own)
        self._step = sampling_step(rows, width, work, SMALL_MEMORY) if 48 * rows <= SMALL_MEMORY else 0
        self._work, self._as_it_is = work, _goes_directly(self._job, rows, k + own)
        self._may_copy = max(rows * row_size, count * query_size) * width <= SMALL_MEMORY
        self.beats_any_screen = self._may_copy and work < _CALLING_A_SCREEN + _finishing(
            self._job, rows, k + own
        )
        self._may_be_zeros = worth_looking(metric, shape, count)
        # A Hamming distance does not show that a value was NaN.
        self.may_fit = metric.name != "hamming" and 16 * count * (k + own) <= SMALL_MEMORY

    def __call__(self, X: np.ndarray, queries: np.ndarray, most_threads: int = 0) -> Neighbours | None:
        """Return the answers, if the job is small and all its values are plainly finite.

        Without ``most_threads``, the environment says how many may be used.
        """
        if not self._may_copy and (copied_bytes(X) or copied_bytes(queries)):
            return None
        if self._may_be_zeros and len(spare_zeros(X.shape, queries)):
            return None
        distinct = self._step and self._thinned(X)
        if not (distinct or self._as_it_is):
            return None
        threads = threads_for(self._work, most_threads) if most_threads else usual_threads(self._work)
        held = as_held(take_rows(X, distinct.firsts) if distinct else X, threads)
        queries, X = held if queries is X and not distinct else as_held(queries, threads), held
        rows, wanted = len(X), self._wanted
        best, finite = follow(
            route_for(self._job, 0, rows, min(wanted, rows), threads, SMALL_MEMORY // threads), queries, X
        )
        if not finite:
            return None
        if distinct:
            best = distinct.with_copies(best, wanted)
        if wanted == self._k:
            return best
        others = Neighbours(np.empty((len(queries), self._k)), np.empty((len(queries), self._k), np.int64))
        _without_self(*best, *others)
        return others

    def _thinned(self, X: np.ndarray) -> EqualRows | None:
        """Return the sets of equal rows, if that leaves a small job."""
        estimate = distinct_rows(X, self._step)
        if estimate == len(X) or not _goes_directly(self._job, estimate, self._wanted):
            return None
        distinct = EqualRows(X)
        rows = len(distinct.firsts)
        fits = rows * X.shape[1] * 8 <= SMALL_MEMORY and _goes_directly(self._job, rows, self._wanted)
        return distinct if fits else None


def held_and_thinned(rows: np.ndarray) -> tuple[np.ndarray, EqualRows | None]:
    """Ready a few rows for many small searches. If many are copies, return one of each, and their sets."""
    rows = as_held(rows)
    if len(rows) < _FEWEST_THINNED or distinct_rows(rows, birthday_step(len(rows))) == len(rows):
        return rows, None
    distinct = EqualRows(rows)
    return take_rows(rows, distinct.firsts), distinct


def _finishing(job: tuple[Metric, int, int, int, int], rows: int, k: int) -> float:
    """Return what even the best screen takes to select and verify."""
    _, count, width, row_size, _ = job
    return count * (selection_work(rows, k) + k * COMPILED.verify_pair(rows, width, row_size, count * k))


@functools.lru_cache(256)
def _goes_directly(job: tuple[Metric, int, int, int, int], rows: int, k: int) -> bool:
    metric, count, width, *sizes = job
    work = count * direct_work(metric, rows, width, max(sizes), count, min(k, rows))
    # A screen must be chosen and built, and still has to select and verify. It seldom saves half of the rest.
    coding = 2 * COMPILED.setup + (rows + count) * COMPILED.encode_row(width)
    return work < min(2.5 * coding + _finishing(job, rows, k), 2 * LONGEST_SHARE)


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
