"""Searches of rows as they are: each way through the direct kernel, its threads, and the short cuts to it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.kernels.cpu import direct
from knn_xp.kernels.cpu.costs import Way
from knn_xp.kernels.cpu.scouting import runs_to_scout
from tests import oracle
from tests.samples import METRICS, either_side, whole_numbers


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_a_tiny_search_of_a_prepared_index_skips_the_screen(metric, dtype):
    X, queries, p = (
        whole_numbers(900, 40, dtype, 9),
        whole_numbers(3, 40, dtype, 9),
        3 if metric == "minkowski" else None,
    )
    index = kx.Index(X, metric=metric, p=p, engine="compiled", expected_queries=10**7)
    answer, plan = oracle.kneighbors(X, queries, 4, metric, p), index.plan
    oracle.assert_matches(index.search(queries, 4), answer, metric)
    oracle.assert_matches(index.search(queries[1], 4), [values[1] for values in answer], metric)
    assert "directly" in index.plan or metric == "hamming"
    with pytest.raises(ValueError, match="queries contains NaN"):
        index.search(queries * np.nan, 4)
    index.search(X, 4)
    assert index.plan == plan


@pytest.fixture
def forced_way(monkeypatch):
    """Return a function that fixes how the direct kernel shares out its jobs."""
    direct.route_for.cache_clear()
    yield lambda *way: monkeypatch.setattr(direct, "quickest_way", lambda *_: Way(*way))
    direct.route_for.cache_clear()


@pytest.mark.parametrize("abreast", [False, True])
@pytest.mark.parametrize(("block", "parts"), [(16, 1), (48, 1), (70, 2), (70, 5)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_every_way_to_share_a_direct_search(forced_way, abreast, block, parts, dtype):
    X, queries = whole_numbers(3_000, 11, dtype, 4), whole_numbers(70, 11, dtype, 5)
    forced_way(abreast, block, parts)
    index = kx.Index(X, engine="compiled", expected_queries=0, n_jobs=5)
    for k in (1, 5, 40, 300):
        direct_kernel = direct.DirectKernel(X, None, index.setting)
        assert direct_kernel.tiling(len(queries), k, queries) == (len(queries), 1)
        distances, indices = oracle.kneighbors(X, queries, k)
        # Short radii leave some parts with nothing to merge.
        for radii in np.full(len(queries), np.inf), distances[:, 0]:
            found, wanted = direct_kernel.nearest(queries, k, radii, (0, 1)), distances <= radii[:, None]
            assert_array_equal(found.indices[wanted], indices[wanted])
            assert_array_equal(found.distances[wanted], distances[wanted])


@pytest.mark.parametrize("abreast", [False, True])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_a_bad_value_in_any_thread_s_share_is_named(forced_way, abreast, metric):
    forced_way(abreast, 20, 4)
    for row in (0, 1_500, 2_999):
        X = whole_numbers(3_000, 11, np.float32)
        X[row, 3] = np.nan
        with pytest.raises(ValueError, match=f"row {row}, column 3"):
            kx.kneighbors(X, X[1:21], 3, metric=metric, engine="compiled")


def test_short_searches_from_many_threads_at_once():
    X, queries = whole_numbers(900, 20, np.float32), whole_numbers(64, 20, np.float32)
    answers = [oracle.kneighbors(X, queries, k) for k in range(1, 5)]

    def repeat(k):
        for _ in range(300):
            found = kx.kneighbors(X, queries, k, engine="compiled")
            assert np.array_equal(found.indices, answers[k - 1][1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(repeat, range(1, 5)))


def test_helpers_follow_the_environment_rest_and_start_afresh_in_a_child(run_python):
    code = """
        import os, threading, time
        import numpy as np
        import knn_xp as kx
        from knn_xp.kernels.cpu import crew, small

        for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
            del os.environ[name]
        os.sched_getaffinity = lambda process: range(3)
        X = np.random.default_rng(0).standard_normal((500, 30))
        for threads in "13":
            os.environ["OMP_NUM_THREADS"] = threads
            time.sleep(0.01)
            found = kx.kneighbors(X)
            print(threading.active_count() > 1)
        while crew._crew.awake:
            time.sleep(0.01)
        kx.kneighbors(X)
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                os._exit(not np.array_equal(kx.kneighbors(X).indices, found.indices))
            assert os.waitpid(child, 0)[1] == 0
    """
    assert run_python(code, PYTHONWARNINGS="ignore").split() == ["False", "True"]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("dtypes", ["f4 f4", "f8 f8", "f4 f8", "f8 u1", "u1 f4", "u1 u1"])
def test_every_width_keeps_the_order_of_the_sum(dtypes, metric):
    rng = np.random.default_rng(0)
    for columns in [*range(1, 35), *either_side(48, 256)]:
        X, queries = (
            (rng.random((rows, columns)) * 255).astype(dtype)
            for rows, dtype in zip((83, 3), dtypes.split(), strict=True)
        )
        distances = oracle.deciding_distances(X, queries, metric)
        for k in (1, 2, 7, 8, 9, 17, 32, 33, 83):
            oracle.assert_decided(kx.kneighbors(X, queries, k, metric=metric, engine="compiled"), distances)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_rows_that_many_queries_want_are_verified_in_tiles(forced_way, metric, dtype):
    rng = np.random.default_rng(0)
    # Sorted rows give some queries all their neighbours in one tile, and others none.
    X, queries = (
        (rng.standard_normal((rows, 300)) + np.linspace(-1, 1, rows)[:, None]).astype(dtype)
        for rows in (1_500, 275)
    )
    distances = oracle.deciding_distances(X, queries, metric)
    forced_way(True, len(queries), 1)
    index = kx.Index(X, metric=metric, engine="compiled", expected_queries=10**6, n_jobs=1)
    for k in (15, 62, 400):
        oracle.assert_decided(kx.kneighbors(X, queries, k, metric=metric, engine="compiled"), distances)
        oracle.assert_decided(index.search(queries, k), distances)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("columns", [1, 2, 8])
def test_scouting_finds_ties_and_the_rows_past_the_last_run(forced_way, metric, dtype, columns):
    X = whole_numbers(2_503, columns, dtype, 200)
    queries = np.concatenate([X[-7:], whole_numbers(30, columns, dtype, 256)])
    distances = oracle.deciding_distances(X, queries, metric)
    forced_way(True, len(queries), 1)
    index = kx.Index(X, metric=metric, expected_queries=0)
    for k in (1, 3):
        assert runs_to_scout(index.setting.metric, len(queries), len(X), columns, k)
        kernel = direct.DirectKernel(X, None, index.setting)
        oracle.assert_decided(kernel.nearest(queries, k, np.full(len(queries), np.inf), (0, 1)), distances)


@pytest.mark.parametrize("columns", [3, 40, 600])
def test_cosine_abreast_keeps_rows_that_have_no_bounds(forced_way, columns):
    rng = np.random.default_rng(columns)
    # Most angles are obtuse, so that rows of zeros come after a few others and before the rest.
    X, queries = rng.standard_normal((700, columns)) - 3, rng.standard_normal((40, columns)) + 3
    X[5::100] *= -1
    for rows in X, queries:
        rows *= rng.choice([1, 0, 1e-250, 1e250], (len(rows), 1), p=[0.85, 0.05, 0.05, 0.05])
    distances = oracle.deciding_distances(X, queries, "cosine")
    forced_way(True, len(queries), 1)
    for k in (1, 5, 20, 100):
        oracle.assert_decided(kx.kneighbors(X, queries, k, metric="cosine", engine="compiled"), distances)


@pytest.mark.parametrize("distinct", [3, 200, 5_000])
def test_many_rows_that_leave_a_small_job_once_thinned(distinct):
    X = whole_numbers(distinct, 6, np.float64)[np.random.default_rng(0).integers(distinct, size=20_000)]
    # A sample sees little but copies of the commonest row.
    X[:: 2 if distinct > 200 else len(X)] = 7
    queries, chosen = whole_numbers(4_000, 6, np.float64), np.arange(0, 4_000, 97)
    found = kx.kneighbors(X, queries, 12, engine="compiled")
    oracle.assert_identical([values[chosen] for values in found], oracle.kneighbors(X, queries[chosen], 12))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 2), (64, 3), (203, 3), (203, 12)])
def test_the_single_nearest_of_a_few_rows(rows, width, dtype, metric):
    # Most queries have a clear winner, some a tie, and in the second half every one has.
    X, queries = whole_numbers(rows, width, dtype, 250), whole_numbers(3_001, width, dtype, 250)
    X[-1], queries[1_500:] = X[rows // 2], X[rows // 2]
    found = kx.kneighbors(X, queries, 1, metric=metric, engine="compiled")
    oracle.assert_identical(found, oracle.kneighbors(X, queries, 1, metric))


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize(("width", "step"), [(2, 1), (9, 1), (40, 255), (300, 255)])
def test_the_first_of_bytes_that_tie_is_the_single_nearest(forced_way, width, step, metric):
    X, queries = (
        whole_numbers(rows, width, np.uint8, 4 if step == 1 else 2) * np.uint8(step) for rows in (301, 99)
    )
    # Long distances that differ by little would be equal as keys.
    X[:, 0], queries[:, 0] = np.arange(len(X))[::-1] // 100, 0
    forced_way(True, len(queries), 1)
    kernel = direct.DirectKernel(X, None, kx.Index(X, metric=metric, expected_queries=0).setting)
    found = kernel.nearest(queries, 1, np.full(len(queries), np.inf), (0, 1))
    oracle.assert_decided(found, oracle.deciding_distances(X, queries, metric))


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.float32])
@pytest.mark.parametrize("k", [1, 40])
def test_tiny_searches_of_many_copies(dtype, k):
    X, queries = whole_numbers(2_000, 3, dtype, 3), whole_numbers(4, 3, dtype, 4)
    index = kx.Index(X, engine="compiled")
    for _ in range(2):
        oracle.assert_identical(index.search(queries, k), oracle.kneighbors(X, queries, k))
    assert len(index._planner._tiny._kept[0]) == 27
