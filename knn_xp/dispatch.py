"""Choose where a search runs, from the training array's library and device."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from array_api_compat import is_jax_array, is_torch_array, is_writeable_array

from knn_xp.compat import HOST, Array, Place, place_of
from knn_xp.gpu import make_room

ENGINES = ("auto", "portable", "compiled")

# Multiply-adds below which starting CUDA takes longer than the whole search on a CPU.
_WORTH_A_GPU = 1e12


@dataclass(frozen=True)
class Backend:
    """Where the parts of a search run.

    Attributes
    ----------
    home : Place
        Where the training array was given.
    work : Place
        Where rows are held and deciding distances computed. Its arrays are mutable and have float64.
    product : Place
        Where the screen's matrix products run.
    """

    home: Place
    work: Place
    product: Place

    def __str__(self) -> str:
        return str(self.work) if self.work == self.product else f"{self.product}, settled on the host"

    @property
    def on_gpu(self) -> bool:
        """Whether the whole search runs on a GPU, in CuPy or PyTorch."""
        return self.work is not HOST and self.work.gpu is not None

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context that puts work on the right device, and on the caller's current stream."""
        if self.on_gpu and (self.home.library, self.work.library) == ("torch", "cupy"):
            return self._on_stream_of_torch() if self.home.gpu == self.work.gpu else self.work.current()
        return self.work.current()

    @contextlib.contextmanager
    def _on_stream_of_torch(self) -> Iterator[None]:
        import cupy
        import torch

        handle = torch.cuda.current_stream(self.home.device).cuda_stream
        with self.work.current():
            if cupy.cuda.get_current_stream().ptr == handle:
                yield
                return
            # Queries may be CuPy arrays, and their answers with them, so each stream waits for the other.
            self.work.synchronise()
            # Older versions of PyTorch do not speak the stream protocol themselves.
            stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
            with cupy.cuda.Stream.from_external(stream) if handle else cupy.cuda.Stream.null:
                yield
                self.work.synchronise()

    def accept(self, array: Array, name: str) -> Place:
        """Return where ``array`` lives, if it may be used with this training data."""
        place = place_of(array)
        if place.xp not in (np, self.home.xp, self.work.xp):
            raise TypeError(
                f"The training data is a {self.home.library} array but {name} is a {place.library} array. "
                f"Convert one of them, or pass {name} as a NumPy array."
            )
        return place


_ON_HOST = Backend(HOST, HOST, HOST)


def choose_backend(rows: Array, engine: str, device: str | None, queries: int) -> Backend:
    """Return the backend for searching ``rows`` with about ``queries`` queries."""
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, but is {engine!r}.")
    home = place_of(rows)
    if device is not None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
            raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or like 'cuda:1', but is {device!r}.")
        if device == "auto":
            large = rows.shape[0] * rows.shape[1] * queries >= _WORTH_A_GPU
            device = "cuda" if large and _in_host_memory(rows) and gpu_count() else None
    if str(device) == "cpu":
        return Backend(home, HOST, HOST)
    if device is None and home is HOST:
        return _ON_HOST
    if (gpu := _gpu_for(home, engine, device)) is not None:
        make_room(gpu, home)
        return Backend(home, gpu, gpu)
    if engine != "portable" and _in_host_memory(rows):
        # NumPy can view these without a copy, which puts the CPU kernels within reach.
        return Backend(home, HOST, HOST)
    if home.has_float64 and is_writeable_array(rows):
        return Backend(home, home, home)
    # JAX lands here even with float64: it would compile afresh for every count of candidates.
    return Backend(home, HOST, home)


def _gpu_for(home: Place, engine: str, device: str | None) -> Place | None:
    """Return where on a GPU the rows must be taken, or None if they are searched as they are."""
    if device is None and home.gpu is None:
        return None
    named = str(device).partition(":")[2]
    number = int(named) if named else home.gpu
    # The kernels are CuPy's, which can view the CUDA arrays of other libraries.
    if home.gpu is None or (engine != "portable" and gpu_count()):
        return _cupy_gpu(number, str(device))
    if number == home.gpu:
        return None
    if home.library != "torch":
        return _cupy_gpu(number, str(device))
    import torch

    _check_number(number, torch.cuda.device_count(), str(device))
    return Place(home.xp, torch.device("cuda", number))


def _in_host_memory(array: Array) -> bool:
    if is_torch_array(array):
        return bool(array.device.type == "cpu")
    if is_jax_array(array):
        return all(device.platform == "cpu" for device in array.devices())
    return isinstance(array, np.ndarray)


def gpu_count() -> int:
    """Return how many GPUs CuPy can use: none if it is missing or has no driver."""
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return 0


def _cupy_gpu(number: int | None, name: str) -> Place:
    count = gpu_count()
    if count == 0:
        raise ValueError(
            f"device={name!r} needs an NVIDIA GPU, its driver and CuPy, but no usable GPU was found. Install "
            "CuPy with `pip install 'cupy-cuda13x[ctk]'` (cupy-cuda12x for CUDA 12), or use device='cpu'."
        )
    import array_api_compat.cupy as xp
    import cupy

    _check_number(number, count, name)
    return Place(xp, cupy.cuda.Device(number))


def _check_number(number: int | None, count: int, name: str) -> None:
    if number is not None and number >= count:
        raise ValueError(f"device={name!r} does not exist: the GPUs here are numbered 0 to {count - 1}.")
