"""Under cosine a query of zeros is at distance 1 from every row. No screen could discard one, and none is needed."""

import numpy as np

from knn_xp.compat import slices
from knn_xp.metrics import Metric
from knn_xp.search.select import Neighbours

NO_QUERIES = np.empty(0, np.int64)
# In values: a block to look through, and what a search can measure in the time it takes to leave queries out.
_AT_ONCE, _WORTH_SPARING = 1 << 15, 1 << 21


def spare_zeros(metric: Metric, rows: int, queries: np.ndarray) -> np.ndarray:
    """Return the numbers of the queries of zeros, if there are enough to be worth leaving out.

    The first is never among them, since searching for it is how the rows get checked.
    """
    if metric.name != "cosine":
        return NO_QUERIES
    least = _WORTH_SPARING // (rows * (queries.shape[1] + 40))
    if len(queries) <= 4 * least + 1:
        return NO_QUERIES
    possible = np.flatnonzero((queries[:, 0] == 0) & (queries[:, queries.shape[1] // 2] == 0))
    blocks = (possible[part] for part in slices(len(possible), _AT_ONCE // queries.shape[1]))
    zeros = np.concatenate([NO_QUERIES, *(block[~(queries[block] != 0).any(axis=1)] for block in blocks)])
    return zeros[1:] if len(zeros) > least else NO_QUERIES


def answer_zeros(best: Neighbours, zeros: np.ndarray, first_own: int | None) -> None:
    """Give the queries numbered ``zeros`` the first rows, without their own if they are rows from ``first_own`` on."""
    firsts = np.arange(best.indices.shape[1])
    best.distances[zeros], best.indices[zeros] = 1.0, firsts
    if first_own is not None:
        for query in zeros[first_own + zeros < len(firsts)]:
            best.indices[query, first_own + query :] += 1
