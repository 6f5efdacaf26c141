"""Each query's k best rows so far, as a heap with the worst by (distance, row number) on top."""

import numpy as np

from knn_xp.kernels.cpu.jit import helper, inline


@inline
def precedes(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (row < other_row))


@inline
def replace_worst(distances: np.ndarray, rows: np.ndarray, size: int, distance: float, row: int) -> None:
    hole = 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        sibling = min(child + 1, size - 1)
        child += precedes(distances[child], rows[child], distances[sibling], rows[sibling])
        if not precedes(distance, row, distances[child], rows[child]):
            break
        distances[hole], rows[hole] = distances[child], rows[child]
        hole = child
    distances[hole], rows[hole] = distance, row


@helper
def sort_heap(distances: np.ndarray, rows: np.ndarray) -> None:
    for last in range(len(rows) - 1, 0, -1):
        distance, row = distances[last], rows[last]
        distances[last], rows[last] = distances[0], rows[0]
        replace_worst(distances, rows, last, distance, row)
