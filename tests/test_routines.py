"""A few queries at a time on a built index: requests that skip the driver, and one call shared among threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.kernels.cpu import courses, screen
from knn_xp.kernels.cpu.shares import shares_of
from knn_xp.search import driver
from tests import oracle
from tests.samples import NAMES, always_planned, built, expected, sample


@pytest.fixture
def driven(monkeypatch):
    """The requests that have reached the driver."""
    requests, search = [], driver.search
    monkeypatch.setattr(driver, "search", lambda *given: requests.append(given[2]) or search(*given))
    return requests


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "hamming"])
@pytest.mark.parametrize("count", [1, 3, 12])
@pytest.mark.parametrize("name", NAMES)
def test_a_request_like_the_last_skips_the_driver(driven, name, count, metric):
    X, queries = sample(name)
    index, distances = built(X, metric=metric), oracle.deciding_distances(X, queries, metric)
    for first in range(0, len(queries), count):
        some = slice(first, first + count)
        oracle.assert_decided(index.search(queries[some], 5), distances[some])
    assert_array_equal(index.search(queries[0], 5).distances, np.sort(distances[0])[:5])
    assert len(driven) == 1 + (count > 1)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "hamming"])
@pytest.mark.parametrize("name", ["gaussian", "low rank", "pixels", "bits", "points", "repeated"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_routine_request_is_still_checked(value, name, metric):
    X, queries = sample(name)
    index, bad = built(X, metric=metric), queries[:2].astype(np.float32)
    index.search(bad, 20)
    bad[1, 2] = value
    with pytest.raises(ValueError, match="queries contains NaN or infinity, first in row 1, column 2"):
        index.search(bad, 20)


def test_a_routine_request_that_overflows_is_refused():
    X, queries = (values.astype(np.float64) for values in sample("gaussian"))
    index, bad = built(X, metric="sqeuclidean"), queries[:2].copy()
    index.search(bad, 3)
    bad[1, 7] = 1e200
    with pytest.raises(ValueError, match="exceed the largest float64"):
        index.search(bad, 3)


def test_a_borrowed_row_that_has_gone_bad_is_named():
    X, queries = (values.copy() for values in sample("gaussian"))
    index = always_planned(kx.Index(X, engine="compiled", expected_queries=0, copy=False))
    index.search(queries[:1], 3)
    X[5, 6] = np.nan
    with pytest.raises(ValueError, match="X contains NaN or infinity, first in row 5, column 6"):
        index.search(queries[:1], 3)


def test_queries_that_must_be_copied_are_another_kind_of_request(driven):
    X, queries = sample("gaussian")
    index = built(X)
    for given in queries, queries, np.asfortranarray(queries):
        oracle.assert_matches(index.search(given, 5), expected("gaussian", 5))
    assert len(driven) == 2


def test_a_block_is_short_even_if_its_tree_should_prune_nothing():
    X = np.random.default_rng(0).random((1_000_000, 4), np.float32)
    index = built(X, n_jobs=1)
    kept = index._training.kept(index._planner.latest)
    assert "tree" in index.plan
    assert kept.screen.tiling(5_000, 1, X)[0] * len(X) < 4e9


@pytest.mark.parametrize("zeros", [[], [0], [1, 3], [0, 1, 2, 3]])
def test_routine_queries_of_zeros_get_the_first_rows(driven, zeros):
    X, queries = sample("gaussian")[0], sample("gaussian")[1][:4].copy()
    index = built(X, metric="cosine")
    index.search(queries, 6)
    queries[zeros], queries[2, 0] = 0, 0
    oracle.assert_matches(index.search(queries, 6), oracle.kneighbors(X, queries, 6, "cosine"), "cosine")
    assert len(driven) == 1


def test_routine_requests_count_towards_a_better_plan():
    X, queries = np.random.default_rng(0).random((2, 50_000, 3))
    index = kx.Index(X, engine="compiled", expected_queries=0)
    plans = [index.search(query, 3) and index.plan for query in queries[:2_000]]
    assert "directly" in plans[0]
    assert "tree" in plans[-1]


def test_routine_requests_from_many_threads_at_once():
    X, queries = sample("pixels")
    index = built(X)

    def repeat(count):
        for _ in range(200):
            assert_array_equal(index.search(queries[:count], 5).indices, expected("pixels", 5)[1][:count])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, [1, 1, 5, 24]))


@pytest.mark.parametrize("abreast", [False, True])
@pytest.mark.parametrize(("block", "parts"), [(5, 1), (16, 1), (24, 2), (7, 5), (24, 200)])
@pytest.mark.parametrize("name", ["gaussian", "low rank", "bits", "points", "heavy tails"])
def test_every_way_to_share_a_screened_search(monkeypatch, name, block, parts, abreast):
    (X, queries), used = sample(name), []

    def course_for(extent, count, k, _, threads, memory):
        course = courses.course_for(extent, count, k, abreast, 1, memory)
        # Packets do not walk a part of a tree.
        cut = 1 if abreast and extent.depth else parts
        used.append(shares_of(count, k, block, cut, threads, course.shares.words))
        return course._replace(shares=used[-1][0], words=used[-1][1], work=1e9, pooled=10**4)

    monkeypatch.setattr(screen, "course_for", course_for)
    index = built(X, n_jobs=4)
    for k in (1, 5, 40):
        oracle.assert_matches(index.search(queries, k), expected(name, k))
    assert max(shares.seats for shares, _ in used) > 1 or (abreast and block == len(queries))
