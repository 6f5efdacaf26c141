"""Give a query's candidates the deciding distance, and merge them into its answers."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge, row_in, screen_radius
from knn_xp.kernels.cpu.distance import measure_rows
from knn_xp.kernels.cpu.jit import inline, layer
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.ranking import covering, keep_best, listed


class Candidates(NamedTuple):
    """The ``slots`` within a query's ``radius``, with int32 scratch as long.

    Their lower bounds ``lows`` are read only if it `goes_in_rounds`.
    """

    lows: np.ndarray
    slots: np.ndarray
    scratch: np.ndarray
    radius: np.float32


@inline
def goes_in_rounds(judge: Judge, count: int, k: int) -> bool:
    """Tell whether verifying the most promising candidates first could spare enough of the rest to pay."""
    return (count - k) * judge.rows.width > 40 * count + 2000


@layer
def settle(
    candidates: Candidates,
    ranking: np.ndarray,
    judge: Judge,
    queries: Matrix,
    query: int,
    best: np.ndarray,
    best_rows: np.ndarray,
) -> tuple[np.float32, int]:
    """Return the query's new radius, and how many of its candidates were verified."""
    lows, slots, chosen, radius = candidates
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
