"""What the workers run: building a shard, searching it, merging the answers and voting.

A neighbour travels as one int64 *tag*, ``row number * classes + label code``. Tags sort as row numbers do, so
the one merge carries the labels along, and no worker needs the labels of another's rows.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from knn_xp.compat import Array, item_size, move, place_of, to_host
from knn_xp.labels import encode_labels
from knn_xp.resources import single_threaded_blas
from knn_xp.search.index import Index
from knn_xp.search.select import Neighbours, merge, renumber, without_self
from knn_xp.vote import Weights, vote_weights, winners


class Shard:
    """The indexed training rows from number ``first`` on. Without ``tags``, a tag is a row number."""

    def __init__(self, rows: Array, first: int, tags: np.ndarray | None, options: dict[str, Any]) -> None:
        self._rows, self._first, self._tags, self._options = rows, first, tags, options
        self._index: Index | None = None
        self._building = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A shard that Dask spills or copies is indexed again by a task, not while the worker unpickles it.
        return Shard, (self._rows, self._first, self._tags, self._options)

    def __sizeof__(self) -> int:
        # Dask's `sizeof` ends up here. It decides when to spill, and to move queries rather than shards.
        # The rows are counted twice to allow for the screen that is prepared from them.
        tags = 0 if self._tags is None else self._tags.nbytes
        return int(2 * self._rows.size * item_size(self._rows) + tags)

    def index(self) -> Index:
        with self._building:
            if self._index is None:
                with single_threaded_blas(), _counting_rows_from(self._first):
                    self._index = Index(self._rows, **self._options)
                self._rows = self._index.rows.reshape(self._rows.shape)
            return self._index

    def rows(self, dtype: np.dtype) -> np.ndarray:
        return to_host(self._rows).astype(dtype, copy=False)

    def nearest(self, queries: Array, first_query: int, k: int) -> Neighbours:
        """Return, on the host, the distances and tags of each query's nearest ``k`` rows, or of all."""
        index = self.index()
        with single_threaded_blas(), _counting_rows_from(first_query):
            found = Neighbours(*map(to_host, index.search(queries, min(k, len(index)))))
        return renumber(found, self._first if self._tags is None else 0, self._tags)


def build_shard(
    rows: Array, first: int, codes: np.ndarray | None, class_count: int, options: dict[str, Any]
) -> Shard:
    tags = None if codes is None else np.arange(first, first + len(rows)) * class_count + codes
    shard = Shard(rows, first, tags, options)
    shard.index()
    return shard


def classes_of(y: Array, first: int = 0) -> np.ndarray:
    """Return the sorted distinct labels of a block that starts at row ``first``."""
    with _counting_rows_from(first):
        return encode_labels(y, len(y)).classes


def codes_of(classes: np.ndarray, y: Array) -> np.ndarray:
    """Number a block's labels by their places among the ``classes`` of all blocks."""
    labels = encode_labels(y, len(y))
    return np.asarray(np.searchsorted(classes, labels.classes)[labels.codes], np.int64)


def merge_parts(k: int, *parts: Neighbours) -> Neighbours:
    return merge(*parts, k=k)


class Request(NamedTuple):
    """How to finish a block of queries. Answers go back in the library of the empty array ``like``."""

    class_count: int
    leave_one_out: bool
    like: Array

    def distances(self, found: Neighbours, first_query: int) -> Array:
        return move(self._kept(found.distances, found, first_query), place_of(self.like))

    def indices(self, found: Neighbours, first_query: int) -> Array:
        return move(self._kept(found.indices // self.class_count, found, first_query), place_of(self.like))

    def winners(self, found: Neighbours, first_query: int, weights: Weights, ties: str) -> Array:
        codes = self._kept(found.indices % self.class_count, found, first_query)
        votes = vote_weights(self._kept(found.distances, found, first_query), weights)
        chosen, _ = winners(codes, votes, self.class_count, ties)
        return move(chosen, place_of(self.like))

    def _kept(self, values: np.ndarray, found: Neighbours, first_query: int) -> np.ndarray:
        """Return ``values``, one for each neighbour, without that of the query itself if it is left out."""
        if not self.leave_one_out:
            return values
        own_rows = np.arange(first_query, first_query + len(values))
        kept, _ = without_self(Neighbours(values, found.indices // self.class_count), own_rows)
        return np.asarray(kept)


@contextlib.contextmanager
def _counting_rows_from(first: int) -> Iterator[None]:
    """Make a complaint about a block's row name that row's number in the whole array."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"(?<=in row )\d+", lambda row: str(first + int(row[0])), str(error))
        error.args = (message,)
        raise
