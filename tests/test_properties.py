"""Properties of any search, on inputs that Hypothesis chooses."""

from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import knn_xp as kx
from tests import oracle
from tests.samples import always_planned

METRICS = st.sampled_from(["euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "hamming"])
OPTIONS = st.fixed_dictionaries(
    {
        "expected_queries": st.sampled_from([10**7, 1000, 0]),
        "memory_limit": st.sampled_from([None, "300KiB", "8MiB"]),
        "n_jobs": st.sampled_from([1, 3]),
        "copy": st.booleans(),
    }
)


class Job(NamedTuple):
    X: np.ndarray
    queries: np.ndarray
    k: int


@st.composite
def jobs(draw, rows=(400, 2, 37, 1300)):
    """Draw small whole numbers, whose sums are exact in any order and whose distances often tie."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, queries = draw(st.sampled_from(rows)), draw(st.integers(1, 9))
    columns, levels = draw(st.sampled_from([20, 1, 2, 5, 70])), draw(st.sampled_from([100, 2, 3]))
    values = rng.integers(levels, size=(rows + queries, draw(st.sampled_from([columns, 2]))))
    values = values[:, np.arange(columns) % values.shape[1]]
    if draw(st.booleans()):
        values = values[rng.integers(max(2, rows // 30), size=len(values))]
    dtype = np.dtype(draw(st.sampled_from(["float32", "uint8", "int8", "int16", "float64"])))
    values = (values - (dtype.kind != "u") * draw(st.sampled_from([0, levels // 2]))).astype(dtype)
    return Job(values[:rows], values[rows:], min(rows, draw(st.sampled_from([3, 1, 10, 40]))))


@settings(max_examples=150)
@given(jobs(), METRICS, OPTIONS)
def test_search_matches_the_oracle(engine, job, metric, options):
    found = kx.Index(job.X, metric=metric, engine=engine, **options).search(job.queries, job.k)
    oracle.assert_identical(found, oracle.kneighbors(*job, metric))


@settings(max_examples=8)
@given(jobs(rows=(400, 37)), METRICS)
def test_search_matches_the_oracle_on_every_backend(knn, job, metric):
    found = knn.search(knn.index(job.X, metric=metric), job.queries, job.k)
    oracle.assert_identical(found, oracle.kneighbors(*job, metric))


@settings(max_examples=40)
@given(jobs(rows=(200, 2, 37)), METRICS, OPTIONS)
def test_leave_one_out_matches_the_oracle(engine, job, metric, options):
    k = min(job.k, len(job.X) - 1)
    found = kx.Index(job.X, metric=metric, engine=engine, **options).search(k=k)
    oracle.assert_identical(found, oracle.kneighbors(job.X, None, k, metric))


@settings(max_examples=60)
@given(jobs(), METRICS, OPTIONS)
def test_radius_search_matches_the_oracle(engine, job, metric, options):
    radius = oracle.kneighbors(*job, metric)[0][0, -1]
    found = kx.Index(job.X, metric=metric, engine=engine, **options).search_radius(job.queries, radius)
    for values, answer in zip(found, oracle.within(job.X, job.queries, radius, metric), strict=True):
        assert_array_equal(values, answer)


@settings(max_examples=60)
@given(jobs(), st.integers(-900, 900), st.sampled_from([0, 2**20, -(2**45)]), OPTIONS)
def test_shifting_and_scaling_keep_the_neighbours(engine, job, exponent, shift, options):
    X, queries = ((values.astype(np.float64) + shift) * 2.0**exponent for values in job[:2])
    found = kx.Index(X, metric="manhattan", engine=engine, **options).search(queries, job.k)
    distances, indices = oracle.kneighbors(*job, "manhattan")
    oracle.assert_identical(found, (distances * 2.0**exponent, indices))
    found = kx.Index(X, engine=engine, **options).search(queries, job.k)
    assert_allclose(found.distances, oracle.kneighbors(*job)[0] * 2.0**exponent, rtol=1e-14)


@settings(max_examples=60)
@given(jobs(), st.sampled_from([2, 5, 300]), st.sampled_from(["lowest", "nearest"]))
def test_classify_matches_the_oracle(engine, job, classes, ties):
    y = np.random.default_rng(classes).integers(classes, size=len(job.X))
    labels = kx.classify(job.X, y, job.queries, job.k, ties=ties, engine=engine)
    assert labels.tolist() == oracle.classify(job.X, y, job.queries, job.k, ties=ties)


@settings(max_examples=80)
@given(
    arrays(
        np.float32,
        st.tuples(st.just(130), st.integers(1, 4)),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    METRICS,
    st.integers(1, 8),
)
def test_any_float32_values_give_a_prefix_of_the_full_ranking(engine, values, metric, k):
    X, queries = values[3:], values[:3]
    ranking = kx.kneighbors(X, queries, len(X), metric=metric, engine="portable")
    every = np.take_along_axis(oracle.distances(X, queries, metric), ranking.indices, axis=1)
    assert_allclose(ranking.distances, every, rtol=1e-14, atol=1e-14 * (metric == "cosine"))
    assert_array_equal(np.lexsort((ranking.indices, ranking.distances)), [range(len(X))] * 3)
    found = always_planned(kx.Index(X, metric=metric, engine=engine, expected_queries=10**7)).search(
        queries, k
    )
    oracle.assert_identical(found, [values[:, :k] for values in ranking])
