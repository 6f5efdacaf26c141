"""CuPy gives NumPy's answers bit for bit, in both engines."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.kernels.cuda import screen
from tests import oracle
from tests.samples import NAMES, expected, sample, uneven_crowds


def search(cupy, X, queries, k, engine, **options):
    """Return the answers on the GPU, once they are known to be NumPy's, and the plan that found them."""
    index = kx.Index(cupy.asarray(X), engine=engine, expected_queries=10**7, **options)
    found = [values.get() for values in index.search(None if queries is None else cupy.asarray(queries), k)]
    oracle.assert_identical(found, kx.kneighbors(X, queries, k, engine="portable", **options))
    return found, index.plan


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("name", NAMES)
def test_screened_searches(gpu, engine, name, metric):
    found, plan = search(gpu, *sample(name), 7, engine, metric=metric)
    assert plan.startswith("cupy")
    # Tensor cores cannot tell the rows of a far cluster apart.
    assert f"{engine} engine" in plan or (name == "far clusters" and "float64" in plan)
    assert "screen" in plan
    if metric != "cosine":
        oracle.assert_matches(found, expected(name, 7, metric), metric)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev", "hamming"])
@pytest.mark.parametrize("name", ["lattice", "bits", "pixels", "gaussian"])
def test_other_metrics(gpu, engine, name, metric):
    found, plan = search(gpu, *sample(name), 7, engine, metric=metric)
    assert f"{engine} engine" in plan
    oracle.assert_matches(found, expected(name, 7, metric), metric)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "hamming"])
@pytest.mark.parametrize("top", [1, 255])
def test_bytes_that_are_verified_sixteen_at_a_time(kernels, metric, top):
    values = np.random.default_rng(0).integers(top + 1, size=(400, 160), dtype=np.uint8)
    found, _ = search(kernels, values[9:], values[:9], 5, "compiled", metric=metric)
    oracle.assert_matches(found, oracle.kneighbors(values[9:], values[:9], 5, metric), metric)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 32, 33, 100])
@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "uint16", "int64", "float16", "float32", "float64"]
)
def test_dtypes_and_widths(gpu, engine, dtype, width):
    values = np.random.default_rng(width).random((331, width))
    values = (values < 0.5 if dtype == "bool" else 255 * values - 128 * (dtype == "int8")).astype(dtype)
    found, _ = search(gpu, values[9:], values[:9], 3, engine)
    oracle.assert_matches(found, oracle.kneighbors(values[9:], values[:9], 3))


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("float64", 1e200, 0),
        ("float64", 1e-200, 0),
        ("float64", 1e-320, 0),
        ("float64", 1, 1e9),
        ("float32", 1e-40, 0),
        ("float32", 1e37, 0),
    ],
)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_extreme_magnitudes(gpu, engine, dtype, scale, offset, metric):
    values = (offset + scale * np.random.default_rng(0).standard_normal((2010, 40))).astype(dtype)
    found, _ = search(gpu, values[10:], values[:10], 4, engine, metric=metric)
    if metric == "euclidean":
        plain = (values.astype(np.float64) - offset) / scale
        assert np.array_equal(found[1], oracle.kneighbors(plain[10:], plain[:10], 4)[1])


@pytest.mark.parametrize("shift", [0.5, -300.25, 1e30])
def test_queries_that_are_not_bytes_against_rows_that_are(gpu, engine, shift):
    X, queries = sample("pixels")
    found, _ = search(gpu, X[:700], queries + shift, 5, engine)
    oracle.assert_matches(found, oracle.kneighbors(X[:700], queries + shift, 5))


@pytest.mark.parametrize("k", [1, 33, 200, 800])
@pytest.mark.parametrize("memory_limit", ["300KiB", None])
def test_any_k_in_any_tiles(gpu, engine, k, memory_limit):
    X, queries = sample("gaussian")
    found, _ = search(gpu, X[:1001], queries[:5], k, engine, memory_limit=memory_limit)
    oracle.assert_matches(found, oracle.kneighbors(X[:1001], queries[:5], k))


