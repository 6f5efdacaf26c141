"""`knn_xp.search.copies.first_copies` in one pass, with a hash table."""

import numpy as np

from knn_xp.kernels.cpu.distance import Matrix, as_matrix, pair_sum, values
from knn_xp.kernels.cpu.jit import kernel
from knn_xp.kernels.cpu.vectors import load, splat, total
from knn_xp.metrics import LANES
from knn_xp.resources import Resources
from knn_xp.search.copies import mixture
from knn_xp.search.embedding import Embedding


def first_copies(
    rows: np.ndarray, copies: int, embedding: Embedding | None, resources: Resources
) -> np.ndarray:
    table, numbers = (
        np.zeros((1 << (3 * len(rows) // 2).bit_length(), 3), np.uint32),
        np.empty(len(rows), np.int64),
    )
    return numbers[: _first_copies(as_matrix(rows), copies, mixture(rows.shape[1]), table, numbers)].copy()


@kernel
def _first_copies(
    rows: Matrix, copies: int, weights: np.ndarray, table: np.ndarray, numbers: np.ndarray
) -> int:
    """Each entry of ``table`` counts the copies of a row, and holds its hash and its number."""
    kept, last = 0, len(table) - 1
    for row in range(len(numbers)):
        lanes = splat(0, np.float64)
        for column in range(0, rows.width, LANES):
            lanes = lanes + values(rows, row, column) * load(weights, np.float64, column, rows.width - column)
        bits = np.float64(total(lanes)).view(np.int64)
        digest = ((bits ^ (bits >> 32)) * 0x2545F4914F6CDD1D >> 32) & 0xFFFFFFFF
        slot = digest & last
        while table[slot, 0] and table[slot, 1] != digest:
            slot = (slot + 1) & last
        numbers[kept] = row
        if not table[slot, 0]:
            table[slot, 0], table[slot, 1], table[slot, 2] = 1, digest, row
        elif pair_sum(0, rows, row, rows, np.int64(table[slot, 2])) == 0:
            table[slot, 0] += 1
            kept -= table[slot, 0] > copies
        kept += 1
    return kept
