"""No row scores above the limit for its own distance, whatever the rounding does."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.kernels.cuda.screen import TensorScreen
from knn_xp.search.embedding import Embedding
from knn_xp.search.plan import Plan
from tests import oracle


def passed(cupy, code, X, queries, metric="euclidean", stretch=1.0):
    """Tell for each pair whether its row passes the screen when the radius is ``stretch`` times their distance."""
    rows, count = cupy.asarray(X), len(X)
    plan = Plan(TensorScreen, code, Embedding(np.zeros(X.shape[1]), 1.0, unit=metric == "cosine"))
    screen = TensorScreen(rows, plan, kx.Index(rows, metric=metric, expected_queries=0).setting)
    radii = stretch * oracle.deciding_distances(X, queries, metric).ravel()
    # With k this large a group is two rows, each with a key of its own, and every row that passes is returned.
    found = screen.nearest(
        cupy.asarray(np.repeat(queries, count, axis=0)), count, cupy.asarray(radii), (0, 1)
    )
    return (found.indices.get().reshape(-1, count, count) == np.arange(count)[:, None]).any(axis=2)


def _either_side_of_a_rounding(rng, shape):
    """Rows are as near as can be, while their codes are a whole step apart in every column."""
    return 1 + 2.0**-11 + 2.0**-30 * rng.choice([-1, 1], (shape[0], 1)) * np.ones(shape)


_VALUES = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "near copies": lambda rng, shape: rng.random(shape[1]) + 1e-6 * rng.standard_normal(shape),
    "held exactly": lambda rng, shape: 3 + rng.integers(2, size=shape) / 512,
    "either side of a rounding": _either_side_of_a_rounding,
    "either side of underflow": lambda rng, shape: (
        2.0**-14 * rng.choice([0.999, 1.0], (shape[0], 1)) * np.ones(shape)
    ),
    "beyond float16": lambda rng, shape: 1e5 * rng.standard_cauchy(shape),
    "all sizes": lambda rng, shape: rng.standard_normal(shape) * 10.0 ** rng.integers(-12, 8, (shape[0], 1)),
}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("width", [1, 40, 3000])
@pytest.mark.parametrize("kind", _VALUES)
def test_float16_scores(kernels, kind, width, metric):
    values = _VALUES[kind](np.random.default_rng(0), (18, width))
    assert passed(kernels, "float16", values[:16], values[14:], metric).all()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "hamming"])
@pytest.mark.parametrize(("code", "top"), [("uint8", 255), ("bits", 1)])
@pytest.mark.parametrize("kind", ["anywhere", "either side of a half", "mostly whole"])
def test_int_scores_of_values_that_their_code_cannot_hold(kernels, kind, code, top, metric):
    rng, shape = np.random.default_rng(0), (18, 300)
    values = {
        "anywhere": top * rng.uniform(-0.5, 1.5, shape),
        "either side of a half": rng.integers(top, size=300) + 0.5 + 1e-9 * rng.choice([-1, 1], (18, 1)),
        "mostly whole": rng.integers(top + 1, size=shape) + 0.49 * (rng.random(shape) < 0.01),
    }[kind]
    assert passed(kernels, code, values[:16], values[14:], metric).all()


def test_float16_scores_are_within_a_hundredth_of_the_distance(kernels):
    values = np.random.default_rng(0).standard_normal((20, 128))
    assert not passed(kernels, "float16", values[:16], values[16:], stretch=0.99).any()


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(("code", "top"), [("uint8", 255), ("bits", 1)])
@pytest.mark.parametrize("width", [3, 784, 16384])
def test_int_scores_of_whole_numbers_are_tight(kernels, width, code, top, metric):
    values = np.random.default_rng(0).integers(top + 1, size=(8, width), dtype=np.uint8)
    values[0], values[1] = 0, top
    assert passed(kernels, code, values, values[:3], metric).all()
    equal = (values[:3, None] == values).all(axis=2)
    np.testing.assert_array_equal(passed(kernels, code, values, values[:3], metric, stretch=0.998), equal)
