"""Seeded data sets, each large enough to reach one of the search's shortcuts.

Their values fit in 32 bits, so that every backend can hold them.
"""

import functools

import numpy as np

import knn_xp as kx
from tests import oracle

_QUERIES = 24


def _low_rank(rng, rows, columns, rank):
    signal = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, columns))
    return signal + 0.05 * rng.standard_normal((rows, columns))


def _pixels(rng):
    return np.clip(100 + 25 * _low_rank(rng, 5000, 324, 5), 0, 255).astype(np.uint8)


def _repeated(rng):
    return rng.standard_normal((40, 24), np.float32)[rng.integers(40, size=6000)]


def _far_clusters(rng):
    centres = 1e4 * rng.standard_normal((5, 20))
    return (centres[rng.integers(5, size=3000)] + 0.01 * rng.standard_normal((3000, 20))).astype(np.float32)


_MAKERS = {
    "gaussian": lambda rng: rng.standard_normal((3000, 50), np.float32),
    "low rank": lambda rng: _low_rank(rng, 5000, 300, 5).astype(np.float32),
    "pixels": _pixels,
    "bits": lambda rng: rng.integers(2, size=(2000, 150), dtype=np.uint8),
    "points": lambda rng: rng.random((12000, 3), np.float32),
    "lattice": lambda rng: rng.integers(-6, 7, size=(6000, 4), dtype=np.int16),
    "repeated": _repeated,
    "heavy tails": lambda rng: rng.standard_cauchy((3000, 33)).astype(np.float32),
    "far clusters": _far_clusters,
}
METRICS = ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine", "hamming"]
NAMES = list(_MAKERS)


@functools.cache
def sample(name):
    """Return read-only training rows and queries."""
    values = _MAKERS[name](np.random.default_rng(0))
    values.flags.writeable = False
    return values[_QUERIES:], values[:_QUERIES]


@functools.cache
def expected(name, k, metric="euclidean", p=None):
    return oracle.kneighbors(*sample(name), k, metric, p)


def takes_a_shortcut(index):
    return "screen" in index.plan or "tree" in index.plan


def always_planned(index):
    """Keep an index from skipping its plan for tiny searches, so that those reach its screens too."""
    index._planner._tiny = None
    return index


def built(X, **options):
    """Return a compiled index that is prepared for many queries, and takes even the fewest to its screen."""
    return always_planned(kx.Index(X, engine="compiled", expected_queries=10**7, **options))


def uneven_crowds():
    """Return rows of which most have a few others within a distance of 2, or none, and some have hundreds."""
    rng = np.random.default_rng(5)
    X = rng.integers(0, 60, (1500, 3)).astype(np.float64)
    X[1100:1180], X[1180:1400] = X[1100:1180] % 2, 30 + X[1180:1400] % 2
    return X


def whole_numbers(rows, columns, dtype, levels=200):
    """Return rows whose sums are exact in any order, so that the oracle's distances have the same bits."""
    return np.random.default_rng([rows, columns]).integers(levels, size=(rows, columns)).astype(dtype)


def either_side(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]
