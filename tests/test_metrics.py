"""Each metric's value, its names, and the order in which its terms are summed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import knn_xp as kx
from tests import oracle


def distance_matrix(knn, X, queries, **options):
    found = knn.kneighbors(X, queries, len(X), **options)
    return np.take_along_axis(found.distances, found.indices.argsort(axis=1), axis=1)


@pytest.mark.parametrize(
    ("metric", "options"),
    [(name, {}) for name in ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "hamming")]
    + [("minkowski", {"p": p}) for p in (0.5, 1.5, 3, 7)],
    ids=str,
)
def test_values_are_those_of_scipy(knn, metric, options):
    values = np.random.default_rng(0).standard_normal((25, 37)).round(1).astype(np.float32)
    found = distance_matrix(knn, values[5:], values[:5], metric=metric, **options)
    expected = cdist(values[:5], values[5:], metric, **options)
    assert_allclose(found, expected, rtol=1e-12 if knn.xp.exact else 1e-6)


def in_lanes(terms):
    """Sum Python floats in the specified order: into 32 lanes, which are then folded in half."""
    lanes = [0.0] * 32
    for place, term in enumerate(terms):
        lanes[place % 32] += term
    while half := len(lanes) // 2:
        lanes = [low + high for low, high in zip(lanes[:half], lanes[half:], strict=True)]
    return lanes[0]


SPECIFIED = {
    "euclidean": lambda gaps: math.sqrt(in_lanes(gap * gap for gap in gaps)),
    "sqeuclidean": lambda gaps: in_lanes(gap * gap for gap in gaps),
    "manhattan": lambda gaps: in_lanes(map(abs, gaps)),
}


@pytest.mark.parametrize("metric", SPECIFIED)
def test_sums_follow_the_specified_order_with_no_fused_multiply_add(knn, metric):
    rng = np.random.default_rng(0)
    for columns in (1, 2, 3, 7, 16, 17, 31, 32, 33, 64, 100):
        query, *X = rng.standard_normal((13, columns))
        expected = [SPECIFIED[metric]((row - query).tolist()) for row in X]
        assert distance_matrix(knn, X, [query], metric=metric).tolist() == [expected]


@pytest.mark.parametrize(
    ("options", "same_as"),
    [
        ({"metric": "l2"}, "euclidean"),
        ({"metric": "Euclidean", "p": 2}, "euclidean"),
        ({"metric": "minkowski"}, "euclidean"),
        ({"metric": "l1"}, "manhattan"),
        ({"metric": "minkowski", "p": 1}, "manhattan"),
        ({"metric": "minkowski", "p": math.inf}, "chebyshev"),
    ],
    ids=str,
)
def test_other_names(options, same_as):
    X = np.random.default_rng(0).standard_normal((30, 40))
    oracle.assert_identical(kx.kneighbors(X, **options), kx.kneighbors(X, metric=same_as))


def test_a_zero_vector_is_at_cosine_distance_one_from_everything(knn):
    X = np.random.default_rng(0).standard_normal((500, 8), np.float32)
    X[2] = 0
    found = knn.search(knn.index(X, metric="cosine"), X[2:3], 4)
    oracle.assert_identical(found, ([[1, 1, 1, 1]], [[0, 1, 2, 3]]))


@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**-300, 2.0**300, 2.0**1000])
def test_cosine_ignores_the_length_of_a_row(knn, scale):
    X = np.random.default_rng(0).standard_normal((400, 8))
    found = knn.search(knn.index(X[4:] * scale, metric="cosine"), X[:4], 3)
    oracle.assert_matches(found, oracle.kneighbors(X[4:], X[:4], 3, "cosine"), "cosine")


def test_equal_angles_tie_exactly(knn):
    multiples = np.arange(1, 200)[:, None] * [1, 2, 3]
    found = knn.kneighbors(multiples, [[3, 1, 2], [2, 4, 6]], 199, metric="cosine")
    assert found.indices.tolist() == [list(range(199))] * 2
    assert not found.distances[1].any()


def test_hamming_compares_values_not_bits(knn):
    found = knn.kneighbors([[0.0, 2.0], [-0.0, 1.0]], [[0.0, 1.0]], 2, metric="hamming")
    oracle.assert_identical(found, ([[0, 0.5]], [[1, 0]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "euclid"}, "one of 'euclidean', .* but is 'euclid'"),
        ({"metric": None}, "but is None"),
        ({"metric": "euclidean", "p": 3}, "p=3 has no effect .* use metric='minkowski'"),
        *(({"metric": "minkowski", "p": p}, f"above 0, but is {p!r}") for p in (0, -1, math.nan, "2", True)),
    ],
    ids=str,
)
def test_bad_metric(options, message):
    with pytest.raises(ValueError, match=message):
        kx.kneighbors(np.eye(3), k=1, **options)
