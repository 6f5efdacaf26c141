"""Screen, verify and select for a block of queries, fused so that no score reaches memory."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.candidates import Judge, Pending, collect, prune, screen_radius, settle
from knn_xp.kernels.cpu.compare import GROUP, first_hit
from knn_xp.kernels.cpu.distance import Matrix, accumulate, combine
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, Format
from knn_xp.kernels.cpu.heap import sort_heap
from knn_xp.kernels.cpu.jit import helper, inline, kernel
from knn_xp.kernels.cpu.tree import Tree, home_of, level_of, panels_of
from knn_xp.kernels.cpu.vectors import load, lowest_bit, maximum, mirror, splat, store
from knn_xp.metrics import LANES

# Panels are scanned in runs that stay in the second-level cache while every query passes over them.
_CACHED_WORDS = 1 << 15


class Panels(NamedTuple):
    """The training codes: ``words`` of shape (panels, words, 32) and ``terms`` of shape (panels, 4, 32)."""

    form: Format
    rows: int
    words: np.ndarray
    terms: np.ndarray


class Block(NamedTuple):
    """Queries with their codes, their points in the tree's coordinates, and a heap of answers for each."""

    values: Matrix
    words: np.ndarray
    terms: np.ndarray
    points: np.ndarray
    point_slack: np.ndarray
    distances: np.ndarray
    indices: np.ndarray


class Scratch(NamedTuple):
    """Working memory for as many queries as are walked together. ``active`` lists them for each tree level."""

    active: np.ndarray
    sizes: np.ndarray
    stack: np.ndarray
    homes: np.ndarray
    corners: np.ndarray
    reaches: np.ndarray
    scores: np.ndarray
    masks: np.ndarray


def empty_scratch(queries: int, depth: int) -> Scratch:
    lists, levels = np.empty((depth + 3, queries), np.int32), np.empty((2, depth + 2), np.int64)
    points, floats = np.empty((queries + GROUP, LANES), np.float32), np.empty(queries, np.float32)
    return Scratch(
        lists[1:],
        levels[0],
        levels[1],
        lists[0],
        points[GROUP:],
        floats,
        points[:GROUP],
        np.empty(GROUP, np.uint32),
    )


@kernel
def search_block(
    panels: Panels,
    tree: Tree,
    judge: Judge,
    block: Block,
    radii: np.ndarray,
    part: tuple[int, int],
    allowance: float,
    pending: Pending,
    scratch: Scratch,
) -> bool:
    """Fill in the block's answers. Return False, unfinished, once more than ``allowance`` rows were verified."""
    (queries, k), together = block.distances.shape, len(pending.counts)
    for first in range(0, queries, together):
        count = min(together, queries - first)
        for query in range(count):
            pending.counts[query], pending.triggers[query] = 0, 2 * k + LANES
            pending.radii[query] = screen_radius(judge, radii[first + query])
            scratch.active[0, query] = query
        scratch.sizes[0] = count
        allowance -= _walk(panels, tree, judge, block, first, part, allowance, pending, scratch)
        if allowance < 0:
            return False
        for query in range(count):
            best, best_rows = block.distances[first + query], block.indices[first + query]
            if pending.counts[query] > k + 2:
                prune(pending, query, k)
            allowance -= settle(pending, query, judge, block.values, first + query, best, best_rows)
            sort_heap(best, best_rows)
    return True


