"""The threads and memory that a search may use."""

import contextlib
import functools
import math
import numbers
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from knn_xp.compat import Place
from knn_xp.gpu import free_memory

Task = TypeVar("Task")

_HOST_MEMORY = 256 << 20
_LEAST_MEMORY_A_THREAD = 2 << 20
# Enough to fill any GPU, and it keeps every array of a tile below 2**31 elements.
_LARGEST_TILE = 4 << 30
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Resources(NamedTuple):
    """Threads, and bytes of working memory.

    Half the memory is for prepared training rows, a quarter for the threads' tiles and a quarter for a
    batch of queries. ``host_threads`` check and copy host arrays, wherever the search itself runs.
    """

    threads: int
    memory: int
    host_threads: int

    @property
    def for_rows(self) -> int:
        return self.memory // 2

    @property
    def for_tile(self) -> int:
        return min(self.memory // (4 * self.threads), _LARGEST_TILE)

    @property
    def for_batch(self) -> int:
        return self.memory // 4


def choose_resources(place: Place, n_jobs: int | None, memory_limit: int | str | None) -> Resources:
    """Return what a search whose products run in ``place`` may use."""
    memory = _default_memory(place) if memory_limit is None else parse_bytes(memory_limit)
    threads = min(thread_count(n_jobs), max(1, memory // _LEAST_MEMORY_A_THREAD))
    # Other libraries spread each operation over their own threads or device.
    return Resources(threads if place.xp is np else 1, memory, threads)


def _default_memory(place: Place) -> int:
    if place.gpu is None or place.library == "jax":
        return _HOST_MEMORY
    return max(free_memory(place) // 2, _LEAST_MEMORY_A_THREAD)


def parse_bytes(size: Any) -> int:
    """Return a count of bytes from a number, or from text such as ``"64 MiB"``."""
    count = size
    if isinstance(size, str) and (match := re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", size.lower())):
        count = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
        raise ValueError(f"memory_limit must be a positive number of bytes or like '64MiB', but is {size!r}.")
    return int(float(count))


def thread_count(n_jobs: int | None = None) -> int:
    """Return the threads to use: ``n_jobs`` (-1 for every core), else what the environment allows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if n_jobs is None:
        settings = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
        return min([cores, *(int(text) for text in settings if text.isdecimal() and int(text))])
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise ValueError(
            f"n_jobs must be a number of threads, -1 for every core, or None, but is {n_jobs!r}."
        )
    return int(n_jobs) if n_jobs > 0 else max(1, cores + 1 + int(n_jobs))


def run(function: Callable[[Task], object], tasks: Iterable[Task], threads: int) -> None:
    """Call ``function`` on each task, on the calling thread and up to ``threads - 1`` others.

    An exception, Ctrl-C included, drops the tasks that have not started. NumPy's floating-point warnings are
    off in the tasks, since overflow and underflow are part of the method.
    """
    # The pool may hold on to `work` after we return, so only this list, which is emptied, refers to the data.
    waiting = [functools.partial(function, task) for task in tasks][::-1]

    def work() -> None:
        try:
            with np.errstate(all="ignore"):
                while True:
                    try:
                        task = waiting.pop()
                    except IndexError:
                        return
                    task()
        finally:
            waiting.clear()

    others = [_shared.pool.submit(work) for _ in range(min(threads, len(waiting)) - 1)]
    try:
        work()
    finally:
        started = [future for future in others if not future.cancel()]
        for future in started:
            future.exception()
    for future in started:
        future.result()


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Hold BLAS to one thread, for callers that bring their own.

    The setting is process-wide, so the first of several overlapping callers sets it and the last restores it.
    """
    shared = _shared
    with shared.lock:
        if not shared.blas_users:
            _disown_blas()
            shared.blas_limit = _blas().limit(limits=1)
            _disown_blas()
        shared.blas_users += 1
    try:
        yield
    finally:
        with shared.lock:
            shared.blas_users -= 1
            if not shared.blas_users:
                _disown_blas()
                shared.blas_limit.restore_original_limits()
                _disown_blas()


def _disown_blas() -> None:
    # In threadpoolctl 3.8 the thread that set OpenBLAS's limit owns it, and others are silently ignored.
    for library in _blas().lib_controllers:
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread(force=True)


@functools.cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


class _Shared:
    """What all searches in one process share."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(1024, "knn_xp")
        self.lock = threading.Lock()
        self.blas_users = 0
        self.blas_limit: Any = None


def _start_afresh() -> None:
    # A forked child has none of its parent's threads, so nothing would free their locks or restore BLAS.
    global _shared
    if _shared.blas_users:
        _shared.blas_limit.restore_original_limits()
        _disown_blas()
    _shared = _Shared()


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    # Holding the lock keeps a fork from landing between a change to BLAS and the record of it.
    os.register_at_fork(
        before=lambda: _shared.lock.acquire(),
        after_in_parent=lambda: _shared.lock.release(),
        after_in_child=_start_afresh,
    )
