"""A short cut for plain NumPy searches that take less time than building an index for them would."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from knn_xp.metrics import get_metric
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.select import Neighbours

if TYPE_CHECKING:
    from knn_xp.kernels.cpu.small import SmallSearch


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


@functools.lru_cache(256)
def _search_for(
    metric: str,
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
    search = SmallSearch(get_metric(metric), shape, asked[0], dtypes, k, own)
    return search if search.may_fit else None
