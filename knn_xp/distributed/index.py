"""The client's side: build the shards, and lay out the tasks that search them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_dask_array

from knn_xp.compat import Array, Place, move, place_of, slices
from knn_xp.distributed import blocks, tasks
from knn_xp.inputs import as_queries, as_rows, check_k
from knn_xp.labels import decode_labels, encode_labels
from knn_xp.search.select import Neighbours
from knn_xp.vote import Weights, check_rules

# Answers merged by one task. More would hold more of them on one worker; fewer would need more tasks.
_MERGED_AT_ONCE = 16
# Values in a block of queries and its answers, where the client chooses the blocks.
_BLOCK_VALUES = 1 << 23


class _Queries(NamedTuple):
    """Queries on the cluster. Their answers go to ``place``, or stay lazy if that is None."""

    rows: Array
    place: Place | None
    lone: bool = False


class ShardedIndex:
    """Training rows spread over a Dask cluster, prepared once and searched often.

    The shards stay on the workers for as long as this object, or a lazy result of it, exists.

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
        Each row block of a Dask array becomes a shard. Any other array is shared evenly among the workers.
    y : sequence or Dask array of length rows, optional
        Labels, for `classify`.
    client : dask.distributed.Client, optional
        The current client by default.
    metric, p, engine, device, memory_limit, n_jobs, expected_queries
        As for `knn_xp.Index`, and for each task. A task has one thread by default, since a worker runs as
        many tasks at once as it has threads.
    """

    def __init__(self, X: Any, y: Any = None, *, client: Any = None, **options: Any) -> None:
        self._client = client = blocks.connect(client)
        X = blocks.numbers(X, "X", client)
        self._item_shape = as_rows(blocks.stand_in(X), "X")[1]
        if X.shape[0] == 0:
            raise ValueError("X has 0 rows, but at least one training row is needed.")
        self._home = None if is_dask_array(X) else place_of(X)
        if self._home is None:
            sizes = tuple(size for size in X.chunks[0] if size)
        else:
            sizes = blocks.even_sizes(X.shape[0], max(1, len(client.nthreads())))
        self._classes: np.ndarray | None
        self._classes, codes = (None, None) if y is None else _number_labels(y, sizes, client)
        self._class_count = 1 if self._classes is None else len(self._classes)
        self._rows = blocks.whole_rows(X, sizes) if self._home is None else blocks.upload(X, sizes, client)
        self._shards = self._build(
            codes, options if options.get("n_jobs") is not None else options | {"n_jobs": 1}
        )
        if self._home is not None:
            # The shards can give their rows back, so the workers need not keep the uploaded copy.
            like = np.empty(0, self._rows.dtype)
            given_back = [(tasks.Shard.rows, shard, like.dtype) for shard in self._shards]
            self._rows = blocks.from_tasks("rows", given_back, self._rows.chunks, like)

    def __len__(self) -> int:
        return int(self._rows.shape[0])

    def __repr__(self) -> str:
        return f"<ShardedIndex of {len(self)} rows of shape {self._item_shape} in {len(self._shards)} shards>"

    def search(self, queries: Any = None, k: int = 5) -> Neighbours:
        """Find each query's ``k`` nearest training rows, as `knn_xp.Index.search` would.

        Returns
        -------
        Neighbours
            ``distances`` and ``indices``, each of shape (queries, k). They are lazy Dask arrays if the
            queries are a Dask array, and otherwise lie where the queries were.
        """
        k = check_k(k, len(self), leaving_one_out=queries is None)
        placed = self._place(queries, k)
        found, request = self._nearest(placed.rows, k, leave_one_out=queries is None)
        distances = _finish(found, request.distances, (k,), np.float64, request.like)
        indices = _finish(found, request.indices, (k,), np.int64, request.like)
        return Neighbours(*self._deliver(placed, distances, indices))

    def classify(
        self, queries: Any = None, k: int = 5, *, weights: Weights = "uniform", ties: str = "lowest"
    ) -> Any:
        """Label each query by a vote of its ``k`` nearest training rows, as `knn_xp.classify` would.

        Returns
        -------
        array of shape (queries,)
            A lazy Dask array if the queries are one. A callable ``weights`` receives NumPy arrays.
        """
        if self._classes is None:
            raise ValueError("This index has no labels. Build it with ShardedIndex(X, y).")
        check_rules(weights, ties)
        k = check_k(k, len(self), leaving_one_out=queries is None)
        placed = self._place(queries, k)
        found, request = self._nearest(placed.rows, k, leave_one_out=queries is None)
        vote = functools.partial(request.winners, weights=weights, ties=ties)
        codes = _finish(found, vote, (), np.int64, request.like)
        if placed.place is not None:
            return decode_labels(self._classes, *self._deliver(placed, codes))
        like = decode_labels(self._classes, codes._meta)
        labels = blocks.look_up(decode_labels, self._classes, codes, like, self._client)
        return labels[0] if placed.lone else labels

    def _build(self, codes: Array | None, options: dict[str, Any]) -> list[Any]:
        from dask import delayed

        row_blocks = self._rows.to_delayed().ravel()
        code_blocks = [None] * len(row_blocks) if codes is None else codes.to_delayed()
        build = delayed(tasks.build_shard, name=blocks.unique_name("shard"))
        shards = self._client.compute(
            [
                build(rows, span.start, labels, self._class_count, options)
                for rows, span, labels in zip(
                    row_blocks, blocks.spans(self._rows.chunks[0]), code_blocks, strict=True
                )
            ]
        )
        # Waiting in order reports the first bad row, and fetches no shard.
        for shard in shards:
            if (error := shard.exception()) is not None:
                raise error
        return list(shards)

    def _place(self, queries: Any, k: int) -> _Queries:
        """Check the shape of ``queries`` and put them on the cluster. The workers check their values."""
        if queries is None:
            if self._home is None:
                return _Queries(self._rows, None)
            return _Queries(blocks.whole_rows(self._rows, self._block_sizes(len(self), k)), self._home)
        queries = blocks.numbers(queries, "queries", self._client)
        _, lone = as_queries(blocks.stand_in(queries), self._item_shape)
        rows = queries[None, ...] if lone else queries
        if is_dask_array(rows):
            return _Queries(blocks.whole_rows(rows), None, lone)
        sizes = self._block_sizes(rows.shape[0], k)
        return _Queries(blocks.upload(rows, sizes, self._client), place_of(rows), lone)

    def _block_sizes(self, count: int, k: int) -> tuple[int, ...]:
        """Cut queries into few blocks, which search fastest, but enough to give every thread a task."""
        for_threads = -(-sum(self._client.nthreads().values()) // len(self._shards))
        for_memory = -(-count * (math.prod(self._item_shape) + 2 * k) // _BLOCK_VALUES)
        return blocks.even_sizes(count, max(1, for_threads, for_memory))

    def _nearest(self, queries: Array, k: int, *, leave_one_out: bool) -> tuple[Array, tasks.Request]:
        """Return a lazy array whose blocks are the merged `Neighbours` of the blocks of ``queries``."""
        from dask.task_spec import TaskRef

        k += leave_one_out
        searching, merging = blocks.unique_name("search"), blocks.unique_name("merge")
        steps: list[tuple[Any, tuple[Any, ...]]] = []

        def add(name: str, *task: Any) -> Any:
            steps.append(((name, len(steps)), task))
            return TaskRef(steps[-1][0])

        merges = []
        for key, span in zip(blocks.block_keys(queries), blocks.spans(queries.chunks[0]), strict=True):
            parts = [
                add(searching, tasks.Shard.nearest, shard, TaskRef(key), span.start, k)
                for shard in self._shards
            ]
            while len(parts) > _MERGED_AT_ONCE:
                groups = slices(len(parts), _MERGED_AT_ONCE)
                parts = [add(merging, tasks.merge_parts, k, *parts[group]) for group in groups]
            merges.append((tasks.merge_parts, k, *parts))
        found = blocks.from_tasks(
            "nearest", merges, queries.chunks[:1], np.empty(0, object), queries, steps=steps
        )
        return found, tasks.Request(self._class_count, leave_one_out, queries._meta)

    def _deliver(self, queries: _Queries, *answers: Array) -> list[Array]:
        if queries.place is not None:
            computed = self._client.compute(list(answers), sync=True)
            answers = tuple(move(values, queries.place) for values in computed)
        return [values[0, ...] if queries.lone else values for values in answers]


def _finish(
    found: Array, function: Callable[..., Array], item_shape: tuple[int, ...], dtype: Any, like: Array
) -> Array:
    """Apply ``function`` to each block of merged neighbours and the number of its first query."""
    from dask.task_spec import TaskRef

    starts = (span.start for span in blocks.spans(found.chunks[0]))
    calls = [
        (function, TaskRef(key), start) for key, start in zip(blocks.block_keys(found), starts, strict=True)
    ]
    return blocks.from_tasks("answers", calls, (found.chunks[0], *item_shape), like.astype(dtype), found)


def _number_labels(y: Any, sizes: tuple[int, ...], client: Any) -> tuple[np.ndarray, Array]:
    """Return the sorted distinct labels, and a Dask array of each row's place among them."""
    from dask import delayed

    y, rows = blocks.measured(y, client), sum(sizes)
    if not is_dask_array(y):
        labels = encode_labels(y, rows)
        return labels.classes, blocks.upload(labels.codes, sizes, client)
    if y.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"y must have one label for each of the {rows} rows, but has shape {y.shape}.")
    y = blocks.whole_rows(y if y.ndim == 1 else y[:, 0], sizes)
    seen = [
        delayed(tasks.classes_of)(block, span.start)
        for block, span in zip(y.to_delayed(), blocks.spans(sizes), strict=True)
    ]
    classes = tasks.classes_of(np.concatenate(client.compute(seen, sync=True)))
    return classes, blocks.look_up(tasks.codes_of, classes, y, np.empty(0, np.int64), client)


