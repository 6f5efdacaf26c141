"""What the array API standard lacks: top-k, scatter, and moves between libraries and devices.

Each function uses a library's own routine where there is one, and standard calls otherwise.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_jax_array, is_torch_array, to_device

Array: TypeAlias = Any

_NO_CONTEXT = contextlib.nullcontext()
_NAMESPACES: dict[type, Any] = {}
# CUBLAS_TF32_TENSOR_OP_MATH
_TF32_MATH = 3
_ONE = np.float64(1).tobytes()


class Place(NamedTuple):
    """An array library and one of its devices."""

    xp: Any
    device: Any

    @property
    def library(self) -> str:
        return str(self.xp.__name__.removeprefix("array_api_compat.").partition(".")[0])

    @property
    def has_float64(self) -> bool:
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def gpu(self) -> int | None:
        """The number of the CUDA device, if this is one."""
        if self.xp is np:
            return None
        if self.library == "cupy":
            return int(self.device.id)
        if self.library == "torch" and self.device.type == "cuda":
            return int(self.device.index)
        return int(self.device.local_hardware_id) if getattr(self.device, "platform", "") == "gpu" else None

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for working here. CuPy ignores ``device=`` in favour of its current device."""
        return _NO_CONTEXT if self.xp is np or self.library != "cupy" else self.device

    def synchronise(self) -> None:
        """Wait for the work queued on the current stream, so that other streams may use its results."""
        if self.library == "cupy":
            import cupy

            cupy.cuda.get_current_stream(self.device.id).synchronize()
        elif self.library == "torch" and self.gpu is not None:
            import torch

            torch.cuda.current_stream(self.device).synchronize()

    def __str__(self) -> str:
        return "numpy" if self.xp is np else f"{self.library} ({self.device})"

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, dtype=self.xp.int64, device=self.device)


HOST = Place(np, "cpu")


def namespace(array: Array) -> Any:
    # NumPy 2 follows the standard itself, and skipping the wrappers matters on small jobs.
    if isinstance(array, np.ndarray | np.generic):
        return np
    # Asking takes as long as launching a kernel.
    return _NAMESPACES.get(type(array)) or _NAMESPACES.setdefault(type(array), array_namespace(array))


def place_of(array: Array) -> Place:
    xp = namespace(array)
    return HOST if xp is np else Place(xp, device(array))


def to_host(array: Array) -> np.ndarray:
    """Return ``array`` as a NumPy array, without a copy if it is already in host memory."""
    if isinstance(array, np.ndarray):
        return array
    if is_cupy_array(array):
        return np.asarray(array.get())
    if is_torch_array(array):
        # NumPy has no bfloat16 or float8; float32 holds both exactly.
        narrow_float = array.is_floating_point() and array.element_size() < 4
        return np.asarray((array.float() if narrow_float else array).numpy(force=True))
    if is_jax_array(array):
        host = np.asarray(array)
        return host.astype(np.float32) if host.dtype.kind == "V" else host
    default = namespace(array).__array_namespace_info__().default_device()
    # Early releases of NumPy 2 give only read-only views of these.
    return np.require(np.from_dlpack(to_device(array, default)), requirements="W")


def move(array: Array, place: Place) -> Array:
    """Return ``array`` in ``place``. Where that lacks 64-bit types, its widest types are used."""
    if place.xp is np:
        return to_host(array)
    source = place_of(array)
    if source == place:
        return array
    if source.xp is place.xp:
        # CuPy queues a copy between devices without waiting for the first, or keeping its array alive.
        source.synchronise()
        moved = to_device(array, place.device)
        place.synchronise()
        return moved
    if source.gpu is not None and place.gpu is not None and "cupy" in (source.library, place.library):
        return move(_shared(array, place.xp), place)
    host = to_host(array)
    dtype = host.dtype.newbyteorder("=")
    if dtype.itemsize >= 8 or dtype == np.float16:
        name = dtype.name if dtype.kind in "iu" else "float64" if dtype.itemsize >= 8 else "float32"
        offered = place.xp.__array_namespace_info__().dtypes(device=place.device)
        if name == "uint64" and name not in offered:
            name = "float64"
        dtype = np.dtype(name if name in offered else name.replace("64", "32"))
    # torch refuses negative strides, and warns about read-only memory.
    return place.xp.asarray(np.require(host, dtype, ["C", "W"]), device=place.device)


