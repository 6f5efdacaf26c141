"""Search rows as they are, for jobs that would not repay preparing them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import float64, int32, int64

from knn_xp.kernels.cpu.costs import direct_work, quickest_way
from knn_xp.kernels.cpu.crew import LONGEST_SHARE, board_with, dismiss, invite
from knn_xp.kernels.cpu.distance import Measure, measure_of
from knn_xp.kernels.cpu.jit import BYTES, entry_of, kernel
from knn_xp.kernels.cpu.matrix import Matrix, as_asked, as_held, asked_bytes, copied_bytes, rows_from
from knn_xp.kernels.cpu.shares import (
    Shares,
    merge_parts,
    next_task,
    own_memory,
    report,
    seats_to_open,
    shares_of,
)
from knn_xp.kernels.cpu.singly import TOGETHER, nearest_singly, singly_figures
from knn_xp.kernels.cpu.staging import abreast_figures, nearest_abreast
from knn_xp.metrics import Metric
from knn_xp.search.plan import Plan, Setting, block_bytes, share_work
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours

_NO_RADII = np.empty(0)
_UINT8, _INT32, _INT64 = map(np.dtype, (np.uint8, np.int32, np.int64))


class DirectKernel:
    """Every pair is compared, in a way that needs nothing to be known of the rows."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        # Other metrics come upon a bad row as they search, which saves a pass over the rows. So does coding them.
        if setting.metric.name == "hamming" and plan.code is None:
            require_finite(rows)
        self._rows = as_held(rows, setting.resources.threads)
        self._metric, self._resources = setting.metric, setting.resources

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        return copied_bytes(rows)

    def tiling(self, queries: int, k: int, like: np.ndarray) -> tuple[int, int]:
        (rows, width), resources = self._rows.shape, self._resources
        work = direct_work(self._metric, rows, width, self._rows.itemsize, queries, k)
        memory = block_bytes(
            asked_bytes(like, self._rows.itemsize) + 48 * k, 8192 + 32 * k, min(queries, TOGETHER), resources
        )
        # Threads that share one call each have a tile.
        fits = queries * memory < resources.for_tile * resources.threads
        if fits and queries * work < LONGEST_SHARE * resources.threads:
            return queries, 1
        return share_work(queries, k, work, memory, resources)

    def arrange(self, queries: np.ndarray) -> None:
        return None

    def nearest(
        self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        rows = len(self._rows)
        return self.among(
            queries, k, radii, (rows * part[0] // part[1], rows * (part[0] + 1) // part[1]), threads
        )

    def among(
        self, queries: np.ndarray, k: int, radii: np.ndarray, span: tuple[int, int], threads: int
    ) -> Neighbours:
        """Do `nearest` for the rows from ``span[0]`` up to ``span[1]``."""
        asked = as_asked(queries, self._rows.itemsize, self._resources, threads)
        job = self._metric, len(asked), asked.shape[1], self._rows.itemsize, asked.itemsize
        route = route_for(job, *span, k, threads, self._resources.for_tile)
        best, finite = follow(route, asked, self._rows, np.ascontiguousarray(radii, np.float64))
        if not finite:
            require_finite(self._rows)
        return best


class Route(NamedTuple):
    """How a job is done: its ``figures`` for the kernel, the shape of its answers, its memory, helpers and work."""

    figures: np.ndarray
    shape: tuple[int, int]
    words: int
    helpers: int
    work: float


@functools.lru_cache(256)
def route_for(
    job: tuple[Metric, int, int, int, int], first: int, last: int, k: int, threads: int, memory: int
) -> Route:
    """Plan a search of the rows from ``first`` to ``last``, with ``memory`` bytes for each thread.

    ``job`` is the metric, the number of queries, the width, and the item sizes of the rows and of the queries.
    """
    metric, count, width, row_size, query_size = job
    item_size = max(query_size, row_size)
    way = quickest_way(metric, last - first, width, item_size, count, k, threads, memory)
    rows = -(-(last - first) // way.parts)
    if way.abreast:
        figures, words = abreast_figures(metric, way.block, rows, width, item_size == 1, k, memory)
    else:
        figures, words = singly_figures(way.block, rows, k, memory)
    # A seat also holds its block's radii.
    shares, words = shares_of(count, k, way.block, way.parts, threads, words + 2 * way.block)
    outline = *measure_of(metric), width, query_size, row_size, first, last, way.abreast, *shares
    work = count * direct_work(metric, last - first, width, item_size, count, k)
    return Route(np.array(outline + figures, np.float64), (count, k), words, shares.seats - 1, work)


def follow(
    route: Route, queries: np.ndarray, rows: np.ndarray, radii: np.ndarray = _NO_RADII
) -> tuple[Neighbours, bool]:
    """Return the nearest, given two contiguous matrices, and whether every value was plainly finite."""
    figures, shape, words, helpers, work = route
    distances, indices, memory = np.empty(shape), np.empty(shape, _INT64), np.empty(words, _INT32)
    queries, rows = np.frombuffer(queries, _UINT8), np.frombuffer(rows, _UINT8)
    finite = _entry()(0, board_with(helpers, work), figures, queries, rows, radii, distances, indices, memory)
    return Neighbours(distances, indices), finite


@functools.cache
def _entry() -> Callable[..., bool]:
    answers = float64[:, ::1], int64[:, ::1]
    return entry_of(
        _search, int64, int64[::1], float64[::1], BYTES, BYTES, float64[::1], *answers, int32[::1]
    )


@kernel
def _search(
    seat: int,
    board: np.ndarray,
    figures: np.ndarray,
    query_data: np.ndarray,
    row_data: np.ndarray,
    radii: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    memory: np.ndarray,
) -> bool:
    """Fill in the answers, and tell whether every value was plainly finite."""
    measure = Measure(int(figures[0]), int(figures[1]), int(figures[2]))
    asked = Matrix(query_data, int(figures[4]), int(figures[3]))
    rows, first, last = Matrix(row_data, int(figures[5]), asked.width), int(figures[6]), int(figures[7])
    shares = Shares(int(figures[9]), int(figures[10]), int(figures[11]), int(figures[12]))
    invited = invite(board, seats_to_open(seat, shares, memory, np.int64(0)))
    own = own_memory(seat, shares, memory)
    while True:
        start, part, near, near_rows = next_task(shares, memory, distances, indices)
        if not len(near):
            break
        queries, reach = rows_from(asked, start), own[: 2 * len(near)].view(np.float64)
        for query in range(len(near)):
            reach[query] = radii[start + query] if len(radii) else math.inf
        low = first + (last - first) * part // shares.parts
        high, rest = first + (last - first) * (part + 1) // shares.parts, own[2 * shares.block :]
        if figures[8] > 0:
            finite = nearest_abreast(
                figures[13:], measure, queries, rows, low, high, reach, near, near_rows, rest
            )
        else:
            finite = nearest_singly(
                figures[13:], measure, queries, rows, low, high, reach, near, near_rows, rest
            )
        report(memory, not finite)
    dismiss(board, invited)
    if not seat:
        merge_parts(shares, memory, distances, indices)
    return report(memory, np.bool_(False))
