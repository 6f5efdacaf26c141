"""Run CUDA source on the CPU with a C++ compiler, and stand in for cuBLAS."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.gpu.standin.arrays import ndarray
from tests.gpu.standin.hardware import Device

COMPILER = shlex.split(os.environ.get("CXX", "g++"))

_KERNEL = re.compile(r'extern "C" __global__ void (\w+)\(([^)]*)\)')
_POINTEES = {"i64": np.int64, "int": np.int32, "float": np.float32, "double": np.float64}
_SCALARS = {"i64": (int, ctypes.c_longlong), "double": (float, ctypes.c_double)}


class RawModule:
    """Unlike CuPy's, it checks every argument against the kernel's signature."""

    def __init__(self, code):
        self._parameters = {name: [*map(str.strip, text.split(","))] for name, text in _KERNEL.findall(code)}
        launchers = [_launcher(*kernel) for kernel in self._parameters.items()]
        with tempfile.TemporaryDirectory() as folder:
            library, header = Path(folder, "kernels.so"), Path(__file__).with_name("warps.h")
            options = ["-std=c++17", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "-include", header]
            source = "\n".join([code, *launchers])
            subprocess.run(
                [*COMPILER, *options, "-x", "c++", "-", "-o", library], input=source.encode(), check=True
            )
            self._library = ctypes.CDLL(library)

    def get_function(self, name):
        runner = self._library[f"run_{name}"]
        runner.restype = ctypes.c_bool

        def launch(grid, block, arguments):
            (blocks,), (threads,) = grid, block
            assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
            pairs = zip(self._parameters[name], arguments, strict=True)
            assert runner(blocks, threads, *(_argument(*pair) for pair in pairs)), (
                "a warp diverged at a shuffle"
            )

        return launch


def _launcher(name, parameters):
    call = f"{name}({', '.join(parameter.split()[-1] for parameter in parameters)})"
    head = f'extern "C" bool run_{name}(unsigned blocks, unsigned threads, {", ".join(parameters)})'
    return f"{head} {{ return run_grid(blocks, threads, [&] {{ {call}; }}); }}"


def _argument(parameter, given):
    kind = parameter.split()[-2]
    if not kind.endswith("*"):
        python_type, c_type = _SCALARS[kind]
        assert type(given) is python_type, f"{parameter} was given {given!r}"
        return c_type(given)
    assert isinstance(given, ndarray) and given.values.flags.c_contiguous, f"{parameter} must be contiguous"
    assert kind == "void*" or given.dtype == _POINTEES[kind[:-1]], f"{parameter} was given {given.dtype}"
    return ctypes.c_void_p(given.data.ptr)


_DATA_TYPES = {0: np.float32, 2: np.float16, 3: np.int8, 10: np.int32}
# Operand, result and compute types that cublasGemmEx accepts together.
_COMBINATIONS = {(3, 10, 72), (2, 0, 68)}


def _by_columns(address, data_type, rows, columns, leading):
    size = np.dtype(_DATA_TYPES[data_type]).itemsize
    assert leading >= rows
    memory = (ctypes.c_char * (size * (leading * (columns - 1) + rows))).from_address(address)
    return np.ndarray((rows, columns), _DATA_TYPES[data_type], memory, strides=(size, size * leading))


def gemm(handle, turn_a, turn_b, m, n, k, alpha, *rest):
    """``cublasGemmEx`` on the shapes that suit tensor cores. Float sums err as far down as theirs could."""
    a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm = rest
    assert (handle, turn_a, turn_b, algorithm) == (Device().id, 1, 0, -1)
    assert a_type == b_type and (a_type, c_type, compute) in _COMBINATIONS
    assert [_by_columns(scalar, c_type, 1, 1, 1).item() for scalar in (alpha, beta)] == [1, 0]
    left, right = _by_columns(a, a_type, k, m, lda), _by_columns(b, b_type, k, n, ldb)
    assert not any(size % 16 for size in (a, b, m, k * left.itemsize, left.strides[1], right.strides[1]))
    left, right = left.astype(np.float64), right.astype(np.float64)
    products = left.T @ right
    if c_type == 0:
        products -= 2 * k * 2.0**-23 * (np.abs(left).T @ np.abs(right))
    _by_columns(c, c_type, m, n, ldc)[...] = products
