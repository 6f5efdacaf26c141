"""Share one call of a kernel among threads, for jobs too short to hand over through the interpreter.

Helpers watch a board without the GIL, and go back to sleep once it has been empty for a few tenths of a millisecond.
A kernel takes its ``seat`` as first argument, which Python gives as 0. When it calls `invite`, helpers enter that same
kernel with the same arguments and seats from 1 on. All then `claim` tasks until there are none left, so the caller
never waits for a helper that has not started. Nothing may return or raise before `dismiss`.
"""

import atexit
import contextlib
import ctypes
import functools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from knn_xp.kernels.cpu.jit import entry_of, inline, kernel, layer
from knn_xp.kernels.cpu.vectors import I8, I32, I64, address
from knn_xp.resources import thread_count

# On the board: whether a call holds it, that call's entry and arguments, its open seats, and the helpers that are done.
_HELD, _ENTRY, _ARGUMENTS, _OPEN, _DONE = 8, 16, 17, 18, 32
# A thread that waits looks this many times between offers of its core, and a helper makes this many offers.
_LOOKS, _PATIENCE = 2048, 256
# In nanoseconds: what a helper costs its caller, the work that repays waking one, and the gap between calls of a loop.
_CALLING, _WORTH_WAKING, _IN_A_LOOP = 1.2e3, 1.5e5, 3e5
# The most work that a thread should get. Longer jobs go through the interpreter, which lets Ctrl-C in.
LONGEST_SHARE = 2e7
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I64])

if sys.platform == "win32":
    _OFFER = ctypes.windll.kernel32.SwitchToThread
else:
    _OFFER = ctypes.CDLL(None).sched_yield
binding.add_symbol("knn_xp_offer_core", ctypes.cast(_OFFER, ctypes.c_void_p).value)


def threads_for(work: float, threads: int) -> int:
    """Return how many of ``threads`` to use for so many nanoseconds. Each helper adds the time to call on it."""
    return max(1, min(threads, int(math.sqrt(work / _CALLING))))


def usual_threads(work: float) -> int:
    """Do `threads_for` with `thread_count` as of about a millisecond ago. Reading that takes as long as a small job."""
    return 1 if work < 4 * _CALLING else threads_for(work, _threads_at(time.monotonic_ns() >> 20))


@functools.lru_cache(1)
def _threads_at(moment: int) -> int:
    return thread_count()


def board_with(helpers: int, work: float) -> np.ndarray:
    """Return the board. Wake ``helpers`` to watch it if this job, or a loop of such jobs, would repay that."""
    crew = _crew
    if len(crew.awake) < helpers:
        before, crew.asked = crew.asked, time.monotonic_ns()
        in_a_loop = crew.asked - before < _IN_A_LOOP
        crew.wake(helpers if in_a_loop else min(helpers, int(math.sqrt(work / _WORTH_WAKING))))
    return crew.board


class _Crew:
    """The helpers of one process, and when a job last found too few of them awake.

    Ctrl-C can leave an executor's lock held, and here it is called on every few microseconds. A queue has no such lock.
    """

    def __init__(self) -> None:
        self.board, self.asked = np.zeros(48, np.int64), 0
        self.awake: set[int] = set()
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._started = 0

    def wake(self, helpers: int) -> None:
        # Where no more threads can be started, the caller does without.
        with contextlib.suppress(RuntimeError):
            while self._started < helpers:
                watch = entry_of(_watch, types.int64[::1])
                threading.Thread(target=self._serve, args=(watch,), name="knn_xp crew", daemon=True).start()
                self._started += 1
        for _ in range(min(helpers, self._started) - len(self.awake) - self._calls.qsize()):
            self._calls.put(None)

    def _serve(self, watch: Callable[[np.ndarray], None]) -> None:
        while True:
            self._calls.get()
            self.awake.add(threading.get_ident())
            watch(self.board)
            self.awake.discard(threading.get_ident())


@atexit.register
def _let_helpers_fall_asleep() -> None:
    """Keep the interpreter from freeing what they still run."""
    deadline = time.monotonic() + 0.05
    while _crew.awake and time.monotonic() < deadline:
        time.sleep(0.0002)


