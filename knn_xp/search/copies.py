"""Find repeated rows, so that rows tied with the k-th are not all verified for every query."""

import functools

import numpy as np

from knn_xp.compat import Array, as_float64, matmul, move, namespace, place_of, slices, take_rows
from knn_xp.resources import Resources, run
from knn_xp.search.embedding import Embedding
from knn_xp.search.prepare import block_rows


@functools.lru_cache(4)
def _mixture(width: int) -> np.ndarray:
    """Return column weights with no simple relation between them."""
    return np.cos(np.arange(1.0, width + 1) ** 2) * 2.0**28


def _row_hashes(points: Array) -> Array:
    """Return 31-bit numbers that are nearly always equal for equal centred points, and seldom otherwise."""
    xp = namespace(points)
    mixed = matmul(points, move(_mixture(points.shape[1]), place_of(points)))
    return xp.astype(xp.where(xp.abs(mixed) < 2.0**62, mixed, 0.0), xp.int64) & (2**31 - 1)


def first_copies(rows: Array, copies: int, embedding: Embedding, resources: Resources) -> Array:
    """Return the numbers of the rows to search, leaving out rows with ``copies`` equal rows before them.

    Equal rows are at equal distances and ties go to the lower row, so those cannot be among the nearest.
    """
    place, count = place_of(rows), rows.shape[0]
    xp, size = place.xp, block_rows(rows.shape[1], resources, place.xp is np)
    keys = place.arange(count)

    def add_hashes(block: slice) -> None:
        keys[block] += _row_hashes(embedding.centred(rows[block, ...])) << 32

    run(add_hashes, slices(count, size), resources.threads)
    order = xp.sort(keys, stable=False) & (2**32 - 1)
    # Hashes only bring candidates together. Rows count as copies once their values have been compared.
    differs = xp.zeros(count, dtype=xp.int64, device=place.device)

    def compare(block: slice) -> None:
        numbers = order[block.start - 1 : block.stop]
        values = take_rows(rows, numbers) if xp is np else as_float64(take_rows(rows, numbers))
        # Rounding can give equal rows neighbouring hashes, so a run also ends where its row numbers fall.
        ends = xp.any(values[1:, :] != values[:-1, :], axis=1) | (numbers[1:] < numbers[:-1])
        differs[block] = xp.astype(ends, xp.int64)

    run(compare, slices(count, size, 1), resources.threads)
    if count <= copies:
        return place.arange(count)
    group = xp.cumulative_sum(differs)
    kept = order[copies:][group[copies:] != group[: count - copies]]
    return xp.sort(xp.concat([order[:copies], kept]), stable=False)
