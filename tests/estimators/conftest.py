from typing import NamedTuple

import numpy as np
import pytest


class Problem(NamedTuple):
    X: np.ndarray
    labels: np.ndarray
    numbers: np.ndarray
    queries: np.ndarray


@pytest.fixture
def problem():
    """Rows with no tied distances, in values that every backend holds exactly."""
    rng = np.random.default_rng(5)
    X, numbers, queries = (
        rng.random(shape, np.float32).astype(float) for shape in ((120, 4), (120, 2), (30, 4))
    )
    return Problem(X, rng.integers(0, 3, (120, 2)) * 5 - 2, numbers, queries)
