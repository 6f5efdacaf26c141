"""NVRTC, the compiler that CuPy uses, needs no GPU."""

import functools
import re
from importlib import resources

import pytest

from tests.gpu.conftest import missing

SOURCE = (resources.files("knn_xp.kernels.cuda") / "kernels.cu").read_bytes()


@functools.cache
def compiled(architecture):
    """Return the compiler's messages, the PTX and the machine code, under the options that CuPy passes."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        missing("nvrtc", "pip install cuda-bindings nvidia-cuda-nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"kernels.cu", 0, [], [])
    options = [b"-std=c++17", b"-ftz=true", f"-arch={architecture}".encode()]
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    outputs = []
    for name in ("ProgramLog", "PTX", "CUBIN"):
        outputs.append(bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1] or 0))
        getattr(nvrtc, f"nvrtcGet{name}")(program, outputs[-1])
    nvrtc.nvrtcDestroyProgram(program)
    return outputs[0].decode().strip("\0 "), outputs[1].decode(), outputs[2]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_kernel_compiles_without_a_warning(architecture):
    messages, ptx, machine_code = compiled(architecture)
    assert messages == ""
    assert machine_code.startswith(b"\x7fELF")
    assert set(re.findall(r"\.entry (\w+)", ptx)) == {"encode", "scan_int32", "scan_float32", "verify"}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_deciding_distance_is_neither_fused_nor_flushed(architecture):
    (kernel,) = (text for text in compiled(architecture)[1].split(".entry ") if text.startswith("verify"))
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|mad|fma|div|rcp|sqrt|rsqrt)\.[\w.]*f(?:32|64)", kernel))
    # Only an operation with its rounding spelt out is safe from being fused in the final assembly.
    assert arithmetic <= {f"{name}.rn.f64" for name in ("add", "sub", "mul", "div", "sqrt")}
    assert "mul.rn.f64" in arithmetic
    assert "ftz" not in kernel
    assert "call" not in kernel
