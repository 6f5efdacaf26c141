"""Answers are the same to the last bit, however and wherever they are computed."""

import functools

import numpy as np
import pytest

import knn_xp as kx
from tests import oracle
from tests.samples import NAMES, always_planned, sample

K = 6


@functools.cache
def baseline(name, metric="euclidean"):
    return kx.kneighbors(*sample(name), K, metric=metric, engine="portable", n_jobs=1)


@pytest.mark.parametrize(
    "metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming"]
)
def test_backend_and_engine(knn, metric):
    X, queries = sample("heavy tails")
    found = knn.search(knn.index(X, metric=metric), queries[:8], K)
    oracle.assert_identical(found, [values[:8] for values in baseline("heavy tails", metric)])


@pytest.mark.parametrize("p", [1.5, 3, 7.5])
@pytest.mark.parametrize("name", NAMES)
def test_both_engines_take_the_same_powers(name, p):
    (X, queries), options = sample(name), {"metric": "minkowski", "p": p}
    index = kx.Index(X, engine="compiled", expected_queries=10**7, **options)
    found = index.search(queries, K)
    assert "compiled engine" in index.plan
    portable = kx.kneighbors(X, queries[:4], K, engine="portable", **options)
    oracle.assert_identical([values[:4] for values in found], portable)
    matrix = kx.pairwise_distances(queries[:4], X, engine="compiled", **options)
    np.testing.assert_array_equal(np.take_along_axis(matrix, portable.indices, axis=1), portable.distances)


def test_angles_that_differ_only_by_rounding(knn):
    X, queries = sample("far clusters")
    found = knn.search(knn.index(X, metric="cosine"), queries, K)
    oracle.assert_identical(found, baseline("far clusters", "cosine"))


def test_memory_limit_on_every_backend(knn):
    X, queries = sample("lattice")
    found = knn.search(knn.index(X, copy=False, memory_limit="256KiB"), queries, K)
    oracle.assert_identical(found, baseline("lattice"))


@pytest.mark.parametrize("name", NAMES)
def test_memory_limit(numpy_knn, name):
    X, queries = sample(name)
    for limit in ("200KiB", "1MiB", "5MiB"):
        for copy in (False, True):
            found = numpy_knn.index(X, copy=copy, memory_limit=limit).search(queries, K)
            oracle.assert_identical(found, baseline(name))


def test_a_limit_smaller_than_a_row_still_gives_the_answer(numpy_knn):
    X, queries = (values[:20] for values in sample("pixels"))
    found = numpy_knn.kneighbors(X, queries, 3, memory_limit=1)
    oracle.assert_identical(found, oracle.kneighbors(X, queries, 3))


@pytest.mark.parametrize("name", NAMES)
def test_threads_and_batch_size(numpy_knn, name):
    X, queries = sample(name)
    for n_jobs in (1, 2, 7):
        index = numpy_knn.index(X, n_jobs=n_jobs)
        for chosen in ([5], [3, 1], np.arange(400) % len(queries)):
            found = index.search(queries[chosen], K)
            oracle.assert_identical(found, [values[chosen] for values in baseline(name)])


def test_plans_that_change_as_queries_accumulate(engine):
    X, queries = sample("pixels")
    index, plans = kx.Index(X, engine=engine, expected_queries=0), set()
    for count in (1, 1, 24, 240, 6000):
        chosen = np.arange(count) % len(queries)
        found = index.search(queries[chosen], K)
        oracle.assert_identical(found, [values[chosen] for values in baseline("pixels")])
        plans.add(index.plan)
    assert len(plans) > 1


def memory_mapped(values, folder):
    path = folder / f"{len(values)}.npy"
    np.save(path, values)
    return np.load(path, mmap_mode="r")


def unaligned(values, folder):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


LAYOUTS = {
    "writeable": lambda values, folder: values.copy(),
    "Fortran order": lambda values, folder: np.asfortranarray(values),
    "reversed strides": lambda values, folder: values[::-1, ::-1].copy()[::-1, ::-1],
    "every other": lambda values, folder: values.repeat(2, axis=0).repeat(2, axis=1)[::2, ::2],
    "big-endian": lambda values, folder: values.astype(values.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "memory map": memory_mapped,
    "masked array": lambda values, folder: np.ma.masked_array(values),
    "objects": lambda values, folder: values.astype(object),
    "lists": lambda values, folder: values.tolist(),
    "data frame": lambda values, folder: pytest.importorskip("pandas").DataFrame(values),
}


@pytest.mark.parametrize("arrange", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("name", ["low rank", "bits", "lattice"])
def test_layout(engine, name, arrange, tmp_path):
    X, queries = (arrange(values, tmp_path) for values in sample(name))
    oracle.assert_identical(kx.kneighbors(X, queries, K, engine=engine), baseline(name))
    for copy in (False, True):
        index = always_planned(kx.Index(X, engine=engine, expected_queries=10**7, copy=copy))
        oracle.assert_identical(index.search(queries, K), baseline(name))


INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FLOATS = ["float16", "float32", "float64"]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_dtype_on_every_backend(knn, dtype):
    X, queries = (values[:300, :20] for values in sample("bits"))
    found = knn.search(knn.index(X.astype(dtype)), queries.astype(dtype), K)
    oracle.assert_identical(found, oracle.kneighbors(X, queries, K))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bits", dtype) for dtype in ("bool", "int8", "float32")]
    + [("pixels", dtype) for dtype in ("uint16", "int32", "uint64", *FLOATS, "longdouble")]
    + [("lattice", dtype) for dtype in ("int8", "int64", *FLOATS)]
    + [("low rank", "float64"), ("far clusters", "float64")],
)
def test_dtype_of_either_side(numpy_knn, name, dtype):
    X, queries = sample(name)
    oracle.assert_identical(numpy_knn.index(X).search(queries.astype(dtype), K), baseline(name))
    oracle.assert_identical(numpy_knn.index(X.astype(dtype)).search(queries, K), baseline(name))
    oracle.assert_identical(numpy_knn.kneighbors(X.astype(dtype), queries.astype(dtype), K), baseline(name))


@pytest.mark.parametrize("dtype", INTEGERS[:6])
def test_the_ends_of_each_integer_range(knn, dtype):
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
    values = np.random.default_rng(0).choice(ends, (300, 40))
    # Squares of 32-bit numbers are not exact in float64, but sums of their sizes are.
    metric = "manhattan" if limits.bits == 32 else "euclidean"
    found = knn.search(knn.index(values[5:], metric=metric), values[:5], K)
    oracle.assert_identical(found, oracle.kneighbors(values[5:], values[:5], K, metric))
