"""Every shortcut that the planner can choose gives the oracle's neighbours."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.kernels.cpu import direct
from knn_xp.kernels.cpu.costs import Way
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.scouting import runs_to_scout
from knn_xp.kernels.cpu.screen import CodeScreen
from tests import oracle
from tests.samples import NAMES, always_planned, expected, sample, takes_a_shortcut

METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"]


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


def either_side(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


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


def whole_numbers(rows, columns, dtype, levels=200):
    """Return rows whose sums are exact in any order, so that the oracle's distances have the same bits."""
    return np.random.default_rng([rows, columns]).integers(levels, size=(rows, columns)).astype(dtype)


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


def assert_decided(found, distances):
    """Check answers, bit for bit, against the deciding distances of all pairs."""
    order = np.argsort(distances, axis=1, kind="stable")[:, : found.indices.shape[1]]
    oracle.assert_identical(found, (np.take_along_axis(distances, order, axis=1), order))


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
            assert_decided(kx.kneighbors(X, queries, k, metric=metric, engine="compiled"), distances)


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
        assert_decided(kx.kneighbors(X, queries, k, metric=metric, engine="compiled"), distances)
        assert_decided(index.search(queries, k), distances)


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
        assert_decided(kernel.nearest(queries, k, np.full(len(queries), np.inf), (0, 1)), distances)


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
        assert_decided(kx.kneighbors(X, queries, k, metric="cosine", engine="compiled"), distances)


@pytest.mark.parametrize("distinct", [3, 200, 5_000])
def test_many_rows_that_leave_a_small_job_once_thinned(distinct):
    X = whole_numbers(distinct, 6, np.float64)[np.random.default_rng(0).integers(distinct, size=20_000)]
    # A sample sees little but copies of the commonest row.
    X[:: 2 if distinct > 200 else len(X)] = 7
    queries, chosen = whole_numbers(4_000, 6, np.float64), np.arange(0, 4_000, 97)
    found = kx.kneighbors(X, queries, 12, engine="compiled")
    oracle.assert_identical([values[chosen] for values in found], oracle.kneighbors(X, queries[chosen], 12))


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


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (5, 2), (64, 3), (203, 3), (203, 12)])
def test_the_single_nearest_of_a_few_rows(rows, width, dtype, metric):
    # Most queries have a clear winner, some a tie, and in the second half every one has.
    X, queries = whole_numbers(rows, width, dtype, 250), whole_numbers(3_001, width, dtype, 250)
    X[-1], queries[1_500:] = X[rows // 2], X[rows // 2]
    found = kx.kneighbors(X, queries, 1, metric=metric, engine="compiled")
    oracle.assert_identical(found, oracle.kneighbors(X, queries, 1, metric))


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("name", ["gaussian", "pixels", "bits"])
def test_a_few_queries_that_defeat_the_codes_go_without_them(monkeypatch, name, count, n_jobs):
    X, spans, among = sample(name)[0], [], DirectKernel.among
    monkeypatch.setattr(DirectKernel, "among", lambda *given: spans.append(given[4]) or among(*given))
    monkeypatch.setattr(CodeScreen, "tiling", lambda self, *_: (count, 1 if self._guide else n_jobs))
    index = always_planned(kx.Index(X, engine="compiled", expected_queries=10**7, n_jobs=n_jobs))
    queries = np.random.default_rng(0).normal(0, 1e7, (count, X.shape[1]))
    oracle.assert_matches(index.search(queries, 3), oracle.kneighbors(X, queries, 3))
    assert sum(last - first for first, last in spans) == len(X)
    assert len(index._training._kept) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.float32])
@pytest.mark.parametrize("k", [1, 40])
def test_tiny_searches_of_many_copies(dtype, k):
    X, queries = whole_numbers(2_000, 3, dtype, 3), whole_numbers(4, 3, dtype, 4)
    index = kx.Index(X, engine="compiled")
    for _ in range(2):
        oracle.assert_identical(index.search(queries, k), oracle.kneighbors(X, queries, k))
    assert len(index._planner._tiny._kept[0]) == 27
