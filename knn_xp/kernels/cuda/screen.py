"""The screens of the CUDA kernels: a scan for keys, then one kernel that verifies and selects."""

import functools
import math
from typing import NamedTuple

import numpy as np

from knn_xp.compat import Array, put_rows, take_rows
from knn_xp.kernels.cuda.code import DEPTH, STEP_BYTES, STRIP, Bound, Coder, code_bytes
from knn_xp.kernels.cuda.launch import (
    MOST_SHARED,
    Macros,
    c_type,
    empty,
    launch,
    pair_macros,
    readable,
    readable_size,
)
from knn_xp.metrics import LANES
from knn_xp.search.plan import NotPruning, Plan, Setting
from knn_xp.search.prepare import require_finite
from knn_xp.search.select import Neighbours, merge
from knn_xp.search.survey import golden_step

# Threads that share a pair, and the most in a block.
_TEAM, _MOST_THREADS = 8, 1024
# Threads that a multiprocessor runs at once, at the registers that these kernels take.
_RESIDENT = 1024
_MOST_MEMBER_BITS = 9
# The rows that a multiprocessor verifies in the time that it takes just to start on another plan.
_WHILE_FALLING_BACK = 1 << 14
# The steps that a warp of the scan takes in one block.
_RUN = 192
_QUERY_WARPS, _ROW_WARPS, _STAGES = 2, 2, 3
SCAN_SHAPE = ("QUERY_WARPS", _QUERY_WARPS), ("ROW_WARPS", _ROW_WARPS), ("STAGES", _STAGES), ("DEPTH", DEPTH)


class _Keys(NamedTuple):
    """Each query's two lowest keys in each group of ``2**member_bits`` slots, and its slack if it was coded."""

    lowest: Array
    member_bits: int
    slacks: Array | None = None


