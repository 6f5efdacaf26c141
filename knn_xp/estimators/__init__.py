"""scikit-learn estimators over the one search and vote. Only this package imports scikit-learn.

Each of the six classes in ``models.py`` pairs a way of finding neighbours (``nearest.py``, ``radius.py``)
with a use for them (``classifying.py``, ``regressing.py``). ``base.py`` fits them all, and what is fitted
lives in ``training.py`` and ``targets.py``. Metrics that the search lacks go to ``matrix.py`` or ``tree.py``.
"""

from knn_xp.estimators.models import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsClassifier,
    RadiusNeighborsRegressor,
)
from knn_xp.estimators.persistence import load, save

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "load",
    "save",
]
