"""A short cut for plain NumPy searches that take less time than building an index, or calling on one, would."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from knn_xp.metrics import Metric, get_metric
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.plan import Setting
from knn_xp.search.select import Neighbours

if TYPE_CHECKING:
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


def search_tiny(rows: np.ndarray, queries: np.ndarray, k: int, setting: Setting) -> Neighbours | None:
    """Do `search_small` for the rows of an index, if no screen could be quicker however well prepared."""
    metric, _, resources = setting
    if not kernels_loaded() or metric.needs_pow or resources.memory < 5 * SMALL_MEMORY:
        return None
    search = _search_for(metric, rows.shape, queries.shape, (rows.dtype, queries.dtype), k, False)
    return search(rows, queries, resources.threads) if search and search.beats_any_screen else None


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
