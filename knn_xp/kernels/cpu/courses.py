"""Lay out one call of `scan` or `packets`: its shares for the crew, and its memory. That matters only to speed."""

import functools
from typing import NamedTuple

from knn_xp.kernels.cpu.coded import Allowance
from knn_xp.kernels.cpu.crew import threads_for
from knn_xp.kernels.cpu.groups import Room, room_for
from knn_xp.kernels.cpu.jit import CACHED_WORDS, NARROWER, Steady
from knn_xp.kernels.cpu.marking import GROUP
from knn_xp.kernels.cpu.packets import packet_words, search_packets
from knn_xp.kernels.cpu.scan import scan_words, search_block
from knn_xp.kernels.cpu.shares import Shares, shares_of
from knn_xp.kernels.cpu.vectors import SHORT

# Queries that are walked together share each panel while it is in the cache.
WALKED_TOGETHER = 256
# A tree on up to this many coordinates leaves little to scan.
_PRUNING_WIDTH = 8
# More rows than any task can verify.
_MOST_ALLOWED = 1 << 44


class Extent(NamedTuple):
    """A screen's rows, their columns, the words of their codes, and its tree's depth and coordinates."""

    rows: int
    width: int
    words: int
    depth: int
    guide_width: int

    @property
    def whole_scan(self) -> float:
        """The nanoseconds that a query takes to score every row."""
        return self.rows * (self.words + 5) * 0.01 * NARROWER

    def work(self, k: int) -> float:
        """Return the nanoseconds that a query takes."""
        scanned = self.whole_scan
        if self.depth:
            scanned = 50 * k + (scanned / 4 if self.guide_width > _PRUNING_WIDTH else 500)
        return 100 + scanned + k * (10 + self.width / 16) + self.width / 4


class Course(NamedTuple):
    """The kernel, its shares, the ``sizes`` in each seat's memory, the ``words`` of all, and the work."""

    search: Steady
    shares: Shares
    sizes: Room | int
    words: int
    work: float
    # The tasks whose allowance is pooled from the start, so that a few hard queries do not end the search.
    pooled: int
    # A task that gives up loses its work so far, so one that knows its progress may go on for longer.
    patience: int

    def allowance(self, each_query: float, k: int) -> Allowance:
        """Return the allowance, given the rows that a query may verify beyond a few times its nearest."""
        block, parts, *_ = self.shares
        each = int(min(_MOST_ALLOWED, max(-1, self.patience * block * (each_query / parts + 16 * k))))
        return Allowance(each * self.pooled, each)


@functools.lru_cache(256)
def course_for(extent: Extent, count: int, k: int, abreast: bool, threads: int, memory: int) -> Course:
    """Plan for ``count`` queries on up to ``threads``, each with ``memory`` bytes."""
    # Queries that are too few to fill the registers wait for the codes to arrive.
    work = extent.work(k) * (count + 2)
    threads, step = threads_for(work / 4, threads), SHORT if abreast else 1 if extent.depth else GROUP
    in_turn = abreast and (extent.depth > 0 or extent.rows * extent.words <= 2 * CACHED_WORDS)
    # Every part must find its own k nearest, which in a tree that prunes well is most of the work.
    can_cut = not extent.depth or (not abreast and extent.guide_width > _PRUNING_WIDTH)
    repays = extent.work(k) > 60 * (k + 4) * threads and 32 * count * k < memory
    if can_cut and repays and count < (1 if extent.depth else 4 * step) * threads:
        block, parts = count, threads
    else:
        # Several blocks each even out the threads.
        blocks = threads * max(1, count // (threads * (2 * SHORT if in_turn else WALKED_TOGETHER)))
        block, parts = min(count, -(-count // (blocks * step)) * step) if threads > 1 else count, 1
    sizes: Room | int
    if abreast:
        sizes = room_for(block, extent.rows, extent.words, k, memory, in_turn=in_turn)
        words = packet_words(sizes)
    else:
        sizes = min(block, WALKED_TOGETHER)
        words = scan_words(sizes, k, extent.depth)
    shares, words = shares_of(count, k, block, parts, threads, words)
    pooled = max(shares.seats, min(count, WALKED_TOGETHER) // block * parts)
    return Course(
        search_packets if abreast else search_block,
        shares,
        sizes,
        words,
        work,
        pooled,
        2 if abreast or not extent.depth else 1,
    )