@pytest.mark.parametrize(
    "arrange", [lambda rows: rows.T.astype(rows.dtype, "C").T, lambda rows: rows[::-2, ::2]]
)
def test_rows_and_queries_in_any_layout(gpu, engine, arrange):
    X, queries = sample("gaussian")
    options = {"engine": engine, "copy": False, "expected_queries": 10**7}
    found = kx.Index(arrange(gpu.asarray(X)), **options).search(arrange(gpu.asarray(queries)), 3)
    oracle.assert_matches(
        [values.get() for values in found], oracle.kneighbors(arrange(X), arrange(queries), 3)
    )


@pytest.mark.parametrize("name", ["gaussian", "pixels", "bits"])
def test_many_tiles_of_queries_and_long_runs_of_rows(kernels, name):
    X = sample(name)[0][:, :40]
    search(kernels, X[:900], np.tile(X[-450:], (10, 1)), 2, "compiled")


def test_lists_too_long_for_shared_memory(kernels):
    X, queries = sample("points")
    found, _ = search(kernels, X, queries[:3], 5000, "compiled")
    oracle.assert_matches(found, oracle.kneighbors(X, queries[:3], 5000))


@pytest.mark.parametrize(("metric", "value"), [("euclidean", 1e9), ("cosine", 0), ("chebyshev", 1e30)])
def test_a_few_queries_that_tie_with_every_row_are_shared_among_blocks(kernels, monkeypatch, metric, value):
    monkeypatch.setattr(screen, "_processors", lambda gpu: 7)
    settle, parts = screen.MeasuringScreen._settle, []
    monkeypatch.setattr(
        screen.MeasuringScreen, "_settle", lambda *given: parts.append(given[5]) or settle(*given)
    )
    X, queries = sample("points")
    queries = np.tile(queries, (25, 1))
    queries[::300] = value
    search(kernels, X, queries, 3, "compiled", metric=metric)
    assert parts == [1, 3]


def test_real_queries_against_bits_move_on_to_float16(kernels, monkeypatch):
    X, queries = sample("bits")
    queries = np.tile(queries, (3, 1)) + 0.3 * np.random.default_rng(0).standard_normal((72, 150))
    monkeypatch.delattr(screen.MeasuringScreen, "_scan")
    monkeypatch.setattr(screen, "_WHILE_FALLING_BACK", 0)
    assert "as bits" in search(kernels, X, queries, 3, "compiled")[1]


def test_leaving_each_row_out(gpu, engine):
    X = sample("bits")[0][:300]
    oracle.assert_identical(search(gpu, X, None, 3, engine)[0], oracle.kneighbors(X, None, 3))


def test_a_radius_search(gpu, engine):
    X, queries = sample("lattice")
    index = kx.Index(gpu.asarray(X), engine=engine, expected_queries=10**7)
    for found, right in zip(index.search_radius(queries, 2), oracle.within(X, queries, 2), strict=True):
        np.testing.assert_array_equal(found, right)


def test_a_radius_search_that_runs_out_of_room(gpu, engine):
    X = uneven_crowds()
    found = kx.Index(gpu.asarray(X), engine=engine).search_radius(X[::4], 2)
    for values, right in zip(found, oracle.within(X, X[::4], 2), strict=True):
        np.testing.assert_array_equal(values, right)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_stay_on_the_device(gpu, engine, weights):
    X, queries = sample("pixels")
    y = np.arange(len(X)) % 30
    labels = kx.classify(*map(gpu.asarray, (X, y, queries)), 5, weights=weights, engine=engine)
    assert labels.get().tolist() == oracle.classify(X, y, queries, 5, weights)


def test_bad_values_are_named(gpu, engine):
    X = sample("gaussian")[0].copy()
    X[1234, 5] = np.nan
    with pytest.raises(ValueError, match="row 1234, column 5"):
        kx.kneighbors(gpu.asarray(X), X[:500], engine=engine)


def test_fashion(gpu, engine, simulated, data_folder):
    folder, count = data_folder / "fashion-mnist", 16 if simulated else 10_000
    X, queries = (kx.read_dataset(folder / f"{part}-images-idx3-ubyte.gz").X for part in ("train", "t10k"))
    found = kx.Index(X, engine=engine, device="cuda").search(queries[:count], 10)
    with np.load(folder / "neighbours.npz") as stored:
        right = np.sqrt(stored["squared_distances"][:count].astype(np.float64)), stored["indices"][:count]
    oracle.assert_identical(found, right)
