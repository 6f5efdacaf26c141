"""Devices, streams, memory, and the CUDA arrays of other libraries."""

import contextlib
import gc
import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import knn_xp as kx
from knn_xp import uploads
from knn_xp.cli import commands
from knn_xp.compat import Place
from knn_xp.scaling import learn_scaling
from tests import oracle
from tests.gpu.conftest import missing
from tests.samples import expected, sample

X, QUERIES = sample("gaussian")
LABELS = np.arange(len(X)) % 3
MIB = 1 << 20


@pytest.fixture
def second(cupy):
    """A GPU that is not the current one."""
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")
    return cupy.cuda.Device(1)


@pytest.fixture
def leave_free(cupy):
    """Let CuPy allocate only so many more bytes."""
    pool = cupy.get_default_memory_pool()

    def limit(size):
        gc.collect()
        pool.free_all_blocks()
        pool.set_limit(size=pool.used_bytes() + size)

    yield limit
    pool.set_limit(size=0)


def prepared(rows, **options):
    return kx.Index(rows, expected_queries=10**7, **options)


def test_numpy_in_and_numpy_out(gpu, engine):
    index = prepared(X, engine=engine, device="cuda")
    found = index.search(QUERIES, 7)
    assert index.plan.startswith("cupy")
    assert [type(values) for values in found] == [np.ndarray, np.ndarray]
    oracle.assert_matches(found, expected("gaussian", 7))


def test_kernels_are_used_by_default(kernels):
    assert "compiled engine" in prepared(kernels.asarray(X)).plan


def test_bytes_and_floats_get_their_own_codes(kernels):
    assert "as uint8" in prepared(kernels.asarray(sample("pixels")[0]), engine="compiled").plan
    assert "as float16" in prepared(kernels.asarray(X), engine="compiled").plan


def test_an_old_card_takes_the_portable_steps(cupy, monkeypatch):
    monkeypatch.setattr("knn_xp.kernels.cuda.engine._LEAST_CAPABILITY", 1000)
    assert "portable engine" in prepared(cupy.asarray(X), engine="compiled").plan


def test_a_gpu_that_does_not_exist(cupy):
    with pytest.raises(ValueError, match=r"'cuda:99' does not exist: the GPUs here are numbered 0 to"):
        kx.Index(X, device="cuda:99")


def test_arrays_on_a_device_that_is_not_current(gpu, engine, second):
    with second:
        rows, queries, labels = map(gpu.asarray, (X.reshape(-1, 5, 10), QUERIES, LABELS))
    index = prepared(rows, engine=engine)
    found, within = index.search(queries, 7), index.search_radius(queries, 7.5)
    votes = kx.classify(rows, labels, queries, 7, engine=engine)
    others = learn_scaling(rows, "minmax").apply(queries), *kx.train_test_split(rows, labels)
    assert all(values.device == second for values in (*found, *within, votes, *others))
    assert gpu.cuda.Device().id == 0
    oracle.assert_matches([values.get() for values in found], expected("gaussian", 7))
    assert votes.get().tolist() == oracle.classify(X, LABELS, QUERIES, 7)


def test_pairwise_distances_of_subnormal_values_on_a_device_that_is_not_current(cupy, second):
    rows = X[:300] * np.float32(1e-40)
    with second:
        on_second = cupy.asarray(rows)
    matrix = kx.pairwise_distances(on_second)
    assert matrix.device == second
    np.testing.assert_allclose(matrix.get(), oracle.distances(rows, rows), rtol=1e-4)


@pytest.mark.parametrize("copy", [True, False])
def test_searching_on_another_device_than_the_arrays(gpu, engine, second, copy):
    index = prepared(gpu.asarray(X), engine=engine, device="cuda:1", copy=copy)
    found = index.search(gpu.asarray(QUERIES), 7)
    assert index.setting.backend.work.device == second
    assert found.indices.device.id == 0
    oracle.assert_matches([values.get() for values in found], expected("gaussian", 7))


def test_building_on_one_stream_and_searching_on_another(gpu, engine):
    with gpu.cuda.Stream(non_blocking=True):
        index = prepared(gpu.asarray(X), engine=engine)
    with gpu.cuda.Stream(non_blocking=True):
        found = [values.get() for values in index.search(gpu.asarray(QUERIES), 7)]
    oracle.assert_matches(found, expected("gaussian", 7))


