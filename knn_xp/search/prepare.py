"""Training rows, and their preparation a chunk at a time: narrowed, thinned of copies, and screened."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from knn_xp.compat import Array, as_float64, item_size, place_of, slices, take_rows
from knn_xp.inputs import check_finite
from knn_xp.resources import Resources, run
from knn_xp.search.plan import NotFinite, Plan, Screen, Setting
from knn_xp.uploads import fetch

_CACHED_VALUES = 1 << 17
# Within a chunk, row numbers fit 32 bits.
_MOST_ROWS = 1 << 30


class Chunk(NamedTuple):
    """A screen over the training rows ``first + numbers``, or over all from ``first`` on if that is None."""

    screen: Screen
    first: int
    numbers: Array | None
    largest_k: int


class Training:
    """The training rows of an index.

    Rows that the index owns are prepared whole, and kept. Borrowed rows stay where they are, and what is
    prepared from them counts as working memory, so they are cut into chunks where that would not fit.
    """

    def __init__(self, rows: Array, setting: Setting, *, borrowed: bool) -> None:
        self.rows, self.setting, self.borrowed = rows, setting, borrowed
        self._kept: dict[Plan, Chunk] = {}

    def spans(self, rows: slice, plan: Plan) -> Iterator[slice]:
        """Cut ``rows`` into spans of equal length that can each be prepared within the memory limit."""
        count = rows.stop - rows.start
        chunks = -(-count // self._chunk_rows(plan))
        return slices(rows.stop, -(-count // chunks), rows.start)

    def _chunk_rows(self, plan: Plan) -> int:
        return min(self.most_rows(plan), plan.chunk_rows or _MOST_ROWS)

    def most_rows(self, plan: Plan) -> int:
        if not self.borrowed:
            return min(int(self.rows.shape[0]), _MOST_ROWS)
        width = self.rows.shape[1]
        stored = width * item_size(self.rows)
        row_bytes = plan.screen.row_bytes(self.rows, plan) + plan.narrow * width
        row_bytes += stored * (place_of(self.rows) != self.setting.backend.work)
        row_bytes += (stored + 64) * (plan.copies is not None)
        return (
            max(1, min(self.setting.resources.for_rows // row_bytes, _MOST_ROWS)) if row_bytes else _MOST_ROWS
        )

    def kept(self, plan: Plan) -> Chunk | None:
        """Return all the rows as one chunk, if they are already prepared so."""
        return self._kept.get(plan)

    def whole(self, plan: Plan, k: int) -> Chunk | None:
        """Return all the rows prepared as one chunk, if they fit."""
        count = self.rows.shape[0]
        fits = plan in self._kept or count <= self._chunk_rows(plan)
        return self.prepared(slice(0, count), plan, k) if fits else None

    def prepared(self, span: slice, plan: Plan, k: int) -> Chunk:
        """Return the rows in ``span``, ready to be searched for up to ``k`` neighbours."""
        whole = span.stop - span.start == self.rows.shape[0]
        if whole and (chunk := self._kept.get(plan)) is not None and k <= chunk.largest_k:
            return chunk
        chunk, largest_k = None, _MOST_ROWS
        if self.borrowed:
            self.forget()
        rows = fetch(self.rows[span, ...], self.setting.backend.work, self.setting.resources.host_threads)
        numbers = None
        if plan.narrow:
            rows = narrowed(rows, self.setting.resources)
        if plan.copies is not None and plan.embedding is not None:
            largest_k = max(plan.copies.kept, k)
            numbers = plan.copies.find(rows, largest_k, plan.embedding, self.setting.resources)
            rows = take_rows(rows, numbers)
        chunk = Chunk(plan.screen(rows, plan, self.setting), span.start, numbers, largest_k)
        if self.setting.backend.on_gpu:
            # The next search may be on another stream, and another library may reuse the memory of `rows`.
            self.setting.backend.work.synchronise()
        if whole:
            self._kept[plan] = chunk
        return chunk

    def forget(self) -> None:
        """Free the screens of earlier plans."""
        self._kept = {}


def require_finite(rows: Array) -> None:
    """Raise ``NotFinite`` if ``rows`` hold NaN or infinity. The index then finds the row's true number."""
    try:
        check_finite(rows, "X")
    except ValueError:
        raise NotFinite from None


def block_rows(width: int, resources: Resources, on_host: bool = True) -> int:
    """Return how many rows to convert at once, allowing for several float64 temporaries."""
    values = resources.for_tile // 48
    return max(1, (min(values, _CACHED_VALUES) if on_host else values) // (width + 8))


def are_bytes(rows: np.ndarray) -> bool:
    """Tell whether a few rows hold only whole numbers from 0 to 255."""
    return rows.dtype == np.uint8 or bool((rows.astype(np.uint8) == rows).all())


def narrowed(rows: Array, resources: Resources) -> Array:
    """Return ``rows`` as uint8 if that loses nothing, and otherwise unchanged. Pixels often come as floats."""
    place = place_of(rows)
    xp = place.xp
    if rows.dtype == xp.uint8:
        return rows
    narrow = xp.empty(rows.shape, dtype=xp.uint8, device=place.device)
    lossless = True

    def convert(block: slice) -> None:
        nonlocal lossless
        if lossless:
            values = rows[block, ...]
            narrow[block, ...] = converted = xp.astype(values, xp.uint8)
            # Going back through a signed byte would hide the loss of its sign.
            if xp is not np:
                converted, values = as_float64(converted), as_float64(values)
            if not xp.all(converted == values):
                lossless = False

    # A device's blocks are large, so a small one goes first: most rows that are not bytes show it at once.
    head = min(rows.shape[0], 2 * block_rows(rows.shape[1], resources))
    rest = slices(rows.shape[0], 2 * block_rows(rows.shape[1], resources, xp is np), head)
    run(convert, [slice(0, head), *rest], resources.threads)
    return narrow if lossless else rows
