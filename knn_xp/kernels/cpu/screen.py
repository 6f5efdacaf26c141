"""The compiled screen: build the panels and the tree, and hand blocks of queries to `scan` or `packets`."""

import functools
import math

import numpy as np

from knn_xp.compat import slices, take_rows
from knn_xp.kernels.cpu.bounds import Judge
from knn_xp.kernels.cpu.candidates import capacity
from knn_xp.kernels.cpu.coded import Block, Panels, rows_in
from knn_xp.kernels.cpu.costs import ENCODE_ROW, direct_work
from knn_xp.kernels.cpu.courses import WALKED_TOGETHER, Extent, course_for
from knn_xp.kernels.cpu.crew import LONGEST_SHARE, board_with
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.distance import measure_of
from knn_xp.kernels.cpu.encode import Codes, encode, longest_code, projected, recode
from knn_xp.kernels.cpu.formats import (
    ABOVE,
    BELOW,
    BITS,
    FLOAT32,
    INT8,
    INT16,
    OWN,
    QUERY_TERMS,
    ROW_TERMS,
    Format,
    code_bytes,
    format_of,
)
from knn_xp.kernels.cpu.jit import kernel, whole_vectors
from knn_xp.kernels.cpu.matrix import as_asked, as_held, as_matrix, asked_bytes, copied_bytes
from knn_xp.kernels.cpu.transpose import transpose
from knn_xp.kernels.cpu.tree import empty_tree, find_homes, grow, leaves_of_ends, order_by_home
from knn_xp.kernels.cpu.vectors import SHORT
from knn_xp.metrics import LANES, Metric
from knn_xp.resources import run
from knn_xp.search.embedding import Embedding
from knn_xp.search.engines import Cost
from knn_xp.search.plan import REPAYS_A_FALLBACK, NotPruning, Plan, Setting, block_bytes, share_work
from knn_xp.search.select import Neighbours

_FEWEST_ABREAST = 10
# Nanoseconds to list, fetch and verify a row, by its bytes.
_SURVIVOR = Cost(20, 0.04)
# Verifying this many rows repays turning a query into bytes.
_WORTH_NARROWING = 16
# With a crew, one thread codes each query and passes on each neighbour. A pool takes this long to share that out too.
_MERGING, _HANDING_OVER = 4, 1.5e5
_LONGEST_WALK = 3e8
_NO_POINTS = np.empty((0, 0), np.float32), np.empty(0, np.float32)


