"""Take each group of 16 queries through a screen's panels: all, or as a packet those that any of it can reach."""

import math
from typing import Any

import numpy as np

from knn_xp.kernels.cpu.abreast import FINISH, PAUSE, TIGHTEN, Run, advance, begin
from knn_xp.kernels.cpu.bounds import Judge, score_limits
from knn_xp.kernels.cpu.coded import Allowance, Block, Panels, account, allowed_by, finish, rows_in, share_of
from knn_xp.kernels.cpu.crew import invite
from knn_xp.kernels.cpu.distance import accumulate
from knn_xp.kernels.cpu.formats import QUERY_TERMS, ROW_TERMS
from knn_xp.kernels.cpu.groups import Room, Search, divide, group_of, words_in
from knn_xp.kernels.cpu.jit import CACHED_WORDS, Steady, cut, inline, layer
from knn_xp.kernels.cpu.keeping import RADIUS
from knn_xp.kernels.cpu.shares import Shares, next_task, own_memory, seats_to_open
from knn_xp.kernels.cpu.transpose import set_abreast
from knn_xp.kernels.cpu.tree import Tree, home_level, home_of, level_of, panels_of
from knn_xp.kernels.cpu.vectors import SHORT, lanes_above, load_short, maximum, nonzero, splat_short
from knn_xp.metrics import LANES

# Rows of this scratch are the 16 homes, the stack of a walk, spans to visit, and the queries' slack and points.
_SCRATCH = (5, SHORT * SHORT)


def packet_words(room: Room) -> int:
    """Return the memory that a seat needs."""
    return math.prod(_SCRATCH) + words_in(room)


@Steady
def search_packets(
    seat: int,
    board: np.ndarray,
    shares: Shares,
    panels: Panels,
    tree: Tree,
    judge: Judge,
    whole: Block,
    part: tuple[int, int],
    allowance: Allowance,
    room: Room,
    memory: np.ndarray,
) -> bool:
    """Do `knn_xp.kernels.cpu.scan.search_block` in packets. With a tree the rows are in one part."""
    invited, lasts = invite(board, seats_to_open(seat, shares, memory, allowance.start)), True
    scratch, rest = cut(own_memory(seat, shares, memory), _SCRATCH[0] * _SCRATCH[1])
    groups, lists, ranking, deferred = divide(rest, room)
    while lasts:
        task = next_task(shares, memory, whole.distances, whole.indices)
        if not len(task.distances):
            break
        block, piece, most = share_of(task, shares, whole, part, memory)
        search = Search(
            panels.form,
            judge,
            panels.terms.reshape(-1),
            block.values,
            task.distances,
            task.indices,
            groups,
            lists,
            ranking,
            deferred,
        )
        left = _search_task(search, panels, tree, block, piece, most, scratch.reshape(_SCRATCH))
        lasts = account(memory, allowance, most, left)
    return finish(seat, board, invited, shares, memory, whole)


