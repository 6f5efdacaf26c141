"""Do `knn_xp.search.embedding.Embedding.project` for float32 points, a stack of rows by 16 axes at a time."""

import math
import weakref

import numpy as np

from knn_xp.kernels.cpu.formats import ABOVE, BELOW, OWN
from knn_xp.kernels.cpu.jit import Steady, shared
from knn_xp.kernels.cpu.stacks import STACK, for_each_row, spread_16, stack_at, zeros_16
from knn_xp.kernels.cpu.vectors import SHORT, add_products, load, load_short, splat, store, store_first, total
from knn_xp.metrics import LANES
from knn_xp.search.embedding import Embedding, projection_slack, remainder_and_slack

shared(projection_slack)
shared(remainder_and_slack)

_ROUNDOFF = 2.0**-24
_blocked: weakref.WeakKeyDictionary[Embedding, np.ndarray] = weakref.WeakKeyDictionary()


def project(embedding: Embedding, centred: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the projections of ``centred`` points. Their ``terms`` gain its slack, and lose their upper bound."""
    if (blocks := _blocked.get(embedding)) is None:
        blocks = _blocked[embedding] = _in_blocks(np.asarray(embedding.axes))
    points = np.empty((len(centred), embedding.width), np.float32)
    _project(
        centred,
        blocks,
        embedding.width - embedding.remainder,
        points,
        terms,
        np.empty(STACK * SHORT, np.float32),
    )
    return points


def _in_blocks(axes: np.ndarray) -> np.ndarray:
    """Return axes in an array of shape (blocks, columns, 16), padded with zeros."""
    padded = np.zeros((len(axes), -(-axes.shape[1] // SHORT) * SHORT), np.float32)
    padded[:, : axes.shape[1]] = axes
    return np.ascontiguousarray(padded.reshape(len(axes), -1, SHORT).transpose(1, 0, 2))


@Steady
def _project(
    centred: np.ndarray,
    blocks: np.ndarray,
    axes: int,
    points: np.ndarray,
    terms: np.ndarray,
    stack: np.ndarray,
) -> None:
    (count, columns), width, unlisted = centred.shape, points.shape[1], stack[:0].view(np.int32)
    for place in range(0, count, STACK):
        starts, members = stack_at(unlisted, 0, place, count, columns), min(STACK, count - place)
        for number in range(len(blocks)):
            sums, block, first = zeros_16(np.float32), blocks[number], number * SHORT
            for column in range(columns):
                directions = for_each_row(load_short(block, column * SHORT))
                sums = add_products(sums, spread_16(centred, starts, column), directions)
            store(stack, 0, sums)
            for member in range(members):
                store_first(points[place + member], first, load_short(stack, member * SHORT), axes - first)
    for row, own in enumerate(terms):
        squares = np.float64(own[OWN])
        slack = projection_slack(np, squares, columns, axes, width, _ROUNDOFF)
        if width > axes:
            lanes = splat(0, np.float32)
            for first in range(0, axes, LANES):
                some = load(points[row], np.float32, first, axes - first)
                lanes = lanes + some * some
            points[row, axes], slack = remainder_and_slack(np, squares, np.float64(total(lanes)), slack)
        own[BELOW], own[ABOVE] = own[BELOW] + slack * (1 + 2.0**-20), math.inf
