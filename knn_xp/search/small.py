"""A short cut for plain NumPy searches that take less time than building an index for them would."""

import functools
import math
from typing import Any

import numpy as np

from knn_xp.metrics import get_metric
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.plan import NotPruning
from knn_xp.search.select import Neighbours, without_self

# Nanoseconds, and values in either array. Beyond these, threads and screens begin to pay.
_MOST_WORK = 2.5e5
_MOST_VALUES = 1 << 20


def search_small(X: Any, queries: Any, k: Any, metric: Any, options: dict[str, Any]) -> Neighbours | None:
    """Run the direct kernel, or return None to leave the job, and any fault in it, to `Index`."""
    if options and options not in ({"engine": "auto"}, {"engine": "compiled"}):
        return None
    asked = X if queries is None else queries
    if not (
        type(X) is type(asked) is np.ndarray and type(k) is int and type(metric) is str and kernels_loaded()
    ):
        return None
    if not (X.ndim == asked.ndim == 2 and X.dtype.kind in "biuf" and asked.dtype.kind in "biuf"):
        return None
    (rows, width), wanted = X.shape, k + (queries is None)
    if not (0 < k <= wanted <= rows and asked.shape[1] == width and 0 < asked.size <= _MOST_VALUES >= X.size):
        return None
    direct, chosen = _kernel(metric)
    if (
        chosen is None
        or len(asked) * direct.direct_work(chosen, rows, width, X.itemsize, len(asked), k) > _MOST_WORK
    ):
        return None
    radii = np.empty(len(asked))
    radii.fill(math.inf)
    matrices = direct.as_matrix(asked), direct.as_matrix(X)
    try:
        found, finite = direct.nearest_directly(chosen, *matrices, (0, rows), radii, wanted, 1 << 25, 2000)
    except NotPruning:
        return None
    if not finite:
        return None
    return found if queries is not None else without_self(found, np.arange(rows))


@functools.cache
def _kernel(name: str) -> tuple[Any, Any]:
    from knn_xp.kernels.cpu import direct

    metric = get_metric(name)
    # A Hamming distance does not show that a value was NaN.
    return direct, None if metric.name == "hamming" else metric
