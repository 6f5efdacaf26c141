"""Count each contestant's wrong queries, with an oracle that shares no code with any of them.

A query is wrong when the set of rows returned is not a set of k nearest. Which of several equally distant
rows is returned does not matter, and nor does their order.
"""

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.workloads import Workload

_SCIPY_NAMES = {"euclidean": "sqeuclidean", "manhattan": "cityblock", "cosine": "cosine"}
# The oracle's own float64 rounding. It is far below any float32 error, and below 1 for squares of pixels.
_ROUNDING = 1e-13


def count_wrong(workload: Workload, answers: list[np.ndarray], effort: float) -> tuple[list[int], str]:
    """Return how many queries each of ``answers`` got wrong, and how that was checked, in words.

    The oracle scans all rows for as many queries as ``effort`` subtractions allow. Any other query counts as
    wrong when another contestant found rows that are nearer.
    """
    count = len(workload.searched)
    if workload.known is not None:
        truth = dict(enumerate(workload.known))
        method = f"all {count:,} queries checked against stored exact neighbours"
    else:
        size = min(count, max(16, int(effort / (len(workload.X) * (workload.X.shape[1] + 8)))), 10_000)
        truth = _scan(workload, np.random.default_rng(0).choice(count, size, replace=False))
        method = f"all {count:,} queries checked against an exact scan"
        if size < count:
            method = (
                f"a sample of {size:,} of {count:,} queries checked against an exact scan, "
                "the rest against the other contestants' answers"
            )
    sets = np.stack([np.sort(answer.astype(np.int64), axis=1) for answer in answers])
    disputed = np.flatnonzero((sets != sets[0]).any(axis=(0, 2)))
    wrong = np.zeros(len(answers), np.int64)
    for query in truth.keys() | set(disputed.tolist()):
        wrong += _are_wrong(workload, query, sets[:, query], truth.get(query, sets[0, query]))
    return wrong.tolist(), method


def _distances(workload: Workload, queries: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    distances = cdist(workload.searched[queries], workload.X[rows], _SCIPY_NAMES[workload.metric])
    return np.nan_to_num(distances, copy=False, nan=1.0) if workload.metric == "cosine" else distances


def _scan(workload: Workload, queries: np.ndarray) -> dict[int, np.ndarray]:
    """Return k nearest rows for each of ``queries``, from every distance."""
    rows, columns = workload.X.shape
    step, nearest = max(1, 2**16 // columns), {}
    for batch in np.array_split(queries, -(-len(queries) * rows // 2**24)):
        distances = np.hstack(
            [_distances(workload, batch, slice(at, at + step)) for at in range(0, rows, step)]
        )
        if workload.queries is None:
            distances[np.arange(len(batch)), batch] = np.inf
        for query, row in zip(batch.tolist(), distances, strict=True):
            nearest[query] = np.argpartition(row, workload.k - 1)[: workload.k].copy()
    return nearest


def _are_wrong(workload: Workload, query: int, sets: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Judge one query's sorted ``sets`` of rows against the nearest among them and ``reference``."""
    candidates = np.union1d(sets, reference)
    real = (candidates >= 0) & (candidates < len(workload.X))
    if workload.queries is None:
        real &= candidates != query
    distances = np.full(len(candidates), np.inf)
    distances[real] = _distances(workload, np.array([query]), candidates[real])[0]
    best = np.sort(distances)[: workload.k]
    found = np.sort(distances[np.searchsorted(candidates, sets)], axis=1)
    too_far = found > best + _ROUNDING * (1 if workload.metric == "cosine" else best)
    return too_far.any(axis=1) | (np.diff(sets, axis=1) == 0).any(axis=1) | np.isinf(found[:, -1])
