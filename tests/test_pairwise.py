"""The distance matrix against plain arithmetic on differences."""

import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import knn_xp as kx

METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"]
EXPANDED = ["euclidean", "sqeuclidean", "cosine"]


def oracle(A, B, metric):
    A, B = (np.asarray(rows, np.float64) for rows in (A, B))
    if metric == "cosine":
        lengths = [np.array([[math.hypot(*row)] for row in rows]) for rows in (A, B)]
        A, B = (rows / np.where(size > 0, size, 1) for rows, size in zip((A, B), lengths, strict=True))
        return np.where(lengths[0] * (lengths[1].T > 0) > 0, oracle(A, B, "sqeuclidean") / 2, 1)
    measure = {
        "euclidean": lambda gaps: np.sqrt((gaps**2).sum(axis=1)),
        "sqeuclidean": lambda gaps: (gaps**2).sum(axis=1),
        "manhattan": lambda gaps: gaps.sum(axis=1),
        "chebyshev": lambda gaps: gaps.max(axis=1),
        "minkowski": lambda gaps: (gaps**2.5).sum(axis=1) ** 0.4,
        "hamming": lambda gaps: (gaps > 0).mean(axis=1),
    }[metric]
    return np.array([measure(np.abs(row - B)) for row in A])


def measure(A, B=None, metric="euclidean", **options):
    return kx.pairwise_distances(A, B, metric=metric, p=2.5 if metric == "minkowski" else None, **options)


def assert_close(found, A, B, metric):
    tolerance = 1e-4 if A.dtype == B.dtype == np.float32 else 1e-10 if found.dtype == np.float64 else 1e-7
    # The deciding cosine distance is itself a difference from 1, so it errs by a few units of 1e-16.
    np.testing.assert_allclose(found, oracle(A, B, metric), tolerance, 1e-15 * (metric == "cosine"))
    assert found.min() >= 0


def awkward_rows(count, width, dtype, seed=0):
    """Two distant clusters far from the origin, holding copies and near copies at every scale."""
    random = np.random.default_rng(seed)
    rows = random.normal(size=(count, width))
    rows[1::3] = rows[0] + rows[1::3] * np.logspace(-9, 0, len(rows[1::3]))[:, None]
    rows[::2] += 300 * random.normal(size=width)
    rows[-1], rows[-2] = rows[2], rows[5]
    return (rows + 1000).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("metric", METRICS)
def test_every_metric_on_every_backend(xp, engine, metric, dtype):
    rows = awkward_rows(150, 40, dtype if xp.exact else np.float32)
    A, B = rows[:67], rows[50:]
    found = measure(given := xp.asarray(A), xp.asarray(B), metric, engine=engine)
    assert type(found) is type(given)
    assert found.device == given.device
    found = xp.host(found)
    assert found.dtype == (np.float64 if xp.exact else np.float32)
    assert_close(found, A, B, metric)
    equal = (A[:, None] == B).all(axis=2)
    assert equal.sum() >= 19
    assert not found[equal].any()


@pytest.mark.parametrize("metric", EXPANDED)
def test_short_near_copies_are_measured_again_into_a_matrix_of_any_dtype(xp, metric):
    A = np.random.default_rng(0).random((600, 8), np.float32).repeat(2, axis=0)[:600] * 200
    A[1::4] *= np.float32(1.0001)
    found = xp.host(measure(xp.asarray(A), xp.asarray(A.copy()), metric, engine="compiled"))
    assert_close(found, A, A, metric)


@pytest.mark.parametrize("metric", EXPANDED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 3, 33, 513, 1100])
def test_near_copies_at_every_scale_and_width(engine, width, dtype, metric):
    rows = awkward_rows(330, width, dtype, seed=width)
    for A, B in ((rows[:200], rows[170:]), (rows[:200] - 1000, rows[170:] - 1000)):
        assert_close(measure(A, B, metric, engine=engine), A, B, metric)


