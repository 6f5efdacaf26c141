"""A pytest plugin that runs scikit-learn's own neighbour tests against knn_xp's classes.

    python -m pytest -p tests.estimators.sklearn_plugin --pyargs sklearn.neighbors.tests.test_neighbors

Cases that never fit or use one of the classes are reported as skipped, so the count of passes is ours.
"""

import os
import re

import pytest
import sklearn.neighbors
import sklearn.neighbors._graph

import knn_xp.estimators
from knn_xp.estimators.base import Base
from tests.estimators.sklearn_differences import DIFFERENCES

reached = []
# Read when scikit-learn's conftest is imported, which is before plugins are configured.
os.environ.setdefault("SKLEARN_RUN_FLOAT32_TESTS", "1")


def pytest_configure(config):
    for name in set(knn_xp.estimators.__all__) & set(sklearn.neighbors.__all__):
        setattr(sklearn.neighbors, name, getattr(knn_xp.estimators, name))
    # The graph functions build their own estimator.
    sklearn.neighbors._graph.NearestNeighbors = knn_xp.estimators.NearestNeighbors
    # The tests were written for scikit-learn's own settings, under which a warning is not an error.
    config.addinivalue_line("filterwarnings", "default")
    config.addinivalue_line("markers", "thread_unsafe: used by scikit-learn's tests")


def pytest_collection_modifyitems(items):
    for item in items:
        for pattern, reason, error in DIFFERENCES:
            if re.fullmatch(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason, raises=error, strict=True))
                break


@pytest.fixture(autouse=True)
def notice_our_classes(monkeypatch):
    def look_up(estimator, name):
        if not name.startswith("_") and callable(getattr(type(estimator), name, None)):
            reached.append(name)
        return object.__getattribute__(estimator, name)

    reached.clear()
    monkeypatch.setattr(Base, "__getattribute__", look_up, raising=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if not reached:
        pytest.skip("does not reach knn_xp")
    return result
