"""scikit-learn's own checks of what an estimator must do."""

import inspect
import os
from unittest import mock

import pytest
import sklearn.neighbors

import knn_xp as kx

# scikit-learn 1.6 will not import its checks beside array-api-compat without this.
with mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"):
    from sklearn.utils import estimator_checks

NAMES = ["KNeighborsClassifier", "KNeighborsRegressor", "KNeighborsTransformer", "NearestNeighbors"]
NAMES += ["RadiusNeighborsClassifier", "RadiusNeighborsRegressor"]
EQUIVALENCE = "check_sample_weight_equivalence_on_dense_data"
NOT_REPEATS = "A weight scales a row's vote, whereas a repeated row would fill several of the k places."
EXPECTED_FAILURES = {
    "KNeighborsClassifier": {EQUIVALENCE: NOT_REPEATS},
    "KNeighborsRegressor": {EQUIVALENCE: NOT_REPEATS},
    "RadiusNeighborsClassifier": {
        EQUIVALENCE: "The check's queries have no neighbours at the default radius."
    },
}

# The checks feed in odd data, and scikit-learn runs them with warnings allowed.
pytestmark = pytest.mark.filterwarnings("ignore")


def failures(estimator, expected=None):
    results = estimator_checks.check_estimator(estimator, expected_failed_checks=expected, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) >= 35
    return {result["check_name"] for result in results if result["status"] == "xfail"}


@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    expected = EXPECTED_FAILURES.get(name, {})
    assert failures(getattr(kx, name)(), expected) == set(expected)


def test_within_a_radius_weights_equal_repeated_rows():
    model = kx.RadiusNeighborsClassifier(2.2, outlier_label="most_frequent")
    getattr(estimator_checks, EQUIVALENCE)(type(model).__name__, model)


@pytest.mark.parametrize("options", [{"scale": "standard"}, {"metric": "canberra"}])
def test_check_estimator_off_the_default_path(options):
    assert failures(kx.KNeighborsClassifier(**options), {EQUIVALENCE: NOT_REPEATS}) == {EQUIVALENCE}


@pytest.mark.parametrize("name", NAMES)
def test_feature_names(name):
    pytest.importorskip("pandas")
    estimator_checks.check_dataframe_column_names_consistency(name, getattr(kx, name)())


@pytest.mark.parametrize("name", NAMES)
def test_signatures_extend_scikit_learns(name):
    ours, theirs = getattr(kx, name), getattr(sklearn.neighbors, name)
    given = inspect.signature(ours).parameters
    for parameter in inspect.signature(theirs).parameters.values():
        assert (given[parameter.name].kind, given[parameter.name].default) == (
            parameter.kind,
            parameter.default,
        )
    for method in ("fit", "predict", "score", "kneighbors", "kneighbors_graph", "radius_neighbors"):
        assert hasattr(ours, method) == hasattr(theirs, method)
        if hasattr(theirs, method):
            wanted = list(inspect.signature(getattr(theirs, method)).parameters)
            assert list(inspect.signature(getattr(ours, method)).parameters)[: len(wanted)] == wanted
