"""Compile ``kernels.cu`` on first use, and launch its kernels on the current device and stream."""

import functools
from importlib import resources
from typing import Any

from knn_xp.compat import Array, item_size, namespace

_BLOCK = 256
_READABLE = {1: "uint8", 4: "float32", 8: "float64"}


@functools.cache
def _module() -> Any:
    import cupy

    # CuPy compiles for each device as it is met, and caches the result on disk.
    return cupy.RawModule(code=(resources.files(__package__) / "kernels.cu").read_text("utf-8"))


def launch(name: str, threads: int, *arguments: Array | int | float) -> None:
    """Run a kernel on at least ``threads`` threads. It sees only the first address of each array."""
    if threads:
        _module().get_function(name)((-(-threads // _BLOCK),), (_BLOCK,), arguments)


def readable_size(rows: Array) -> int:
    """Return the size of the narrowest type that kernels read and that loses no more than float64 would."""
    xp = namespace(rows)
    if rows.dtype in (xp.uint8, xp.bool):
        return 1
    return 4 if item_size(rows) < 4 or rows.dtype == xp.float32 else 8


def readable(rows: Array) -> Array:
    """Return ``rows`` as kernels read them, without a copy if they already are."""
    return namespace(rows).ascontiguousarray(rows, _READABLE[readable_size(rows)])
