"""A GPU's free memory, and uploads that overlap its work, for CuPy and PyTorch."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from knn_xp.compat import Array, Place, move


def free_memory(place: Place) -> int:
    """Return the bytes that could be allocated now, counting blocks that the library has cached."""
    if place.library == "torch":
        import torch

        cached = torch.cuda.memory_reserved(place.device) - torch.cuda.memory_allocated(place.device)
        return int(torch.cuda.mem_get_info(place.device)[0] + cached)
    import cupy

    with place.current():
        pool = cupy.get_default_memory_pool()
        free, limit = place.device.mem_info[0] + pool.free_bytes(), pool.get_limit()
        return int(max(0, min(free, limit - pool.used_bytes())) if limit else free)


def out_of_memory(place: Place) -> type[Exception]:
    """Return the exception that a failed allocation raises."""
    if place.library == "torch":
        import torch

        return torch.cuda.OutOfMemoryError
    return MemoryError


def uploads(rows: np.ndarray, blocks: Sequence[slice], place: Place) -> Iterator[Array]:
    """Yield each block of ``rows`` on the GPU, while the next is copied by another thread on another stream.

    CuPy stages each copy in its pool of pinned buffers, and for PyTorch the driver does.
    """

    def upload(block: slice) -> Array:
        with place.current(), _on_copy_stream(place):
            copied = move(rows[block], place)
            place.synchronise()
        return copied

    with ThreadPoolExecutor(1, "knn_xp upload") as copier:
        coming = copier.submit(upload, blocks[0])
        for following in [*blocks[1:], None]:
            arrived = coming.result()
            if following is not None:
                coming = copier.submit(upload, following)
            try:
                yield arrived
            finally:
                # A freed block goes back to the copy stream, which would not wait for its readers.
                place.synchronise()


def _on_copy_stream(place: Place) -> contextlib.AbstractContextManager[Any]:
    stream = _copy_stream(place.library, place.gpu)
    if place.library == "torch":
        import torch

        return torch.cuda.stream(stream)
    return stream


@functools.cache
def _copy_stream(library: str, gpu: int) -> Any:
    """Return a GPU's one stream for uploads. Memory is pooled by stream, so a new one could reuse none."""
    if library == "torch":
        import torch

        return torch.cuda.Stream(gpu)
    import cupy

    return cupy.cuda.Stream(non_blocking=True)
