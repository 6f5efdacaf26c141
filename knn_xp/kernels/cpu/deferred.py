"""Verify the last survivors of many queries together, so that rows which many want are read from the cache."""

from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge
from knn_xp.kernels.cpu.distance import measure_rows
from knn_xp.kernels.cpu.jit import cut, inline, layer, shared
from knn_xp.kernels.cpu.matrix import CACHED_BYTES, Matrix

# A tile of rows should stay in the cache while queries pass through it, and give each this many to measure.
_TILE_BYTES, _IN_A_TILE = 1 << 19, 6
# Rows of fewer bytes take longer to deal into tiles than to fetch.
_LEAST_TILED = 1024


class Deferred(NamedTuple):
    """For each query, ``counts`` rows and room for their distances, of which it has ``measured`` the first few."""

    rows: np.ndarray
    distances: np.ndarray
    counts: np.ndarray
    measured: np.ndarray


def most_deferred(k: int, memory: int) -> int:
    """Return how many rows a query may defer. More are better verified in rounds."""
    return min(k + k // 2 + 2, memory // 1024)


@shared
def deferred_words(queries: int, each: int) -> int:
    return queries * (3 * each + 2)


@inline
def deferred_in(memory: np.ndarray, queries: int, each: int) -> Deferred:
    distances, rest = cut(memory, 2 * queries * each)
    rows, rest = cut(rest, queries * each)
    counts, rest = cut(rest, queries)
    return Deferred(
        rows.reshape(queries, each), distances.view(np.float64).reshape(queries, each), counts, rest
    )


@layer
def measure_deferred(deferred: Deferred, judge: Judge, queries: Matrix, first: int, count: int) -> None:
    """Fill in the distances for the ``count`` queries from ``first`` on, a tile of rows at a time."""
    low, high, tile = _tiles(deferred, judge.rows, count)
    deferred.measured[:count] = 0
    for stop in range(low + tile, high + tile, tile):
        for own in range(count):
            start, end, rows = deferred.measured[own], np.int64(deferred.counts[own]), deferred.rows[own]
            if stop < high:
                # Rows are measured in fours. Those left over, or out of order, wait for a later tile.
                last, end = end, np.int64(start)
                while end + 4 <= last and rows[end + 3] < stop:
                    end += 4
            if end > start:
                distances, deferred.measured[own] = deferred.distances[own][start:end], end
                measure_rows(
                    judge.measure, queries, first + own, judge.rows, rows[start:end], np.int64(0), distances
                )


@inline
def _tiles(deferred: Deferred, rows: Matrix, count: int) -> tuple[int, int, int]:
    """Return the span of the listed rows and those in a tile: one tile, unless rows are long and often wanted."""
    size, low, high, pairs = rows.width * rows.item_size, len(rows.data), 0, 0
    for own in range(count if size >= _LEAST_TILED else 0):
        listed = deferred.counts[own]
        if listed:
            low, high = min(low, deferred.rows[own, 0]), max(high, deferred.rows[own, listed - 1] + 1)
            pairs += listed
    if not pairs or (high - low) * size <= CACHED_BYTES or 2 * pairs < 3 * (high - low):
        return 0, 1, 1
    return low, high, max(_TILE_BYTES // size, _IN_A_TILE * count * (high - low) // pairs, 1)
