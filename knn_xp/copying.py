"""Copy NumPy rows into C order and another dtype, in blocks that stay in the cache."""

from collections.abc import Callable

import numpy as np

from knn_xp.compat import slices
from knn_xp.resources import run

# The values in a block. Where each column lies apart, as in a data frame: a block's least rows, and the columns
# that are read side by side.
_AT_ONCE, _LEAST_RUN, _SIDE_BY_SIDE = 1 << 18, 512, 16


def copy_rows(
    rows: np.ndarray,
    dtype: np.dtype,
    threads: int,
    *,
    kernels: bool,
    inspect: Callable[[np.ndarray], None] | None = None,
) -> np.ndarray:
    """Return a copy, in which values too large for ``dtype`` are infinite. ``inspect`` sees each block of it."""
    copy, (count, width) = np.empty(rows.shape, dtype), rows.shape
    by_columns = rows.size > _AT_ONCE // 8 and abs(rows.strides[0]) < abs(rows.strides[1])
    put = _put_by_columns if by_columns else _put
    if by_columns and kernels:
        from knn_xp.kernels.cpu.transpose import can_turn, put_turned

        put = put_turned if can_turn(rows, dtype) else put

    def fill(block: slice) -> None:
        put(copy[block], rows[block])
        if inspect is not None:
            inspect(copy[block])

    run(fill, slices(count, max(_AT_ONCE // width, _LEAST_RUN * by_columns)), threads)
    return copy


def _put(target: np.ndarray, source: np.ndarray) -> None:
    target[...] = source


def _put_by_columns(target: np.ndarray, source: np.ndarray) -> None:
    for columns in slices(source.shape[1], _SIDE_BY_SIDE):
        target[:, columns] = source[:, columns]