@pytest.mark.parametrize("metric", EXPANDED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("clustered", [False, True])
def test_large_jobs_with_few_and_with_many_near_copies(clustered, dtype, metric):
    rows = awkward_rows(1400, 600, dtype) - 1000
    if not clustered:
        rows[np.arange(1400) % 11 > 0] = 300 * np.random.default_rng(1).normal(size=(1272, 600))
    A, B = rows[:700], rows[650:]
    assert_close(measure(A, B, metric, engine="compiled")[::11], A[::11], B, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_entries_match_the_distances_of_a_search(engine, dtype, metric):
    rows = awkward_rows(260, 530, np.float64)
    rows = (rows % 256 if dtype == np.uint8 else rows).astype(dtype)
    distances, indices = kx.kneighbors(
        rows, rows[:130], 260, metric=metric, p=2.5 if metric == "minkowski" else None, engine=engine
    )
    found = np.take_along_axis(measure(rows[:130], rows, metric, engine=engine), indices, axis=1)
    np.testing.assert_allclose(found, distances, 1e-4 if dtype == np.float32 else 1e-10)


@pytest.mark.parametrize("memory_limit", [None, "2MiB"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_one_array_gives_a_symmetric_matrix(xp, engine, metric, memory_limit):
    A = awkward_rows(300, 70, np.float32)
    found = xp.host(measure(xp.asarray(A), None, metric, engine=engine, memory_limit=memory_limit))
    assert_close(found, A, A, metric)
    np.testing.assert_array_equal(found, found.T)
    assert not found.diagonal().any()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
@pytest.mark.parametrize(
    ("height", "length", "width"), [(1, 1, 1), (9, 7, 17), (61, 61, 40), (5, 2_001, 33), (5, 9, 769)]
)
def test_small_jobs_go_pair_by_pair(monkeypatch, height, length, width, dtype, metric):
    rows = awkward_rows(height + length + 8, width, dtype)
    A, B = rows[:height], rows[-length:]
    measure(A, B, metric, engine="compiled")
    monkeypatch.delattr("knn_xp.pairwise.matrix._measure")
    assert_close(measure(A, B, metric), A, B, metric)
    found = measure(A, None, metric)
    np.testing.assert_array_equal(found, found.T)
    assert not found.diagonal().any()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
def test_float32_pairs_at_every_scale_of_a_small_job(metric):
    rows = np.random.default_rng(0).normal(size=(84, 20)) * np.logspace(-44, 37, 42).repeat(2)[:, None]
    rows = rows.astype(np.float32)
    for _ in range(2):
        assert_close(measure(rows, None, metric, engine="compiled"), rows, rows, metric)


@pytest.mark.parametrize("metric", EXPANDED)
def test_narrow_rows_are_symmetric_too(engine, metric):
    found = measure(awkward_rows(700, 20, np.float32) - 1000, None, metric, engine=engine)
    np.testing.assert_array_equal(found, found.T)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "hamming"])
@pytest.mark.parametrize("types", ["uint8 uint8", "int8 int8", "bool bool", "uint8 int8"])
@pytest.mark.parametrize(("count", "width"), [(40, 5), (33, 300), (130, 2101)])
def test_bytes_are_exact(engine, count, width, types, metric):
    # The extreme values give the largest sums, and the odd ones keep those from being round numbers.
    values = np.random.default_rng(1).choice([0, 0, 0, 1, 127, 128, 254, 255], (2, count, width))
    values[:, :2], values[0, 2:4], values[1, 2:4] = 0, 255, 128
    A, B = (rows.astype(dtype) for rows, dtype in zip(values, types.split(), strict=True))
    np.testing.assert_array_equal(measure(A, B, metric, engine=engine), oracle(A, B, metric))


def test_bytes_are_exact_on_every_backend(xp, engine):
    A = np.random.default_rng(2).integers(0, 256, (60, 8, 200), np.uint8)
    found = xp.host(measure(xp.asarray(A), A[:40], engine=engine))
    flat = A.reshape(60, -1)
    np.testing.assert_array_equal(found, xp.rounded(oracle(flat, flat[:40], "euclidean")))


@pytest.mark.parametrize("dtype", ["float16", "int16", "uint16", "int32", "int64", "uint64", "longdouble"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_other_dtypes(engine, metric, dtype):
    A = np.random.default_rng(3).integers(20_000, 30_000, (150, 90)).astype(dtype)
    assert_close(measure(A, A[:99].astype(np.float32), metric, engine=engine), A, A[:99], metric)


@pytest.mark.parametrize(
    ("dtype", "power"),
    [(np.float32, power) for power in (-140, -70, -48, 47, 62, 120)]
    + [(np.float64, power) for power in (-1060, -530, -385, 383, 510, 1015)],
)
@pytest.mark.parametrize("shape", [(40, 4), (200, 150)])
def test_the_ends_of_the_float_range(engine, shape, dtype, power):
    whole = np.random.default_rng(4).integers(-3, 4, shape).astype(dtype)
    A, tolerance = np.ldexp(whole, power), 1e-4 if dtype == np.float32 else 1e-10
    for metric in ("euclidean", "manhattan", "chebyshev", "cosine", "hamming"):
        expected = np.ldexp(oracle(whole, whole, metric), 0 if metric in ("cosine", "hamming") else power)
        floor = 1e-15 if metric == "cosine" else 5e-324
        np.testing.assert_allclose(measure(A, A.copy(), metric, engine=engine), expected, tolerance, floor)


def test_an_outlier_spoils_no_other_entry(engine):
    A = np.random.default_rng(5).normal(size=(300, 100))
    A[0], A[20] = 1e300, -1e-300
    expected = [[math.dist(ours, theirs) for theirs in A.tolist()] for ours in A[:150].tolist()]
    np.testing.assert_allclose(measure(A[:150], A, engine=engine), expected, 1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 50])
def test_cosine_of_blank_parallel_and_opposite_rows(engine, count, dtype):
    row = np.random.default_rng(6).normal(size=77).astype(dtype)
    found = measure(np.tile([0 * row, row, 4 * row, -row], (count, 1)), None, "cosine", engine=engine)
    expected = np.tile([[1, 1, 1, 1], [1, 0, 0, 2], [1, 0, 0, 2], [1, 2, 2, 0]], (count, count))
    np.testing.assert_allclose(found, expected, 1e-4 if dtype == np.float32 else 1e-10)
    assert found.max() <= 2


@settings(max_examples=60)
@given(st.data(), st.sampled_from(METRICS), st.sampled_from([1, 50_000, 600_000, None]))
def test_any_shape_under_any_memory_limit(data, metric, memory_limit):
    width, most = data.draw(st.integers(1, 40)), 12 if memory_limit == 1 else 100
    values = st.floats(-(2.0**20), 2.0**20, width=32).map(lambda value: round(value, 6))
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    A, B = (
        data.draw(arrays(np.float64, (data.draw(st.integers(1, most)), width), elements=values)).astype(dtype)
        for _ in "AB"
    )
    for engine in ("portable", "compiled"):
        assert_close(measure(A, B, metric, engine=engine, memory_limit=memory_limit), A, B, metric)


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(("height", "length"), [(255, 513), (513, 257), (1, 3000), (3000, 31), (33, 3000)])
def test_sizes_either_side_of_a_tile(engine, height, length, n_jobs):
    rows = np.random.default_rng(7).normal(size=(height + length, 37))
    A, B = rows[:height], rows[height:]
    assert_close(measure(A, B, engine=engine, n_jobs=n_jobs), A, B, "euclidean")


def test_any_layout_and_no_change_to_the_input(engine):
    A = awkward_rows(200, 80, np.float64)
    kept, locked = A.copy(), A.copy()
    locked.setflags(write=False)
    for laid in (
        A,
        np.asfortranarray(A),
        A[::-1, ::-1].copy()[::-1, ::-1],
        A.astype(">f8"),
        locked,
        A.tolist(),
    ):
        for metric in ("euclidean", "cosine"):
            assert_close(measure(laid, laid[:150], metric, engine=engine), A, A[:150], metric)
    np.testing.assert_array_equal(A, kept)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize(
    ("height", "length", "width", "dtype"),
    [
        (900, 0, 2, "f8"),
        (500, 0, 300, "f4"),
        (12, 30_000, 100, "i2"),
        (30_000, 3, 100, "i8"),
        (6, 150, 4000, "f8"),
    ],
)
def test_working_memory_stays_within_the_limit(engine, height, length, width, dtype, metric):
    # Two distinct rows leave half of all pairs in doubt.
    rows = np.random.default_rng(8).integers(1, 99, (2, width)).astype(dtype)[np.arange(height + length) % 2]
    A, B = np.asfortranarray(rows[:height]), rows[height:] if length else None
    measure(A, B, metric, engine="compiled", memory_limit="4MiB")
    tracemalloc.start()
    found = measure(A, B, metric, engine=engine, memory_limit="4MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - found.nbytes <= 4 << 20


def test_torch_may_round_its_float32_products():
    torch = pytest.importorskip("torch")
    A, before = awkward_rows(200, 64, np.float32) - 1000, torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            found = measure(torch.asarray(A), engine="portable")
    finally:
        torch.set_float32_matmul_precision(before)
    assert_close(found.numpy(), A, A, "euclidean")


def test_no_rows(xp):
    A = xp.asarray(np.ones((3, 2), np.float32))
    assert measure(A, np.ones((0, 2))).shape == (3, 0)
    assert measure(xp.asarray(np.ones((0, 2), np.float32))).shape == (0, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [3, 200])
def test_nan_and_infinity_are_named(engine, count, metric, bad):
    good = np.random.default_rng(9).normal(size=(count, 90))
    spoilt = good.copy()
    spoilt[2, 41] = bad
    for name, pair in (("A", (spoilt, good)), ("B", (good, spoilt)), ("A", (spoilt, None))):
        with pytest.raises(ValueError, match=f"{name} contains NaN or infinity, first in row 2, column 41"):
            measure(*pair, metric, engine=engine)


@pytest.mark.parametrize("count", [1, 100])
def test_distances_too_large_to_return(xp, engine, count):
    A = np.tile(np.array([[1], [-1]], np.float64 if xp.exact else np.float32), (count, 50))
    with pytest.raises(ValueError, match=f"exceed the largest .*{A.dtype}.*Scale the data down"):
        measure(xp.asarray(A * np.finfo(A.dtype).max / 2), engine=engine)


@pytest.mark.parametrize(
    ("B", "options", "error", "message"),
    [
        (np.ones((2, 5)), {}, ValueError, r"A have shape \(2, 3\), but those of B have shape \(5,\)"),
        (np.ones((2, 3, 2)), {}, ValueError, r"B have shape \(3, 2\)"),
        (np.ones(6), {}, ValueError, "B must have shape"),
        ([["a"] * 6], {}, TypeError, "real numbers"),
        (None, {"metric": "far"}, ValueError, "metric must be"),
        (None, {"p": 3}, ValueError, "no effect"),
        (None, {"engine": "fast"}, ValueError, "engine must be"),
    ],
)
def test_bad_arguments(B, options, error, message):
    with pytest.raises(error, match=message):
        kx.pairwise_distances(np.ones((4, 2, 3)), B, **options)


def test_a_small_job_does_not_load_numba():
    script = "import sys, knn_xp; knn_xp.pairwise_distances([[1.0]] * 300); print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_real_images_match_their_known_neighbours(data_folder, engine):
    folder = data_folder / "fashion-mnist"
    train, test = (kx.read_dataset(folder / f"{name}-images-idx3-ubyte.gz").X for name in ("train", "t10k"))
    with np.load(folder / "neighbours.npz") as known:
        expected = known["squared_distances"][:64]
    found = measure(test[:64], train, "sqeuclidean", engine=engine)
    np.testing.assert_array_equal(np.sort(found, axis=1)[:, :10], expected)