class MeasuringScreen:
    """No screening: the keys come from every pair's deciding distance."""

    engine = "compiled"

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None:
        require_finite(rows)
        self._rows, self._setting, self._plan = readable(rows), setting, plan
        self._processors = _processors(rows.device.id)
        self._stride, self._bound, self._coded_bytes = 1, Bound(), 0

    @staticmethod
    def row_bytes(rows: Array, plan: Plan) -> int:
        # A copy is allowed for, as rows of another dtype or order need one.
        return int(rows.shape[1]) * readable_size(rows)

    def tiling(self, queries: int, k: int, like: Array) -> tuple[int, int]:
        groups = self._groups(self._member_bits(queries, k))
        # A query may be fetched as 64-bit numbers, and then converted.
        memory = 8 * groups + 128 * k + self._coded_bytes + 16 * self._rows.shape[1] + 64
        blocks = -(-queries * memory // self._setting.resources.for_tile)
        return -(-queries // max(1, blocks)), 1

    def arrange(self, queries: Array) -> None:
        return None

    def nearest(
        self, queries: Array, k: int, radii: Array, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        queries, count = readable(queries), queries.shape[0]
        size = self._block_size(count, k)
        allowed = self._plan.allowed_pairs(len(self._rows), count, k)
        allowed = max(allowed + _WHILE_FALLING_BACK * self._processors, 0)
        found, unfinished = self._settle(
            queries, k, radii, size, 1, min((32 * size + 16 * k) * count, allowed)
        )
        if unfinished.shape[0]:
            # A query with many rows to verify would keep the whole card waiting for its one small block.
            count, left = len(unfinished), (take_rows(queries, unfinished), k, take_rows(radii, unfinished))
            parts = min(self._processors // count, len(self._rows) // (16 * k + _MOST_THREADS))
            again, failed = self._settle(*left, self._block_size(count, k), max(1, parts), allowed)
            if failed.shape[0]:
                raise NotPruning
            for values, update in zip(found, again, strict=True):
                put_rows(values, unfinished, update)
        return found

    def _block_size(self, queries: int, k: int) -> int:
        """Return the threads in a query's block. Few queries get many, so as to fill the card."""
        threads = max(LANES, k, math.isqrt(512 * _RESIDENT * self._processors // queries))
        return min(_MOST_THREADS, 1 << threads.bit_length() - 1)

    def _settle(
        self, queries: Array, k: int, radii: Array, threads: int, parts: int, allowed: float
    ) -> tuple[Neighbours, Array]:
        """Search with ``parts`` blocks for each query, which may each verify their share of ``allowed`` rows.

        Return the answers, and the queries that have none because a block gave up.
        """
        count, keys = queries.shape[0], self._scan(queries, k)
        groups = keys.lowest.shape[1]
        groups_each = -(-groups // parts)
        parts = -(-groups // groups_each)
        blocks, room = count * parts, 2 * max(threads, 2 * k)
        found = Neighbours(empty((count, parts * k), np.float64), empty((count, parts * k), np.int64))
        gave_up, fits = empty(1 + blocks, np.int32, zeroed=True), 16 + 12 * room <= MOST_SHARED
        launch(
            "settle",
            self._pair_macros(queries),
            *(blocks, threads),
            *(queries, self._rows, *self._rows.shape, self._stride),
            *(keys.lowest, groups, groups_each, keys.member_bits, radii, keys.slacks, *self._bound),
            *(k, room, None if fits else empty((blocks, room * 3 // 2), np.float64)),
            *(int(min(allowed / blocks, 2**62)), gave_up, *found),
            shared=16 + 12 * room * fits,
        )
        return merge(found, k=k) if parts > 1 else found, gave_up[1 : 1 + int(gave_up[0])]

    def _pair_macros(self, queries: Array) -> Macros:
        return pair_macros(self._setting.metric, c_type(queries), c_type(self._rows))

    def _member_bits(self, queries: int, k: int) -> int:
        """Balance the cost of more keys against that of verifying a whole group when it holds two neighbours."""
        count, width = self._rows.shape
        balanced = (12 * (count / (k + 1)) ** 2 / (width * self._rows.itemsize + 128)) ** (1 / 3)
        to_fit = 32 * queries * count / self._setting.resources.for_tile
        members = min(balanced, max(to_fit, self._most_members(queries)))
        return max(1, min(_MOST_MEMBER_BITS, round(math.log2(members))))

    def _most_members(self, queries: int) -> float:
        """Return the largest group that leaves work for every multiprocessor."""
        return float(queries * self._rows.shape[0] * _TEAM / (2 * _RESIDENT * self._processors))

    def _groups(self, member_bits: int) -> int:
        slots = -(-int(self._rows.shape[0]) // STRIP) * STRIP
        return 4 * -(-slots // (4 << member_bits))

    def _blank_keys(self, count: int, k: int) -> _Keys:
        member_bits = self._member_bits(count, k)
        return _Keys(empty((count, self._groups(member_bits), 2), np.int32), member_bits)

    def _scan(self, queries: Array, k: int) -> _Keys:
        keys = self._blank_keys(queries.shape[0], k)
        count, groups, _ = keys.lowest.shape
        launch(
            "measure",
            self._pair_macros(queries),
            *(-(-count * groups * _TEAM // 256), 256),
            *(queries, count, self._rows, *self._rows.shape, groups, keys.member_bits, keys.lowest),
        )
        return keys


class TensorScreen(MeasuringScreen):
    """The keys come from codes, on tensor cores."""

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None:
        super().__init__(rows, plan, setting)
        self._coder = coder = Coder(plan, setting, rows.shape[1])
        self._stride, self._bound = golden_step(rows.shape[0]), coder.bound
        self._coded, self._coded_bytes = coder.encode(self._rows, self._stride), coder.steps * STEP_BYTES

    @staticmethod
    def row_bytes(rows: Array, plan: Plan) -> int:
        return MeasuringScreen.row_bytes(rows, plan) + code_bytes(str(plan.code), rows.shape[1]) + 4

    def _strips_each(self, queries: int) -> float:
        """Return the strips of rows for each warp, were there two blocks for each multiprocessor."""
        tiles = -(-queries // (_QUERY_WARPS * STRIP))
        return float(tiles * self._rows.shape[0] / (STRIP * _ROW_WARPS * 2 * self._processors))

    def _most_members(self, queries: int) -> float:
        return STRIP // 4 * max(1.0, self._strips_each(queries) / 4)

    def _scan(self, queries: Array, k: int) -> _Keys:
        coder, count = self._coder, queries.shape[0]
        coded, keys = coder.encode(queries), self._blank_keys(count, k)
        strips, strips_a_group = self._coded.terms.shape[0] // STRIP, max(1, 4 * 2**keys.member_bits // STRIP)
        # A long run repays filling the pipeline, and short ones even out the multiprocessors.
        run = min(_RUN / coder.steps, self._strips_each(count) / 8, -(-strips // _ROW_WARPS))
        run = max(1, math.ceil(run / strips_a_group)) * strips_a_group
        launch(
            "scan",
            (*coder.macros, *SCAN_SHAPE),
            -(-count // (_QUERY_WARPS * STRIP)) * -(-strips // (_ROW_WARPS * run)),
            LANES * _QUERY_WARPS * _ROW_WARPS,
            *(coded.codes, coded.terms, count, self._coded.codes, self._coded.terms, strips),
            *(coder.steps, coder.weight, run, keys.lowest.shape[1], keys.member_bits, keys.lowest),
            shared=_STAGES * (_QUERY_WARPS + _ROW_WARPS) * DEPTH * STRIP * STEP_BYTES,
        )
        return keys._replace(slacks=coded.slacks)


@functools.cache
def _processors(gpu: int) -> int:
    import cupy

    return int(cupy.cuda.Device(gpu).attributes["MultiProcessorCount"])
