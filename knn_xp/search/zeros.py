"""Under cosine a query of zeros is at distance 1 from every row. No screen could discard one, and none is needed."""

import numpy as np

from knn_xp.compat import slices
from knn_xp.search.select import Neighbours

_AT_ONCE = 1 << 15


def zero_queries(queries: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that hold only zeros."""
    possible = np.flatnonzero((queries[:, 0] == 0) & (queries[:, queries.shape[1] // 2] == 0))
    blocks = (possible[part] for part in slices(len(possible), _AT_ONCE // queries.shape[1]))
    return np.concatenate([possible[:0], *(block[~(queries[block] != 0).any(axis=1)] for block in blocks)])


def answer_zeros(best: Neighbours, zeros: np.ndarray, first_own: int | None) -> None:
    """Give the queries numbered ``zeros`` the first rows, without their own if they are rows from ``first_own`` on."""
    firsts = np.arange(best.indices.shape[1])
    best.distances[zeros], best.indices[zeros] = 1.0, firsts
    if first_own is not None:
        for query in zeros[first_own + zeros < len(firsts)]:
            best.indices[query, first_own + query :] += 1
