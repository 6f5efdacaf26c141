"""``Index.search_radius`` returns every row within the radius, the boundary included, nearest first."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests import oracle
from tests.samples import NAMES, expected, sample, uneven_crowds


def assert_within(found, answer, metric="euclidean"):
    assert_array_equal(found.offsets, answer[2])
    oracle.assert_matches(found, answer, metric)


def radius_holding(count, name, metric="euclidean"):
    """Return a radius that holds about ``count`` rows for a typical query, and lies on no distance."""
    return float(np.median(expected(name, count, metric)[0][:, -1])) * (1 + 1e-6) + 1e-9


def test_rows_on_the_boundary_are_inside(knn):
    X, queries = sample("lattice")
    found = knn.fetch(knn.index(X).search_radius(knn.put(queries), 3))
    assert_within(found, oracle.within(X, queries, 3))
    assert found.distances.max() == 3


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize("name", NAMES)
def test_each_kind_of_data(numpy_knn, name, count):
    (X, queries), radius = sample(name), radius_holding(count, name)
    assert_within(numpy_knn.index(X).search_radius(queries, radius), oracle.within(X, queries, radius))


@pytest.mark.parametrize("metric", ["sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming"])
@pytest.mark.parametrize("name", ["bits", "lattice"])
def test_each_metric(numpy_knn, name, metric):
    (X, queries), radius = sample(name), radius_holding(20, name, metric)
    found = numpy_knn.index(X, metric=metric).search_radius(queries, radius)
    assert_within(found, oracle.within(X, queries, radius, metric), metric)


def test_each_row_leaves_out_itself_but_not_its_copies(knn):
    X = sample("repeated")[0][:200]
    assert_within(knn.fetch(knn.index(X).search_radius(None, 0)), oracle.within(X, None, 0))


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_a_few_queries_need_far_more_room_than_the_rest(knn, leave_one_out):
    X = uneven_crowds()
    queries = None if leave_one_out else X[::2]
    found = knn.index(X).search_radius(None if leave_one_out else knn.put(queries), 2)
    assert_within(knn.fetch(found), oracle.within(X, queries, 2))


def test_chunks_and_batches_change_nothing(numpy_knn):
    X = sample("points")[0][:6000]
    found = numpy_knn.index(X, copy=False, memory_limit="128KiB").search_radius(X[:150], 0.12)
    assert_within(found, oracle.within(X, X[:150], 0.12))


@pytest.mark.parametrize(("radius", "offsets"), [(0, [0, 0, 0]), (math.inf, [0, 3, 6])])
def test_no_rows_and_all_rows(knn, radius, offsets):
    X, queries = np.array([[0.0], [1], [2]]), np.array([[0.25], [9]])
    found = knn.fetch(knn.index(X).search_radius(knn.put(queries), radius))
    assert found.offsets.tolist() == offsets
    assert_within(found, oracle.within(X, queries, radius))


def test_no_queries(knn):
    found = knn.fetch(knn.index(np.eye(3)).search_radius(knn.put(np.empty((0, 3))), 1))
    assert [values.tolist() for values in found] == [[], [], [0]]


@pytest.mark.parametrize("radius", [-1, math.nan, "1", None, True])
def test_bad_radius(radius):
    with pytest.raises(ValueError, match=f"radius must be .* but is {radius!r}"):
        kx.Index(np.eye(3)).search_radius(np.eye(3), radius)
