"""The public search: ``Index`` and ``kneighbors``."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from knn_xp.compat import HOST, Array, Place, item_size, move, namespace, slices
from knn_xp.copying import copy_rows
from knn_xp.dispatch import choose_backend
from knn_xp.inputs import as_queries, as_rows, check_finite, check_k, is_read_only_map
from knn_xp.metrics import get_metric
from knn_xp.resources import choose_resources, single_threaded_blas
from knn_xp.search import driver
from knn_xp.search.driver import Request
from knn_xp.search.engines import kernels_loaded
from knn_xp.search.plan import NotFinite, Plan, Setting
from knn_xp.search.planner import Planner
from knn_xp.search.prepare import Training, narrowed, require_finite
from knn_xp.search.radius import Within, search_within
from knn_xp.search.select import Neighbours
from knn_xp.search.shortage import place_to_keep, search_on_gpu
from knn_xp.search.small import search_small
from knn_xp.uploads import fetch

# Multiply-adds below which a search is over before BLAS could be limited.
_SMALL_JOB = 1 << 26


class Queries(NamedTuple):
    """Checked queries, and the form in which their answers go back."""

    rows: Array
    place: Place
    lone: bool
    are_training_rows: bool

    def deliver(self, answers: Array) -> Array:
        """Move one row of ``answers`` for each query to where the queries were."""
        return move(answers[0, ...] if self.lone else answers, self.place)


class Index:
    """Training rows, prepared once and searched often.

    >>> index = Index([[0, 0], [3, 4], [6, 8]])
    >>> index.search([[3, 3]], k=2).indices
    array([[1, 0]])

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
        Real numbers or bools. Its library and device decide where searches run.
    metric : str
        "euclidean", "sqeuclidean", "manhattan", "chebyshev", "minkowski", "cosine" or "hamming".
    p : float, optional
        The order of "minkowski".
    engine : {"auto", "portable", "compiled"}
        Array API calls only, kernels wherever they exist, or kernels where they pay.
    device : {"cpu", "cuda", "cuda:N", "auto"}, optional
        Where to search instead.
    memory_limit : int or str, optional
        Working memory, in bytes or like "64MiB". The default is 256 MiB, or half of a GPU's free memory.
    n_jobs : int, optional
        Threads on the CPU. The default is every core, unless ``OMP_NUM_THREADS`` or the like says fewer.
    expected_queries : int, optional
        How many queries to prepare for now; many, by default. With 0, each search prepares as much as the
        queries so far can repay.
    copy : bool
        With False, ``X`` is used in place and must not change. A read-only memory map is never copied.
    """

    def __init__(
        self,
        X: Any,
        *,
        metric: str = "euclidean",
        p: float | None = None,
        engine: str = "auto",
        device: str | None = None,
        memory_limit: int | str | None = None,
        n_jobs: int | None = None,
        expected_queries: int | None = None,
        copy: bool = True,
    ) -> None:
        rows, self._item_shape = as_rows(X, "X")
        if rows.shape[0] == 0:
            raise ValueError("X has 0 rows, but at least one training row is needed.")
        expected = rows.shape[0] if expected_queries is None else expected_queries
        if not (isinstance(expected, int | float | np.number) and 0 <= expected < math.inf):
            raise ValueError(f"expected_queries must be a number, 0 or more, but is {expected!r}.")
        expected = int(expected)
        backend = choose_backend(rows, engine, device, expected or rows.shape[0])
        self._setting = Setting(
            get_metric(metric, p), backend, choose_resources(backend.product, n_jobs, memory_limit)
        )
        self._options: dict[str, Any] = {"metric": metric, "p": p, "engine": engine, "device": device}
        self._options |= {
            "memory_limit": memory_limit,
            "n_jobs": n_jobs,
            "expected_queries": expected_queries,
        }
        borrowed = not copy or is_read_only_map(rows)
        if not borrowed:
            place, borrowed = place_to_keep(rows, backend)
            with backend.current():
                rows = _private_copy(rows, place, self._setting, engine != "portable" and kernels_loaded())
                place.synchronise()
        elif backend.work is HOST:
            rows = move(rows, HOST)
        self._training = Training(rows, self._setting, borrowed=borrowed)
        self._planner = Planner(self._training, engine, math.ceil(expected))
        if expected and not borrowed:
            with self._searching(), self._blas_for(plan := self._planner.plan_for(0, 1), math.ceil(expected)):
                self._training.prepared(slice(0, len(self)), plan, 1)

    def __len__(self) -> int:
        return int(self._training.rows.shape[0])

    def __repr__(self) -> str:
        return f"<Index of {len(self)} rows of shape {self._item_shape}, {self._setting.metric.name}>"

    def __reduce__(self) -> tuple[Callable[..., "Index"], tuple[Array]]:
        rows = move(self._training.rows, self._setting.backend.home)
        shaped = namespace(rows).reshape(rows, (len(self), *self._item_shape))
        return functools.partial(Index, **self._options), (shaped,)

    @property
    def rows(self) -> Array:
        """The training rows as held, which may be in a narrower dtype. They must not be changed."""
        return self._training.rows

    @property
    def setting(self) -> Setting:
        """The metric, backend and resources of every search."""
        return self._setting

    @property
    def plan(self) -> str:
        """How the latest search ran, or the next would, in words."""
        with self._searching():
            return f"{self._setting.backend}, {self._planner.latest or self._planner.plan_for(0, 1)}"

    def search(self, queries: Any = None, k: int = 5) -> Neighbours:
        """Find each query's ``k`` nearest training rows.

        Parameters
        ----------
        queries : array of shape (queries, columns) or (queries, height, width), optional
            Without queries, each training row is searched for, leaving itself out. One row or image on its
            own gives answers of shape (k,).
        k : int

        Returns
        -------
        Neighbours
            ``distances`` and ``indices``, each of shape (queries, k), where the queries were.
        """
        if type(queries) is np.ndarray and type(k) is int:
            lone = queries.ndim == 1
            if found := self._planner.without_plan(queries[None] if lone else queries, k):
                return Neighbours(found[0][0], found[1][0]) if lone else found
        checked = self.check_queries(queries)
        backend, own = self._setting.backend, checked.are_training_rows
        if checked.place != backend.work or (own and backend.on_gpu):
            return Neighbours(*self.map_neighbours(checked, k, lambda found: found))
        request = Request(
            checked.rows, check_k(k, len(self), leaving_one_out=own), first_own=0 if own else None
        )
        return Neighbours(*map(checked.deliver, self._nearest(request)))

    def search_radius(self, queries: Any, radius: float) -> Within:
        """Find all training rows at most ``radius`` from each query, or from each other row if that is None.

        Returns
        -------
        Within
            Query i has ``distances[offsets[i]:offsets[i + 1]]``, nearest first, and likewise ``indices``.
        """
        if isinstance(radius, bool) or not isinstance(radius, numbers.Real) or not float(radius) >= 0:
            raise ValueError(f"radius must be a number, 0 or more, but is {radius!r}.")
        checked = self.check_queries(queries)
        self._planner.expect(checked.rows.shape[0])
        with self._setting.backend.current():
            found = search_within(
                self._nearest, self._training, checked.rows, float(radius), checked.are_training_rows
            )
            return Within(*(move(values, checked.place) for values in found))

    def check_queries(self, queries: Any) -> Queries:
        """Check ``queries`` against the training rows, which stand in for None."""
        backend = self._setting.backend
        if queries is None:
            if self._training.borrowed:
                check_finite(self.rows, "X")
            return Queries(self.rows, backend.home, lone=False, are_training_rows=True)
        rows, lone = as_queries(queries, self._item_shape)
        place = backend.accept(rows, "queries")
        if backend.work is HOST:
            rows = move(rows, HOST)
        check_finite(rows, "queries", self._setting.resources.host_threads)
        return Queries(rows, place, lone, are_training_rows=False)

    def map_neighbours(
        self, queries: Queries, k: int, function: Callable[[Neighbours], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        """Apply ``function`` to the neighbours of a batch of queries at a time, so that memory stays bounded.

        It receives exact neighbours in ``setting.backend.work``, and returns arrays with one row for each
        query. Those are joined, and returned where the queries were.
        """
        with self._setting.backend.current():
            return self._map_batches(queries, k, function)

    def _map_batches(
        self, queries: Queries, k: int, function: Callable[[Neighbours], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        k = check_k(k, len(self), leaving_one_out=queries.are_training_rows)
        work, count = self._setting.backend.work, queries.rows.shape[0]
        self._planner.expect(count)
        size = max(1, self._setting.resources.for_batch // (96 * (k + 1)))
        gathered = HOST if queries.place is HOST else work
        answers: list[Array] = []
        for batch in slices(count, size) if count else [slice(0, 0)]:
            rows = queries.rows[batch, ...] if count else queries.rows
            found = self._nearest(
                Request(rows, k, first_own=batch.start if queries.are_training_rows else None)
            )
            parts = [move(values, gathered) for values in function(found)]
            if count <= size:
                return tuple(map(queries.deliver, parts))
            answers = answers or [
                gathered.xp.empty((count, *part.shape[1:]), dtype=part.dtype, device=gathered.device)
                for part in parts
            ]
            for answer, part in zip(answers, parts, strict=True):
                answer[batch, ...] = part
        return tuple(map(queries.deliver, answers))

    def _nearest(self, request: Request) -> Neighbours:
        count, backend = request.queries.shape[0], self._setting.backend
        plain = request.radius == math.inf and request.first_own is None
        if plain and (found := self._planner.without_plan(request.queries, request.k)):
            return found
        with self._searching():
            if backend.on_gpu:
                found = search_on_gpu(self._training, self._planner, request)
            else:
                plan = self._planner.plan_for(count, request.likely or request.searched, request.queries)
                with self._blas_for(plan, count):
                    found = driver.search(self._training, plan, request)
                if plain:
                    self._planner.note(plan, request.queries, request.k)
            overflowed = count and self._may_overflow(request) and _reaches_infinity(found.distances)
        if overflowed:
            raise ValueError(
                f"Some {self._setting.metric.name} distances exceed the largest float64 (1.8e308). "
                "Scale the data down."
            )
        return found

    def _may_overflow(self, request: Request) -> bool:
        """Only 64-bit values, or the root of a small order, can take a distance past the range of float64."""
        wide = item_size(self.rows) > 4 or item_size(request.queries) > 4
        return request.radius == math.inf and (wide or 0 < self._setting.metric.p < 1)

    def _blas_for(self, plan: Plan, queries: int) -> contextlib.AbstractContextManager[None]:
        large = self._setting.backend.product is HOST and queries * math.prod(self.rows.shape) > _SMALL_JOB
        return (
            single_threaded_blas() if large and plan.screen.engine == "portable" else contextlib.nullcontext()
        )

    @contextlib.contextmanager
    def _searching(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"), self._setting.backend.current():
                yield
        except NotFinite:
            check_finite(self.rows, "X")
            raise


def _reaches_infinity(distances: Array) -> bool:
    xp = namespace(distances)
    # CuPy reduces a whole array far faster than one of its columns.
    return float(xp.max(distances[:, -1] if xp is np else distances)) == math.inf


def _private_copy(given: Array, place: Place, setting: Setting, kernels: bool) -> Array:
    """Return checked rows that later changes to ``given`` cannot reach, as bytes if that loses nothing."""
    rows = fetch(given, place, setting.resources.host_threads)
    xp = namespace(rows)
    if math.prod(rows.shape) > 1 << 16 and (narrow := narrowed(rows, setting.resources)) is not rows:
        return narrow
    if xp is not np:
        check_finite(rows, "X")
        return xp.asarray(rows, copy=True)

    def check(block: np.ndarray) -> None:
        try:
            require_finite(block)
        except NotFinite:
            check_finite(rows, "X")

    return copy_rows(
        rows, rows.dtype.newbyteorder("="), setting.resources.threads, kernels=kernels, inspect=check
    )


def kneighbors(
    X: Any, queries: Any = None, k: int = 5, *, metric: str = "euclidean", **options: Any
) -> Neighbours:
    """Find each query's ``k`` nearest rows of ``X``, exactly.

    >>> distances, indices = kneighbors([[0, 0], [3, 4], [6, 8]], [[0, 0]], k=2)
    >>> distances, indices
    (array([[0., 5.]]), array([[0, 1]]))

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
    queries : array of shape (queries, columns) or (queries, height, width), optional
        Without queries, each row of ``X`` is searched for, leaving itself out.
    k : int
    metric, p, engine, device, memory_limit, n_jobs
        As for `Index`.

    Returns
    -------
    Neighbours
        ``distances`` and ``indices``, each of shape (queries, k), ordered by (distance, row number).
    """
    found = search_small(X, queries, k, metric, options)
    return found or borrow(X, queries, metric=metric, **options).search(queries, k)


def borrow(X: Any, queries: Any, **options: Any) -> Index:
    """Return an index for one search of ``queries``, which uses ``X`` in place."""
    shape: tuple[int, ...] = getattr(X if queries is None else queries, "shape", ())
    return Index(X, copy=False, expected_queries=shape[0] if len(shape) > 1 else 0, **options)
