"""Rows as kernels hold and read them: a run from ``first`` on, or those ``listed`` if there are any."""

import functools
from typing import Any, NamedTuple

import numpy as np

from knn_xp.copying import copy_rows
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.stacks import STACK, load_8, stack_at
from knn_xp.kernels.cpu.vectors import cast, load, prefetch
from knn_xp.resources import Resources
from knn_xp.search.prepare import are_bytes, narrowed

CACHED_BYTES = 1 << 20
# This many squares of bytes fit int32.
MOST_BYTE_COLUMNS = 32768
_FETCHED_AHEAD = 6
_COPIED_AT_ONCE = 1 << 15
_BYTE = np.dtype(np.uint8)
_HELD = frozenset(map(np.dtype, (np.uint8, np.float32, np.float64)))


class Matrix(NamedTuple):
    """Contiguous rows of uint8, float32 or float64, as raw bytes, so that one kernel serves all three."""

    data: np.ndarray
    item_size: int
    width: int


@functools.cache
def held_dtype(dtype: np.dtype) -> np.dtype:
    """Return the narrowest dtype that kernels read and that holds every value of ``dtype`` as float64 would."""
    if dtype.itemsize == 1 and dtype.kind in "ub":
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


def copied_bytes(rows: np.ndarray) -> int:
    """Return the memory that `as_matrix` takes for each row."""
    dtype = held_dtype(rows.dtype)
    return 0 if rows.flags.c_contiguous and rows.dtype == dtype else rows.shape[1] * dtype.itemsize


def _may_narrow(queries: np.ndarray, row_size: int) -> bool:
    return row_size == 1 and held_dtype(queries.dtype).itemsize > 1


def asked_bytes(queries: np.ndarray, row_size: int) -> int:
    """Return the memory that `as_asked` takes for each query."""
    return copied_bytes(queries) + 3 * queries.shape[1] * _may_narrow(queries, row_size)


def as_held(rows: np.ndarray, threads: int = 1) -> np.ndarray:
    """Return contiguous rows in a dtype that kernels read."""
    if rows.dtype in _HELD and rows.flags.c_contiguous:
        return rows
    # Only long doubles can overflow, with a warning.
    if rows.size <= _COPIED_AT_ONCE and rows.itemsize <= 8:
        return rows.astype(held_dtype(rows.dtype), order="C")
    return copy_rows(rows, held_dtype(rows.dtype), threads, kernels=True)


def as_asked(queries: np.ndarray, row_size: int, resources: Resources, threads: int) -> np.ndarray:
    """Do `as_held` for queries. Against rows of bytes they too become bytes, if that loses nothing."""
    if _may_narrow(queries, row_size) and are_bytes(head := queries[: 1 + 4096 // queries.shape[1]]):
        few = len(head) == len(queries)
        queries = head.astype(_BYTE) if few else narrowed(queries, resources._replace(threads=threads))
    return as_held(queries, threads)


def as_matrix(rows: np.ndarray) -> Matrix:
    rows = as_held(rows)
    data = np.frombuffer(rows, _BYTE)
    # Numba would compile again for writeable arrays.
    data.setflags(write=False)
    return Matrix(data, rows.itemsize, rows.shape[1])


@inline
def cached_rows(rows: Matrix) -> int:
    """Return how many rows stay in the cache while others pass over them, in whole stacks."""
    return ((1 << 17) // (rows.width * rows.item_size) + STACK) & -STACK


@inline
def rows_from(rows: Matrix, first: int) -> Matrix:
    return Matrix(rows.data[first * rows.width * rows.item_size :], rows.item_size, rows.width)


@inline
def sized(rows: Matrix, item_size: int) -> Matrix:
    """Restate the rows' item size as a constant, so that a loop over them need not look at it."""
    return Matrix(rows.data, int(np.int64(item_size)), rows.width)


@inline
def in_bytes(left: Matrix, right: Matrix) -> bool:
    """Tell whether sums over two rows can be in int32, where they are exact in any order."""
    return left.item_size + right.item_size == 2 and left.width <= MOST_BYTE_COLUMNS


@inline
def values(rows: Matrix, row: int, column: int) -> Any:
    """Return up to 32 values of a row as float64, padded with zeros."""
    return first_values(rows, row, column, rows.width - column)


@inline
def first_values(rows: Matrix, row: int, column: int, count: int) -> Any:
    """Do `values` for ``count`` of them. A constant 32 spares a loop the test for the row's end."""
    position = row * rows.width + column
    if rows.item_size == 4:
        return cast(load(rows.data, np.float32, position, count), np.float64)
    if rows.item_size == 8:
        return load(rows.data, np.float64, position, count)
    return cast(load(rows.data, np.uint8, position, count), np.float64)


@inline
def eight_values(rows: Matrix, starts: tuple[int, ...], column: int) -> Any:
    """Do `values` for 8 columns of each of the rows with these ``starts``."""
    if rows.item_size == 4:
        return cast(load_8(rows.data, np.float32, starts, rows.width, column), np.float64)
    if rows.item_size == 8:
        return load_8(rows.data, np.float64, starts, rows.width, column)
    return cast(load_8(rows.data, np.uint8, starts, rows.width, column), np.float64)


@inline
def fetch_ahead(rows: Matrix, row: int, column: int, ahead: int = 4096) -> None:
    """Ask for the values that a pass over the rows will soon need. Busy loops outrun the processor's own guess."""
    start = (row * rows.width + column) * rows.item_size + ahead
    prefetch(rows.data, start)
    prefetch(rows.data, start + 64)
    if rows.item_size == 8:
        prefetch(rows.data, start + 128)
        prefetch(rows.data, start + 192)


@inline
def fetch_first(rows: Matrix, listed: np.ndarray) -> None:
    """Ask for the listed rows that come before those that `row_at` and `next_stack` ask for."""
    for place in range(min(len(listed), _FETCHED_AHEAD) if len(rows.data) > CACHED_BYTES else 0):
        _fetch(rows, listed[place])


@inline
def row_at(rows: Matrix, listed: np.ndarray, first: int, place: int) -> int:
    """Return the row to measure next. Listed rows are scattered, so a later one is fetched meanwhile."""
    if not len(listed):
        if 64 < rows.width * rows.item_size <= 1024:
            _fetch(rows, first + place + 2 * _FETCHED_AHEAD)
        return first + place
    _fetch(rows, listed[min(place + _FETCHED_AHEAD, len(listed) - 1)])
    return listed[place]


@inline
def _fetch(rows: Matrix, row: int) -> None:
    size = rows.width * rows.item_size
    for byte in range(0, min(size, 1024), 64):
        prefetch(rows.data, row * size + byte)


@inline
def next_stack(rows: Matrix, listed: np.ndarray, first: int, place: int, count: int) -> tuple[int, ...]:
    """Do `row_at` for a stack."""
    if len(rows.data) > CACHED_BYTES:
        size = rows.width * rows.item_size
        for ahead in range(place + STACK, min(len(listed), place + 2 * STACK)):
            _fetch(rows, listed[ahead])
        for byte in range(0, 0 if len(listed) else STACK * size, 64):
            prefetch(rows.data, (first + place) * size + byte + 4096)
    return stack_at(listed, first, place, count, rows.width)
