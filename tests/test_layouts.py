"""Rows that must be copied or narrowed before kernels can read them give the same answers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx
from knn_xp.copying import copy_rows
from tests import oracle

VIEWS = {
    "whole": lambda rows: rows,
    "some rows": lambda rows: rows[3:-6],
    "every other row": lambda rows: rows[::2],
    "columns reversed": lambda rows: rows[:, ::-1],
    "one column repeated": lambda rows: np.broadcast_to(rows[:, :1], rows.shape),
}


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i2", ">f4"])
@pytest.mark.parametrize("shape", [(40_003, 7), (9_001, 8), (20_005, 16), (7_013, 43), (21, 5_003)])
def test_rows_stored_by_columns_are_copied_whole(shape, dtype, view, kernels):
    rows = view(np.asfortranarray(np.random.default_rng(0).integers(-30_000, 30_000, shape), dtype))
    copy = copy_rows(rows, rows.dtype.newbyteorder("="), 2, kernels=kernels)
    assert copy.flags.c_contiguous
    assert_array_equal(copy, rows)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
@pytest.mark.parametrize("least", [0, -3])
def test_rows_and_queries_stored_by_columns(engine, least, dtype, copy):
    values = np.asfortranarray(np.random.default_rng(1).integers(least, 90, (4_000, 37)), dtype)
    X, queries = values[:3_000], values[3_000:]
    found = kx.Index(X, engine=engine, copy=copy, expected_queries=10**5).search(queries, 20)
    oracle.assert_identical([part[::9] for part in found], oracle.kneighbors(X, queries[::9], 20))


@pytest.mark.parametrize("count", [3, 400])
@pytest.mark.parametrize("stray", [7, 0.5, -1, 256])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_queries_that_only_begin_as_bytes(engine, metric, stray, count):
    rng = np.random.default_rng(2)
    X, queries = (
        rng.integers(256, size=(5_000, 40), dtype=np.uint8),
        rng.integers(256, size=(count, 40)) * 1.0,
    )
    queries[-1, -1] = stray
    found = kx.Index(X, metric=metric, engine=engine, expected_queries=count**2).search(queries, 20)
    oracle.assert_identical([part[-3:] for part in found], oracle.kneighbors(X, queries[-3:], 20, metric))


def test_a_bad_value_is_named_wherever_its_block_is(engine):
    X = np.asfortranarray(np.random.default_rng(3).random((30_000, 20)))
    X[29_000, 17] = X[29_500, 2] = np.nan
    with pytest.raises(ValueError, match="first in row 29000, column 17"):
        kx.Index(X, engine=engine)
