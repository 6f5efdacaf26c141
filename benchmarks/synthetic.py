"""Random workloads, of shapes and kinds of data that nothing was tuned to."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from benchmarks.workloads import Workload

Random = np.random.Generator

# These keep a flat search under a second, and the arrays within a few hundred megabytes.
_MOST_WORK = 3e10
LARGE_WORK = _MOST_WORK / 30
_MOST_VALUES = 5e7
_MOST_ANSWERS = 1e6


def _gaussian(rng: Random, rows: int, columns: int) -> np.ndarray:
    return rng.standard_normal((rows, columns), np.float32)


def _clustered(rng: Random, rows: int, columns: int) -> np.ndarray:
    centres = 4 * _gaussian(rng, _log_uniform(rng, 5, 500), columns)
    return centres[rng.integers(len(centres), size=rows)] + _gaussian(rng, rows, columns)


def _low_rank(rng: Random, rows: int, columns: int) -> np.ndarray:
    rank = _log_uniform(rng, 1, min(64, columns // 2))
    signal = _gaussian(rng, rows, rank) @ _gaussian(rng, rank, columns)
    return signal + 0.05 * math.sqrt(rank) * _gaussian(rng, rows, columns)


def _heavy_tailed(rng: Random, rows: int, columns: int) -> np.ndarray:
    return rng.standard_t(2, (rows, columns)).astype(np.float32)


def _duplicate_heavy(rng: Random, rows: int, columns: int) -> np.ndarray:
    distinct = _gaussian(rng, max(3, rows // _log_uniform(rng, 10, 1000)), columns)
    return distinct[rng.integers(len(distinct), size=rows)]


KINDS: dict[str, Callable[[Random, int, int], np.ndarray]] = {
    "Gaussian": _gaussian,
    "clustered": _clustered,
    "low-rank": _low_rank,
    "heavy-tailed": _heavy_tailed,
    "duplicate-heavy": _duplicate_heavy,
}


def _noise(rng: Random, X: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return X.std() * (0.5 + 1.5 * _gaussian(rng, *queries.shape))


# Each takes the rows, and floats from their distribution.
_UNLIKE: dict[str, Callable[[Random, np.ndarray, np.ndarray], np.ndarray]] = {
    "noise": _noise,
    "times 255": lambda rng, X, queries: queries * 255,
    "over 255": lambda rng, X, queries: queries / 255,
    "shifted": lambda rng, X, queries: queries + 5 * X[:2_000].std(axis=0),
    "shuffled columns": lambda rng, X, queries: queries[:, rng.permutation(queries.shape[1])],
}


def with_unlike_queries(workload: Workload, number: int) -> tuple[str, Workload]:
    """Return the name of a way in which queries can differ from the rows, and the workload with such queries."""
    way, dtype = list(_UNLIKE)[number % len(_UNLIKE)], np.result_type(workload.X, np.float32)
    queries = _UNLIKE[way](np.random.default_rng(number), workload.X, workload.searched.astype(dtype))
    return way, replace(workload, queries=np.ascontiguousarray(queries, dtype))


def random_cell(
    seed: int, number: int, least_work: float = 0, most_work: float = _MOST_WORK
) -> tuple[str, Workload]:
    """Return a name and a workload that depend only on the arguments."""
    rng = np.random.default_rng([seed, number])
    kind, dtype = str(rng.choice(list(KINDS))), str(rng.choice(["uint8", "float32", "float64"]))
    style = rng.choice(["alike", "unlike", "leave-one-out"], p=[0.7, 0.15, 0.15])
    rows, columns, queries, k = _random_shape(rng, style == "leave-one-out", least_work, most_work)
    values = KINDS[kind](rng, rows + queries, columns)
    if style == "unlike":
        values[rows:] = _noise(rng, values[:rows], values[rows:])
        kind += ", unlike queries"
    values = _as_dtype(rng, values, dtype)
    return f"cell {number} ({kind})", Workload(values[:rows], values[rows:] if queries else None, k)


def _random_shape(
    rng: Random, leave_one_out: bool, least_work: float, most_work: float
) -> tuple[int, int, int, int]:
    """Draw rows, columns, queries (0 to leave one out) and k, until the job is within the caps."""
    while True:
        rows, columns = _log_uniform(rng, 100, 1_000_000), _log_uniform(rng, 2, 4096)
        queries = rows if leave_one_out else _log_uniform(rng, 1, 100_000)
        k = _log_uniform(rng, 1, min(1000, rows - 1))
        if (
            least_work <= rows * queries * (columns + 48) <= most_work
            and (rows + queries) * columns <= _MOST_VALUES
            and queries * k <= _MOST_ANSWERS
        ):
            return rows, columns, 0 if leave_one_out else queries, k


def _log_uniform(rng: Random, least: int, most: int) -> int:
    return min(most, int(math.exp(rng.uniform(math.log(least), math.log(most + 1)))))


def _as_dtype(rng: Random, values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "uint8":
        low, high = np.quantile(rng.choice(values.ravel(), 10_000), [0.001, 0.999])
        return np.clip((values - low) * (255 / (high - low)), 0, 255).round().astype(np.uint8)
    # The factor fills the low bits, so that float64 cells are not float32 in disguise.
    return values if dtype == "float32" else values.astype(np.float64) * (math.pi / 3)
