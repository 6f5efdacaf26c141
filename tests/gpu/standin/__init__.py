"""A stand-in for CuPy that runs on the CPU, under the real array-api-compat.

It offers only names that CuPy 14 has, and is strict where a mistake would show only on a GPU. ``hardware``
has two devices, streams and finite memory. ``arrays`` enforces their rules and flushes float32 subnormals.
``kernels`` runs the real CUDA source. It says nothing about speed, or about faults in CuPy and the driver.
"""

import functools
import sys
import threading
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.gpu.standin import arrays, hardware, kernels

_FUNCTIONS = """abs all any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax argmin argsort
    ceil concatenate copysign count_nonzero cumsum empty empty_like floor full full_like hypot invert isfinite
    isinf isnan left_shift max maximum mean min minimum nonzero ones ones_like power reshape right_shift round
    searchsorted sqrt stack sum take take_along_axis transpose where zeros zeros_like"""
_FROM_NUMPY = """bool_ complex64 complex128 dtype finfo float16 float32 float64 iinfo inf int8 int16 int32
    int64 integer intp isdtype issubdtype nan uint8 uint16 uint32 uint64"""


def _module(name, **contents):
    module = ModuleType(name)
    vars(module).update(contents, __path__=[])
    return module


@functools.cache
def modules():
    """Return the modules to put in ``sys.modules``, by name."""
    device = _module("cupy.cuda.device", Device=hardware.Device)
    cuda = _module(
        "cupy.cuda",
        Device=hardware.Device,
        Stream=hardware.Stream,
        cublas=SimpleNamespace(
            getMathMode=hardware.MATH_MODES.get, setMathMode=hardware.MATH_MODES.__setitem__
        ),
        get_cublas_handle=threading.get_ident,
        get_current_stream=hardware.current_stream,
        runtime=SimpleNamespace(getDeviceCount=lambda: hardware.DEVICES, is_hip=False),
    )
    cupy = _module(
        "cupy",
        **{name: getattr(np, name) for name in _FROM_NUMPY.split()},
        **{name: functools.partial(arrays.compute, getattr(np, name)) for name in _FUNCTIONS.split()},
        **{name: getattr(arrays, name) for name in ("ndarray", "array", "asarray", "from_dlpack", "sort")},
        ascontiguousarray=lambda given, dtype=None: given.astype(dtype or given.dtype, "C", copy=False),
        add=SimpleNamespace(at=arrays.add_at),
        get_default_memory_pool=lambda: hardware.POOL,
        RawKernel=kernels.RawKernel,
        cuda=cuda,
        linalg=_module("cupy.linalg", lstsq=None),
    )
    others = _module("cupy.fft"), _module("cupyx", empty_pinned=np.empty)
    return {module.__name__: module for module in (cupy, cuda, device, cupy.linalg, *others)}


def install():
    """Use the stand-in for the rest of this process."""
    sys.modules.update(modules())
