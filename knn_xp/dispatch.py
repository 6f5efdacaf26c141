"""Choose where a search runs, from the training array's library and device."""

import re
from dataclasses import dataclass

import numpy as np
from array_api_compat import is_jax_array, is_torch_array, is_writeable_array

from knn_xp.compat import HOST, Array, Place, place_of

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
    if device is not None and (_in_host_memory(rows) or home.library == "cupy" and str(device) != "cuda"):
        gpu = _gpu(str(device))
        return Backend(home, gpu, gpu)
    if home is HOST:
        return _ON_HOST
    if engine != "portable" and _in_host_memory(rows):
        # NumPy can view these without a copy, which puts the CPU kernels within reach.
        return Backend(home, HOST, HOST)
    if home.has_float64 and is_writeable_array(rows):
        return Backend(home, home, home)
    # JAX lands here even with float64: it would compile afresh for every count of candidates.
    return Backend(home, HOST, home)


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


def _gpu(name: str) -> Place:
    count = gpu_count()
    if count == 0:
        raise ValueError(
            f"device={name!r} needs an NVIDIA GPU, its driver and CuPy, but no usable GPU was found. Install "
            "CuPy with `pip install 'cupy-cuda13x[ctk]'` (cupy-cuda12x for CUDA 12), or use device='cpu'."
        )
    import array_api_compat.cupy as xp
    import cupy

    number = int(name.partition(":")[2] or cupy.cuda.Device().id)
    if number >= count:
        raise ValueError(f"device={name!r} does not exist: the GPUs here are numbered 0 to {count - 1}.")
    return Place(xp, cupy.cuda.Device(number))
