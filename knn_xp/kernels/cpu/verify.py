"""Give a query's candidates the deciding distance, and merge them into its answers."""

import math

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge, row_in, screen_radius
from knn_xp.kernels.cpu.distance import Matrix, measure_rows
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.ranking import covering, keep_best, listed


@inline
def goes_in_rounds(judge: Judge, count: int, k: int) -> bool:
    """Tell whether verifying the most promising candidates first could spare enough of the rest to pay."""
    return (count - k) * judge.rows.width > 40 * count + 2000


@inline
def settle(
    lows: np.ndarray,
    slots: np.ndarray,
    chosen: np.ndarray,
    radius: np.float32,
    ranking: np.ndarray,
    judge: Judge,
    queries: Matrix,
    query: int,
    best: np.ndarray,
    best_rows: np.ndarray,
) -> tuple[np.float32, int]:
    """Verify the candidates in ``slots``. Return the query's new radius, and how many were verified.

    Their lower bounds ``lows`` are read only if it `goes_in_rounds`. ``chosen`` is int32 scratch.
    """
    (distances, rows), count, verified = listed(ranking), len(slots), 0
    in_rounds = goes_in_rounds(judge, count, len(best))
    done, limit = np.float32(-1), covering(lows, count, len(best)) if in_rounds else np.float32(math.inf)
    while done < radius:
        due, size = min(limit, radius), np.uint64(0)
        for place in range(np.uint64(count)):
            rows[size] = chosen[size] = row_in(judge, slots[place])
            size += np.uint64((lows[place] > done) & (lows[place] <= due) if in_rounds else True)
        if size:
            measure_rows(
                judge.measure, queries, query, judge.rows, chosen[:size], np.int64(0), distances[:size]
            )
            keep_best(best, best_rows, ranking, np.int64(size))
            radius = min(radius, np.float32(screen_radius(judge, best[-1])))
        done, limit, verified = limit, np.float32(math.inf), verified + int(np.int64(size))
    return radius, verified
