"""NVRTC, the compiler that CuPy uses, needs no GPU."""

import functools
import re

import pytest

from knn_xp.kernels.cuda.launch import pair_macros, source
from knn_xp.kernels.cuda.screen import SCAN_SHAPE
from knn_xp.metrics import NAMES, get_metric
from tests.gpu.conftest import missing

CODES = [("HALVES", 2), ("BYTES", 2), ("BITS", 1), ("BYTE_GAPS", 1), ("BYTE_GAPS", 0)]
METRICS = [get_metric(name) for name in NAMES if name != "minkowski"]


def variants():
    """Yield kernels with macros that, between them, reach every line of source."""
    for (code, norm), row, side in zip(
        CODES, ["float", "u8", "u8", "double", "float"], [0, 1, 0, 1, 0], strict=True
    ):
        coding = ("CODE", code), ("NORM", norm)
        yield "scan", (*coding, *SCAN_SHAPE)
        yield "encode", (*coding, ("UNIT", int(code == "HALVES")), ("Row", row), ("ARE_QUERIES", side))
    for metric in METRICS:
        yield "measure", pair_macros(metric, "float", "double")
        yield "settle", pair_macros(metric, "u8", "u8")


@functools.cache
def compiled(name, macros, architecture):
    """Return the compiler's messages, the PTX and the machine code, under the options that CuPy passes."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        missing("nvrtc", "pip install cuda-bindings nvidia-cuda-nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source(name, macros).encode(), name.encode(), 0, [], [])
    options = [b"-std=c++17", b"-ftz=true", f"-arch={architecture}".encode()]
    nvrtc.nvrtcCompileProgram(program, len(options), options)
    outputs = []
    for kind in ("ProgramLog", "PTX", "CUBIN"):
        outputs.append(bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1] or 0))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, outputs[-1])
    nvrtc.nvrtcDestroyProgram(program)
    return outputs[0].decode().strip("\0 "), outputs[1].decode(), outputs[2]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(("name", "macros"), list(variants()))
def test_every_kernel_compiles_without_a_warning(name, macros, architecture):
    messages, ptx, machine_code = compiled(name, macros, architecture)
    assert messages == ""
    assert machine_code.startswith(b"\x7fELF")
    assert re.findall(r"\.entry (\w+)", ptx) == [name]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", ["measure", "settle"])
def test_the_deciding_distance_is_neither_fused_nor_flushed(name, metric):
    ptx = compiled(name, pair_macros(metric, "float", "double"), "sm_90")[1]
    arithmetic = set(re.findall(r"\b(?:add|sub|mul|mad|fma|div|rcp|sqrt|rsqrt)\.[\w.]*f(?:32|64)", ptx))
    # Only an operation with its rounding spelt out is safe from being fused in the final assembly.
    assert arithmetic <= {f"{name}.rn.f64" for name in ("add", "sub", "mul", "div", "sqrt")}
    assert set(re.findall(r"cvt[\w.]*\.f64\.f32", ptx)) == {"cvt.f64.f32"}
