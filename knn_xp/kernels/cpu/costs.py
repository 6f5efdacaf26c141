"""What a search of unprepared rows takes, in nanoseconds on one core. That matters only to speed."""

import functools
import math
from typing import NamedTuple

from knn_xp.kernels.cpu.crew import threads_for
from knn_xp.kernels.cpu.formats import ROW_TERMS
from knn_xp.kernels.cpu.jit import NARROWER
from knn_xp.kernels.cpu.matrix import CACHED_BYTES
from knn_xp.kernels.cpu.singly import TOGETHER, estimates_pay
from knn_xp.kernels.cpu.staging import ALL_AT_ONCE, words_of
from knn_xp.kernels.cpu.vectors import SHORT
from knn_xp.metrics import Metric
from knn_xp.search.embedding import MOST_COLUMNS
from knn_xp.search.engines import Cost, within_reach

# For a pair, by its columns: the deciding distance of floats and of bytes, the same for cosine, and an estimate.
_DECIDE = Cost(1, 0.06 * NARROWER), Cost(1, 0.023 * NARROWER)
_COSINE = Cost(2, 0.07 * NARROWER), Cost(3, 0.04 * NARROWER)
_POWERS = Cost(18, 0.15 * NARROWER)
_ESTIMATE = Cost(0.9, 0.022 * NARROWER)
# For a row: against 16 queries, by its words; and to be coded, by its columns.
_AGAINST_A_GROUP, _CODE = Cost(0.9 * NARROWER, 0.17 * NARROWER), Cost(0.5, 0.015)
_CODE_COSINE = Cost(2, 0.06 * NARROWER)
# For a query that goes singly, by its k; and to merge the answers from one more part of the rows.
_SELECT_SINGLY, _MERGE = Cost(100, 25), Cost(100, 6)
# For a query abreast to pick a single nearest row.
_WIN = 5
# For a screen to code a row or a query, by its columns.
ENCODE_ROW = Cost(22, 0.22 * NARROWER)
_CACHED_BYTE, _FAR_BYTE = 0.008, 0.025
# To start on a block of queries abreast and on each of its groups, and the queries that share the coding of a row.
_BLOCK, _GROUP, _SHARING = 3000, 600, 256


def direct_work(metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int) -> float:
    """Return the time for each of a batch of queries."""
    return min(singly_and_abreast(metric, rows, width, item_bytes, batch, k))


def selection_work(rows: int, k: int) -> float:
    """Return the time for a query among 16 abreast to pick its nearest from their scores."""
    return 40 + k * (4 + 6 * math.log2(1 + rows / (SHORT * k)))


@functools.lru_cache(64)
def singly_and_abreast(
    metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int
) -> tuple[float, float]:
    """Return `direct_work` for each way to go. It is infinite where queries cannot go abreast."""
    in_bytes, size = item_bytes == 1, rows * width * item_bytes
    fetch = size * (_FAR_BYTE if size > CACHED_BYTES else _CACHED_BYTE)
    singly = fetch / min(batch, TOGETHER) + _SELECT_SINGLY(k)
    cosine, powers = metric.name == "cosine", metric.name == "minkowski"
    decide = _POWERS(width) if powers else (_COSINE if cosine else _DECIDE)[in_bytes](width)
    # Rows that are picked from beyond the cache must be fetched again.
    again = (size > CACHED_BYTES) / max(1, min(batch, _SHARING) * k / max(rows, 1))
    verify = decide + again * width * item_bytes * _CACHED_BYTE
    if metric.name == "hamming" or width > MOST_COLUMNS:
        return singly + rows * decide, math.inf
    estimates = item_bytes == 4 and not powers and estimates_pay(rows, width, k)
    singly += rows * _ESTIMATE(width) * (1 + 0.4 * cosine) + k * verify if estimates else rows * decide
    # Setting a group's queries side by side takes about as long as 30 rows do.
    words = words_of(metric, width, in_bytes)
    group = _GROUP + (rows + 30) * _AGAINST_A_GROUP(words)
    code = (_CODE_COSINE if cosine else _CODE)(width)
    abreast = (_BLOCK + -(-batch // SHORT) * group) / batch + (fetch + rows * code) / min(batch, _SHARING)
    wins = k == 1 and not cosine and rows * (words + ROW_TERMS) <= ALL_AT_ONCE
    select = (_WIN if wins else selection_work(rows, k)) * math.sqrt(SHORT / min(batch, SHORT))
    verified = 0 if in_bytes and not (cosine or powers) else within_reach(metric, rows, width, k)
    return singly, abreast + select + verified * verify


class Way(NamedTuple):
    """Whether queries go abreast, how many a thread takes at a time, and into how many parts the rows are cut."""

    abreast: bool
    block: int
    parts: int


def quickest_way(
    metric: Metric, rows: int, width: int, item_bytes: int, count: int, k: int, threads: int, memory: int
) -> Way:
    """Choose whether up to ``threads``, each with ``memory`` bytes, share a job by its queries or by its rows."""
    threads = threads_for(count * direct_work(metric, rows, width, item_bytes, count, k), threads)
    times = {}
    # A group takes the memory of 16 queries, however few it has.
    for abreast in (False, True) if 300 * width < memory and rows else (False,):
        step = SHORT if abreast else 1
        # Several blocks each even out the threads, if a block is long enough to share the coding of the rows.
        blocks = threads * max(1, count // (threads * _SHARING)) if threads > 1 else 1
        block = min(count, -(-count // (blocks * step)) * step)
        each = singly_and_abreast(metric, rows, width, item_bytes, block, k)[abreast]
        times[Way(abreast, block, 1)] = blocks // threads * block * each
        if (parts := min(threads, rows // (2 * k))) > 1 and 32 * count * k < memory:
            each = singly_and_abreast(metric, -(-rows // parts), width, item_bytes, count, k)[abreast]
            times[Way(abreast, count, parts)] = count * (each + (parts - 1) * _MERGE(k))
    return min(times, key=times.__getitem__)