def _shared(array: Array, xp: Any) -> Array:
    """Return ``xp``'s view of another library's CUDA array, in a type that it has. One of the two is CuPy."""
    import cupy

    source = place_of(array)
    # bfloat16 and float8 do not cross, and float32 holds them exactly.
    if source.xp.isdtype(array.dtype, "real floating") and item_size(array) < 4:
        array = source.xp.astype(array, source.xp.float32)
    with cupy.cuda.Device(source.gpu):
        # JAX takes only compact arrays.
        return xp.from_dlpack(
            cupy.ascontiguousarray(array).reshape(array.shape) if is_cupy_array(array) else array
        )


def as_float64(values: Array, *, copy: bool = False) -> Array:
    """Convert to float64, keeping the subnormal float32 values that CuPy's kernels read as zero."""
    xp = namespace(values)
    wide = xp.astype(values, xp.float64, copy=copy)
    if xp is np or not is_cupy_array(values) or values.dtype != xp.float32:
        return wide
    return xp.where(wide == 0, xp.copysign(2.0**-149, wide) * (values.view(xp.int32) & 0x7FFFFF), wide)


def squared_lengths(rows: Array) -> Array:
    """Sum each row's squares, in any order. CuPy's ``vecdot`` would take one matrix product a row."""
    xp = namespace(rows)
    return xp.sum(rows * rows, axis=-1) if xp is not np and is_cupy_array(rows) else xp.vecdot(rows, rows)