def test_the_next_host_queries_are_uploaded_while_a_block_is_in_use(cupy, monkeypatch):
    place, copied, streams = kx.Index(X, device="cuda").setting.backend.work, threading.Semaphore(0), []

    def move(block, place, move=uploads.move):
        streams.append(cupy.cuda.get_current_stream())
        copied.release()
        return move(block, place)

    monkeypatch.setattr(uploads, "move", move)
    arriving = uploads.uploads(X, [slice(0, 10), slice(10, 25)], place, 1)
    first = next(arriving)
    assert copied.acquire(timeout=60) and copied.acquire(timeout=60)
    assert cupy.cuda.get_current_stream() not in streams
    assert np.array_equal(np.concatenate([block.get() for block in (first, *arriving)]), X[:25])


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda rows: rows.astype(">f2")[::-1]])
def test_host_arrays_that_go_up_in_many_pieces_and_blocks(gpu, engine, monkeypatch, arrange):
    monkeypatch.setattr(uploads, "_PIECE", 1000)
    monkeypatch.setattr("knn_xp.search.driver._STREAMED_BYTES", 6000)
    rows = arrange(X[:500])
    found = prepared(rows, engine=engine, device="cuda", n_jobs=3).search(rows[:150], 3)
    oracle.assert_matches(found, oracle.kneighbors(rows, rows[:150], 3))


def test_the_precision_of_the_callers_products_is_left_alone(cupy):
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    before = cublas.getMathMode(handle)
    index = prepared(cupy.asarray(X), engine="portable")
    index.search(QUERIES, 3)
    assert "as float32" in index.plan
    assert cublas.getMathMode(handle) == before


def test_more_host_queries_than_the_gpu_can_hold(gpu, engine, leave_free):
    queries = np.random.default_rng(0).integers(256, size=(1500, 3000), dtype=np.uint8)
    leave_free(4 * MIB)
    found = prepared(queries[:8], engine=engine, device="cuda").search(queries, 1)
    oracle.assert_identical(found, oracle.kneighbors(queries[:8], queries, 1))


@pytest.mark.parametrize(("free", "kept_on_host"), [(4 * MIB, True), (12 * MIB, False)])
def test_more_training_rows_than_the_gpu_can_hold(gpu, engine, leave_free, free, kept_on_host):
    rows = np.random.default_rng(0).standard_normal((25_000, 50), np.float32)
    right = oracle.kneighbors(rows, QUERIES, 3)
    leave_free(free)
    index = prepared(rows, engine=engine, device="cuda")
    rows[:] = 0
    assert isinstance(index.rows, np.ndarray) == kept_on_host
    oracle.assert_matches(index.search(QUERIES, 3), right)


def test_memory_taken_after_the_index_was_built(gpu, engine, leave_free):
    index = prepared(gpu.asarray(X), engine=engine)
    leave_free(3 * MIB)
    oracle.assert_matches(index.search(X[:400], 3), oracle.kneighbors(X, X[:400], 3))


def test_a_full_gpu_says_how_much_is_needed(gpu, engine, leave_free):
    index = prepared(gpu.asarray(X), engine=engine, copy=False)
    leave_free(1024)
    # The pool keeps the free parts of blocks that are partly in use, which would be enough for the kernels.
    taken = []
    for size in 1 << np.arange(30, 8, -1):
        with contextlib.suppress(MemoryError):
            while True:
                taken.append(gpu.empty(int(size), gpu.uint8))
    with pytest.raises(MemoryError, match=r"bytes free, but searching 24 queries.* needs about 2,\d+,\d+"):
        index.search(QUERIES, 3)


@pytest.mark.parametrize(("rows", "count", "width"), [(300, 200, 4096), (100_000, 1000, 2)])
def test_kernels_keep_to_the_memory_limit(kernels, monkeypatch, rows, count, width):
    monkeypatch.setattr("knn_xp.kernels.cuda.screen._processors", lambda gpu: 132)
    rng, pool = np.random.default_rng(0), kernels.get_default_memory_pool()
    index = prepared(
        kernels.asarray(rng.integers(256, size=(rows, width), dtype=np.uint8)), memory_limit=4 * MIB
    )
    gc.collect()
    pool.free_all_blocks()
    before = pool.used_bytes() + pool.free_bytes()
    index.search(rng.integers(256, size=(count, width)), 3)
    assert pool.used_bytes() + pool.free_bytes() - before < 4 * MIB


