"""The one search driver: chunks of training rows, blocks of queries, thresholds and the merge."""

import contextlib
import threading
from typing import NamedTuple

import numpy as np

from knn_xp.compat import HOST, Array, item_size, move, place_of, put_rows, slices, take_rows
from knn_xp.gpu import uploads
from knn_xp.resources import run
from knn_xp.search.plan import NotPruning, Plan, Screen, Setting
from knn_xp.search.prepare import Chunk, Training
from knn_xp.search.select import Neighbours, merge, no_neighbours, renumber


class _Job(NamedTuple):
    queries: Array
    best: Neighbours
    radius: float
    setting: Setting


def search(
    training: Training, plan: Plan, queries: Array, k: int, radius: float = float("inf")
) -> Neighbours:
    """Return each query's ``k`` nearest rows. Those farther than ``radius`` may be left out."""
    work, count = training.setting.backend.work, queries.shape[0]
    if work is HOST and count and (found := _in_one_tile(training, plan, queries, k, radius)):
        return found
    best = no_neighbours(work, count, k)
    job = _Job(queries, best, radius, training.setting)
    _search_rows(training, slice(0, training.rows.shape[0]), plan, job, slice(0, count))
    return best


def _in_one_tile(training: Training, plan: Plan, queries: Array, k: int, radius: float) -> Neighbours | None:
    """Answer a job that has nothing to share out or to merge. Those are often over in microseconds."""
    chunk, count = training.whole(plan, k), len(queries)
    if chunk is not None and chunk.screen.tiling(count, k) == (count, 1):
        with contextlib.suppress(NotPruning):
            found = chunk.screen.nearest(queries, k, np.full(count, radius), (0, 1))
            return renumber(found, 0, chunk.numbers)
    return None


def _search_rows(training: Training, rows: slice, plan: Plan, job: _Job, members: Array | slice) -> None:
    """Merge the nearest of ``rows`` into the answers of the queries in ``members``."""
    for span in training.spans(rows, plan):
        chunk = training.prepared(span, plan, job.best.indices.shape[1])
        unfinished = [block for batch in _batches(job, members) for block in _search_chunk(chunk, job, batch)]
        del chunk  # The next chunk needs its memory.
        if unfinished and plan.fallback is not None:
            work = job.setting.backend.work
            left = work.xp.concat([_numbers(job, block) for block in unfinished])
            _search_rows(training, span, plan.fallback, job, left)


def _search_chunk(chunk: Chunk, job: _Job, batch: Array | slice) -> list[Array | slice]:
    """Search one chunk for a batch of queries, and return the blocks on which its screen gave up."""
    k, merging = job.best.indices.shape[1], threading.Lock()
    blocks, parts = _blocks(chunk.screen, job, batch)
    found: list[list[Neighbours]] = [[] for _ in blocks]
    unfinished = dict(enumerate(blocks))
    # A GPU takes its blocks one at a time and in order, so the next can be on its way.
    streamed = job.setting.backend.on_gpu and place_of(job.queries) is HOST and isinstance(batch, slice)
    arriving = uploads(job.queries, blocks, job.setting.backend.work) if streamed and blocks[1:] else None

    def visit(task: tuple[int, int]) -> None:
        number, part = task
        block = blocks[number]
        radii = take_rows(job.best.distances[:, -1], block)
        radii = job.setting.backend.work.xp.where(radii < job.radius, radii, job.radius)
        queries = _queries(job, block) if arriving is None else next(arriving)
        nearest = chunk.screen.nearest(queries, k, radii, (part, parts))
        with merging:
            found[number].append(renumber(nearest, chunk.first, chunk.numbers))
            if len(found[number]) < parts:
                return
        answers, found[number] = found[number], []
        if chunk.first > 0:
            answers.append(Neighbours(*(take_rows(values, block) for values in job.best)))
        for values, update in zip(job.best, merge(*answers, k=k) if answers[1:] else answers[0], strict=True):
            put_rows(values, block, update)
        del unfinished[number]

    with contextlib.suppress(NotPruning):
        tasks = [(number, part) for number in range(len(blocks)) for part in range(parts)]
        run(visit, tasks, job.setting.resources.threads)
    return list(unfinished.values())


def _batches(job: _Job, members: Array | slice) -> list[Array | slice]:
    # Arranging a batch may copy its queries, and takes a few numbers for each.
    query_bytes = job.queries.shape[1] * item_size(job.queries) + 48
    return _split(members, job.setting.resources.for_batch // query_bytes)


def _blocks(screen: Screen, job: _Job, batch: Array | slice) -> tuple[list[Array | slice], int]:
    count = _count(batch)
    size, parts = screen.tiling(count, job.best.indices.shape[1])
    if count > size:
        # A slice is only viewed, so host queries are not sent to a device that has no use for their order.
        queries = take_rows(job.queries, batch) if isinstance(batch, slice) else _queries(job, batch)
        if (order := screen.arrange(queries)) is not None:
            batch = take_rows(_numbers(job, batch), order)
    return _split(batch, size), parts


def _queries(job: _Job, members: Array | slice) -> Array:
    """Fetch some queries to where the work is. The rest stay where the caller has them."""
    if not isinstance(members, slice):
        members = move(members, place_of(job.queries))
    return move(take_rows(job.queries, members), job.setting.backend.work)


def _count(members: Array | slice) -> int:
    return int(members.stop - members.start if isinstance(members, slice) else members.shape[0])


def _split(members: Array | slice, size: int) -> list[Array | slice]:
    if isinstance(members, slice):
        return list(slices(members.stop, size, members.start))
    return [members[part] for part in slices(members.shape[0], size)]


def _numbers(job: _Job, members: Array | slice) -> Array:
    if isinstance(members, slice):
        return members.start + job.setting.backend.work.arange(_count(members))
    return members
