"""Under cosine a query of zeros is at distance 1 from every row. No screen could discard one, and none is needed."""

from collections.abc import Callable, Iterator

import numpy as np

from knn_xp.compat import slices
from knn_xp.metrics import Metric
from knn_xp.search.select import Neighbours, without_self

# In values: a block to look through, and what a search can measure in the time it takes to leave queries out.
_AT_ONCE, _WORTH_SPARING = 1 << 15, 1 << 21


def worth_looking(metric: Metric, shape: tuple[int, ...], queries: int) -> bool:
    """Tell whether so many queries, against rows of this shape, could hold enough zeros to matter."""
    return metric.name == "cosine" and queries > 4 * _too_few(shape) + 1


def _too_few(shape: tuple[int, ...]) -> int:
    return _WORTH_SPARING // (shape[0] * (shape[1] + 40))


def spare_zeros(shape: tuple[int, ...], queries: np.ndarray) -> np.ndarray:
    """Return the numbers of the queries of zeros, if there are enough to be worth leaving out.

    One query is always left, since searching for it is how the rows get checked.
    """
    possible = np.flatnonzero((queries[:, 0] == 0) & (queries[:, shape[1] // 2] == 0))
    blocks = (possible[part] for part in slices(len(possible), _AT_ONCE // shape[1]))
    zeros = np.concatenate([possible[:0], *(block[~(queries[block] != 0).any(axis=1)] for block in blocks)])
    return zeros[: len(queries) - 1] if len(zeros) > _too_few(shape) else zeros[:0]


def _first_rows(queries: int, k: int) -> Neighbours:
    return Neighbours(np.ones((queries, k)), np.arange(k)[None].repeat(queries, axis=0))


def around_zeros(nearest: Callable[[np.ndarray], Neighbours], queries: np.ndarray, k: int) -> Neighbours:
    """Answer a few queries against checked rows, leaving to ``nearest`` only those that are not zeros."""
    if np.count_nonzero(queries[:, 0]) == len(queries) or (others := queries.any(axis=1)).all():
        return nearest(queries)
    best = _first_rows(len(queries), k)
    if others.any():
        best.distances[others], best.indices[others] = nearest(queries[others])
    return best


def answer_zeros(
    shape: tuple[int, ...], queries: np.ndarray, first_own: int | None, best: Neighbours, memory: int
) -> Iterator[np.ndarray | slice]:
    """Give queries of zeros the first rows in ``best``, and yield the other queries a batch at a time.

    If the queries are the rows from ``first_own`` on, each leaves itself out.
    """
    k = best.indices.shape[1]
    firsts = _first_rows(1, k + 1)
    for batch in slices(len(queries), memory // 96):
        zeros = spare_zeros(shape, queries[batch])
        others = np.delete(np.arange(batch.start, batch.stop), zeros) if len(zeros) else batch
        zeros += batch.start
        best.distances[zeros], best.indices[zeros] = 1.0, firsts.indices[:, :k]
        if first_own is not None:
            for query in zeros[first_own + zeros < k]:
                best.indices[query] = without_self(firsts, np.array([first_own + query])).indices[0]
        yield others