class CodeScreen:
    """Screening on packed low-precision codes, in a tree of boxes if the plan has a guide."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        if plan.embedding is None or (plan.guide or plan.embedding).scale != plan.embedding.scale:
            raise ValueError("A code screen needs an embedding, and any guide must be in the same units.")
        rows = as_held(rows, setting.resources.threads)
        (count, width), measure = rows.shape, measure_of(setting.metric)
        self._direct, self._metric = DirectKernel(rows, plan, setting), setting.metric
        self._embedding, self._allowance, self._resources = plan.embedding, plan.allowance, setting.resources
        self._record = plan.record
        self._form = form = format_of(
            plan.code, measure.norm, plan.embedding.width, setting.metric.spread(width)
        )
        depth = 0 if plan.guide is None else max(0, (count // plan.leaf_rows).bit_length() - 1)
        self._guide, self._tree = plan.guide if depth else None, empty_tree(count, depth)
        self._projects = any(
            each is not None and each.axes is not None for each in (plan.embedding, self._guide)
        )
        self._guide_leads = _leads(self._guide, plan.embedding)
        words, terms = (_aligned((self._tree.panels, size, LANES)) for size in (form.words, ROW_TERMS))
        self._panels = Panels(form, count, words, terms.view(np.float32))
        # Where the tree splits on the codes themselves, the rows need coding only once.
        self._guide_is_code = (
            form.code == FLOAT32 and self._guide is plan.embedding and plan.embedding.axes is None
        )
        order, guiding = (
            (np.empty(0, np.int32), None) if self._guide is None else self._grow_tree(rows, self._guide)
        )

        def fill(block: slice) -> None:
            if guiding is not None and self._guide_is_code:
                codes = Codes(*(take_rows(values, order[block]) for values in guiding))
            else:
                some = take_rows(rows, order[block] if len(order) else block)
                codes = encode(some, self._embedding, form, unsigned=True)
            _pack(*codes, self._panels, block.start)

        run(fill, self._blocks(rows), self._resources.threads)
        reach = setting.metric.reach(width, setting.metric.norm)
        # Box distances are sums of up to 32 terms, which the format's stretch also covers.
        self._judge = Judge(
            measure, as_matrix(rows), order, reach, plan.embedding.scale ** bool(measure.norm), form.stretch
        )
        self._extent = Extent(count, width, form.words, depth, 0 if plan.guide is None else plan.guide.width)
        self._longest = longest_code(self._panels.terms[:, OWN]) if form.code in (INT8, INT16) else math.inf

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        width = 0 if plan.embedding is None else plan.embedding.width
        code = code_bytes(plan.code, width) + 8
        return copied_bytes(rows) + (code if plan.guide is None else code + 4 * plan.guide.width + 44)

    def _coding_bytes(self, rows: np.ndarray) -> int:
        """Return the memory that it takes to code a row, which a tree first gathers."""
        width, guide, projects = rows.shape[1], self._guide, self._projects
        points = (
            4 * width + 16 * (0 if self._embedding.axes is None else self._embedding.width) if projects else 0
        )
        return 4 * self._form.words + points + (width * rows.itemsize + 256 if guide else 32)

    def _blocks(self, rows: np.ndarray) -> list[slice]:
        """Cut rows into whole panels, few enough to stay in the cache and to give every thread some."""
        (count, width), resources = rows.shape, self._resources
        # Bits are so quick to make that small blocks would be mostly overhead.
        least, most = (1 << 21, 1 << 21) if self._form.code == BITS else (1 << 17, 1 << 18)
        # The more threads wait for the interpreter between steps, the longer those must be.
        values = min(most * math.isqrt(resources.threads), max(least, count * width // resources.threads))
        size = min(
            values // (width + 8), resources.for_tile // (2 * (copied_bytes(rows) + self._coding_bytes(rows)))
        )
        return list(slices(count, max(1, size // LANES) * LANES))

    def _grow_tree(self, rows: np.ndarray, guide: Embedding) -> tuple[np.ndarray, Codes]:
        """Return the rows in leaf order, and their points in the tree's coordinates."""
        guiding = Codes(
            np.empty((len(rows), guide.width), np.int32), np.empty((len(rows), QUERY_TERMS), np.float32)
        )

        def fill(block: slice) -> None:
            guiding.words[block], guiding.terms[block] = _points(rows[block], guide, self._form)

        run(fill, self._blocks(rows), self._resources.threads)
        slack = np.ascontiguousarray(guiding.terms[:, BELOW])
        return grow(self._tree, guiding.points, slack, self._resources.threads), guiding

    def _encode(self, queries: np.ndarray) -> tuple[Codes, np.ndarray, np.ndarray]:
        """Return codes, and points in the tree's coordinates with their slack."""
        embedding, guide, form = self._embedding, self._guide, self._form
        if guide is None:
            return encode(queries, embedding, form, longest=self._longest), *_NO_POINTS
        if self._guide_leads:
            guiding = projected(queries, embedding)
            codes = recode(guiding, form, unsigned=False)
        else:
            codes = encode(queries, embedding, form, longest=self._longest)
            guiding = codes if self._guide_is_code else _points(queries, guide, form)
        points = np.ascontiguousarray(guiding.points[:, : guide.width])
        return codes, points, np.ascontiguousarray(guiding.terms[:, BELOW])

    def tiling(self, queries: int, k: int, like: np.ndarray) -> tuple[int, int]:
        work, width, threads = self._extent.work(k), self._extent.width, self._resources.threads
        each = asked_bytes(like, self._judge.rows.item_size) + self._coding_bytes(like) + 48 * k + 64
        memory = block_bytes(each, 12 * capacity(k) + 256, WALKED_TOGETHER, self._resources)
        coding = ENCODE_ROW(width / 8 if self._form.code == BITS else width * (1 + self._projects))
        brief = queries * (coding + _MERGING * k) < _HANDING_OVER and queries * work < LONGEST_SHARE * threads
        # Even where a tree prunes nothing, a call must end in time for Ctrl-C.
        most = max(SHORT, int(_LONGEST_WALK / self._extent.whole_scan)) if self._guide else queries
        if brief and queries * memory < self._resources.for_tile and queries <= most * threads:
            return queries, 1
        size, parts = share_work(queries, k, work, memory, self._resources, width * like.itemsize)
        return (size, parts) if self._guide is None else (min(size, -(-queries // parts), most), 1)

    def arrange(self, queries: np.ndarray) -> np.ndarray | None:
        guide = self._guide
        if guide is None:
            return None
        homes, order = np.empty(len(queries), np.int32), np.empty(len(queries), np.int64)
        # Order matters only to speed, so where the cuts can be put in the queries' units, those need no coding.
        as_given, cuts = guide.axes is None and not guide.unit, self._tree.cuts.astype(np.float64)
        if as_given:
            cuts = cuts / guide.scale + guide.centre[self._tree.axes]

        def place(block: slice) -> None:
            points = queries[block] if as_given else _points(queries[block], guide, self._form).points
            find_homes(self._tree, cuts, as_matrix(points), homes[block])

        run(place, self._blocks(queries), self._resources.threads)
        order_by_home(homes, np.zeros(2 * len(cuts), np.int32), order)
        return order

    def nearest(
        self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        count, row_size = len(queries), self._judge.rows.item_size
        if k >= _WORTH_NARROWING or copied_bytes(queries):
            queries = as_asked(queries, row_size, self._resources, threads)
        best = Neighbours(np.empty((count, k)), np.empty((count, k), np.int64))
        codes, points, slack = self._encode(queries)
        extent = self._extent if part[1] == 1 else self._extent._replace(rows=self._extent.rows // part[1])
        course = course_for(
            extent, count, k, self._goes_abreast(count, k, points), threads, self._resources.for_tile
        )
        few = count < REPAYS_A_FALLBACK and self._allowance < math.inf
        allowed = (
            _worth_verifying(self._metric, extent, row_size, count, k)
            if few
            else self._allowance * self._extent.rows
        )
        block = Block(
            as_matrix(queries), *codes, points, slack, np.ascontiguousarray(radii, np.float64), *best
        )
        crew = 0, board_with(course.shares.seats - 1, course.work), course.shares
        job = self._panels, self._tree, self._judge, block, part, course.allowance(allowed, k)
        pruned = course.search(*crew, *job, course.sizes, np.empty(course.words, np.int32))
        self._record.note(count, pruned)
        if pruned:
            return best
        if not few:
            raise NotPruning
        return self._direct.among(queries, k, radii, rows_in(self._panels, part), threads)

    def _goes_abreast(self, count: int, k: int, points: np.ndarray) -> bool:
        """Tell whether packets of queries would be faster than a scan, which does more for each survivor."""
        rows, guide = self._panels.rows, self._guide
        if count < _FEWEST_ABREAST or guide is None:
            return count >= _FEWEST_ABREAST and rows < 6000 * (k + 4)
        if guide.axes is not None:
            return False
        # A packet visits the leaves of all its queries, so they must be close. They come in the order of leaves.
        first, last = leaves_of_ends(self._tree, points)
        return bool(
            0 <= (last - first) * (rows >> self._tree.depth) <= count * (16 if guide.width <= 4 else 4)
        )


@functools.lru_cache(256)
def _worth_verifying(metric: Metric, extent: Extent, item_size: int, count: int, k: int) -> float:
    """Return the rows that can be verified in a third of the time of a search without codes."""
    rows, width, *_ = extent
    return direct_work(metric, rows, width, item_size, count, k) / (3 * _SURVIVOR(width * item_size))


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
def _pack(words: np.ndarray, terms: np.ndarray, panels: Panels, first_slot: int) -> None:
    """Transpose codes into panels. Spare lanes repeat the last row, with no upper bound."""
    count, width = words.shape
    flat_words, flat_terms = words.reshape(-1), terms.reshape(-1).view(np.int32)
    for first in range(0, whole_vectors(count), SHORT):
        panel, lane = divmod(first_slot + first, LANES)
        own_words, own_terms = panels.words[panel].reshape(-1), panels.terms[panel].reshape(-1).view(np.int32)
        transpose(flat_words, first, count, width, width, own_words, lane, np.int64(LANES))
        transpose(
            flat_terms, first, count, terms.shape[1], np.int64(ROW_TERMS), own_terms, lane, np.int64(LANES)
        )
    for slot in range(first_slot + count, whole_vectors(first_slot + count)):
        panels.terms[slot // LANES, ABOVE, slot % LANES] = np.inf


def _leads(guide: Embedding | None, embedding: Embedding) -> bool:
    """Tell whether the guide's coordinates are the first of the projection's, which then serves for both."""
    if guide is None or guide.axes is None or guide.remainder or embedding.axes is None:
        return False
    return guide.centre is embedding.centre and np.array_equal(guide.axes, embedding.axes[:, : guide.width])
