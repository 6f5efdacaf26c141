"""Every shortcut that the planner can choose gives the oracle's neighbours."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests import oracle
from tests.samples import METRICS, NAMES, always_planned, either_side, expected, sample, takes_a_shortcut


@pytest.mark.parametrize("name", NAMES)
def test_prepared_search(knn, name):
    X, queries = sample(name)
    index = knn.index(X)
    oracle.assert_matches(knn.search(index, queries, 7), expected(name, 7))
    assert takes_a_shortcut(index)


@pytest.mark.parametrize(
    ("name", "metric"),
    # Within a far cluster, angles differ by no more than the oracle's own rounding.
    [pair for pair in itertools.product(NAMES, METRICS) if pair != ("far clusters", "cosine")],
)
def test_each_metric_on_each_kind_of_data(numpy_knn, name, metric):
    (X, queries), p = sample(name), 3 if metric == "minkowski" else None
    index, answer = numpy_knn.index(X, metric=metric, p=p), expected(name, 7, metric, p)
    oracle.assert_matches(index.search(queries, 7), answer, metric)
    oracle.assert_matches(numpy_knn.kneighbors(X, queries, 7, metric=metric, p=p), answer, metric)


@pytest.mark.parametrize(
    ("engine", "name", "metric", "words"),
    [
        ("portable", "gaussian", "euclidean", "screen all columns as float32"),
        ("portable", "gaussian", "cosine", "screen all columns as float32"),
        ("portable", "low rank", "euclidean", "principal axes"),
        ("portable", "pixels", "euclidean", "principal axes"),
        ("portable", "points", "euclidean", "tree"),
        ("portable", "repeated", "euclidean", "copies of each repeated row"),
        ("compiled", "gaussian", "euclidean", "screen all columns"),
        ("compiled", "gaussian", "cosine", "screen all columns"),
        ("compiled", "low rank", "euclidean", "principal axes"),
        ("compiled", "pixels", "euclidean", "principal axes"),
        ("compiled", "pixels", "manhattan", "screen"),
        ("compiled", "bits", "euclidean", "as bits"),
        ("compiled", "bits", "hamming", "as bits"),
        ("compiled", "points", "euclidean", "tree"),
        ("compiled", "repeated", "euclidean", "copies of each repeated row"),
    ],
)
def test_the_samples_reach_the_shortcuts_they_are_meant_for(numpy_knn, engine, name, metric, words):
    X, queries = sample(name)
    index = numpy_knn.index(X, metric=metric)
    index.search(queries, 7)
    assert index.plan.startswith(f"numpy, {engine} engine")
    assert words in index.plan


def test_an_unusual_k_goes_round_a_projection_until_it_has_become_usual():
    X, queries = sample("low rank")
    index = always_planned(kx.Index(X, engine="compiled", expected_queries=10**7))
    projection = index._planner.latest
    assert "principal axes" in index.plan
    oracle.assert_matches(index.search(queries, 2_000), expected("low rank", 2_000))
    assert "directly" in index.plan
    index.search(queries, 5)
    assert index._planner.latest is projection
    for _ in range(256 // len(queries) + 1):
        index.search(queries, 2_000)
    index.search(queries, 1_000)
    assert index._planner._plan is not projection


def test_a_tiny_job_is_not_prepared_for(engine):
    index = kx.Index(np.eye(10), engine=engine, expected_queries=1)
    assert "compute every distance directly" in index.plan


@pytest.mark.parametrize("name", NAMES)
def test_one_index_serves_any_k_in_any_order(numpy_knn, name):
    X, queries = sample(name)
    index, answer = numpy_knn.index(X), expected(name, 1500)
    for k in (1, 17, 2, 130, 1500, 3):
        oracle.assert_matches(index.search(queries[:8], k), [values[:8, :k] for values in answer])


@pytest.mark.parametrize("name", NAMES)
def test_leave_one_out(numpy_knn, name):
    X = sample(name)[0][:700]
    answer = oracle.kneighbors(X, None, 4)
    oracle.assert_matches(numpy_knn.index(X).search(k=4), answer)
    oracle.assert_matches(numpy_knn.kneighbors(X, None, 4, memory_limit="1MiB"), answer)


@pytest.mark.parametrize("name", NAMES)
def test_queries_unlike_the_training_rows(numpy_knn, name):
    X, alike = sample(name)
    noise = np.random.default_rng(1).standard_normal(alike.shape)
    # Fractions, negative numbers and sizes that the training rows' dtype could not hold.
    queries = alike + noise * np.geomspace(0.01, 1e6, len(alike))[:, None]
    oracle.assert_matches(numpy_knn.index(X).search(queries, 5), oracle.kneighbors(X, queries, 5))


@pytest.mark.parametrize("name", ["pixels", "bits", "low rank", "points"])
@pytest.mark.parametrize("stray", [-3.0, 0.5, 1e7])
def test_one_row_unlike_the_rest_is_still_found(numpy_knn, name, stray):
    X, queries = (values.astype(np.float32) for values in sample(name))
    X[1234, :2] = queries[0, :2] = stray
    queries[1] = X[1234]
    oracle.assert_matches(numpy_knn.index(X).search(queries[:4], 3), oracle.kneighbors(X, queries[:4], 3))


@pytest.mark.parametrize("name", ["gaussian", "pixels", "bits", "points"])
def test_row_counts_either_side_of_a_tile(numpy_knn, name):
    X, queries = sample(name)
    for rows in either_side(2, 8, 16, 32, 64, 128, 256, 512, 1024):
        # The last row is the likeliest to be lost.
        batch, k = np.concatenate([queries[:3], X[rows - 1 : rows]]), min(rows, 3)
        found = numpy_knn.index(X[:rows]).search(batch, k)
        oracle.assert_matches(found, oracle.kneighbors(X[:rows], batch, k))


@pytest.mark.parametrize("name", ["gaussian", "pixels", "bits", "points"])
def test_query_counts_either_side_of_a_tile(numpy_knn, name):
    X, queries = sample(name)
    index, answer = numpy_knn.index(X), expected(name, 7)
    for count in either_side(2, 5, 8, 16, 64, 256, 1024):
        chosen = np.arange(count) % len(queries)
        oracle.assert_matches(index.search(queries[chosen], 7), [values[chosen] for values in answer])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(("dtype", "levels"), [(np.uint8, 2), (np.uint8, 256), (np.float32, 10_000)])
def test_column_counts_either_side_of_a_vector(numpy_knn, metric, dtype, levels):
    for columns in either_side(2, 5, 8, 16, 32, 64, 128, 256):
        values = np.random.default_rng(columns).integers(levels, size=(406, columns)).astype(dtype)
        found = numpy_knn.index(values[6:], metric=metric).search(values[:6], 3)
        oracle.assert_identical(found, oracle.kneighbors(values[6:], values[:6], 3, metric))


def test_distances_that_differ_too_little_for_a_short_key(numpy_knn):
    X = 1.7e9 + np.r_[np.arange(2_000, 4_000), np.arange(2_000)][:, None]
    queries = np.zeros((17, 1))
    oracle.assert_identical(numpy_knn.kneighbors(X, queries, 3_000), oracle.kneighbors(X, queries, 3_000))


@pytest.mark.parametrize("columns", [7, 258, 259, 600, 32_768, 32_769])
def test_sums_over_bytes_either_side_of_what_float32_and_int32_hold(numpy_knn, columns):
    rng = np.random.default_rng(columns)
    X, queries = (
        255 - (rng.random((40, columns)) < 2 / columns).astype(np.uint8),
        np.zeros((20, columns), np.uint8),
    )
    queries[:, :5] = rng.integers(2, size=(20, 5))
    oracle.assert_identical(numpy_knn.kneighbors(X, queries, 9), oracle.kneighbors(X, queries, 9))


@pytest.mark.parametrize("k", [1, 7, 150, 900])
def test_copies_of_equally_near_rows_come_in_row_order(numpy_knn, k):
    rng = np.random.default_rng(k)
    X, queries = rng.integers(3, size=(2_500, 3)) * 1.5, rng.integers(-1, 6, size=(700, 3)) * 0.75
    oracle.assert_identical(numpy_knn.kneighbors(X, queries, k), oracle.kneighbors(X, queries, k))
    oracle.assert_identical(numpy_knn.kneighbors(X, None, k), oracle.kneighbors(X, None, k))


@pytest.mark.parametrize("columns", [2, 3, 6])
def test_as_many_queries_as_rows_in_a_tree(columns):
    X = np.random.default_rng(columns).standard_t(3, (40_000, columns))
    index = kx.Index(X, engine="compiled")
    found = index.search(X + 0.01, 6)
    assert "tree" in index.plan
    oracle.assert_matches([values[::200] for values in found], oracle.kneighbors(X, X[::200] + 0.01, 6))


def test_no_queries_give_empty_answers(knn):
    X, queries = sample("gaussian")
    for found in knn.kneighbors(X, queries[:0], 3), knn.search(knn.index(X), queries[:0], 3):
        assert found.distances.shape == found.indices.shape == (0, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_a_copied_index_keeps_its_rows_shape_and_metric(numpy_knn, duplicate):
    X, queries = (values.reshape(-1, 18, 18) for values in sample("pixels"))
    index = duplicate(numpy_knn.index(X, metric="manhattan"))
    assert len(index) == len(X)
    assert repr(index) == f"<Index of {len(X)} rows of shape (18, 18), manhattan>"
    assert_array_equal(index.search(queries[0], 7).indices, expected("pixels", 7, "manhattan")[1][0])
