"""A short cut for plain NumPy searches that take less time than building an index, or calling on one, would."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from knn_xp.caching import cached_property
from knn_xp.metrics import Metric, get_metric
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.plan import Setting
from knn_xp.search.select import Neighbours

if TYPE_CHECKING:
    from knn_xp.kernels.cpu.copies import EqualRows
    from knn_xp.kernels.cpu.small import SmallSearch

# The bytes for each of the kernel's scratch, a copy of either array, the sets of equal rows, and interim answers.
SMALL_MEMORY = 1 << 25


def search_small(X: Any, queries: Any, k: Any, metric: Any, options: dict[str, Any]) -> Neighbours | None:
    """Run the direct kernel, or return None to leave the job, and any fault in it, to `Index`."""
    if options and options not in ({"engine": "auto"}, {"engine": "compiled"}):
        return None
    asked = X if queries is None else queries
    if not (
        type(X) is type(asked) is np.ndarray and type(k) is int and type(metric) is str and kernels_loaded()
    ):
        return None
    search = _search_for(metric, X.shape, asked.shape, (X.dtype, asked.dtype), k, queries is None)
    return None if search is None else search(X, asked)


class TinySearches:
    """Does `search_small` for the rows of an index, where no screen could be quicker however well prepared."""

    def __init__(self, rows: np.ndarray, setting: Setting) -> None:
        self._rows, self._metric, self._threads = rows, setting.metric, setting.resources.threads
        self._allowed = not setting.metric.needs_pow and setting.resources.memory >= 5 * SMALL_MEMORY

    @cached_property
    def _kept(self) -> "tuple[np.ndarray, EqualRows | None]":
        from knn_xp.kernels.cpu.small import held_and_thinned

        return held_and_thinned(self._rows)

    def __call__(self, queries: np.ndarray, k: int) -> Neighbours | None:
        search = self._allowed and kernels_loaded() and self._search(self._rows, queries, k)
        if not (search and search.beats_any_screen):
            return None
        rows, distinct = self._kept
        if distinct is None:
            return search(rows, queries, self._threads)
        search = self._search(rows, queries, min(k, len(rows)))
        found = search and search(rows, queries, self._threads)
        return distinct.with_copies(found, k) if found else None

    def _search(self, rows: np.ndarray, queries: np.ndarray, k: int) -> "SmallSearch | None":
        return _search_for(self._metric, rows.shape, queries.shape, (rows.dtype, queries.dtype), k, False)


@functools.lru_cache(256)
def _search_for(
    metric: Metric | str,
    shape: tuple[int, ...],
    asked: tuple[int, ...],
    dtypes: tuple[np.dtype, np.dtype],
    k: int,
    own: bool,
) -> "SmallSearch | None":
    from knn_xp.kernels.cpu.small import SmallSearch

    if not (len(shape) == len(asked) == 2 and all(dtype.kind in "biuf" for dtype in dtypes)):
        return None
    if not (0 < k <= shape[0] - own and asked[1] == shape[1] and 0 not in asked):
        return None
    search = SmallSearch(
        get_metric(metric) if isinstance(metric, str) else metric, shape, asked[0], dtypes, k, own
    )
    return search if search.may_fit else None
