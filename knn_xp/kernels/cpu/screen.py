"""The compiled screen: build the panels and the tree, and hand blocks of queries to the scan."""

import numpy as np

from knn_xp.compat import slices
from knn_xp.kernels.cpu.candidates import Judge, capacity, empty_pending
from knn_xp.kernels.cpu.distance import as_matrix, copied_bytes, measure_of
from knn_xp.kernels.cpu.encode import Codes, encode, projected, recode
from knn_xp.kernels.cpu.formats import ABOVE, BELOW, FLOAT32, TOTAL, Format, format_of
from knn_xp.kernels.cpu.jit import VECTOR_BITS, kernel
from knn_xp.kernels.cpu.scan import Block, Panels, empty_scratch, search_block
from knn_xp.kernels.cpu.tree import empty_tree, find_homes, grow
from knn_xp.metrics import LANES
from knn_xp.resources import run
from knn_xp.search.embedding import Embedding
from knn_xp.search.plan import NotPruning, Plan, Setting, share_work
from knn_xp.search.select import Neighbours

# Queries that are walked together share each panel while it is in the cache.
_WALKED_TOGETHER = 256
_NO_POINTS = np.empty((0, 0), np.float32), np.empty(0, np.float32)


class CodeScreen:
    """Screening on packed low-precision codes, in a tree of boxes if the plan has a guide."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        if plan.embedding is None:
            raise ValueError("A code screen needs an embedding.")
        (count, width), measure = rows.shape, measure_of(setting.metric)
        self._embedding, self._allowance, self._resources = plan.embedding, plan.allowance, setting.resources
        self._form = form = format_of(plan.code, measure.norm, plan.embedding.width)
        depth = 0 if plan.guide is None else max(0, (count // plan.leaf_rows).bit_length() - 1)
        self._guide, self._tree = plan.guide if depth else None, empty_tree(count, depth)
        words, terms = (_aligned((self._tree.panels, size, LANES)) for size in (form.words, TOTAL))
        self._panels = Panels(form, count, words, terms.view(np.float32))
        order = (
            self._fill_in_order(rows)
            if self._guide is None
            else self._fill_by_leaves(rows, min(self._guide.width, plan.embedding.width))
        )
        reach = setting.metric.reach(width, setting.metric.p)
        # Box distances are sums of up to 32 terms, which the format's stretch also covers.
        self._judge = Judge(
            measure, as_matrix(rows), order, reach, plan.embedding.scale ** bool(measure.norm), form.stretch
        )

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        width = 0 if plan.embedding is None else plan.embedding.width
        code = {"bits": width // 8, "uint8": width, "int8": width, "int16": 2 * width}.get(
            plan.code or "", 4 * width
        ) + 24
        return copied_bytes(rows) + (code if plan.guide is None else 2 * code + 4 * plan.guide.width + 24)

    def _blocks(self, count: int, width: int) -> list[slice]:
        """Cut rows into whole panels, few enough to stay in the cache and to give every thread some."""
        values = min(
            1 << 18, self._resources.for_tile // 24, max(1 << 15, count * width // self._resources.threads)
        )
        return list(slices(count, max(1, values // (width + 8) // LANES) * LANES))

    def _fill_in_order(self, rows: np.ndarray) -> np.ndarray:
        def fill(block: slice) -> None:
            codes = encode(rows[block], self._embedding, self._form, unsigned=True)
            _pack(*codes, np.arange(len(codes.terms), dtype=np.int32), self._panels, block.start)

        run(fill, self._blocks(*rows.shape), self._resources.threads)
        return np.empty(0, np.int32)

    def _fill_by_leaves(self, rows: np.ndarray, guide_width: int) -> np.ndarray:
        count, threads = len(rows), self._resources.threads
        words, terms = np.empty((count, self._form.words), np.int32), np.empty((count, TOTAL + 1), np.float32)
        points, slack = np.empty((count, guide_width), np.float32), np.empty(count, np.float32)

        def fill(block: slice) -> None:
            (words[block], terms[block]), points[block], slack[block] = self._encode(
                rows[block], unsigned=True
            )

        run(fill, self._blocks(*rows.shape), threads)
        order = grow(self._tree, points, slack, threads)
        blocks = self._blocks(count, self._form.words)
        run(lambda block: _pack(words, terms, order[block], self._panels, block.start), blocks, threads)
        return order

    def _encode(self, rows: np.ndarray, *, unsigned: bool) -> tuple[Codes, np.ndarray, np.ndarray]:
        """Return codes, and points in the tree's coordinates with their slack."""
        embedding, guide, form = self._embedding, self._guide, self._form
        if guide is None:
            return encode(rows, embedding, form, unsigned=unsigned), *_NO_POINTS
        if embedding.axes is not None:
            # Any of a projected point's coordinates can guide, which saves a second projection.
            guiding = projected(rows, embedding)
            codes = recode(guiding, form, unsigned=unsigned)
        else:
            codes = encode(rows, embedding, form, unsigned=unsigned)
            guiding = codes if form.code == FLOAT32 and guide is embedding else _points(rows, guide, form)
        points = np.ascontiguousarray(guiding.points[:, : guide.width])
        return codes, points, np.ascontiguousarray(guiding.terms[:, BELOW])

    def tiling(self, queries: int, k: int) -> tuple[int, int]:
        scanned = self._panels.rows * (self._form.words + 4) * 4 / VECTOR_BITS
        width = self._judge.rows.width
        work = (
            (scanned if self._guide is None else scanned / 4 if self._guide.width > 8 else 500)
            + 150 * k
            + width
        )
        size, parts = share_work(
            queries, work, 24 * width + 12 * capacity(k) + 96 * k + 512, _WALKED_TOGETHER, self._resources
        )
        return size, parts if self._guide is None else 1

    def arrange(self, queries: np.ndarray) -> np.ndarray | None:
        guide = self._guide
        if guide is None:
            return None
        homes = np.empty(len(queries), np.int64)

        def place(block: slice) -> None:
            find_homes(self._tree, _points(queries[block], guide, self._form).points, homes[block])

        run(place, self._blocks(*queries.shape), self._resources.threads)
        return np.sort(homes << 32 | np.arange(len(queries))) & 0xFFFFFFFF

    def nearest(self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int]) -> Neighbours:
        count = len(queries)
        best = Neighbours(np.empty((count, k)), np.empty((count, k), np.int64))
        codes, points, slack = self._encode(queries, unsigned=False)
        block = Block(as_matrix(queries), *codes, points, slack, *best)
        allowance = self._allowance * self._panels.rows * max(count, 32) + 16 * k * count
        together = min(count, _WALKED_TOGETHER)
        work = empty_pending(together, k), empty_scratch(together, self._tree.depth)
        if not search_block(self._panels, self._tree, self._judge, block, radii, part, allowance, *work):
            raise NotPruning
        return best


def _points(rows: np.ndarray, guide: Embedding, form: Format) -> Codes:
    if guide.axes is not None:
        return projected(rows, guide)
    return encode(rows, guide, format_of("float32", form.norm, guide.width))


def _aligned(shape: tuple[int, int, int]) -> np.ndarray:
    """Return an empty int32 array that starts on a cache line, so that no vector straddles two."""
    size = shape[0] * shape[1] * shape[2]
    memory = np.empty(size + 16, np.int32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


@kernel
def _pack(words: np.ndarray, terms: np.ndarray, rows: np.ndarray, panels: Panels, first_slot: int) -> None:
    """Transpose the codes of ``rows`` into panels. Spare lanes repeat the last row, with no upper bound."""
    for place in range(-(-len(rows) // LANES) * LANES):
        row, slot = np.uint64(rows[min(place, len(rows) - 1)]), np.uint64(first_slot + place)
        panel, lane = slot // np.uint64(LANES), slot % np.uint64(LANES)
        for word in range(words.shape[1]):
            panels.words[panel, word, lane] = words[row, word]
        for term in range(TOTAL):
            panels.terms[panel, term, lane] = terms[row, term]
        if place >= len(rows):
            panels.terms[panel, ABOVE, lane] = np.inf
