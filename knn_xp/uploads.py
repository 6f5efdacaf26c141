"""Copies from the host to a GPU, at the speed of the bus and while the GPU works."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from knn_xp.compat import Array, Place, move, slices
from knn_xp.resources import run

# The bytes in one pinned buffer, and the threads that it takes to fill them as fast as the bus empties them.
_PIECE, _MOST_THREADS = 4 << 20, 8


def fetch(rows: Array, place: Place, threads: int) -> Array:
    """Do what `move` does. Large host rows go to CuPy in pieces, each through a pinned buffer."""
    if not (isinstance(rows, np.ndarray) and rows.nbytes > 2 * _PIECE and place.library == "cupy"):
        return move(rows, place)
    import cupy
    import cupyx

    fetched = cupy.empty(rows.shape, move(rows[:0], place).dtype)
    stream = cupy.cuda.get_current_stream()
    # A per-thread default stream is another one in each thread, which would not wait for this memory's last users.
    stream.synchronize()

    def send(piece: slice) -> None:
        with place.current():
            pinned = cupyx.empty_pinned(rows[piece].shape, fetched.dtype)
            np.copyto(pinned, rows[piece])
            fetched[piece].set(pinned, stream)
            stream.synchronize()

    run(send, slices(len(rows), _PIECE // (fetched.nbytes // len(rows))), min(threads, _MOST_THREADS))
    return fetched


def uploads(rows: np.ndarray, blocks: Sequence[slice], place: Place, threads: int) -> Iterator[Array]:
    """Yield each block of ``rows`` on the GPU, while the next is copied by other threads on another stream."""

    def upload(block: slice) -> Array:
        with place.current(), _on_copy_stream(place):
            copied = fetch(rows[block], place, threads)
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
