"""How kernels are compiled, and what the processor that they are compiled for can do."""

import functools
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit, typeof, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from knn_xp.metrics import LANES

# Without Numba's runtime, passing an array costs no reference counting. Fast-math stays off throughout.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Numba keys its cache on this same string, and NUMBA_CPU_FEATURES overrides it.
_FEATURES = frozenset(cpu_target.target_context.codegen().magic_tuple()[2].split(","))

VECTOR_BITS = 512 if "+avx512bw" in _FEATURES else 256 if "+avx2" in _FEATURES else 128
# Costs are measured on AVX-512, and scaled by this.
NARROWER = 512 / VECTOR_BITS
HAS_INTEGER_PRODUCTS = VECTOR_BITS > 128
HAS_VNNI = ("+avx512vnni" if VECTOR_BITS == 512 else "+avxvnni") in _FEATURES
HAS_POPCOUNT = "+avx512vpopcntdq" in _FEATURES
# Words of codes that stay in the second-level cache while many queries pass over them.
CACHED_WORDS = 1 << 16
BYTES = types.Array(types.uint8, 1, "C", readonly=True)

# Numba checks only a kernel's own file for changes, so its cache is also named after all that kernels take in.
_HERE = Path(__file__).parent
_SHARED = ("metrics.py", "search/embedding.py", "search/select.py")
_FILES = [*sorted(_HERE.glob("*.py")), *(_HERE.parents[1] / name for name in _SHARED)]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in _FILES if path.exists()))

if hasattr(os, "register_at_fork"):
    # A child forked while another thread was loading a kernel would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it on disk if there is anywhere to write."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return njit(**_OPTIONS)(function)


@functools.cache
def entry_of(compiled: Any, *arguments: Any) -> Callable[..., Any]:
    """Return a `kernel` for arguments of exactly these types, which saves a small job the time to look them up.

    Arrays that are given as `BYTES` may also be writeable.
    """
    return compiled.compile(arguments)


class Steady:
    """A `kernel` whose arguments have the same types in every call, so that they are looked up only in the first.

    That takes longer than a small search. The tests check every call's types.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.kernel = kernel(function)
        self._entry: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._entry is None:
            self._entry = entry_of(self.kernel, *map(typeof, arguments))
        return self._entry(*arguments)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that is always merged into the kernel that calls it."""
    return njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def layer(function: Callable[..., Any]) -> Any:
    """Merge a function into its caller before either is compiled.

    Numba compiles all that a function calls over again with it, so this is for thin layers over large helpers.
    """
    return njit(inline="always", no_cpython_wrapper=True, **_OPTIONS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Let kernels call a function that Python calls as it is."""
    return register_jitable(_nrt=False)(function)


@shared
def whole_vectors(count: int) -> int:
    """Round up to a multiple of 32."""
    return (count + LANES - 1) & -LANES


@inline
def cut(memory: Any, size: int) -> tuple[Any, Any]:
    return memory[:size], memory[size:]
