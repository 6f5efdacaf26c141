"""An estimator's training rows, and the index over them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.compat import HOST, Array, Place, move, namespace, place_of, take_rows, to_host
from knn_xp.estimators.matrix import MatrixIndex
from knn_xp.estimators.metric import MetricChoice
from knn_xp.estimators.tree import TreeIndex, suits_a_tree
from knn_xp.inputs import as_queries, is_read_only_map
from knn_xp.scaling import Scaling, learn_scaling
from knn_xp.search.index import Index, Queries


@dataclass(frozen=True)
class Searcher:
    """An index of scaled rows, where it works, and the bytes and threads that a batch of its answers may take."""

    index: Index | MatrixIndex
    work: Place
    batch_bytes: int
    threads: int
    # The training row number of each of the index's rows, if it has only some.
    numbers: Array | None


class TrainingRows:
    """Rows that can be added to. The index is built when next needed, so adding costs only the new rows.

    A pickle holds no index, and so can be loaded on a machine that lacks the device it was searched on.

    Parameters
    ----------
    items : array of shape (rows, columns) or (images, height, width)
        Used in place until `searcher` is first called.
    metric : MetricChoice
    scale : str or Scaling
        The method to learn by, or what it has learnt from ``items``.
    """

    def __init__(self, items: Array, metric: MetricChoice, scale: str | Scaling) -> None:
        self.metric, self.home, self.item_shape = metric, place_of(items), tuple(items.shape[1:])
        self.count = int(items.shape[0])
        self._parts, self._scale = [items], scale
        self._built: tuple[dict[str, Any], Searcher] | None = None
        self._subset: tuple[Searcher, Searcher] | None = None

    def __reduce__(self) -> tuple[type["TrainingRows"], tuple[Any, ...]]:
        return TrainingRows, (self.items(), self.metric, self._scale)

    def items(self) -> Array:
        """Return all the rows, unscaled, and in the library that they came in if it can hold them."""
        parts = self._parts
        items = parts[0]
        if len(parts) > 1:
            items = np.concatenate([to_host(part).reshape(-1, *self.item_shape) for part in parts])
        if not (isinstance(items, np.ndarray) and items.itemsize > 4 and not self.home.has_float64):
            items = move(items, self.home)
        return namespace(items).reshape(items, (self.count, *self.item_shape))

    def scaling(self) -> Scaling:
        if not isinstance(self._scale, Scaling):
            self._scale = learn_scaling(self.items(), self._scale)
        return self._scale

    def checked_copy(self, items: Array) -> np.ndarray:
        """Return rows that are fit for `add`."""
        rows = np.array(to_host(as_queries(items, self.item_shape, "X")[0]))
        self.metric.check_values(rows)
        return rows

    def add(self, rows: np.ndarray) -> None:
        self._parts.append(rows)
        self.count += len(rows)
        self._scale = self._scale.method if isinstance(self._scale, Scaling) else self._scale
        self._built = self._subset = None

    def searcher(self, options: dict[str, Any]) -> Searcher:
        """Return the index for `Index`'s ``options``, which may have changed since the last call."""
        built = self._built
        if built is None or built[0] != options:
            built = self._built = options, self._build(options)
        return built[1]

    def check_queries(self, searcher: Searcher, items: Array | None) -> Queries:
        """Return scaled queries whose answers go back to where ``items`` are, or else the training rows."""
        if items is None:
            return searcher.index.check_queries(None)._replace(place=self.home)
        place = place_of(items)
        if searcher.work is HOST and place.xp is self.home.xp:
            items = to_host(items)
        return searcher.index.check_queries(self.scaling().apply(items))._replace(place=place)

    def among(self, searcher: Searcher, numbers: np.ndarray, options: dict[str, Any]) -> Searcher:
        """Return an index of some of ``searcher``'s rows. It is kept, so ``numbers`` must not change."""
        subset = self._subset
        if subset is None or subset[0] is not searcher:
            rows = searcher.index.rows
            some = self._index(take_rows(rows, move(numbers, place_of(rows))), options, numbers)
            subset = self._subset = searcher, some
        return subset[1]

    def _build(self, options: dict[str, Any]) -> Searcher:
        items, scaling = self.items(), self.scaling()
        searcher = self._index(scaling.apply(items), options)
        if scaling.method == "none":
            self._parts = [searcher.index.rows]
        else:
            self._parts = [items if is_read_only_map(items) else namespace(items).asarray(items, copy=True)]
        return searcher

    def _index(self, rows: Array, options: dict[str, Any], numbers: np.ndarray | None = None) -> Searcher:
        index: Index | MatrixIndex
        if self.metric.is_native:
            index = Index(rows, metric=self.metric.name, p=self.metric.p, expected_queries=0, **options)
            work, resources = index.setting.backend.work, index.setting.resources
        else:
            kind = TreeIndex if suits_a_tree(self.metric, math.prod(self.item_shape)) else MatrixIndex
            index = kind(rows, self.metric, options["n_jobs"], options["memory_limit"], numbers)
            work, resources = HOST, index.resources
        held = None if numbers is None else move(numbers, work)
        return Searcher(index, work, resources.for_batch, resources.threads, held)