def test_cached_blocks_count_as_free_memory(cupy):
    before = kx.Index(X, device="cuda", copy=False).setting.resources.memory
    cupy.empty(before // 4, cupy.uint8)
    assert kx.Index(X, device="cuda", copy=False).setting.resources.memory > 0.95 * before


@pytest.fixture
def to_torch(kernels, simulated, monkeypatch):
    """Put values in a CUDA tensor. Beside the stand-in, tensors on the CPU pass for those."""
    torch = pytest.importorskip("torch")
    if simulated:
        real, stream = Place.gpu.fget, SimpleNamespace(cuda_stream=7, synchronize=lambda: None)
        monkeypatch.setattr(
            Place, "gpu", property(lambda place: 0 if place.library == "torch" else real(place))
        )
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    elif not torch.cuda.is_available():
        missing("torch:cuda", "PyTorch finds no GPU")
    return lambda values, dtype: torch.tensor(values, device="cpu" if simulated else "cuda").to(
        getattr(torch, dtype)
    )


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("copy", [True, False])
def test_torch_shares_the_kernels(to_torch, dtype, copy):
    rows, queries = (to_torch(values, dtype) for values in sample("pixels"))
    index = prepared(rows, engine="compiled", copy=copy)
    found = index.search(queries, 7)
    assert index.plan.startswith("cupy")
    assert "compiled engine" in index.plan
    assert (type(found.indices), found.indices.device) == (type(queries), queries.device)
    oracle.assert_identical([values.cpu().numpy() for values in found], expected("pixels", 7))


def test_jax_shares_the_kernels(kernels, simulated, monkeypatch):
    jax = pytest.importorskip("jax")
    if simulated:
        real = Place.gpu.fget
        monkeypatch.setattr(
            Place, "gpu", property(lambda place: 0 if place.library == "jax" else real(place))
        )
    elif jax.default_backend() != "gpu":
        missing("jax:gpu", "JAX finds no GPU")
    rows, queries = map(jax.numpy.asarray, sample("pixels"))
    index = prepared(rows, engine="compiled")
    found = index.search(queries, 7)
    assert "compiled engine" in index.plan
    assert found.indices.device == queries.device
    oracle.assert_identical([np.asarray(values) for values in found], expected("pixels", 7))


def test_the_command_line_on_a_gpu(kernels, tmp_path):
    for name, rows in (("train", X[:1000]), ("test", X[1000:1200])):
        np.savez(tmp_path / name, X=rows, y=(rows[:, 0] > 0).astype(int))
    arguments = ["evaluate", str(tmp_path / "train.npz"), str(tmp_path / "test.npz"), "-k", "3", "--json"]
    result = CliRunner().invoke(commands, [*arguments, "--device", "cuda"])
    right = oracle.classify(X[:1000], X[:1000, 0] > 0, X[1000:1200], 3)
    assert json.loads(result.stdout)["errors"] == (right != (X[1000:1200, 0] > 0)).sum()


@pytest.mark.parametrize("blocks_on_gpu", [False, True])
def test_dask_shards_on_a_gpu(kernels, blocks_on_gpu):
    distributed, arrays = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    rows = arrays.from_array(X, chunks=(1000, -1))
    rows, device = (rows.map_blocks(kernels.asarray, meta=X[:0]), None) if blocks_on_gpu else (rows, "cuda")
    options = {"processes": False, "threads_per_worker": 1, "protocol": "tcp://", "host": "127.0.0.1"}
    options |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(**options, set_as_default=False) as client:
        found = kx.distributed.kneighbors(rows, QUERIES, 7, client=client, device=device)
    oracle.assert_matches(found, expected("gaussian", 7))


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_torch_at_every_precision_of_its_products(to_torch, simulated, precision):
    if simulated:
        pytest.skip("only a GPU rounds them")
    torch = pytest.importorskip("torch")
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        rows, queries = (to_torch(values, "float32") for values in sample("low rank"))
        found = prepared(rows, engine="portable").search(queries, 7)
    finally:
        torch.set_float32_matmul_precision(before)
    oracle.assert_matches([values.cpu().numpy() for values in found], expected("low rank", 7))