@inline
def _walk(
    panels: Panels,
    tree: Tree,
    judge: Judge,
    block: Block,
    first: int,
    part: tuple[int, int],
    allowance: float,
    pending: Pending,
    scratch: Scratch,
) -> int:
    """Scan each leaf for the queries whose radius reaches its box. Return how many rows were verified."""
    count, k, verified = scratch.sizes[0], block.distances.shape[1], 0
    if tree.depth == 0:
        span = tree.panels * part[0] // part[1], tree.panels * (part[0] + 1) // part[1]
        return _scan(
            panels, span, scratch.active[0, :count], judge, block, first, allowance, pending, scratch
        )  # type: ignore[no-any-return]

    # Each query starts at home, in the smallest node around it that holds enough rows to give it a radius.
    home_level, width = tree.depth, block.points.shape[1]
    while home_level > 0 and (panels.rows >> home_level) < 2 * k:
        home_level -= 1
    for query in range(count):
        scratch.homes[query] = home_of(tree, block.points, first + query, home_level)
        store(
            scratch.corners,
            query * LANES,
            mirror(load(block.points, np.float32, (first + query) * width, width)),
        )
    start = 0
    for query in range(count):
        if query + 1 == count or scratch.homes[query + 1] != scratch.homes[query]:
            span, members = (
                panels_of(tree, scratch.homes[query], home_level),
                scratch.active[0, start : query + 1],
            )
            verified += _scan(
                panels, span, members, judge, block, first, allowance - verified, pending, scratch
            )
            start = query + 1
    for query in range(count):
        verified += _reduce(judge, block, first, query, pending)

    scratch.stack[0], waiting = 1, 1
    while waiting and verified <= allowance:
        waiting -= 1
        node = scratch.stack[waiting]
        level, size = level_of(node), 0
        box = load(tree.boxes, np.float32, node * LANES, LANES)
        for query in scratch.active[level, : scratch.sizes[level]]:
            gaps = maximum(box - load(scratch.corners, np.float32, query * LANES, LANES), 0)
            apart = combine(panels.form.norm, accumulate(panels.form.norm, splat(0, np.float32), gaps))
            reach = pending.radii[query] + block.point_slack[first + query]
            scratch.active[level + 1, size] = query
            size += (apart <= (reach * reach if panels.form.norm == 2 else reach)) & (
                node != scratch.homes[query]
            )
        scratch.sizes[level + 1], members = size, scratch.active[level + 1, :size]
        if size and level == tree.depth:
            span = panels_of(tree, node, level)
            verified += _scan(
                panels, span, members, judge, block, first, allowance - verified, pending, scratch
            )
        elif size:
            nearer = 2 * node + (scratch.corners[members[size // 2], tree.axes[node]] >= tree.cuts[node])
            scratch.stack[waiting], scratch.stack[waiting + 1] = nearer ^ 1, nearer
            waiting += 2
    return verified


@helper
def _scan(
    panels: Panels,
    span: tuple[int, int],
    members: np.ndarray,
    judge: Judge,
    block: Block,
    first: int,
    allowance: float,
    pending: Pending,
    scratch: Scratch,
) -> int:
    """Screen a run of panels for some queries. Return how many rows were verified."""
    form, verified = panels.form, 0
    words, terms = block.words[first:], block.terms[first:]
    tile = 1 + _CACHED_WORDS // ((form.words + 4) * LANES)
    floor = 2 * screen_radius(judge, 0.0)
    for query in members:
        scratch.reaches[query] = pending.radii[query] + terms[query, BELOW]
    for start in range(span[0], span[1], tile):
        stop, at = min(start + tile, span[1]), 0
        while at < len(members):
            # A group that would be mostly padding is slower than its members alone.
            size = min(GROUP, len(members) - at) if 3 * (len(members) - at) > GROUP else 1
            group, panel = members[at : at + size], start
            arrays = (
                panels.words,
                panels.terms,
                words,
                terms,
                scratch.reaches,
                group,
                scratch.scores,
                scratch.masks,
            )
            while panel < stop:
                panel = first_hit((form.comparison, form.words, size, panel, stop), arrays)
                if panel == stop:
                    break
                real, hits = (1 << min(LANES, panels.rows - panel * LANES)) - 1, 0
                for member in range(size):
                    hits |= (scratch.masks[member] != 0) << member
                while hits:
                    member = lowest_bit(hits)
                    hits &= hits - 1
                    query, mask = group[member], scratch.masks[member] & real
                    scores = scratch.scores[member]
                    collect(
                        pending,
                        query,
                        form,
                        floor,
                        terms[query],
                        panels.terms[panel],
                        panel * LANES,
                        scores,
                        mask,
                    )
                    if pending.counts[query] >= pending.triggers[query]:
                        verified += _reduce(judge, block, first, query, pending)
                        scratch.reaches[query] = pending.radii[query] + terms[query, BELOW]
                panel += 1
            if verified > allowance:
                return verified
            at += size
    return verified


@inline
def _reduce(judge: Judge, block: Block, first: int, query: int, pending: Pending) -> int:
    """Tighten a query's radius: by upper bounds if it has them and they free enough room, else by verifying."""
    k, verified = block.distances.shape[1], 0
    interval, room = k + 8, pending.lows.shape[1] - LANES
    bounded = block.terms[first + query, ABOVE] < math.inf
    if bounded:
        prune(pending, query, k)
    if not bounded or pending.counts[query] + interval > room:
        best, best_rows = block.distances[first + query], block.indices[first + query]
        verified = settle(pending, query, judge, block.values, first + query, best, best_rows)
    pending.triggers[query] = pending.counts[query] + interval
    return verified
