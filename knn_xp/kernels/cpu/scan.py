"""Screen, verify and select for a block of queries, fused so that no score reaches memory."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.bounds import Judge, floor_of, screen_radius
from knn_xp.kernels.cpu.candidates import (
    Pending,
    Scored,
    collect,
    narrow_radius,
    pending_in,
    pending_words,
    prune,
    settle_pending,
)
from knn_xp.kernels.cpu.coded import Allowance, Block, Panels, account, allowed_by, finish, share_of
from knn_xp.kernels.cpu.crew import invite
from knn_xp.kernels.cpu.formats import ABOVE, BELOW
from knn_xp.kernels.cpu.groups import LINE, line_start
from knn_xp.kernels.cpu.jit import CACHED_WORDS, Steady, cut, inline, layer, shared
from knn_xp.kernels.cpu.marking import GROUP, TILE, score_panels
from knn_xp.kernels.cpu.ranking import clear
from knn_xp.kernels.cpu.shares import Shares, next_task, own_memory, seats_to_open
from knn_xp.kernels.cpu.tree import Tree, home_level, home_of, level_of, panels_of
from knn_xp.kernels.cpu.vectors import absolute, largest_size, load, maximum, mirror, store, total
from knn_xp.metrics import LANES


class Scratch(NamedTuple):
    """Working memory for as many queries as are walked together. ``active`` lists them for each tree level."""

    active: np.ndarray
    sizes: np.ndarray
    stack: np.ndarray
    homes: np.ndarray
    corners: np.ndarray
    reaches: np.ndarray
    scores: np.ndarray
    marks: np.ndarray


@shared
def _scratch_sizes(queries: int, depth: int) -> tuple[int, int, int, int]:
    """Return the words for scores, corners, three lists of int64, and the other lists."""
    return GROUP * TILE * LANES, queries * LANES, 6 * (depth + GROUP), (depth + 4) * queries


def scan_words(together: int, k: int, depth: int) -> int:
    """Return the memory that a seat needs to walk so many queries ``together``."""
    return LINE + pending_words(together, k) + sum(_scratch_sizes(together, depth))


@inline
def scan_memory(memory: np.ndarray, queries: int, k: int, depth: int) -> tuple[Pending, Scratch]:
    sizes = _scratch_sizes(queries, depth)
    scores, rest = cut(memory[line_start(memory) :].view(np.float32), sizes[0])
    corners, rest = cut(rest, sizes[1])
    longs, rest = cut(rest, sizes[2])
    pending, rest = cut(rest, pending_words(queries, k))
    levels = longs.view(np.int64).reshape(3, depth + GROUP)
    lists = rest[: sizes[3]].view(np.int32).reshape(depth + 4, queries)
    return pending_in(pending, queries, k), Scratch(
        lists[2:],
        levels[0],
        levels[1],
        lists[0],
        corners.reshape(queries, LANES),
        lists[1].view(np.float32),
        scores.reshape(GROUP, TILE * LANES),
        levels[2],
    )


@Steady
def search_block(
    seat: int,
    board: np.ndarray,
    shares: Shares,
    panels: Panels,
    tree: Tree,
    judge: Judge,
    whole: Block,
    part: tuple[int, int],
    allowance: Allowance,
    together: int,
    memory: np.ndarray,
) -> bool:
    """Fill in the answers. Return False, unfinished, once the ``allowance`` has run out."""
    invited, lasts = invite(board, seats_to_open(seat, shares, memory, allowance.start)), True
    k = whole.distances.shape[1]
    pending, scratch = scan_memory(own_memory(seat, shares, memory), together, k, tree.depth)
    while lasts:
        task = next_task(shares, memory, whole.distances, whole.indices)
        if not len(task.distances):
            break
        block, piece, most = share_of(task, shares, whole, part, memory)
        left = _search_task(panels, tree, judge, block, piece, most, pending, scratch)
        lasts = account(memory, allowance, most, left)
    return finish(seat, board, invited, shares, memory, whole)


@layer
def _search_task(
    panels: Panels,
    tree: Tree,
    judge: Judge,
    block: Block,
    part: tuple[int, int],
    allowance: int,
    pending: Pending,
    scratch: Scratch,
) -> int:
    """Return what is left of the ``allowance``. Unless that is negative, the block has its answers."""
    (queries, k), together, width = block.distances.shape, len(pending.counts), block.points.shape[1]
    start_level = home_level(tree, panels.rows, k)
    for first in range(0, queries, together):
        count = min(together, queries - first)
        for query in range(count):
            clear(block.distances[first + query], block.indices[first + query])
            pending.counts[query], pending.triggers[query] = 0, 2 * k + LANES
            pending.radii[query] = screen_radius(judge, block.radii[first + query])
            scratch.active[0, query], scratch.homes[query] = (
                query,
                home_of(tree, block.points, first + query, start_level),
            )
            if start_level:
                point = load(block.points, np.float32, (first + query) * width, width)
                store(scratch.corners, query * LANES, mirror(point))
        scratch.sizes[0], scratch.stack[0] = count, 1
        housed, waiting = 0, int(start_level > 0)
        while housed < count or waiting:
            at_home = housed < count
            if at_home:
                node, level, size = np.int64(scratch.homes[housed]), start_level, 1
                while housed + size < count and scratch.homes[housed + size] == node:
                    size += 1
                members, housed = scratch.active[0, housed : housed + size], housed + size
            else:
                node, level, waiting = _next_leaf(
                    tree, panels.form.norm, block.point_slack[first:], pending.radii, scratch, waiting
                )
                members = scratch.active[level + 1, : scratch.sizes[level + 1]]
            start, stop = panels_of(tree, node, level)
            span = (
                start + (stop - start) * part[0] // part[1],
                start + (stop - start) * (part[0] + 1) // part[1],
            )
            allowance -= _scan(
                panels,
                span,
                members,
                at_home and waiting > 0,
                judge,
                block,
                first,
                allowance,
                pending,
                scratch,
            )
            if allowance < 0:
                return allowance
        for query in range(count):
            best, best_rows = block.distances[first + query], block.indices[first + query]
            prune(pending, query, k)
            allowance -= settle_pending(pending, query, judge, block.values, first + query, best, best_rows)
    return max(allowance, 0)


@inline
def _next_leaf(
    tree: Tree, norm: int, slack: np.ndarray, radii: np.ndarray, scratch: Scratch, waiting: int
) -> tuple[int, int, int]:
    """Walk on to a leaf whose box some queries reach, and list them. Return it, its level and the nodes waiting.

    The list is empty if the walk ends first.
    """
    while True:
        waiting -= 1
        node = scratch.stack[waiting]
        level, size = level_of(node), np.uint64(0)
        box, reaching = load(tree.boxes, np.float32, node * LANES, LANES), scratch.active[level + 1]
        for listed in scratch.active[level, : scratch.sizes[level]]:
            query = np.uint32(listed)
            gaps = maximum(box - load(scratch.corners, np.float32, query * LANES, LANES), 0)
            reach = radii[query] + slack[query]
            if norm == 2:
                close = total(gaps * gaps) <= reach * reach
            else:
                close = (total(gaps) if norm == 1 else largest_size(absolute(gaps))) <= reach
            reaching[size] = query
            size += np.uint64(close & (node != scratch.homes[query]))
        scratch.sizes[level + 1] = size
        if size and level < tree.depth:
            middle = reaching[size >> np.uint64(1)]
            nearer = 2 * node + (scratch.corners[middle, tree.axes[node]] >= tree.cuts[node])
            scratch.stack[waiting], scratch.stack[waiting + 1] = nearer ^ 1, nearer
            waiting += 2
        elif size or not waiting:
            return node, level, waiting


@layer
def _scan(
    panels: Panels,
    span: tuple[int, int],
    members: np.ndarray,
    before_a_walk: bool,
    judge: Judge,
    block: Block,
    first: int,
    allowance: int,
    pending: Pending,
    scratch: Scratch,
) -> int:
    """Screen a run of panels for some queries. Return how many rows were verified, or too many if it gave up."""
    form, k, verified = panels.form, block.distances.shape[1], 0
    words, terms = block.words[first:], block.terms[first:]
    tile, floor = (
        min(TILE, 1 + CACHED_WORDS // (form.words * LANES)),
        floor_of(judge),
    )
    for start in range(span[0], span[1], tile):
        stop, at = min(start + tile, span[1]), 0
        if verified > allowed_by((start - span[0]) / (span[1] - span[0]), allowance):
            return abs(allowance) + 1
        while at < len(members) and verified <= allowance:
            # A group that would be mostly padding is slower than its members alone.
            size = min(GROUP, len(members) - at) if 3 * (len(members) - at) > GROUP else 1
            group, at = members[at : at + size], at + size
            for member, query in enumerate(group):
                scratch.reaches[query], scratch.marks[member] = pending.radii[query] + terms[query, BELOW], 0
            arrays = (
                panels.words,
                panels.terms,
                words,
                terms,
                scratch.reaches,
                group,
                scratch.scores,
                scratch.marks,
            )
            score_panels((form.comparison, form.words, size, start, stop), arrays)
            for member, query in enumerate(group):
                marks, scored = (
                    scratch.marks[member],
                    Scored(form, floor, terms[query], panels.terms, start, scratch.scores[member]),
                )
                if marks:
                    marks = narrow_radius(pending, query, scored, marks, k)
                # The walk should start from the best radius that home can give.
                last_at_home = before_a_walk and stop == span[1]
                while marks or last_at_home:
                    marks = collect(pending, query, scored, marks, panels.rows)
                    if marks or last_at_home or pending.counts[query] >= pending.triggers[query]:
                        verified += _reduce(judge, block, first, np.int64(query), pending)
                        last_at_home &= marks != 0
    return verified


@layer
def _reduce(judge: Judge, block: Block, first: int, query: int, pending: Pending) -> int:
    """Tighten a query's radius: by upper bounds if it has them and they free enough room, else by verifying."""
    k, verified = block.distances.shape[1], 0
    interval, room = k + 8, pending.lows.shape[1] - LANES
    bounded = block.terms[first + query, ABOVE] < math.inf
    if bounded:
        prune(pending, query, k)
    if not bounded or pending.counts[query] + interval > room:
        best, best_rows = block.distances[first + query], block.indices[first + query]
        verified = settle_pending(pending, query, judge, block.values, first + query, best, best_rows)
    pending.triggers[query] = pending.counts[query] + interval
    return verified
