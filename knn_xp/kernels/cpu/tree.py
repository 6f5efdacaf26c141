"""Order rows by median splits, so that each leaf is a run of panels inside a small box.

Node 1 is the root, and node n has children 2n and 2n + 1. The nodes of each level share the panels evenly.
"""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.jit import Steady, helper, inline, kernel
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.vectors import highest_bit, load, minimum, mirror, splat, store
from knn_xp.metrics import LANES
from knn_xp.resources import run

# Fewer points take less time than waking threads for each level.
_WORTH_SHARING = 8192


class Tree(NamedTuple):
    """Each inner node's split, and each node's box as its 16 lower edges and 16 negated upper edges."""

    depth: int
    panels: int
    axes: np.ndarray
    cuts: np.ndarray
    boxes: np.ndarray


def empty_tree(rows: int, depth: int) -> Tree:
    nodes = 1 << depth
    boxes = np.empty((2 * nodes, LANES), np.float32)
    return Tree(depth, -(-rows // LANES), np.zeros(nodes, np.int32), np.zeros(nodes, np.float32), boxes)


def grow(tree: Tree, points: np.ndarray, slack: np.ndarray, threads: int) -> np.ndarray:
    """Fill in ``tree`` for float32 ``points`` of up to 16 coordinates, and return the rows in leaf order."""
    keys = np.arange(len(points), dtype=np.int64)
    # More subtrees than threads even them out, but each shared level costs a round of waking them.
    shared = min(tree.depth, (threads - 1).bit_length() + 2 * (len(points) > 1 << 17))
    shared *= len(points) > _WORTH_SHARING
    for level in range(shared + 1):
        # Below the shared levels, a thread takes a whole subtree, which then stays in its cache.
        nodes, whole = range(1 << level, 2 << level), level == shared
        run(lambda node, whole=whole: _grow(tree, points, slack, keys, node, whole), nodes, threads)  # type: ignore[misc]
    for level in reversed(range(shared)):
        children = tree.boxes[2 << level : 4 << level]
        tree.boxes[1 << level : 2 << level] = np.minimum(children[::2], children[1::2])
    return keys.astype(np.int32)


@inline
def level_of(node: int) -> int:
    return int(highest_bit(node))


@inline
def panels_of(tree: Tree, node: int, level: int) -> tuple[int, int]:
    place = node - (1 << level)
    return tree.panels * place >> level, tree.panels * (place + 1) >> level


@inline
def home_level(tree: Tree, rows: int, k: int) -> int:
    """Return where a query starts: the deepest level whose nodes hold enough rows to give it a radius."""
    level = tree.depth
    while level > 0 and (rows >> level) < 2 * k:
        level -= 1
    return level


@inline
def home_of(tree: Tree, points: np.ndarray, row: int, level: int) -> int:
    """Return the node at ``level`` that a point falls in."""
    node = 1
    for _ in range(level):
        at = np.uint64(node)
        node = int(2 * node + (points[np.uint64(row), np.uint32(tree.axes[at])] >= tree.cuts[at]))
    return node


@Steady
def leaves_of_ends(tree: Tree, points: np.ndarray) -> tuple[int, int]:
    """Return the leaves that the first and the last point fall in."""
    return home_of(tree, points, np.int64(0), tree.depth), home_of(tree, points, len(points) - 1, tree.depth)


@Steady
def find_homes(tree: Tree, cuts: np.ndarray, rows: Matrix, homes: np.ndarray) -> None:
    """Find the leaf that each row falls in, given the ``cuts`` in its units. A level at a time, their reads overlap."""
    singles, doubles = (
        rows.data[: len(rows.data) & -4].view(np.float32),
        rows.data[: len(rows.data) & -8].view(np.float64),
    )
    for first in range(0, len(homes), 256):
        own = homes[first : first + 256]
        own[:] = 1
        for _ in range(tree.depth):
            for row in range(len(own)):
                node = np.uint32(own[row])
                at = np.uint64((first + row) * rows.width + tree.axes[node])
                value = (
                    singles[at]
                    if rows.item_size == 4
                    else doubles[at]
                    if rows.item_size == 8
                    else rows.data[at]
                )
                own[row] = 2 * node + (value >= cuts[node])


@Steady
def order_by_home(homes: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """Sort by counting, in ``starts``, which has a zero for each node."""
    for home in homes:
        starts[np.uint32(home)] += 1
    before = 0
    for node in range(len(starts)):
        starts[node], before = before, before + starts[node]
    for row in range(len(homes)):
        home = np.uint32(homes[row])
        order[np.uint32(starts[home])] = row
        starts[home] += 1


@inline
def _point(points: np.ndarray, key: int) -> object:
    width = points.shape[1]
    return load(points, np.float32, (key & 0xFFFFFFFF) * width, width)


@kernel
def _grow(
    tree: Tree, points: np.ndarray, slack: np.ndarray, keys: np.ndarray, root: int, whole: bool
) -> None:
    """Split ``root``, or with ``whole`` finish all its subtree, depth first."""
    node, level = root, level_of(root)
    while True:
        first, last = panels_of(tree, node, level)
        members = keys[first * LANES : last * LANES]
        if level < tree.depth:
            _split(tree, points, members, node, (panels_of(tree, 2 * node, level + 1)[1] - first) * LANES)
            if not whole:
                return
            node, level = 2 * node, level + 1
            continue
        box = splat(math.inf, np.float32)
        for key in members:
            box = minimum(box, mirror(_point(points, key)) - slack[key & 0xFFFFFFFF])
        store(tree.boxes, node * LANES, box)
        while node != root and node & 1:
            box = minimum(box, load(tree.boxes, np.float32, (node - 1) * LANES, LANES))
            node, level = node >> 1, level - 1
            store(tree.boxes, node * LANES, box)
        if node == root:
            return
        node += 1


@helper
def _split(tree: Tree, points: np.ndarray, keys: np.ndarray, node: int, middle: int) -> None:
    """Bring the ``middle`` rows that are lowest on the widest axis to the front."""
    count, spread = len(keys), splat(0, np.float32)
    trials = min(64, count // 4)
    stride = count // 2 // trials
    for trial in range(trials):
        gaps = _point(points, keys[trial * stride]) - _point(points, keys[count - 1 - trial * stride])
        spread = spread + gaps * gaps
    # The node's box is not known yet, so its place can hold the spreads.
    store(tree.boxes, node * LANES, spread)
    axis = 0
    for other in range(points.shape[1]):
        axis = other if tree.boxes[node, other] > tree.boxes[node, axis] else axis
    # A key holds the coordinate's bits, in an order-preserving form, above the row number.
    bits = points.view(np.int32)
    for place in range(count):
        row = keys[place] & 0xFFFFFFFF
        value = np.int64(bits[row, axis])
        keys[place] = (value ^ ((value >> 31) & 0x7FFFFFFF)) << 32 | row
    _select(keys, middle)
    tree.axes[node], tree.cuts[node] = axis, points[keys[middle] & 0xFFFFFFFF, axis]


@inline
def _select(keys: np.ndarray, middle: int) -> None:
    """Partition distinct keys around position ``middle``, with no branch that depends on them."""
    low, high, seed = 0, len(keys), middle
    while high - low > 2:
        # Pivots from scattered places keep sorted input fast.
        seed = seed * 6364136223846793005 + 1442695040888963407
        size = high - low
        one = keys[low + (((seed >> 4) & 0xFFFFF) * size >> 20)]
        two = keys[low + (((seed >> 24) & 0xFFFFF) * size >> 20)]
        three = keys[low + (((seed >> 44) & 0xFFFFF) * size >> 20)]
        pivot = max(min(one, two), min(max(one, two), three))
        edge = np.uint64(low)
        for place in range(np.uint64(low), np.uint64(high)):
            key = keys[place]
            keys[place] = keys[edge]
            keys[edge] = key
            edge += np.uint64(key < pivot)
        if np.int64(edge) <= middle:
            low = int(np.int64(edge))
        else:
            high = int(np.int64(edge))
