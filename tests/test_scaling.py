import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knn_xp.scaling import learn_scaling

METHODS = ["minmax", "standard"]


def test_columns_are_measured_on_the_training_rows_only():
    rng = np.random.default_rng(0)
    X, queries = rng.normal(5, 3, (30_000, 3)), rng.normal(0, 50, (4, 3))
    columns = X.T.tolist()
    low, high = np.array([min(c) for c in columns]), np.array([max(c) for c in columns])
    assert_array_equal(learn_scaling(X, "minmax").apply(queries), (queries - low) / (high - low))
    expected = (queries - [statistics.fmean(c) for c in columns]) / [statistics.pstdev(c) for c in columns]
    assert_allclose(learn_scaling(X, "standard").apply(queries), expected, rtol=1e-12)
    assert learn_scaling(X, "none").apply(queries) is queries


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 0.1, 1e300])
def test_a_constant_column_is_only_shifted(method, value):
    scaling = learn_scaling(np.full((7, 1), value), method)
    assert scaling.apply([[value], [2 * value]]).tolist() == [[0], [value]]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-200), (0, 1e200), (1e15, 1)])
def test_extreme_columns(offset, unit):
    X = offset + unit * np.array([[-1.0], [1.0]])
    assert learn_scaling(X, "standard").apply(X).tolist() == [[-1], [1]]


@pytest.mark.parametrize("method", METHODS)
def test_one_answer_for_every_backend_dtype_and_layout(xp, method):
    images = np.random.default_rng(0).integers(0, 256, (5000, 4, 5), dtype=np.uint8)
    expected = learn_scaling(np.asfortranarray(images, float), method).apply(images[:9].astype(float))
    given = xp.asarray(images)
    assert_array_equal(xp.host(learn_scaling(given, method).apply(given[:9, ...])), expected)
    assert expected.shape == (9, 4, 5)


def test_input_is_not_modified():
    X = np.array([[1.0], [3.0]])
    learn_scaling(X, "minmax").apply(X)
    assert X.tolist() == [[1], [3]]


@pytest.mark.parametrize(
    ("X", "method", "message"),
    [
        ([[1]], "max", "scale must be one of"),
        ([[1], [np.nan]], "minmax", "row 1"),
        ([[0, -1e308], [0, 1e308]], "standard", "Column 1"),
        (np.zeros((0, 2)), "minmax", "0 rows"),
    ],
)
def test_bad_input(X, method, message):
    with pytest.raises(ValueError, match=message):
        learn_scaling(X, method)
