"""No row scores above the limit for its own distance, whatever the rounding does."""

import numpy as np
import pytest

import knn_xp as kx
from knn_xp.kernels.cuda.code import TensorCode
from knn_xp.kernels.cuda.gemm import dot_products
from knn_xp.kernels.cuda.screen import TensorScreen
from knn_xp.search.embedding import Embedding
from knn_xp.search.plan import Plan
from tests import oracle


def scores_and_limits(cupy, name, X, queries):
    """Return each pair's score and the limit for that pair's distance, both of shape (queries, rows)."""
    rows, width = cupy.asarray(X), X.shape[1]
    plan = Plan(TensorScreen, name, Embedding(np.zeros(width), 1.0))
    code = TensorCode(plan, kx.Index(rows, expected_queries=0).setting, width)
    row_codes, (query_codes, limits_for) = code.of_rows(rows), code.of_queries(cupy.asarray(queries))
    scores = code.terms(row_codes) - 2 * dot_products(
        code.coordinates(query_codes), code.coordinates(row_codes)
    )
    limits = [limits_for(cupy.asarray(radii.copy())).get() for radii in oracle.distances(X, queries).T]
    return scores.get(), np.stack(limits, axis=1)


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


@pytest.mark.parametrize("width", [1, 40, 3000])
@pytest.mark.parametrize("kind", _VALUES)
def test_float16_scores(kernels, kind, width):
    values = _VALUES[kind](np.random.default_rng(0), (40, width))
    scores, limits = scores_and_limits(kernels, "float16", values[:32], values[24:])
    assert (scores <= limits).all()


def test_float16_scores_are_within_a_hundredth_of_the_squared_distance(kernels):
    values = np.random.default_rng(0).standard_normal((48, 128))
    scores, limits = scores_and_limits(kernels, "float16", values[:32], values[32:])
    assert (limits - scores < 0.01 * oracle.distances(values[:32], values[32:], "sqeuclidean")).all()


@pytest.mark.parametrize("width", [1, 784, 32768])
def test_scores_of_bytes_are_exact(kernels, width):
    values = np.random.default_rng(0).integers(256, size=(16, width), dtype=np.uint8)
    values[0], values[1] = 0, 255
    np.testing.assert_array_equal(*scores_and_limits(kernels, "uint8", values, values[:4]))
