"""Inputs on which other libraries return wrong neighbours."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests import oracle
from tests.samples import sample, takes_a_shortcut


class Case(NamedTuple):
    """Rows, a query and its right answer. ``crowd`` holds farther rows, enough to bring in a screen."""

    rows: np.ndarray
    crowd: np.ndarray
    query: list
    indices: list
    distances: list
    metric: str = "euclidean"


def column(values, dtype=np.float64):
    return np.array(values, dtype)[:, None]


def dimmed(counts):
    """Return white images with ``counts`` random pixels one level darker."""
    ranks = np.random.default_rng(0).random((len(counts), 1024)).argsort(axis=1)
    return (255 - (ranks < np.array(counts)[:, None])).astype(np.uint8)


FAR = range(4, 3000)
CASES = {
    "cancellation": Case(1e9 + column([3, 2, 1]), 1e9 + column(FAR), [1e9], [2, 1, 0], [1, 2, 3]),
    "white images": Case(
        dimmed([3, 2, 1]), dimmed([4, 5, 6] * 100), [255] * 1024, [2, 1, 0], np.sqrt([1, 2, 3])
    ),
    "TF32": Case(
        column([2049.5, 2048], np.float32), 2046 + column(FAR, np.float32), [2048], [1, 0], [0, 1.5]
    ),
    "wrap-around": Case(
        column([16, 3], np.uint8), column([*range(17, 256)] * 9, np.uint8), [0], [1, 0], [3, 16]
    ),
    "half precision": Case(
        column([400, 300], np.float16), 400 + column(FAR, np.float16), [0], [1, 0], [300, 400]
    ),
    "huge": Case(1e200 * column([3, 2, 1]), 1e200 * column(FAR), [0], [2, 1, 0], 1e200 * np.arange(1, 4)),
    "tiny": Case(1e-200 * column([3, 2, 1]), 1e-200 * column(FAR), [0], [2, 1, 0], 1e-200 * np.arange(1, 4)),
    "blank image": Case(
        np.array([[0, 0], [1, 0], [-1, 0]]),
        column(FAR, int) * [0, 1] - [100, 0],
        [1, 0],
        [1, 0, 2],
        [0, 1, 2],
        "cosine",
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("queries", [1, 200])
def test_case_alone(knn, case, queries):
    batch = np.array([case.query] * queries, case.rows.dtype)
    found = knn.kneighbors(case.rows, batch, len(case.rows), metric=case.metric)
    oracle.assert_identical(found, ([case.distances] * queries, [case.indices] * queries))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case_behind_a_screen(knn, case):
    index = knn.index(np.concatenate([case.rows, case.crowd]), metric=case.metric)
    found = knn.search(index, np.array([case.query] * 3, case.rows.dtype), 2)
    oracle.assert_identical(found, ([case.distances[:2]] * 3, [case.indices[:2]] * 3))
    assert takes_a_shortcut(index)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_large_p_neither_overflows_nor_underflows(knn, scale):
    X = column([3, 2, 1], np.float32) * np.float32(scale)
    found = knn.kneighbors(X, column([0]), 3, metric="minkowski", p=400)
    oracle.assert_matches(found, (X[::-1].T, [[2, 1, 0]]))


def test_distances_beyond_float64_are_an_error(knn):
    with pytest.raises(ValueError, match="exceed the largest float64"):
        knn.kneighbors(1e200 * column([3, 2, 1]), column([0]), 3, metric="sqeuclidean")
    with pytest.raises(ValueError, match="exceed the largest float64"):
        knn.kneighbors(column([1e308, 1.5e308]), column([-1e308]), 1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_training_row_is_at_distance_zero_from_itself(knn, metric):
    X = 1000 + sample("gaussian")[0]
    found = knn.search(knn.index(X, metric=metric), X[:20], 1)
    oracle.assert_identical(found, (np.zeros((20, 1)), column(range(20))))


def test_ties_go_to_the_lower_row(knn):
    bits = np.random.default_rng(0).integers(2, size=(600, 16), dtype=np.uint8)
    expected = oracle.kneighbors(bits, bits[:100], 5)
    oracle.assert_identical(knn.kneighbors(bits, bits[:100], 5), expected)
    oracle.assert_identical(knn.search(knn.index(bits), bits[:100], 5), expected)


def test_fewer_neighbours_are_a_prefix_of_more(knn):
    for k in range(1, 5):
        assert knn.kneighbors(column([1, 1, 1, 0]), column([0]), k).indices.tolist() == [[3, 0, 1, 2][:k]]


def test_equal_rows_leave_only_themselves_out(knn):
    assert knn.kneighbors(np.ones((3, 2)), None, 1).indices.tolist() == [[1], [0], [0]]
    found = knn.search(knn.index(np.ones((500, 2))), None, 2)
    assert found.indices.tolist() == [[1, 2], [0, 2]] + [[0, 1]] * 498


def test_k_has_no_cap(knn):
    found = knn.kneighbors(column(range(3000)), column([0]), 2500)
    oracle.assert_identical(found, ([range(2500)], [range(2500)]))


def test_more_than_2_to_the_31_pairs(numpy_knn):
    grid = np.indices((224, 224), np.float32).reshape(2, -1).T
    owners = np.random.default_rng(0).permutation(len(grid))[:43_000]
    assert len(grid) * len(owners) > 2**31
    found = numpy_knn.kneighbors(grid, grid[owners] + np.float32([0.25, 0]), 1)
    assert_array_equal(found.indices[:, 0], owners)
    assert_array_equal(found.distances, 0.25)


@pytest.mark.parametrize("seed", range(8))
def test_copies_of_a_far_row_keep_their_order(numpy_knn, seed):
    # A matrix product rounds its last rows differently, so these copies need not share one hash.
    rng = np.random.default_rng(seed)
    X, far = rng.standard_normal((40, 24))[rng.integers(40, size=3001)], 1e8 * rng.standard_normal((1, 24))
    X[rng.integers(3001, size=60)] = X[-1] = far
    oracle.assert_identical(numpy_knn.index(X).search(far, 16), oracle.kneighbors(X, far, 16))


def test_rows_at_the_centre_of_data_on_one_line(numpy_knn):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 1)) * (rng.random((20_000, 1)) < 0.055) * np.ones(64)
    centre = np.zeros((1, 64))
    oracle.assert_identical(numpy_knn.index(X).search(centre, 3), oracle.kneighbors(X, centre, 3))


@pytest.mark.parametrize("expected", [1e3, np.int64(1000)])
def test_expected_queries_of_any_number_type(engine, expected):
    X = np.random.default_rng(0).random((100_000, 3))
    found = kx.Index(X, engine=engine, expected_queries=expected).search(X[:2], 3)
    oracle.assert_matches(found, oracle.kneighbors(X, X[:2], 3))


def test_floats_of_one_byte_are_not_taken_for_whole_numbers(engine):
    torch = pytest.importorskip("torch")
    X, query = (torch.tensor(values).to(torch.float8_e5m2) for values in ([[0.75], [0.25]], [[0.0]]))
    found = kx.kneighbors(X, query, 2, engine=engine)
    assert (found.distances.tolist(), found.indices.tolist()) == ([[0.25, 0.75]], [[1, 0]])


def test_a_regressor_refuses_weights_that_are_all_zero(knn):
    model = kx.KNeighborsRegressor(2, weights=lambda distances: 0 * distances, engine=knn.engine)
    model.fit(knn.put(column([0, 1, 2], np.float32)), knn.put(np.float32([2, 4, 100])))
    with pytest.raises(ValueError, match="all zero"):
        model.predict(knn.put(column([0], np.float32)))


@pytest.mark.parametrize("scale", [1.0, 2.0**-70, 2.0**63])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
def test_rows_that_float32_sums_would_misorder(metric, scale):
    rng = np.random.default_rng(0)
    row = rng.standard_normal(300).astype(np.float32) * np.float32(scale)
    X, query = np.stack([rng.permutation(row) for _ in range(500)]), np.zeros((1, 300), np.float32)
    found = kx.kneighbors(X, query, 3, metric=metric, engine="compiled")
    oracle.assert_identical(found, kx.kneighbors(X, query, 3, metric=metric, engine="portable"))


def test_equal_rows_are_at_one_minkowski_distance_wherever_they_stand(xp):
    X, queries = np.zeros((13, 3), np.float32), np.random.default_rng(0).random((300, 3), np.float32)
    X = xp.asarray(X)
    for query in queries:
        found = kx.kneighbors(X, query, 13, metric="minkowski", p=1.5, engine="portable")
        assert_array_equal(found.indices, np.arange(13))
        assert len(set(found.distances)) == 1
