"""Working memory, as ``tracemalloc`` sees it, stays within ``memory_limit``."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.resources import parse_bytes
from tests.samples import NAMES, sample

MEBIBYTE = 2**20


def working_memory(job):
    """Return the peak bytes that ``job`` takes beyond the arrays that it returns."""
    job()  # The first run may import modules and load kernels.
    tracemalloc.start()
    try:
        answers = job()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return peak - sum(values.nbytes for values in answers)


def random_bytes(rows, columns):
    return np.random.default_rng(rows).integers(256, size=(rows, columns), dtype=np.uint8)


@pytest.mark.parametrize("limit", [2 * MEBIBYTE, 12 * MEBIBYTE])
@pytest.mark.parametrize("name", NAMES)
def test_preparing_and_searching(numpy_knn, name, limit):
    X, queries = sample(name)
    batch = np.tile(queries, (8, 1))
    assert (
        working_memory(lambda: numpy_knn.index(X, copy=False, memory_limit=limit).search(batch, 5)) <= limit
    )


# Each makes rows, queries and options whose conversion, scores or candidates would far exceed the limit.
JOBS = {
    "many queries, 10 rows": lambda: (random_bytes(10, 256), random_bytes(15_000, 256), {}),
    "many rows, 3 queries": lambda: (random_bytes(50_000, 128), random_bytes(3, 128), {}),
    "pixels as float64": lambda: (random_bytes(12_000, 400) * 1.0, random_bytes(60, 400) * 1.0, {}),
    "Fortran order": lambda: (np.asfortranarray(random_bytes(20_000, 64) / 3), random_bytes(60, 64) / 3, {}),
    "float queries on bytes": lambda: (random_bytes(200, 400), random_bytes(2_500, 400) * 1.0, {"k": 20}),
    "int8": lambda: (random_bytes(40_000, 64).view(np.int8), random_bytes(600, 64).view(np.int8), {}),
    "cosine with zeros": lambda: (random_bytes(300, 200), np.zeros((30_000, 200)), {"metric": "cosine"}),
    "many short queries, some zeros": lambda: (
        random_bytes(50, 2),
        random_bytes(400_000, 2) // 128,
        {"metric": "cosine", "k": 1},
    ),
    "big-endian": lambda: (random_bytes(20_000, 64).astype(">f4"), random_bytes(60, 64), {}),
    "wide rows": lambda: (random_bytes(150, 14_000), random_bytes(6, 14_000), {}),
    "large k": lambda: (random_bytes(9_000, 8), random_bytes(150, 8), {"k": 2_000}),
    "every row ties": lambda: (np.eye(1_100, dtype=np.float32), np.zeros((20, 1_100)), {}),
    "every row is equal": lambda: (np.ones((40_000, 16)), random_bytes(100, 16), {}),
    "leave-one-out": lambda: (random_bytes(3_000, 8), None, {}),
    "cosine": lambda: (random_bytes(15_000, 64), random_bytes(100, 64), {"metric": "cosine"}),
    "manhattan": lambda: (random_bytes(15_000, 64), random_bytes(40, 64), {"metric": "manhattan"}),
    "many threads": lambda: (random_bytes(8_000, 64), random_bytes(600, 64), {"n_jobs": 64}),
}


@pytest.mark.parametrize("make", JOBS.values(), ids=JOBS)
def test_awkward_jobs(engine, make):
    X, queries, options = make()
    options |= {"engine": engine, "memory_limit": "4MiB"}
    assert working_memory(lambda: kx.kneighbors(X, queries, **options)) <= 4 * MEBIBYTE


@pytest.mark.parametrize("crowded", [slice(0), slice(1, None, 3)])
def test_a_radius_search_holds_its_answer_twice(engine, crowded):
    X, queries = random_bytes(2_000, 3), random_bytes(3_000, 3)
    X[:800] = queries[crowded] = 5
    index = kx.Index(X, engine=engine, memory_limit="2MiB")
    answer = sum(values.nbytes for values in index.search_radius(queries, 60))
    assert working_memory(lambda: index.search_radius(queries, 60)) <= answer + 2 * MEBIBYTE


@pytest.mark.parametrize("rows", [12, 3_000])
@pytest.mark.parametrize("dtype", ["u1", "i8", ">f8"])
@pytest.mark.parametrize("name", ["bits", "pixels"])
def test_blocks_of_queries_that_must_be_converted(name, dtype, rows):
    X, queries = random_bytes(rows, 500), random_bytes(12_000, 500)
    X, queries = (X & 1, (queries & 1).astype(dtype)) if name == "bits" else (X, queries.astype(dtype))
    options = {"engine": "compiled", "memory_limit": "8MiB", "n_jobs": 2}
    assert working_memory(lambda: kx.kneighbors(X, queries, **options)) <= 8 * MEBIBYTE


def test_many_threads_still_get_long_blocks_of_bitmaps():
    """Short blocks would leave the threads waiting for the interpreter."""
    X, queries = random_bytes(2_000, 1_024) & 1, np.zeros((100_000, 1_024), np.uint8)
    index = kx.Index(X, engine="compiled", n_jobs=16)
    screen = index._training.whole(index._planner.latest, 3).screen
    assert screen.tiling(len(queries), 3, queries)[0] > 2_000


@pytest.mark.parametrize("classes", [3, 2_000])
def test_classify_never_holds_all_the_neighbours(engine, classes):
    X, y, queries = random_bytes(2_000, 4), np.arange(2_000) % classes, random_bytes(4_000, 4)
    options = {"weights": "distance", "engine": engine, "memory_limit": "4MiB"}
    assert working_memory(lambda: [kx.classify(X, y, queries, 80, **options)]) <= 4 * MEBIBYTE


def test_searching_a_built_index(numpy_knn):
    index, queries = numpy_knn.index(random_bytes(40_000, 32), memory_limit="2MiB"), random_bytes(200, 32)
    assert working_memory(lambda: index.search(queries, 5)) <= 2 * MEBIBYTE


@pytest.mark.parametrize(("columns", "metric"), [(16_000, "euclidean"), (25_000, "cosine")])
def test_kernels_on_very_wide_rows(columns, metric):
    X, queries = random_bytes(300, columns) / 3, random_bytes(40, columns) / 3
    options = {"metric": metric, "engine": "compiled", "memory_limit": "2MiB"}
    assert working_memory(lambda: kx.kneighbors(X, queries, **options)) <= 2 * MEBIBYTE


def test_a_radius_search_does_not_keep_its_index_alive(engine):
    index = kx.Index(random_bytes(2_000, 4), engine=engine)
    index.search_radius(random_bytes(100, 4), 100)
    gc.disable()
    try:
        index.search_radius(random_bytes(100, 4), 100)
        watched = weakref.ref(index)
        del index
        assert watched() is None
    finally:
        gc.enable()


def test_the_default_limit_is_256_mebibytes(engine):
    X = random_bytes(14_000, 8)
    assert 4 * len(X) ** 2 > 512 * MEBIBYTE
    assert working_memory(lambda: kx.kneighbors(X, engine=engine)) <= 256 * MEBIBYTE


@pytest.mark.parametrize(
    ("size", "count"),
    [(1000, 1000), (2e6, 2_000_000), ("512", 512), ("64MiB", 2**26), ("1.5 GB", 1_500_000_000), ("2k", 2000)],
)
def test_sizes_in_words(size, count):
    assert parse_bytes(size) == count