@layer
def _search_task(
    search: Search,
    panels: Panels,
    tree: Tree,
    asked: Block,
    part: tuple[int, int],
    allowance: int,
    scratch: np.ndarray,
) -> int:
    """Return what is left of the ``allowance``. With a tree, groups go in turn."""
    (first, last), count, together = rows_in(panels, part), len(asked.radii), SHORT * len(search.groups)
    run = Run(panels.words.reshape(-1), search.row_terms, True, int(np.int64(0)))
    tile = (1 + CACHED_WORDS // (LANES * (search.form.words + ROW_TERMS))) * LANES
    words, terms = asked.words.reshape(-1), asked.terms.reshape(-1).view(np.int32)
    verified = 0
    for base in range(0, count, together):
        starts = range(base, min(count, base + together), SHORT)
        for number, query in enumerate(starts):
            group = group_of(search, number)
            set_abreast(terms, query, count, np.int64(QUERY_TERMS), group.terms.view(np.int32))
            begin(search, group, query, asked.radii, words, query)
        if tree.depth:
            verified += _walk(search, base, run, last, tree, asked, scratch)
            if verified > allowed_by(min(1.0, (base + together) / count), allowance):
                return -1
            continue
        # An empty span is still visited, to finish the answers.
        for start in range(first, max(last, first + 1), tile):
            stop, spans = min(last, start + tile), scratch[0, :2]
            spans[0], spans[1] = start, stop
            done = base + min(together, count - base) * (stop - first + 1) / (last - first + 1)
            for number, query in enumerate(starts):
                verified += advance(search, number, query, run, spans, FINISH if stop == last else PAUSE)
                if verified > allowed_by(done / count, allowance):
                    return -1
    return allowance - verified


@layer
def _walk(
    search: Search, first: int, run: Run, rows: int, tree: Tree, asked: Block, scratch: np.ndarray
) -> int:
    """Visit the homes of a group's queries, then the other leaves within reach. Return the pairs verified."""
    homes, stack, spans = scratch[0], scratch[1], scratch[2]
    slack, points = scratch[3].view(np.float32), scratch[4].view(np.float32)
    (count, width), k = asked.points.shape, search.distances.shape[1]
    group, at_home, listed = group_of(search, 0), home_level(tree, rows, k), 0
    set_abreast(asked.points.reshape(-1).view(np.int32), first, count, width, scratch[4])
    homes[:SHORT] = 0
    for lane in range(SHORT):
        query = min(first + lane, count - 1)
        slack[lane], home = asked.point_slack[query], home_of(tree, asked.points, query, at_home)
        if not _is_among(home, homes):
            homes[lane], listed = home, _add_span(spans, listed, tree, home, at_home, rows)
    verified, waiting, due, stack[0] = 0, 1, 0, 1
    while True:
        # Tightening takes about as long as scoring the rows that are due by then.
        verified += advance(search, np.int64(0), first, run, spans[:listed], TIGHTEN if waiting else FINISH)
        if not waiting:
            return verified
        reach = load_short(group.terms, RADIUS * SHORT) + load_short(slack, 0)
        limits, listed, due = score_limits(search.form, reach), 0, 2 * due + 32 * k + 1024
        left = due
        while waiting and left > 0 and listed < len(spans):
            waiting -= 1
            node = np.int64(stack[waiting])
            level = level_of(node)
            far = lanes_above(_box_scores(search.form.norm, tree, node, points, width), limits) == 0xFFFF
            if far or (level == at_home and _is_among(node, homes)):
                continue
            if level == tree.depth:
                listed, left = _add_span(spans, listed, tree, node, level, rows), left - (rows >> level)
            else:
                nearer = 2 * node + (points[tree.axes[node] * SHORT + SHORT // 2] >= tree.cuts[node])
                stack[waiting], stack[waiting + 1], waiting = nearer ^ 1, nearer, waiting + 2


@inline
def _is_among(node: int, nodes: np.ndarray) -> bool:
    return bool(lanes_above(nonzero(load_short(nodes, 0) - node), 0) != 0xFFFF)


@inline
def _add_span(spans: np.ndarray, listed: int, tree: Tree, node: int, level: int, rows: int) -> int:
    start, stop = panels_of(tree, node, level)
    spans[listed], spans[listed + 1] = start * LANES, min(stop * LANES, rows)
    return listed + 2


@inline
def _box_scores(norm: int, tree: Tree, node: int, points: np.ndarray, width: int) -> Any:
    """Return each query's distance to a node's box, squared if that is Euclidean."""
    scores = splat_short(0, np.float32)
    for axis in range(width):
        own = load_short(points, axis * SHORT)
        below = splat_short(tree.boxes[np.uint64(node), axis], np.float32) - own
        scores = accumulate(
            norm, scores, maximum(maximum(below, own + tree.boxes[np.uint64(node), SHORT + axis]), 0)
        )
    return scores
