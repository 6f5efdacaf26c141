"""The one search driver: chunks of training rows, blocks of queries, thresholds and the merge."""

import contextlib
import math
import threading
from typing import NamedTuple, cast

from knn_xp.compat import HOST, Array, Place, item_size, move, place_of, put_rows, slices, take_rows
from knn_xp.resources import run
from knn_xp.search.plan import NotPruning, Plan, Screen, Setting
from knn_xp.search.prepare import Chunk, Training
from knn_xp.search.select import Neighbours, merge, renumber, without_self
from knn_xp.search.zeros import answer_zeros, worth_looking
from knn_xp.uploads import fetch, uploads

# Queries that are too few to be worth arranging.
_FEW = 64
# Host queries go to a GPU at most this many bytes at a time, so that searching overlaps copying.
_STREAMED_BYTES = 128 << 20


class Request(NamedTuple):
    """Queries, and which of their neighbours are wanted. Those farther than ``radius`` may be left out.

    If the queries are the training rows from ``first_own`` on, each leaves itself out. If fewer than ``k`` rows
    are ``likely`` to be within the radius, the plan is made for that many.
    """

    queries: Array
    k: int
    radius: float = math.inf
    first_own: int | None = None
    likely: int = 0

    @property
    def searched(self) -> int:
        """How many neighbours a screen must find."""
        return self.k + (self.first_own is not None)


class _Job(NamedTuple):
    request: Request
    best: Neighbours
    setting: Setting


def search(training: Training, plan: Plan, request: Request) -> Neighbours:
    """Return each query's ``k`` nearest rows."""
    work, count, k = training.setting.backend.work, request.queries.shape[0], request.searched
    # A job that has nothing to share out or to merge is often over in microseconds.
    simple = 0 < count <= _most_at_once(request, training.setting) and (count <= _FEW or plan.guide is None)
    may_be_zeros = work is HOST and worth_looking(training.setting.metric, training.rows.shape, count)
    while simple and not may_be_zeros and (chunk := training.whole(plan, k)):
        if chunk.screen.tiling(count, k, request.queries) != (count, 1):
            break
        try:
            queries = fetch(request.queries, work, training.setting.resources.host_threads)
            radii = work.xp.full(count, request.radius, dtype=work.xp.float64, device=work.device)
            found = chunk.screen.nearest(queries, k, radii, (0, 1), training.setting.resources.threads)
            return _numbered(found, chunk, request, slice(0, count))
        except NotPruning:
            plan, chunk = cast(Plan, plan.fallback), None
    chunk = None  # Whatever is prepared next needs its memory.
    kinds = work.xp.float64, work.xp.int64
    best = Neighbours(*(work.xp.empty((count, request.k), dtype=kind, device=work.device) for kind in kinds))
    shape, memory = training.rows.shape, training.setting.resources.for_batch
    asked = (
        answer_zeros(shape, request.queries, request.first_own, best, memory)
        if may_be_zeros
        else [slice(0, count)]
    )
    for members in asked:
        _search_rows(training, slice(0, shape[0]), plan, _Job(request, best, training.setting), members)
    return best


def needs_only_the_screen(training: Training, plan: Plan, request: Request) -> bool:
    """Tell whether `search` returns just what one call of a kept screen does, for a few plain host queries."""
    count, chunk = request.queries.shape[0], training.kept(plan)
    if chunk is None or chunk.numbers is not None or not 0 < count <= _FEW:
        return False
    return chunk.screen.tiling(count, request.k, request.queries) == (count, 1)


def _search_rows(training: Training, rows: slice, plan: Plan, job: _Job, members: Array | slice) -> None:
    """Merge the nearest of ``rows`` into the answers of the queries in ``members``."""
    for span in training.spans(rows, plan):
        chunk = training.prepared(span, plan, job.request.searched)
        unfinished = [block for batch in _batches(job, members) for block in _search_chunk(chunk, job, batch)]
        del chunk  # The next chunk needs its memory.
        if unfinished and plan.fallback is not None:
            work = job.setting.backend.work
            left = work.xp.concat([_numbers(work, block) for block in unfinished])
            _search_rows(training, span, plan.fallback, job, left)


