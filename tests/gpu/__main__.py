"""Run every check that needs a GPU: the whole test suite, stress, compute-sanitizer, then the benchmarks."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from knn_xp.dispatch import gpu_count
from tests.gpu import standin

_TOOLS = ["memcheck", "racecheck", "synccheck"]
_SANITIZED = [
    "tests/gpu/test_bounds.py",
    "tests/gpu/test_answers.py",
    "-k",
    "not portable and not fashion",
]


def on_hardware(only):
    if not gpu_count():
        raise SystemExit(
            "CuPy finds no GPU. Install it with `pip install '.[cuda13]'` on a machine that has one."
        )
    if not shutil.which("compute-sanitizer"):
        raise SystemExit("compute-sanitizer is not on PATH. It comes with the CUDA Toolkit.")
    if not os.environ.get("KNN_XP_DATA"):
        raise SystemExit("Set KNN_XP_DATA to the folder of real data sets that docs/benchmarks.md describes.")
    others = [name for name in ("torch:cuda", "jax:gpu") if importlib.util.find_spec(name.partition(":")[0])]
    # JAX would otherwise take three quarters of the card for itself.
    variables = {
        "KNN_XP_REQUIRE": ",".join(["cupy", "nvrtc", *others]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    tests = [sys.executable, "-m", "pytest"]
    # An overrun that stays inside a block of CuPy's pool would go unseen, so that run does without the pool.
    unpooled = "import sys, cupy, pytest; cupy.cuda.set_allocator(None); sys.exit(pytest.main(sys.argv[1:]))"
    # The sanitizer would spend most of its time in CuPy's own kernels.
    ours = [f"--kernel-name=kne={name}" for name in ("encode", "scan", "measure", "settle")]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", *ours]
    steps = {
        "tests": [*tests, "-n", "8"],
        "stress": [sys.executable, "-m", "tests.stress", "--cupy", "--cases", "500"],
        **{
            tool: [*sanitizer, f"--tool={tool}", sys.executable, "-c", unpooled, *_SANITIZED]
            for tool in _TOOLS
        },
        "benchmarks": [sys.executable, "-m", "benchmarks", "--backends", "gpu"],
    }
    failed = [name for name in only or steps if subprocess.call(steps[name], env=os.environ | variables)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument(
        "--stand-in", action="store_true", help="run the suite's CuPy cases on the CPU instead"
    )
    parser.add_argument("--only", nargs="+", choices=["tests", "stress", *_TOOLS, "benchmarks"])
    given = parser.parse_args()
    if not given.stand_in:
        return on_hardware(given.only)
    standin.install()
    raise SystemExit(pytest.main(["tests", "--ignore=tests/gpu", "-k", "cupy"]))


if __name__ == "__main__":
    main()
