"""Under cosine, many rows or queries of zeros tie at distance 1, and the lower rows win."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests import oracle


def with_zeros(count, width, share, dtype):
    """Return rows of which about ``share`` are zeros. The rest point nearly one way, or a few the other."""
    rng = np.random.default_rng(count)
    rows = 1 + rng.random((count, width))
    rows[rng.random(count) < 0.004] *= -1
    rows[rng.random(count) < share] = 0
    rows[[0, 2, 3]], rows[7] = 0, -rows[7] - 1
    return rows.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("share", [0.02, 0.5])
@pytest.mark.parametrize("k", [1, 5, 40])
@pytest.mark.parametrize(("rows", "width", "count"), [(600, 6, 50), (3_000, 70, 48), (3_000, 20, 300)])
def test_queries_that_point_away_find_the_first_rows_of_zeros(engine, rows, width, count, k, share, dtype):
    X, queries = with_zeros(rows, width, share, dtype), -with_zeros(count, width, share, dtype)
    right = oracle.kneighbors(X, queries, k, "cosine")
    oracle.assert_matches(kx.kneighbors(X, queries, k, metric="cosine", engine=engine), right, "cosine")
    index = kx.Index(X, metric="cosine", engine=engine, expected_queries=10**6)
    oracle.assert_matches(index.search(queries, k), right, "cosine")


@pytest.mark.parametrize("limit", [None, "256KiB"])
@pytest.mark.parametrize("k", [1, 3, 30])
def test_a_row_of_zeros_leaves_out_itself(engine, k, limit):
    X = with_zeros(900, 9, 0.3, np.float32)
    found = kx.Index(X, metric="cosine", engine=engine, memory_limit=limit).search(None, k)
    oracle.assert_matches(found, oracle.kneighbors(X, None, k, "cosine"), "cosine")


@pytest.mark.parametrize("leave_one_out", [False, True])
def test_batches_of_queries_each_have_their_zeros(engine, leave_one_out):
    X = with_zeros(2_000, 9, 0.3, np.float32)
    queries = None if leave_one_out else -X
    found = kx.kneighbors(X, queries, 5, metric="cosine", engine=engine, memory_limit="256KiB")
    oracle.assert_matches(found, oracle.kneighbors(X, queries, 5, "cosine"), "cosine")


@pytest.mark.parametrize(("radius", "each"), [(0.5, 0), (1, 200)])
def test_a_radius_holds_all_rows_or_none(engine, radius, each):
    index = kx.Index(with_zeros(200, 9, 0.3, np.float64), metric="cosine", engine=engine)
    found = index.search_radius(np.zeros((2_000, 9)), radius)
    assert_array_equal(found.indices, np.tile(np.arange(each), 2_000))


def test_rows_are_checked_though_every_query_is_zero(engine):
    X = with_zeros(5_000, 9, 0.3, np.float64)
    X[4_321, 5] = np.inf
    with pytest.raises(ValueError, match="row 4321, column 5"):
        kx.kneighbors(X, np.zeros((500, 9)), metric="cosine", engine=engine)