def _search_chunk(chunk: Chunk, job: _Job, batch: Array | slice) -> list[Array | slice]:
    """Search one chunk for a batch of queries, and return the blocks on which its screen gave up."""
    k, merging = job.request.searched, threading.Lock()
    blocks, parts = _blocks(chunk.screen, job, batch)
    found: list[dict[int, Neighbours]] = [{} for _ in blocks]
    unfinished = dict(enumerate(blocks))
    # Several tasks have a thread each, and a lone one may use them all.
    spare = job.setting.resources.threads if len(blocks) * parts == 1 else 1
    # A GPU takes its blocks one at a time and in order, so the next can be on its way.
    streamed = _is_streamed(job.request, job.setting) and isinstance(batch, slice) and len(blocks) > 1
    work, threads = job.setting.backend.work, job.setting.resources.host_threads
    arriving = uploads(job.request.queries, blocks, work, threads) if streamed else None

    def visit(task: tuple[int, int]) -> None:
        number, part = task
        block = blocks[number]
        queries = _queries(job, block) if arriving is None else next(arriving)
        nearest = chunk.screen.nearest(queries, k, _radii(job, block, chunk), (part, parts), spare)
        nearest = _numbered(nearest, chunk, job.request, block)
        with merging:
            found[number][part] = nearest
            if len(found[number]) < parts:
                return
        answers = [Neighbours(*(take_rows(values, block) for values in job.best))] if chunk.first else []
        answers += [found[number].pop(place) for place in range(parts)]
        best = merge(*answers, k=job.request.k, in_row_order=True) if answers[1:] else answers[0]
        for values, update in zip(job.best, best, strict=True):
            put_rows(values, block, update)
        del unfinished[number]

    with contextlib.suppress(NotPruning):
        tasks = [(number, part) for number in range(len(blocks)) for part in range(parts)]
        run(visit, tasks, job.setting.resources.threads)
    return list(unfinished.values())


def _numbered(found: Neighbours, chunk: Chunk, request: Request, block: Array | slice) -> Neighbours:
    """Turn a screen's answers into row numbers, without the queries' own."""
    found = renumber(found, chunk.first, chunk.numbers)
    if request.first_own is None:
        return found
    return without_self(found, request.first_own + _numbers(place_of(found.indices), block))


def _radii(job: _Job, block: Array | slice, chunk: Chunk) -> Array:
    """Return how far some queries need to look. Before the first chunk they have no answers yet."""
    xp, device = job.setting.backend.work
    if not chunk.first:
        return xp.full(_count(block), job.request.radius, dtype=xp.float64, device=device)
    radii = take_rows(job.best.distances[:, -1], block)
    return xp.where(radii < job.request.radius, radii, job.request.radius)


def _batches(job: _Job, members: Array | slice) -> list[Array | slice]:
    # Arranging a batch may copy its queries, and takes a few numbers for each.
    return _split(members, job.setting.resources.for_batch // (_query_bytes(job.request) + 48))


def _query_bytes(request: Request) -> int:
    return int(request.queries.shape[1] * item_size(request.queries))


def _blocks(screen: Screen, job: _Job, batch: Array | slice) -> tuple[list[Array | slice], int]:
    count = _count(batch)
    size, parts = screen.tiling(count, job.request.searched, job.request.queries)
    if count > min(size, _FEW):
        # A slice is only viewed, so host queries are not sent to a device that has no use for their order.
        queries = take_rows(job.request.queries, batch) if isinstance(batch, slice) else _queries(job, batch)
        if (order := screen.arrange(queries)) is not None:
            batch = take_rows(_numbers(job.setting.backend.work, batch), order)
    if not isinstance(batch, slice):
        size = min(size, job.setting.resources.for_tile // (2 * _query_bytes(job.request)))
    return _split(batch, min(size, _most_at_once(job.request, job.setting))), parts


def _is_streamed(request: Request, setting: Setting) -> bool:
    return setting.backend.on_gpu and place_of(request.queries) is HOST


def _most_at_once(request: Request, setting: Setting) -> int:
    count, width = request.queries.shape
    streamed = _is_streamed(request, setting)
    return int(max(1, _STREAMED_BYTES // (width * request.queries.itemsize)) if streamed else count)


def _queries(job: _Job, members: Array | slice) -> Array:
    """Fetch some queries to where the work is. The rest stay where the caller has them."""
    if not isinstance(members, slice):
        members = move(members, place_of(job.request.queries))
    backend, resources = job.setting.backend, job.setting.resources
    return fetch(take_rows(job.request.queries, members), backend.work, resources.host_threads)


def _count(members: Array | slice) -> int:
    return int(members.stop - members.start if isinstance(members, slice) else members.shape[0])


def _split(members: Array | slice, size: int) -> list[Array | slice]:
    if isinstance(members, slice):
        return list(slices(members.stop, size, members.start))
    return [members[part] for part in slices(members.shape[0], size)]


def _numbers(place: Place, members: Array | slice) -> Array:
    if isinstance(members, slice):
        return members.start + place.arange(_count(members))
    return members
