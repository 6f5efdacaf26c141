"""The training array decides where the work runs, and the queries decide where the answers go."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.dispatch import gpu_count
from tests import oracle
from tests.samples import expected, sample

ROWS = np.arange(12, dtype=np.float32).reshape(6, 2)
LABELS = np.array([0, 0, 1, 1, 2, 2])


def place(array):
    return type(array), str(array.device)


def test_answers_come_back_beside_the_queries_in_the_widest_types(knn):
    X, index = knn.put(ROWS), knn.index(ROWS)
    narrow_integers = knn.xp.name in ("strict:no_x64", "jax", "jax:gpu")
    for found in index.search(X, 2), index.search(k=2), index.search_radius(X, 3):
        assert {place(values) for values in found} == {place(X)}
        assert knn.xp.host(found.distances).dtype == (np.float64 if knn.xp.exact else np.float32)
        assert knn.xp.host(found.indices).dtype == (np.int32 if narrow_integers else np.int64)
    assert place(kx.classify(X, knn.put(LABELS), X, 1, engine=knn.engine)) == place(X)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
def test_host_queries_get_host_answers_in_float64(knn, convert):
    queries = ROWS.astype(np.float64) + 0.1
    found = kx.kneighbors(knn.put(ROWS), convert(queries), 2, engine=knn.engine)
    assert [(type(values), values.dtype) for values in found] == [(np.ndarray, "f8"), (np.ndarray, "i8")]
    oracle.assert_identical(found, oracle.kneighbors(ROWS, queries, 2))
    labels = kx.classify(knn.put(ROWS), knn.put(LABELS), convert(queries), 1, engine=knn.engine)
    assert (type(labels), labels.tolist()) == (np.ndarray, LABELS.tolist())


def test_host_queries_are_streamed_in_batches(knn):
    X, queries = sample("points")[0][:30], sample("points")[0][:300]
    found = kx.kneighbors(knn.put(X), queries, 2, engine=knn.engine, memory_limit="128KiB")
    oracle.assert_matches(found, oracle.kneighbors(X, queries, 2))


def test_the_portable_engine_works_in_the_library_of_the_rows(xp):
    library = {"strict": "array_api_strict"}.get(xp.library, xp.library)
    plan = kx.Index(xp.asarray(ROWS), engine="portable").plan
    assert plan.startswith(library)
    assert "portable engine" in plan
    assert ("settled on the host" in plan) == (not xp.exact)


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_choosing_a_device_does_not_move_the_answers(knn, device):
    X = knn.put(ROWS)
    found = kx.kneighbors(X, k=2, engine=knn.engine, device=device)
    assert place(found.indices) == place(X)
    oracle.assert_identical(knn.fetch(found), oracle.kneighbors(ROWS, None, 2))


def test_other_mixes_of_libraries_are_refused(xp):
    other = pytest.importorskip("torch" if xp.library == "strict" else "array_api_strict")
    with pytest.raises(TypeError, match=f"but queries is a {other.__name__} array.*as a NumPy array"):
        kx.kneighbors(xp.asarray(ROWS), other.asarray(ROWS), 1)


def test_a_dask_array_is_pointed_to_the_distributed_search():
    array = pytest.importorskip("dask.array")
    with pytest.raises(TypeError, match=r"use knn_xp\.distributed"):
        kx.kneighbors(array.from_array(ROWS), ROWS, 1)


@pytest.mark.skipif(gpu_count() > 0, reason="there is a GPU")
def test_asking_for_a_missing_gpu_says_what_to_install():
    with pytest.raises(ValueError, match=r"no usable GPU.*pip install.*device='cpu'"):
        kx.kneighbors(ROWS, k=1, device="cuda")


@pytest.mark.skipif(gpu_count() == 0, reason="there is no GPU")
def test_numpy_goes_to_the_gpu_and_comes_back(numpy_knn):
    X, queries = sample("pixels")
    index = numpy_knn.index(X, device="cuda")
    assert index.plan.startswith("cupy")
    oracle.assert_identical(index.search(queries, 7), expected("pixels", 7))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_arrays_in_host_memory_reach_the_kernels(library):
    options = {"engine": "compiled", "device": "cpu" if gpu_count() else None}
    assert "compiled engine" in kx.Index(pytest.importorskip(library).asarray(ROWS), **options).plan


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_bfloat16(engine, library):
    module = pytest.importorskip(library)
    X, queries = (
        module.asarray(values.astype(np.float32), dtype=module.bfloat16) for values in sample("pixels")
    )
    found = kx.Index(X, engine=engine, expected_queries=10**7).search(queries, 7)
    assert found.indices.tolist() == expected("pixels", 7)[1].tolist()


def test_tensors_that_need_gradients(engine):
    torch = pytest.importorskip("torch")
    X = torch.tensor(ROWS, requires_grad=True)
    found = kx.kneighbors(X, X * 2, 2, engine=engine)
    assert X.requires_grad
    oracle.assert_identical([values.numpy() for values in found], oracle.kneighbors(ROWS, ROWS * 2, 2))


@pytest.mark.parametrize("name", ["gaussian", "low rank", "far clusters"])
def test_torch_told_to_multiply_in_low_precision(name):
    torch = pytest.importorskip("torch")
    X, queries = map(torch.tensor, sample(name))
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            found = kx.Index(X, engine="portable", expected_queries=10**7).search(queries, 7)
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)
    oracle.assert_matches([values.numpy() for values in found], expected(name, 7))


def test_jax_with_64_bit_types_switched_on(engine):
    jax = pytest.importorskip("jax")
    X = np.random.default_rng(0).standard_normal((300, 5))
    with jax.enable_x64(True):
        found = kx.Index(jax.numpy.asarray(X), engine=engine, expected_queries=10**7).search(k=3)
    assert found.distances.dtype == np.float64
    oracle.assert_identical([np.asarray(values) for values in found], kx.kneighbors(X, k=3))
