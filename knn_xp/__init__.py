"""Exact k-nearest-neighbour search, classification and regression on the Python array API.

>>> import knn_xp as kx
>>> kx.kneighbors([[0, 0], [3, 4], [6, 8]], [[5, 5]], k=2).indices
array([[1, 2]])

The training array's library and device decide where the work runs, and the answers are the same everywhere.
"""

import importlib
from typing import Any

from knn_xp.classification import classify
from knn_xp.search.index import Index, kneighbors
from knn_xp.search.select import Neighbours

__version__ = "0.1.0"

# Loaded on first use, which keeps scikit-learn, Dask and the file readers out of a plain search.
_LAZY = {
    "KNeighborsClassifier": "estimators",
    "KNeighborsRegressor": "estimators",
    "KNeighborsTransformer": "estimators",
    "NearestNeighbors": "estimators",
    "RadiusNeighborsClassifier": "estimators",
    "RadiusNeighborsRegressor": "estimators",
    "load": "estimators",
    "save": "estimators",
    "pairwise_distances": "pairwise",
    "read_dataset": "io",
    "select_k": "tuning",
    "train_test_split": "split",
}

__all__ = ["Index", "Neighbours", "classify", "kneighbors"]
__all__ += list(_LAZY)


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("knn_xp.distributed")
    if name in _LAZY:
        globals()[name] = getattr(importlib.import_module(f"knn_xp.{_LAZY[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'knn_xp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "distributed"])