def kneighbors(X: Any, queries: Any = None, k: int = 5, **options: Any) -> Neighbours:
    """Find each query's ``k`` nearest rows of ``X`` on a Dask cluster, as `knn_xp.kneighbors` would.

    Parameters
    ----------
    X : array or Dask array of shape (rows, columns) or (images, height, width)
    queries : array or Dask array of shape (queries, columns) or (queries, height, width), optional
        Without queries, each row of ``X`` is searched for, leaving itself out.
    k : int
    client, metric, p, engine, device, memory_limit, n_jobs
        As for `ShardedIndex`.

    Returns
    -------
    Neighbours
        ``distances`` and ``indices``, each of shape (queries, k), lazy if the queries are a Dask array.
    """
    return _for_one_search(X, None, queries, options).search(queries, k)


def classify(
    X: Any,
    y: Any,
    queries: Any = None,
    k: int = 5,
    *,
    weights: Weights = "uniform",
    ties: str = "lowest",
    **options: Any,
) -> Any:
    """Label each query by a vote of its ``k`` nearest rows on a Dask cluster, as `knn_xp.classify` would.

    Parameters
    ----------
    X, queries, k, client, metric, p, engine, device, memory_limit, n_jobs
        As for `kneighbors`.
    y : sequence or Dask array of length rows
    weights, ties
        As for `knn_xp.classify`.

    Returns
    -------
    array of shape (queries,)
        Lazy if the queries are a Dask array.
    """
    check_rules(weights, ties)
    return _for_one_search(X, y, queries, options).classify(queries, k, weights=weights, ties=ties)


def _for_one_search(X: Any, y: Any, queries: Any, options: dict[str, Any]) -> ShardedIndex:
    shape: tuple[Any, ...] = getattr(X if queries is None else queries, "shape", ())
    known = len(shape) > 1 and isinstance(shape[0], int)
    return ShardedIndex(X, y, **{"expected_queries": shape[0] if known else 0, **options})
