"""A short cut for plain NumPy searches that take less time than building an index for them would."""

import functools
from typing import Any

import numpy as np

from knn_xp.metrics import get_metric
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.select import Neighbours, without_self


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
    if not (0 < k <= wanted <= rows and asked.shape[1] == width and asked.size):
        return None
    found = _kernel()(get_metric(metric), X, asked, wanted)
    if found is None:
        return None
    return found if queries is not None else without_self(found, np.arange(rows))


@functools.cache
def _kernel() -> Any:
    from knn_xp.kernels.cpu.direct import nearest_if_small

    return nearest_if_small
