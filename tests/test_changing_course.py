"""Queries that are unlike the rows, and rows that tie in crowds: what the compiled screens do when they are tested."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.kernels.cpu.copies import EqualRows
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.screen import CodeScreen
from tests import oracle
from tests.samples import built, expected, sample


def hopeless(count, X):
    """Return queries from which float32 cannot tell any of the rows apart."""
    return np.random.default_rng(0).normal(0, 1e9, (count, X.shape[1]))


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("name", ["gaussian", "pixels", "bits"])
def test_a_few_queries_that_defeat_the_codes_go_without_them(monkeypatch, name, count, n_jobs):
    X, spans, among = sample(name)[0], [], DirectKernel.among
    monkeypatch.setattr(DirectKernel, "among", lambda *given: spans.append(given[4]) or among(*given))
    monkeypatch.setattr(CodeScreen, "tiling", lambda self, *_: (count, 1 if self._guide else n_jobs))
    index, queries = built(X, n_jobs=n_jobs), hopeless(count, X)
    oracle.assert_matches(index.search(queries, 3), oracle.kneighbors(X, queries, 3))
    assert sum(last - first for first, last in spans) == len(X)
    assert len(index._training._kept) == 1


def test_a_plan_that_keeps_failing_rests_and_then_returns():
    X, queries = sample("gaussian")
    index, odd = built(X), hopeless(140, X)
    usual, answer = index.plan, oracle.kneighbors(X, odd, 3)
    for number, query in enumerate(odd):
        oracle.assert_matches(index.search(query, 3), [values[number] for values in answer])
        assert (index.plan == usual) == (number < 32)
    assert "directly" in index.plan
    for _ in range(3):
        oracle.assert_matches(index.search(queries, 3), expected("gaussian", 3))
    assert index.plan == usual


def test_a_large_batch_that_fails_leaves_the_plan_for_single_queries():
    X, queries = sample("gaussian")
    index, odd = built(X), hopeless(300, X)
    usual = index.plan
    oracle.assert_matches(index.search(odd, 3), oracle.kneighbors(X, odd, 3))
    index.search(queries[0], 3)
    assert index.plan == usual


@pytest.mark.parametrize("count", [4, 24])
@pytest.mark.parametrize("farther", [10, 1_000])
def test_far_queries_are_pruned_as_near_ones_are(count, farther):
    X, queries = sample("gaussian")
    index, queries = built(X), queries[:count] * farther
    oracle.assert_matches(index.search(queries, 5), oracle.kneighbors(X, queries, 5))
    assert "screen" in index.plan
    assert not index._planner.latest.record.failed


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("crowds", [1, 5, 90])
def test_crowds_of_copies_that_no_look_has_found(crowds, metric, dtype):
    rng = np.random.default_rng(crowds)
    X = rng.integers(1, 200, (9_000, 7)).astype(dtype)
    copied = rng.random(len(X)) < 0.7
    X[copied] = X[rng.integers(crowds, size=copied.sum())]
    # Rows that differ from a crowd only by order score the same as it against the last queries.
    X[5_000::50] = X[0, ::-1]
    queries = np.concatenate([X[rng.integers(crowds, size=20)], np.full((17, 7), 100, dtype)])
    kernel = DirectKernel(X, None, kx.Index(X, metric=metric, expected_queries=0).setting)
    for k in (1, 2, 30):
        found = kernel.nearest(queries, k, np.full(len(queries), np.inf), (0, 1))
        oracle.assert_matches(found, oracle.kneighbors(X, queries, k, metric), metric)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 16, 33, 128, 161])
def test_copies_are_found_whatever_the_sign_of_their_zeros(width, dtype):
    rng = np.random.default_rng(width)
    # Each row differs from the last in one column.
    kinds = rng.integers(width + 1, size=2_000)
    X = np.eye(width + 1, width, dtype=dtype)[kinds]
    if dtype != np.uint8:
        X[(X == 0) & (rng.random(X.shape) < 0.5)] = -0.0
    sets = EqualRows(X)
    assert sets.firsts.tolist() == sorted(np.unique(kinds, return_index=True)[1])
    assert (kinds[sets.members] == kinds[sets.firsts].repeat(np.diff(sets.starts))).all()
