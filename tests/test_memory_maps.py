"""Read-only memory maps are searched in place, a chunk at a time, within the memory limit."""

import json
import os
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.resources import run

LIMIT = 4 << 20

# The cap counts all the memory that a process can write to, and not files that it maps for reading.
CAPPED_SEARCH = """
import json, resource, sys
import numpy as np
import knn_xp as kx

folder, engine, cap = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
X = np.load(f"{folder}/X.npy", mmap_mode="r")
try:
    np.array(X)
except MemoryError:
    found = kx.Index(X, engine=engine, memory_limit="32MiB").search(np.load(f"{folder}/queries.npy"), 2)
    print(json.dumps([values.tolist() for values in found]))
"""


def mapped(folder, values, name="X"):
    np.save(folder / f"{name}.npy", values)
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def oracle(X, queries, k):
    distances = np.array([np.sqrt(((X - query.astype(np.float64)) ** 2).sum(axis=1)) for query in queries])
    indices = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, indices, axis=1), indices


def with_peak(search):
    """Return an answer and the most memory taken beyond it, once any kernels are loaded."""
    search()
    tracemalloc.start()
    try:
        answer, peak = search(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return answer, peak - sum(values.nbytes for values in answer)


LAYOUTS = {
    "float32": lambda folder, X: mapped(folder, X.astype(np.float32) / 4),
    "bytes": lambda folder, X: mapped(folder, X),
    "bytes as float64": lambda folder, X: mapped(folder, X.astype(np.float64)),
    "big-endian": lambda folder, X: mapped(folder, X.astype(">i2")),
    "Fortran order": lambda folder, X: mapped(folder, np.asfortranarray(X - np.float32(0.5))),
    "images": lambda folder, X: mapped(folder, X.reshape(-1, 16, 16)),
    "some columns": lambda folder, X: mapped(folder, X.astype(np.float32))[::-1, 1:],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mapped_training_rows_are_searched_within_the_limit(tmp_path, engine, layout):
    values = np.random.default_rng(0).integers(0, 4, (40_000, 256), np.uint8)
    # Copies of the first rows, in other chunks, tie with them.
    values[20_000:20_050] = values[-50:] = values[:50]
    X = LAYOUTS[layout](tmp_path, values)
    queries = np.array(X[:64])
    found, peak = with_peak(lambda: kx.Index(X, engine=engine, memory_limit=LIMIT).search(queries, 4))
    assert peak <= LIMIT < X.nbytes / 2
    for got, expected in zip(
        found, oracle(X.reshape(len(X), -1), queries[::16].reshape(4, -1), 4), strict=True
    ):
        np.testing.assert_array_equal(got[::16], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "hamming"])
def test_chunks_change_no_bit_of_the_answer(tmp_path, engine, metric):
    random = np.random.default_rng(1)
    values, queries = random.normal(size=(30_000, 48)).round(1), random.normal(size=(40, 48)).round(1)
    X = mapped(tmp_path, values)
    found, peak = with_peak(
        lambda: kx.kneighbors(X, queries, 7, metric=metric, engine=engine, memory_limit=LIMIT)
    )
    assert peak <= LIMIT
    np.testing.assert_array_equal(found, kx.Index(values, metric=metric, engine=engine).search(queries, 7))


def test_mapped_queries_are_read_a_batch_at_a_time(tmp_path, engine):
    values = np.random.default_rng(2).integers(0, 256, (8000, 256)).astype(np.float64)
    X, queries = values[:40] + np.float32(0.25), mapped(tmp_path, values)
    found, peak = with_peak(lambda: kx.kneighbors(X, queries, 2, engine=engine, memory_limit=LIMIT))
    assert peak <= LIMIT
    for got, expected in zip(found, oracle(X, values[::400], 2), strict=True):
        np.testing.assert_array_equal(got[::400], expected)


def test_leave_one_out_and_the_vote_across_chunks(tmp_path, engine):
    random = np.random.default_rng(3)
    values, y = random.integers(0, 2, (700, 9)) / 2, random.integers(0, 3, 700)
    X, options = mapped(tmp_path, values), {"engine": engine, "memory_limit": "64KiB"}
    with_self = oracle(values, values, 6)[1]
    expected = np.array([[row for row in rows if row != own][:5] for own, rows in enumerate(with_self)])
    np.testing.assert_array_equal(kx.kneighbors(X, k=5, **options).indices, expected)
    assert kx.classify(X, y, k=5, **options).tolist() == [
        np.bincount(votes).argmax() for votes in y[expected]
    ]


def test_the_thread_pool_keeps_no_finished_chunk():
    for _ in range(200):
        chunk = np.zeros(2)
        alive = weakref.ref(chunk)
        run(chunk.fill, range(2), threads=2)
        del chunk
        assert alive() is None


def test_a_bad_row_in_a_late_chunk_is_named(tmp_path, engine):
    values = np.random.default_rng(4).normal(size=(30_000, 48))
    values[29_990, 5] = np.nan
    with pytest.raises(ValueError, match="X contains NaN or infinity, first in row 29990, column 5"):
        kx.Index(mapped(tmp_path, values), engine=engine, memory_limit=LIMIT).search(values[:100])


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """A gigabyte of rows, among which each query has one copy and one row at distance 3."""
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(5)
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float32, (1 << 20, 256))
    block = random.integers(0, 1000, (1 << 14, 256)).astype(np.float32)
    for first in range(0, len(X), len(block)):
        X[first : first + len(block)] = block + first / len(X)
    rows = random.choice(len(X), (32, 2), replace=False)
    queries = random.integers(0, 1000, (32, 256)).astype(np.float32)
    X[rows[:, 0]], X[rows[:, 1]] = queries, queries + 3 * np.eye(32, 256)
    np.save(folder / "queries.npy", queries)
    size = X.nbytes
    del X
    yield folder, size, rows
    (folder / "X.npy").unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps writable memory alone")
def test_a_file_several_times_the_memory_of_the_process(large_file, engine):
    folder, size, rows = large_file
    # The cap leaves room to run kernels but not to compile them, so this fills the cache on disk.
    kx.kneighbors(
        np.load(folder / "X.npy", mmap_mode="r")[:50_000], np.load(folder / "queries.npy"), engine=engine
    )
    # Each thread of BLAS reserves a buffer, which the cap would count.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED_SEARCH, folder, engine, str(size // 3)]
    distances, indices = json.loads(subprocess.check_output(command, env=environment))
    assert distances == [[0, 3]] * len(rows)
    assert indices == rows.tolist()
