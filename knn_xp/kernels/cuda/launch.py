"""Compile a kernel for the macros that specialise it, and launch it on the current device and stream."""

import functools
from importlib import resources
from typing import Any

from knn_xp.compat import Array, item_size, namespace
from knn_xp.metrics import SAFE_SUMS, Metric

Macros = tuple[tuple[str, object], ...]

_READABLE = {1: "uint8", 4: "float32", 8: "float64"}
_C_TYPES = {1: "u8", 4: "float", 8: "double"}
# The shared memory that a block may have on any card.
MOST_SHARED = 48 << 10


def source(name: str, macros: Macros) -> str:
    """Return the whole text that is compiled for one kernel."""
    files = ["common.cuh", *["distance.cuh"] * ("METRIC" in dict(macros)), f"{name}.cu"]
    texts = [(resources.files(__package__) / file).read_text("utf-8") for file in files]
    return "\n".join([*(f"#define {macro} {value}" for macro, value in macros), *texts])


@functools.cache
def _kernel(name: str, macros: Macros) -> Any:
    import cupy

    # CuPy compiles for each device as it is met, and caches the result on disk.
    return cupy.RawKernel(source(name, macros), name, options=("-std=c++17",))


def launch(name: str, macros: Macros, blocks: int, threads: int, *arguments: Any, shared: int = 0) -> None:
    """Run a kernel. It sees only the first address of each array."""
    _kernel(name, macros)((blocks,), (threads,), arguments, shared_mem=shared)


def empty(shape: int | tuple[int, ...], dtype: type, *, zeroed: bool = False) -> Array:
    """Allocate on the current device, without the array API's wrappers, whose cost shows in small searches."""
    import cupy

    return (cupy.zeros if zeroed else cupy.empty)(shape, dtype)


def c_type(rows: Array) -> str:
    return _C_TYPES[rows.dtype.itemsize]


@functools.cache
def pair_macros(metric: Metric, query_type: str, row_type: str) -> Macros:
    """Return the macros of ``distance.cuh``."""
    safe = zip(("LEAST_SAFE", "MOST_SAFE"), (bound.hex() for bound in SAFE_SUMS), strict=True)
    return ("Query", query_type), ("Row", row_type), ("METRIC", metric.name.upper()), *safe


def readable_size(rows: Array) -> int:
    """Return the size of the narrowest type that kernels read and that loses no more than float64 would."""
    xp = namespace(rows)
    if rows.dtype == xp.uint8 or rows.dtype == xp.bool:
        return 1
    return 4 if rows.dtype == xp.float32 or item_size(rows) < 4 else 8


def readable(rows: Array) -> Array:
    """Return ``rows`` as kernels read them, without a copy if they already are."""
    rows = rows.view("uint8") if rows.dtype.kind == "b" else rows
    return rows.astype(_READABLE[readable_size(rows)], order="C", copy=False)
