"""Reordering, filtering and reshaping the ragged answers of a radius search, on the host."""

import itertools
from collections.abc import Iterator

import numpy as np

from knn_xp.search.radius import Within
from knn_xp.search.select import Neighbours

# Below this many cells, padding costs less than another round of array calls.
_FEW_CELLS = 1 << 14


def within_matrix(distances: np.ndarray, radius: float) -> Within:
    """Return the cells of a distance matrix that are at most ``radius``, in row order."""
    (queries, rows), cells = distances.shape, np.flatnonzero(distances <= radius)
    return Within(distances.ravel()[cells], cells % rows, cells.searchsorted(np.arange(queries + 1) * rows))


def joined(steps: list[Within]) -> Within:
    if len(steps) == 1:
        return steps[0]
    distances, indices, offsets = zip(*steps, strict=True)
    counts = np.concatenate([np.diff(step) for step in offsets])
    return Within(np.concatenate(distances), np.concatenate(indices), _offsets(counts))


def per_pair(found: Within, values: np.ndarray) -> np.ndarray:
    """Repeat each query's value for each of its neighbours."""
    return values.repeat(found.offsets[1:] - found.offsets[:-1])


def only(found: Within, kept: np.ndarray) -> Within:
    return Within(found.distances[kept], found.indices[kept], _offsets(kept)[found.offsets])


def by_row(found: Within, rows: int) -> Within:
    """Put each query's neighbours in row order."""
    return _sorted_by(found, found.indices, rows)


def by_distance(found: Within) -> Within:
    """Turn row order into the order of (distance, row number)."""
    # Ranks make one whole-number key, which sorts several times faster than two keys do.
    ranks = np.unique(found.distances, return_inverse=True)[1]
    return _sorted_by(found, ranks, len(ranks))


def _sorted_by(found: Within, ranks: np.ndarray, bound: int) -> Within:
    """Sort each query's neighbours stably by whole numbers below ``bound``."""
    queries, bits = len(found.offsets) - 1, len(ranks).bit_length()
    keys = per_pair(found, np.arange(queries) * bound) + ranks
    if queries * bound << bits < 2**63:
        # NumPy sorts values several times faster than it finds their order.
        order = np.sort(keys << bits | np.arange(len(keys))) & (1 << bits) - 1
    else:
        order = keys.argsort(kind="stable")
    return Within(found.distances.take(order), found.indices.take(order), found.offsets)


def split(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return an object array that holds one array for each query."""
    parts = [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
    return np.fromiter(parts, dtype=object, count=len(parts))


def rectangles(found: Within, *, padded: bool) -> Iterator[tuple[np.ndarray, Neighbours, np.ndarray]]:
    """Yield groups of queries that have neighbours, those as a matrix, and 0 where that is padding.

    Without padding, only queries with equal counts share a group.
    """
    counts = found.offsets[1:] - found.offsets[:-1]
    groups = np.frexp(np.maximum(counts, _FEW_CELLS // len(counts)))[1] if padded else counts.copy()
    groups[counts == 0] = 0
    for group in set(groups.tolist()) - {0}:
        (members,) = np.nonzero(groups == group)
        last = counts[members, None] - 1
        columns = np.arange(last.max() + 1)
        cells = found.offsets[members, None] + np.minimum(columns, last)
        yield members, Neighbours(found.distances[cells], found.indices[cells]), 1.0 * (columns <= last)


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.cumulative_sum(counts, include_initial=True)
