"""Turn arrays of any kind into Dask arrays whose blocks hold whole rows."""

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import is_dask_array

from knn_xp.compat import Array, slices, to_host
from knn_xp.inputs import as_array

# Arrays from the client travel in pieces, which keeps each message under Dask's limit for a task graph.
_PIECE_BYTES = 4 << 20


def connect(client: Any) -> Any:
    """Return ``client``, or the current one."""
    try:
        import distributed
    except ImportError as error:
        raise ImportError("knn_xp.distributed needs Dask: pip install 'dask[array,distributed]'") from error
    if isinstance(client, distributed.Client):
        return client
    if client is not None:
        raise TypeError(f"client must be a dask.distributed.Client, like Client(address), but is {client!r}.")
    try:
        return distributed.get_client()
    except ValueError:
        raise ValueError(
            "No Dask client is open. Connect first with dask.distributed.Client(address), or pass client=."
        ) from None


def unique_name(step: str) -> str:
    return f"knn-{step}-{uuid.uuid4().hex}"


def numbers(values: Any, name: str, client: Any) -> Array:
    """Return ``values`` as an array of real numbers, which stays lazy if it is a Dask array."""
    values = measured(values, client)
    if not is_dask_array(values):
        return as_array(values, name)
    as_array(np.empty(0, values.dtype), name)
    return values


def measured(values: Any, client: Any) -> Any:
    """Give a Dask data frame or filtered Dask array a known shape, by counting its rows on the cluster."""
    if hasattr(values, "to_dask_array"):
        values = values.to_dask_array()
    if not is_dask_array(values) or not math.isnan(sum(values.shape)):
        return values
    with client.as_current():
        return values.copy().compute_chunk_sizes()


def stand_in(array: Array) -> np.ndarray:
    """Return an array of the same shape that takes no memory, for the checks of shape."""
    return np.broadcast_to(np.uint8(0), tuple(array.shape))


def even_sizes(count: int, parts: int) -> tuple[int, ...]:
    """Share ``count`` rows among at most ``parts`` blocks."""
    return tuple(part.stop - part.start for part in slices(count, -(-count // parts))) or (0,)


def spans(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def whole_rows(array: Array, sizes: tuple[int, ...] | None = None) -> Array:
    """Join a Dask array's blocks along every axis but the first, and optionally cut that into ``sizes``."""
    return array.rechunk((sizes or array.chunks[0], *array.shape[1:]))


def block_keys(array: Array) -> list[tuple[Any, ...]]:
    return [(array.name, block, *[0] * (array.ndim - 1)) for block in range(array.numblocks[0])]


def from_tasks(
    step: str, tasks: Sequence[tuple[Any, ...]], chunks: Any, like: Array, *needed: Any, steps: Any = ()
) -> Array:
    """Return the Dask array whose block i is ``tasks[i]``, a function and its arguments.

    In ``chunks`` a number stands for an axis in one piece. The tasks may refer to blocks of the ``needed``
    arrays, and to the further tasks in ``steps``, which pairs keys with tasks.
    """
    import dask.array
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task

    name, chunks = unique_name(step), tuple(axis if isinstance(axis, tuple) else (axis,) for axis in chunks)
    keys = [(name, block, *[0] * (len(chunks) - 1)) for block in range(len(tasks))]
    layer = {key: Task(key, *task) for key, task in [*zip(keys, tasks, strict=True), *steps]}
    return dask.array.Array(HighLevelGraph.from_collections(name, layer, needed), name, chunks, meta=like)


def upload(array: Array, sizes: tuple[int, ...], client: Any) -> Array:
    """Send an array from the client to the workers in turn, as blocks of ``sizes`` rows.

    Scattered data would be lost with its worker, but the scheduler keeps task arguments and can resend them.
    """
    from dask.task_spec import List

    host, workers = to_host(array), itertools.cycle(client.nthreads() or [None])
    piece_rows = _PIECE_BYTES // (host.itemsize * math.prod(host.shape[1:]))
    tasks = []
    for span, worker in zip(spans(sizes), workers, strict=False):
        where = {} if worker is None else {"workers": [worker], "allow_other_workers": True}
        pieces = [
            client.submit(np.asarray, np.array(host[piece]), key=unique_name("piece"), **where)
            for piece in list(slices(span.stop, piece_rows, span.start)) or [span]
        ]
        tasks.append((np.concatenate, List(*pieces)))
    return from_tasks("upload", tasks, (sizes, *host.shape[1:]), np.empty(0, host.dtype))


def look_up(
    function: Callable[..., Array], table: np.ndarray, array: Array, like: Array, client: Any
) -> Array:
    """Apply ``function(table, block)`` to each block of a 1-D Dask array, sending the table only once."""
    from dask.task_spec import TaskRef

    sent = upload(table, (len(table),), client)
    tasks = [(function, TaskRef(block_keys(sent)[0]), TaskRef(key)) for key in block_keys(array)]
    return from_tasks("labels", tasks, array.chunks, like, sent, array)
