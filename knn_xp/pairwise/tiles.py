"""Fill one tile of the matrix, in array API calls. ``knn_xp.kernels.cpu.pairwise`` does so in kernels."""

from typing import Any, NamedTuple, Protocol

from knn_xp.compat import (
    Array,
    matmul,
    move,
    namespace,
    place_of,
    slices,
    sqrt,
    squared_lengths,
    take_rows,
    true_cells,
)
from knn_xp.pairwise.formula import Formula
from knn_xp.search.plan import NotFinite, Setting
from knn_xp.search.prepare import block_rows


class Block(NamedTuple):
    """The rows in ``span`` of either array, and if a `Formula` is used their centred values and terms."""

    span: slice
    rows: Any
    values: Array = None
    own: Array = None
    doubt: Array = None


class Filler(Protocol):
    """A way to measure tiles, which either ``holds_a_tile`` in temporaries or writes straight to the matrix."""

    holds_a_tile: bool

    def prepare(self, span: slice, rows: Array) -> Block: ...

    def fill(self, left: Block, right: Block, matrix: Array) -> None:
        """Set ``matrix[left.span, right.span]``, or raise `NotFinite`."""


class DirectFiller:
    """The deciding distance of every pair."""

    holds_a_tile = True

    def __init__(self, setting: Setting, width: int) -> None:
        self._metric = setting.metric
        self._pairs = block_rows(width, setting.resources, setting.backend.work.library == "numpy")

    def prepare(self, span: slice, rows: Array) -> Block:
        return Block(span, rows)

    def fill(self, left: Block, right: Block, matrix: Array) -> None:
        place, height, length = place_of(left.rows), left.rows.shape[0], right.rows.shape[0]
        tile = place.xp.empty((height, length), dtype=place.xp.float64, device=place.device)
        for across in slices(length, self._pairs):
            for down in slices(height, self._pairs // length):
                tile[down, across] = self._metric.distance(
                    left.rows[down, None, :], right.rows[None, across, :]
                )
        require_finite_distances(tile)
        put_tile(matrix, left, right, tile)


class ProductFiller(DirectFiller):
    """One matrix product, then the deciding distance of the pairs that it leaves in doubt."""

    def __init__(self, setting: Setting, width: int, formula: Formula) -> None:
        super().__init__(setting, width)
        self._formula, self._slabs = formula, list(slices(width, formula.slab))

    def prepare(self, span: slice, rows: Array) -> Block:
        xp, formula = namespace(rows), self._formula
        values = formula.widened(rows)
        values -= formula.centre
        terms = formula.terms(squared_lengths(values))
        return Block(span, rows, xp.astype(values, xp.float32) if formula.single else values, *terms)

    def fill(self, left: Block, right: Block, matrix: Array) -> None:
        xp, formula = namespace(left.rows), self._formula
        products = (matmul(left.values[:, slab], right.values[:, slab].T) for slab in self._slabs)
        tile = xp.astype(next(products), xp.float64, copy=False)
        for product in products:
            tile += product
        tile *= formula.weight
        tile += left.own[:, None]
        tile += right.own
        doubted = ~(tile > left.doubt[:, None] + right.doubt)
        if formula.root:
            tile = sqrt(tile)
        elif formula.unit:
            tile[tile > formula.ceiling] = formula.ceiling
        down, across = true_cells(doubted)
        if down.shape[0]:
            redone = xp.concat(
                [
                    self._metric.distance(
                        take_rows(left.rows, down[some]), take_rows(right.rows, across[some])
                    )
                    for some in slices(down.shape[0], self._pairs)
                ]
            )
            require_finite_distances(redone)
            tile[doubted] = redone
        put_tile(matrix, left, right, tile)


def require_finite_distances(distances: Array) -> None:
    if not namespace(distances).max(distances) < float("inf"):
        raise NotFinite


def put_tile(matrix: Array, left: Block, right: Block, tile: Array) -> None:
    matrix[left.span, right.span] = move(tile, place_of(matrix))
