"""Arrays that hold NumPy's, and refuse what CuPy refuses."""

import operator
from types import SimpleNamespace

import numpy as np

from tests.gpu.standin.hardware import Device, Memory, current_stream

_MOVES_BITS = (np.reshape, np.transpose, np.take, np.take_along_axis, np.concatenate, np.stack, np.where)


def _flushed(values):
    if not isinstance(values, np.ndarray) or values.dtype != np.float32:
        return values
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, 0 * values, values)


def _contents(given, flush=False):
    if isinstance(given, list | tuple):
        return type(given)(_contents(item, flush) for item in given)
    if isinstance(given, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(given, ndarray):
        return given
    given.memory.read()
    return _flushed(given.values) if flush else given.values


def compute(function, *arguments, **options):
    """Call a NumPy function as a kernel on the current device and stream. Kernels give no warnings."""
    if function in (np.reshape, np.transpose):
        view = function(arguments[0].values, *arguments[1:], **options)
        if np.may_share_memory(view, arguments[0].values):
            return ndarray(view, arguments[0].memory)
    with np.errstate(all="ignore"):
        result = function(*_contents(arguments, function not in _MOVES_BITS), **options)
    if function is np.empty:
        result.reshape(-1).view(np.uint8)[...] = 0xA5
    return tuple(map(ndarray, result)) if isinstance(result, tuple) else ndarray(result)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, memory=None):
        self.values = np.asarray(values)
        if self.values.dtype.kind not in "biufc" or not self.values.dtype.isnative:
            raise ValueError(f"Unsupported dtype {self.values.dtype}")
        self.memory = memory or Memory(self.values.nbytes)

    shape, ndim, size, dtype, strides, itemsize, nbytes, flags = (
        property(operator.attrgetter(f"values.{name}"))
        for name in ("shape", "ndim", "size", "dtype", "strides", "itemsize", "nbytes", "flags")
    )
    device = property(lambda self: Device(self.memory.device))
    data = property(lambda self: SimpleNamespace(ptr=_contents(self).ctypes.data))
    T = property(lambda self: ndarray(self.values.T, self.memory))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        result = compute(getattr(ufunc, method), *inputs)
        if out is None:
            return result
        np.copyto(out[0].values, result.values, casting="same_kind")
        out[0].memory.write()
        return out[0]

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()

    def __len__(self):
        return len(self.values)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, ndarray | np.ndarray | list) for part in key):
            return ndarray(_contents(self)[_contents(key)])
        return ndarray(self.values[key if any(part is ... for part in key) else (*key, ...)], self.memory)

    def __setitem__(self, key, value):
        _contents(self)[_contents(key)] = _contents(value)
        self.memory.write()

    def get(self):
        with self.device:
            current_stream().synchronize()
            return np.array(_contents(self), order="C")

    def set(self, values, stream):
        assert (values.shape, values.dtype) == (self.shape, self.dtype) and self.flags.c_contiguous
        with stream:
            self.values[...] = values
            self.memory.write()

    def sum(self):
        return compute(np.sum, self)

    def reshape(self, shape):
        return compute(np.reshape, self, shape)

    def tolist(self):
        return self.get().tolist()

    def view(self, dtype):
        return ndarray(self.values.view(dtype), self.memory)

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype and (order == "K" or self.values.flags.c_contiguous):
            return self
        if self.dtype == dtype:
            return ndarray(_contents(self).copy(order))
        return compute(lambda values: _flushed(values.astype(dtype, order)), self)

    def take(self, indices):
        return compute(np.take, self, indices)

    def argpartition(self, kth, axis):
        return compute(np.argpartition, self, kth, axis)


def add_at(totals, places, values):
    """Atomic additions land in any order."""
    np.add.at(_contents(totals), _contents(places)[::-1], _contents(values)[::-1])
    totals.memory.write()


def sort(values, axis, kind=None):
    return compute(np.sort, values, axis)


def array(given, dtype=None, copy=True):
    if not isinstance(given, ndarray):
        return ndarray(np.array(given, dtype))
    if given.device != Device():
        given.memory.read(from_any_device=True)
        return ndarray(np.array(given.values, dtype))
    return given.astype(dtype or given.dtype, copy=copy)


def asarray(given, dtype=None):
    return array(given, dtype, copy=False)


def from_dlpack(given):
    return ndarray(np.from_dlpack(given), Memory(0))