def _start_afresh() -> None:
    global _crew
    _crew = _Crew()


_crew = _Crew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


@layer
def invite(board: np.ndarray, helpers: int) -> int:
    """Open seats in the calling kernel, unless another call holds the board. Return how many."""
    if not (helpers and _replace(board, _HELD, 0, 1)):
        return 0
    board[_ENTRY], board[_ARGUMENTS] = _this_call()
    add_at_once(board, _OPEN, helpers)
    return helpers


@inline
def claim(counter: np.ndarray) -> int:
    """Return the number of a task that no other thread has. ``counter[0]`` must be 0 before `invite`."""
    return int(add_at_once(counter, 0, 1))


@inline
def dismiss(board: np.ndarray, invited: int) -> None:
    """Close the seats that `invite` opened, and wait for the helpers that took one."""
    if invited:
        empty = _read(board, _OPEN)
        while not _replace(board, _OPEN, empty, 0):
            empty = _read(board, _OPEN)
        looks = 0
        while _read(board, _DONE) < invited - empty:
            looks = _look_again(looks)
        board[_DONE] = 0
        add_at_once(board, _HELD, -1)


@kernel
def _watch(board: np.ndarray) -> None:
    looks = 0
    while looks < _LOOKS * _PATIENCE:
        looks, seat = _look_again(looks), _read(board, _OPEN)
        # A call cannot return while a seat is taken, so its entry and arguments are read only after that.
        if seat and _replace(board, _OPEN, seat, seat - 1):
            _enter(board[_ENTRY], board[_ARGUMENTS], seat)
            add_at_once(board, _DONE, 1)
            looks = 0


@inline
def _look_again(looks: int) -> int:
    # The thread that is waited for may need this very core.
    if looks % _LOOKS == _LOOKS - 1:
        _offer_core()
    return looks + 1


@intrinsic
def _offer_core(typer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        offer = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I32, []), "knn_xp_offer_core")
        builder.call(offer, [])

    return types.void(), generate


@intrinsic
def _read(typer: Any, array: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(address(context, builder, array, values[0], I64, values[1]), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic
def add_at_once(typer: Any, array: Any, place: Any, amount: Any) -> Any:
    """Add in one step, and return what was there."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = address(context, builder, array, values[0], I64, values[1])
        return builder.atomic_rmw("add", word, values[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def _replace(typer: Any, array: Any, place: Any, old: Any, new: Any) -> Any:
    """Write ``new`` in one step if ``old`` is there, and tell whether it was."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = address(context, builder, array, values[0], I64, values[1])
        return builder.extract_value(builder.cmpxchg(word, values[2], values[3], "acq_rel", "acquire"), 1)

    return types.boolean(array, types.int64, types.int64, types.int64), generate


@intrinsic
def _this_call(typer: Any) -> Any:
    """Return the addresses of the calling kernel's arguments, and of an entry that repeats the call in another seat."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.function
        arguments = context.call_conv.get_arguments(function)
        saved = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, arguments[1:]))
        entry = ir.Function(builder.module, _ENTRY_TYPE, f"{function.name}.seat")
        entry.linkage = "internal"
        inside = ir.IRBuilder(entry.append_basic_block())
        given = inside.load(inside.bitcast(entry.args[0], saved.type))
        # Numba's own leading arguments point to where a result and an error would go.
        unread = [inside.alloca(place.type.pointee) for place in function.args[: -len(arguments)]]
        inside.call(
            function, [*unread, entry.args[1], *cgutils.unpack_tuple(inside, given, len(arguments) - 1)]
        )
        inside.ret_void()
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (entry, saved)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(), generate


@intrinsic
def _enter(typer: Any, entry: Any, arguments: Any, seat: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], _ENTRY_TYPE.as_pointer())
        builder.call(function, [builder.inttoptr(values[1], I8.as_pointer()), values[2]])

    return types.void(types.int64, types.int64, types.int64), generate
