"""The kernels that other processors get, compiled here by hiding features from Numba."""

from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

CODE = """
    import knn_xp as kx
    from knn_xp.kernels.cpu.jit import VECTOR_BITS
    from tests import oracle
    from tests.samples import NAMES, always_planned, expected, sample

    jobs = [(name, "euclidean") for name in NAMES]
    jobs += [("pixels", "manhattan"), ("pixels", "chebyshev"), ("lattice", "hamming"), ("gaussian", "cosine")]
    for name, metric in jobs:
        X, queries = sample(name)
        index = always_planned(kx.Index(X, metric=metric, engine="compiled", expected_queries=10**7))
        found = index.search(queries, 7)
        oracle.assert_matches(found, expected(name, 7, metric), metric)
        oracle.assert_identical(found, kx.kneighbors(X, queries, 7, metric=metric, engine="portable"))
        for few in (queries[:3], queries):
            found = kx.kneighbors(X[:300], few, 7, metric=metric)
            oracle.assert_identical(found, kx.kneighbors(X[:300], few, 7, metric=metric, engine="portable"))
    for dtype in ("f4", "f8"):
        X, queries = (values.astype(dtype, order="F") for values in sample("pixels"))
        for k, options in [(1, {}), (3, {"metric": "minkowski", "p": 2.5})]:
            found = kx.kneighbors(X[:203], queries[:40], k, **options)
            oracle.assert_matches(found, oracle.kneighbors(X[:203], queries[:40], k, **options))
    print(VECTOR_BITS)
"""


@pytest.mark.parametrize(("features", "vector_bits"), [([], 128), (["avx", "avx2", "fma", "popcnt"], 256)])
def test_kernels_for_fewer_features_give_the_same_answers(run_python, features, vector_bits):
    if not all(map(get_host_cpu_features().get, features)):
        pytest.skip(f"this processor lacks one of {features}")
    output = run_python(
        CODE,
        PYTHONPATH=str(Path(__file__).parent.parent),
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features),
    )
    assert output == str(vector_bits)
