"""Run CUDA source on the CPU with a C++ compiler."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.gpu.standin.arrays import ndarray

COMPILER = shlex.split(os.environ.get("CXX", "g++"))

_HERE = Path(__file__).parent
_OPTIONS = "-std=c++17 -O2 -ffp-contract=off -fno-strict-aliasing -fcf-protection=none -shared -fPIC"
_POINTEES = {"i64": "i8", "int": "i4", "unsigned": "u4", "u8": "u1", "float": "f4", "double": "f8"}
_SCALARS = {"i64": (int, ctypes.c_longlong), "double": (float, ctypes.c_double)}


class RawKernel:
    """Unlike CuPy's, it checks every argument against the kernel's signature."""

    def __init__(self, code, name, options):
        (signature,) = re.findall(rf'extern "C" __global__ void .*\b{name}\(([^)]*)\)', code)
        for macro, value in re.findall(r"#define (Query|Row) (\w+)", code):
            signature = signature.replace(macro, value)
        self._parameters = [*map(str.strip, signature.split(","))]
        call = f"{name}({', '.join(parameter.split()[-1] for parameter in self._parameters)})"
        head = f'extern "C" bool run(int blocks_, int threads_, int shared_, {signature})'
        self._run = _library(
            f"{code}\n{head} {{ return run_grid(blocks_, threads_, shared_, [&] {{ {call}; }}); }}"
        ).run
        self._run.restype = ctypes.c_bool

    def __call__(self, grid, block, arguments, shared_mem):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        assert shared_mem <= 48 << 10
        pairs = zip(self._parameters, arguments, strict=True)
        finished = self._run(blocks, threads, shared_mem, *(_argument(*pair) for pair in pairs))
        assert finished, "some threads were left waiting, or overran shared memory"


@functools.cache
def _library(source):
    """Compile ``source``, unless another test process has."""
    headers = "".join(path.read_text() for path in sorted(_HERE.glob("*.h")))
    library = _HERE / "__pycache__" / f"{hashlib.sha256((headers + source).encode()).hexdigest()}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            built, options = Path(folder, library.name), ["-include", _HERE / "instructions.h", "-x", "c++"]
            subprocess.run(
                [*COMPILER, *_OPTIONS.split(), *options, "-", "-o", built], input=source.encode(), check=True
            )
            built.replace(library)
    # Holding the interpreter's lock keeps to one launch at a time.
    return ctypes.PyDLL(library)


def _argument(parameter, given):
    kind = parameter.split()[-2]
    if not kind.endswith("*"):
        python_type, c_type = _SCALARS[kind]
        assert type(given) is python_type, f"{parameter} was given {given!r}"
        return c_type(given)
    if given is None:
        return None
    assert isinstance(given, ndarray) and given.values.flags.c_contiguous, f"{parameter} must be contiguous"
    assert given.dtype == np.dtype(_POINTEES[kind[:-1]]), f"{parameter} was given {given.dtype}"
    return ctypes.c_void_p(given.data.ptr)
