"""Turn what callers pass into matrices of real numbers, or say what is wrong with it."""

import math
import mmap
import operator
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_cupy_array, is_dask_array, is_torch_array

from knn_xp.compat import Array, namespace, place_of, slices
from knn_xp.resources import run

_CHECKED_AT_ONCE = 1 << 18


def as_array(values: Any, name: str) -> Array:
    """Return ``values`` as an array of real numbers or bools. Lists and data frames become NumPy arrays."""
    if type(values) is not np.ndarray:
        if hasattr(values, "toarray") or getattr(values, "is_sparse", False) is True:
            raise TypeError(f"{name} is sparse, which is not supported; pass a dense array (.toarray()).")
        if is_dask_array(values):
            raise TypeError(f"{name} is a Dask array; use knn_xp.distributed, or call .compute() first.")
        if isinstance(values, np.ma.MaskedArray) and np.any(values.mask):
            raise ValueError(f"{name} has masked values; fill them in or drop their rows.")
        if is_torch_array(values):
            values = values.detach()
        elif isinstance(values, np.ndarray | np.generic) or not is_array_api_obj(values):
            try:
                values = np.asarray(values)
            except ValueError as error:
                raise ValueError(f"The rows of {name} must all have the same length: {error}") from None
    if isinstance(values, np.ndarray):
        if values.dtype == object:
            try:
                values = values.astype(np.float64)
            except (TypeError, ValueError, OverflowError) as error:
                raise TypeError(f"{name} must hold only numbers: {error}") from None
        real = values.dtype.kind in "biuf"
    else:
        real = not namespace(values).isdtype(values.dtype, "complex floating")
    if not real:
        raise TypeError(f"{name} must hold real numbers or bools, but its dtype is {values.dtype}.")
    return values


def as_rows(values: Any, name: str) -> tuple[Array, tuple[int, ...]]:
    """Return a matrix with one row for each item of ``values``, and the shape of one item."""
    array = as_array(values, name)
    if array.ndim < 2:
        raise ValueError(
            f"{name} must have shape (rows, columns) or (images, height, width), but has shape "
            f"{tuple(array.shape)}. For a single column use .reshape(-1, 1)."
        )
    item_shape = tuple(array.shape[1:])
    if 0 in item_shape:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but at least one column is needed.")
    return _flatten(array, array.shape[0], math.prod(item_shape)), item_shape


def as_queries(values: Any, item_shape: tuple[int, ...], name: str = "queries") -> tuple[Array, bool]:
    """Return a matrix of queries that match ``item_shape``, and whether a lone row or image was given."""
    array, width = as_array(values, name), math.prod(item_shape)
    shape = tuple(array.shape)
    if shape[1:] in (item_shape, (width,)) or (
        len(item_shape) == 1 < len(shape) and math.prod(shape[1:]) == width
    ):
        return _flatten(array, shape[0], width), False
    if shape in (item_shape, (width,)):
        return _flatten(array, 1, width), True
    expected = f"{width} columns" if len(item_shape) == 1 else f"shape {item_shape}"
    raise ValueError(
        f"The training rows have {expected}, but {name} has shape {shape}. "
        f"Pass an array of shape (n, {', '.join(map(str, item_shape))})."
    )


def _flatten(array: Array, rows: int, width: int) -> Array:
    if array.ndim == 2 and array.shape == (rows, width):
        return array
    place = place_of(array)
    with place.current():
        return place.xp.reshape(array, (rows, width))


def check_finite(rows: Array, name: str, threads: int = 1) -> None:
    """Raise a ValueError that names the first row holding NaN or infinity."""
    xp = namespace(rows)
    if rows.dtype.kind != "f" if xp is np else not xp.isdtype(rows.dtype, "real floating"):
        return
    if xp is np and rows.itemsize <= 8 and _all_finite(rows, threads):
        return
    with place_of(rows).current():
        # A sum is one pass with no temporary. It is finite only if every value is, though it may also overflow.
        if not (is_cupy_array(rows) and rows.flags.forc and math.isfinite(rows.sum())):
            _check_blocks(rows, name)


def _all_finite(rows: np.ndarray, threads: int) -> bool:
    if rows.size <= _CHECKED_AT_ONCE:
        return bool(np.isfinite(rows).all())
    verdicts: list[np.bool_] = []
    blocks = slices(len(rows), _CHECKED_AT_ONCE // rows.shape[1])
    run(lambda block: verdicts.append(np.isfinite(rows[block]).all()), blocks, threads)
    return all(verdicts)


def _check_blocks(rows: Array, name: str) -> None:
    xp = namespace(rows)
    # A device pays for each synchronisation, and the host for leaving its cache.
    for block in slices(rows.shape[0], _CHECKED_AT_ONCE * (1 if xp is np else 64) // rows.shape[1]):
        values = rows[block, ...]
        if xp is np and values.itemsize > 8:
            with np.errstate(over="ignore"):
                values = values.astype(np.float64)
        finite = xp.isfinite(values)
        if not xp.all(finite):
            row, column = (int(position[0]) for position in xp.nonzero(~finite))
            raise ValueError(
                f"{name} contains NaN or infinity, first in row {block.start + row}, column {column}. "
                "Drop such rows or fill in their values."
            )


def check_k(k: Any, rows: int, *, leaving_one_out: bool = False) -> int:
    """Return ``k`` as an int, if ``rows`` training rows can supply that many neighbours."""
    available = rows - leaving_one_out
    whole = not isinstance(k, bool | np.bool_) and hasattr(k, "__index__")
    if whole and 1 <= operator.index(k) <= available:
        return operator.index(k)
    reason = f"there are {rows} training rows" + (" and each leaves itself out" if leaving_one_out else "")
    raise ValueError(f"k must be a whole number from 1 to {available}, as {reason}, but k={k!r}.")


def is_read_only_map(array: Array) -> bool:
    """Tell whether ``array`` is a view of a file that was mapped for reading only."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly
