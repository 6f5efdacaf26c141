"""Input is taken in any reasonable shape, left untouched, and refused with a reason when it is bad."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import knn_xp as kx
from tests import oracle
from tests.samples import NAMES, always_planned, expected, sample


def test_stacks_of_images_are_searched_as_rows(knn):
    X, queries = (values[:100] for values in sample("pixels"))
    images, answer = X.reshape(-1, 18, 18), oracle.kneighbors(X, queries, 3)
    oracle.assert_identical(knn.kneighbors(images, queries.reshape(-1, 18, 18), 3), answer)
    oracle.assert_identical(knn.kneighbors(images, queries, 3), answer)
    oracle.assert_identical(knn.kneighbors(X, queries.reshape(-1, 18, 18), 3), answer)


@pytest.mark.parametrize("shape", [(324,), (18, 18)])
def test_a_lone_query_gets_a_lone_answer(knn, shape):
    X, queries = sample("pixels")
    images, query = X[:100].reshape(-1, 18, 18), queries[0].reshape(shape)
    distances, indices = oracle.kneighbors(X[:100], queries[:1], 3)
    found = knn.kneighbors(images, query, 3)
    assert found.indices.shape == found.distances.shape == (3,)
    oracle.assert_identical(found, (distances[0], indices[0]))
    assert knn.classify(images, range(100), query, 1).tolist() == indices[0, 0]


def test_the_default_is_five_euclidean_neighbours():
    X, queries = sample("gaussian")
    oracle.assert_matches(kx.kneighbors(X, queries), expected("gaussian", 5))
    oracle.assert_matches(kx.Index(X).search(queries), expected("gaussian", 5))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("name", NAMES)
def test_input_is_never_modified(numpy_knn, name, metric):
    # float64 is the dtype that needs no conversion, and so the one at risk.
    X, queries = (values.astype(np.float64) for values in sample(name))
    numpy_knn.index(X, metric=metric, copy=False).search(queries, 3)
    numpy_knn.index(X, metric=metric).search_radius(queries, 0)
    for given, original in zip((X, queries), sample(name), strict=True):
        assert_array_equal(given, original)
        assert given.flags.writeable


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_input_is_never_modified_on_any_backend(knn, metric):
    originals = *(values[:500].astype(np.float64) for values in sample("gaussian")), np.arange(500) % 3
    X, queries, y = given = [knn.put(values.copy()) for values in originals]
    kx.classify(X, y, queries, metric=metric, engine=knn.engine, weights="distance")
    always_planned(kx.Index(X, metric=metric, engine=knn.engine, copy=False, expected_queries=10**7)).search(
        queries
    )
    for values, original in zip(given, originals, strict=True):
        assert_array_equal(knn.xp.host(values), original)


@pytest.mark.parametrize("expected_queries", [0, 10**7])
@pytest.mark.parametrize("name", ["bits", "gaussian"])
def test_changing_the_rows_afterwards_changes_no_answer(knn, name, expected_queries):
    if knn.xp.library == "jax":
        pytest.skip("JAX arrays cannot be changed")
    X, queries = sample(name)
    given = knn.put(X.copy())
    index = kx.Index(given, engine=knn.engine, expected_queries=expected_queries)
    given[...] = 0
    oracle.assert_matches(knn.search(index, queries, 7), expected(name, 7))


def test_changing_an_answer_changes_no_later_one(numpy_knn):
    X, queries = sample("gaussian")
    index = numpy_knn.index(X)
    first, second = index.search(queries, 7), index.search(queries, 7)
    first.distances[...] = first.indices[...] = 0
    oracle.assert_matches(second, expected("gaussian", 7))
    oracle.assert_matches(index.search(queries, 7), expected("gaussian", 7))


def test_only_a_read_only_memory_map_is_used_in_place(engine, tmp_path):
    np.save(tmp_path / "rows.npy", sample("gaussian")[0])
    for mode, in_place in ("r", True), ("r+", False):
        rows = np.load(tmp_path / "rows.npy", mmap_mode=mode)
        assert np.shares_memory(kx.Index(rows, engine=engine).rows, rows) == in_place


@pytest.mark.parametrize("k", [3, 0, -1, 2.5, "2", None, True])
def test_bad_k(knn, k):
    with pytest.raises(ValueError, match=f"there are 2 training rows, but k={k!r}"):
        knn.kneighbors([[0], [1]], [[0]], k)
    with pytest.raises(ValueError, match=f"there are 2 training rows, but k={k!r}"):
        knn.classify([[0], [1]], [0, 1], [[0]], k)


def test_leaving_one_out_leaves_one_row_fewer(knn):
    assert knn.kneighbors([[0], [1]], None, np.int32(1)).indices.tolist() == [[1], [0]]
    with pytest.raises(ValueError, match="2 training rows and each leaves itself out, but k=2"):
        knn.kneighbors([[0], [1]], None, 2)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_is_refused_with_its_place(knn, value):
    clean = np.zeros((6, 3), np.float32)
    spoilt = clean.copy()
    spoilt[4, 1] = spoilt[5, 0] = value
    for name, X, queries in ("X", spoilt, clean), ("X", spoilt, None), ("queries", clean, spoilt):
        with pytest.raises(ValueError, match=f"{name} contains NaN or infinity, first in row 4, column 1"):
            knn.kneighbors(X, queries, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", NAMES)
def test_no_shortcut_overlooks_nan_or_infinity(numpy_knn, name, value):
    X, queries = (values.astype(np.float32) for values in sample(name))
    X[1901, 2] = value
    message = "X contains NaN or infinity, first in row 1901, column 2"
    for options in {}, {"copy": False}, {"copy": False, "memory_limit": "200KiB"}:
        with pytest.raises(ValueError, match=message):
            numpy_knn.index(X, **options).search(queries, 3)
    for count in (1, len(queries)):
        with pytest.raises(ValueError, match=message):
            numpy_knn.kneighbors(X, queries[:count], 3)


@pytest.mark.parametrize(
    ("X", "queries", "message"),
    [
        ((4,), (1, 1), r"has shape \(4,\).*reshape\(-1, 1\)"),
        ((0, 3), (1, 3), "X has 0 rows"),
        ((4, 0), (1, 0), "at least one column"),
        ((4, 3), (2, 2), r"3 columns, but queries has shape \(2, 2\)"),
        ((4, 3), (6,), r"3 columns, but queries has shape \(6,\)"),
        ((4, 2, 3), (1, 3, 2), r"shape \(2, 3\), but queries has shape \(1, 3, 2\)"),
    ],
)
def test_bad_shapes(knn, X, queries, message):
    with pytest.raises(ValueError, match=message):
        knn.kneighbors(np.zeros(X), np.zeros(queries), 1)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([[1, 2], [3]], ValueError, "must all have the same length"),
        ([["1", "2"], ["3", "4"]], TypeError, "real numbers or bools, but its dtype is <U1"),
        (np.array([[1, "two"]], object), TypeError, "only numbers.*'two'"),
        ([[1, None]], ValueError, "row 0, column 1"),
        (np.eye(2) * 1j, TypeError, "complex128"),
        (np.zeros((2, 2), "datetime64[s]"), TypeError, "datetime64"),
        (np.ma.masked_equal(np.eye(2), 0), ValueError, "masked values"),
        (scipy.sparse.csr_array(np.eye(2)), TypeError, r"sparse.*\.toarray\(\)"),
    ],
)
def test_bad_values_on_either_side(values, error, message):
    with pytest.raises(error, match=f"X.*{message}"):
        kx.kneighbors(values, np.eye(2), 1)
    with pytest.raises(error, match=f"queries.*{message}"):
        kx.kneighbors(np.eye(2), values, 1)


@pytest.mark.parametrize(
    ("option", "value"),
    [("engine", "fast"), ("device", "gpu"), ("device", 0)]
    + [("n_jobs", value) for value in (0, 1.5, True, "all")]
    + [("memory_limit", value) for value in (0, -1, np.nan, True, "lots", "64 MiBs")]
    + [("expected_queries", value) for value in (-1, "many")],
)
def test_bad_options(option, value):
    with pytest.raises(ValueError, match=f"{option} must be .* but is {value!r}"):
        kx.Index(np.eye(3), **{option: value})