def item_size(array: Array) -> int:
    xp = namespace(array)
    if xp is np:
        return int(array.itemsize)
    if array.dtype == xp.bool:
        return 1
    return int((xp.iinfo if xp.isdtype(array.dtype, "integral") else xp.finfo)(array.dtype).bits // 8)


def slices(count: int, size: int, start: int = 0) -> Iterator[slice]:
    """Cut ``range(start, count)`` into slices of at most ``size``, none reaching past the end."""
    size = max(1, size)
    return (slice(first, min(first + size, count)) for first in range(start, count, size))


def take_rows(array: Array, rows: Array | slice) -> Array:
    if isinstance(rows, slice):
        return array[rows, ...]
    if isinstance(array, np.ndarray):
        # np.take is faster, but first copies the whole of an array that is not contiguous.
        return array.take(rows, axis=0) if array.flags.c_contiguous and array.flags.aligned else array[rows]
    if is_torch_array(array) and not array.dtype.is_signed and array.element_size() > 1:
        return array.view(getattr(namespace(array), f"int{8 * array.element_size()}"))[rows].view(array.dtype)
    place = place_of(array)
    with place.current():
        return place.xp.take(array, rows, axis=0)


def _holds_plain_rows(array: Array) -> bool:
    return type(array) is np.ndarray and array.ndim == 2 and array.size > 0 and array.flags.c_contiguous


def put_rows(array: Array, rows: Array | slice, values: Array) -> None:
    """Set ``array[rows] = values`` in place, for distinct ``rows``."""
    if type(rows) is np.ndarray and _holds_plain_rows(array) and _holds_plain_rows(values):
        # NumPy moves single items several times faster than short rows.
        item = f"V{array.shape[1] * array.itemsize}"
        array.view(item)[:, 0].put(rows, values.astype(array.dtype, copy=False).view(item))
        return
    if isinstance(rows, slice) or _indexes_like_numpy(array):
        array[rows, ...] = values
        return
    xp = namespace(array)
    order = xp.argsort(rows)
    wanted = place_of(array).arange(array.shape[0])
    found = xp.take(order, xp.searchsorted(xp.take(rows, order), wanted) % rows.shape[0])
    chosen = xp.reshape(xp.take(rows, found) == wanted, (-1,) + (1,) * (array.ndim - 1))
    array[...] = xp.where(chosen, xp.take(values, found, axis=0), array)


def smallest_columns(values: Array, count: int) -> Array:
    """Return the columns of each row's ``count`` smallest values, in no order and with ties broken anyhow."""
    if is_torch_array(values):
        return values.topk(count, dim=1, largest=False, sorted=False).indices
    if _indexes_like_numpy(values):
        return values.argpartition(count - 1, axis=1)[:, :count]
    return namespace(values).argsort(values, axis=1)[:, :count]


def kth_smallest(values: Array, k: int) -> Array:
    """Return each row's ``k``-th smallest value, counting from 1."""
    xp = namespace(values)
    if xp is np:
        return np.partition(values, k - 1, axis=1)[:, k - 1]
    return xp.max(xp.take_along_axis(values, smallest_columns(values, k), axis=1), axis=1)


def true_cells(mask: Array) -> tuple[Array, Array]:
    """Return the rows and columns of the true cells of a matrix, row by row."""
    xp = namespace(mask)
    # NumPy's nonzero skips runs of zeros only in one dimension.
    (cells,) = xp.nonzero(xp.reshape(mask, (-1,)))
    return cells // mask.shape[1], cells % mask.shape[1]


def where_true(mask: Array, *vectors: Array) -> tuple[Array, ...]:
    """Return each of ``vectors[mask]``. A device is waited for once, not once for each."""
    xp = namespace(mask)
    (chosen,) = xp.nonzero(mask)
    return tuple(xp.take(vector, chosen) for vector in vectors)


def ones_like(values: Array) -> Array:
    """Return float64 ones, which must not be changed. On the host they take no memory."""
    if isinstance(values, np.ndarray):
        return np.ndarray(values.shape, np.float64, _ONE, strides=(0,) * values.ndim)
    return namespace(values).ones_like(values)


def is_all_ones(values: Array) -> bool:
    """Tell whether an array is a single 1 broadcast, as `ones_like` gives on the host."""
    return (
        isinstance(values, np.ndarray) and not any(values.strides) and values.size > 0 and values.flat[0] == 1
    )


def tally(slots: Array, weights: Array, count: int) -> Array:
    """Sum each row's ``weights`` into ``count`` slots, from the first column to the last on every backend."""
    place = place_of(slots)
    xp, (rows, columns) = place.xp, slots.shape
    if not _indexes_like_numpy(slots):
        totals, each_slot = (
            xp.zeros((rows, count), dtype=xp.float64, device=place.device),
            place.arange(count),
        )
        for here in slices(columns, 1):
            totals += xp.where(slots[:, here] == each_slot, weights[:, here], 0.0)
        return totals
    cells = slots + count * place.arange(rows)[:, None]
    if xp is np:
        totals = np.bincount(cells.ravel(), None if is_all_ones(weights) else weights.ravel(), rows * count)
        return totals.astype(np.float64, copy=False).reshape(rows, count)
    totals = xp.zeros(rows * count, dtype=xp.float64, device=place.device)
    # A device adds in no fixed order, which only equal votes can bear. Others go a column at a time.
    for here in slices(columns, columns if xp.all(weights == 1) else 1):
        where, added = (xp.reshape(values[:, here], (-1,)) for values in (cells, weights))
        if is_torch_array(totals):
            totals.index_add_(0, where, added)
        else:
            xp.add.at(totals, where, added)
    return xp.reshape(totals, (rows, count))


def sqrt(values: Array) -> Array:
    """Return correctly rounded square roots, which torch does not give on the CPU."""
    if is_torch_array(values) and values.device.type == "cpu":
        return namespace(values).asarray(np.sqrt(values.numpy()))
    return namespace(values).sqrt(values)


def power(values: Array, exponent: float, *, as_in_c: bool = False) -> Array:
    """Raise to a power. With ``as_in_c``, NumPy uses the C library's ``pow``, as kernels do, and not a faster one."""
    if is_torch_array(values) and values.device.type == "cpu":
        # On the CPU, torch rounds the last few elements of an array differently from the rest.
        return namespace(values).asarray(power(values.numpy(), exponent, as_in_c=as_in_c))
    return np.float_power(values, exponent) if as_in_c and namespace(values) is np else values**exponent


def divide(values: Array, divisor: float) -> Array:
    """Divide with one rounding. By a Python number, torch on a GPU multiplies by the reciprocal instead."""
    return values / namespace(values).asarray(divisor, dtype=values.dtype, device=place_of(values).device)


def matmul(left: Array, right: Array) -> Array:
    """Multiply matrices and keep their dtype, also inside a caller's ``torch.autocast``."""
    if is_torch_array(left):
        import torch

        with torch.autocast(left.device.type, enabled=False):
            return left @ right
    return left @ right


def coarse_matmul(left: Array, right: Array) -> Array:
    """Multiply matrices that lose nothing by being rounded to TF32, which lets CuPy use tensor cores."""
    if not is_cupy_array(left):
        return matmul(left, right)
    import cupy

    # Each thread has a handle of its own, so no other work sees the change.
    cublas, handle = cupy.cuda.cublas, cupy.cuda.get_cublas_handle()
    mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, _TF32_MATH)
    try:
        return left @ right
    finally:
        cublas.setMathMode(handle, mode)


def _indexes_like_numpy(array: Array) -> bool:
    return isinstance(array, np.ndarray) or is_cupy_array(array) or is_torch_array(array)
