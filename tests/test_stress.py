"""A seeded slice of ``python -m tests.stress``."""

import itertools

import numpy as np
import pytest

from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS
from knn_xp.search import product
from tests import oracle
from tests.stress import METRICS, stress


def test_hostile_searches_match_the_oracle_on_every_path():
    reached, failures = stress(0, range(3000))
    assert not failures, failures[0]
    codes = ["portable: float32", "portable: float64", "compiled: float32"]
    codes += ["compiled: int8", "compiled: int16"] if HAS_INTEGER_PRODUCTS else ["compiled: float32 products"]
    steps = ["direct", "copies left out", "chunks", "fallback"]
    wanted = {
        *map("".join, itertools.product(codes, ["", ", projected"], ["", ", tree"])),
        *map(": ".join, itertools.product(["portable", "compiled"], steps)),
        *("compiled: bits", "compiled: uint8", "compiled: rows in parts", "radius", "leaving self out"),
    }
    assert wanted <= {path for path, _ in reached}


def test_a_screen_that_discards_too_much_is_caught_and_can_be_replayed(monkeypatch):
    monkeypatch.setattr(product, "_SHARE", -0.5)
    number = next(number for number in range(500) if stress(0, [number])[1])
    assert f"--seed 0 --first {number} --cases 1" in stress(0, [number])[1][0]


@pytest.mark.parametrize("metric", sorted(set(METRICS)))
def test_the_oracle_that_is_exact_to_the_bit_agrees_with_the_plain_one(metric):
    values, p = np.random.default_rng(0).standard_normal((30, 70)), 3 if metric == "minkowski" else None
    np.testing.assert_allclose(
        oracle.deciding_distances(values[5:], values[:5], metric, p),
        oracle.distances(values[5:], values[:5], metric, p),
        rtol=1e-14,
    )
