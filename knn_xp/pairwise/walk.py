"""Cut the matrix into tiles that fit the memory limit and the cache, and share them among threads."""

import math

from knn_xp.compat import HOST, Array, move, namespace, slices
from knn_xp.metrics import LANES
from knn_xp.pairwise.tiles import Block, Filler
from knn_xp.resources import run
from knn_xp.search.plan import Setting

# On the host a tile, and the rows that it comes from, should stay in cache.
_CACHED_CELLS = 1 << 16
_CACHED_VALUES = 1 << 17
# A tile that takes no memory is long enough to hide the interpreter.
_WRITTEN_CELLS = 1 << 19
# Temporaries for each cell of a tile when all are in doubt, and for each value of a row being prepared.
_CELL_BYTES = 64
_VALUE_BYTES = 48
# Up to this many rows on each side, planning tiles would take a good part of the job.
_ONE_TILE = 256


def most_rows(setting: Setting, width: int) -> int:
    """Return how many rows a thread may prepare at once."""
    return max(1, setting.resources.for_tile // (_VALUE_BYTES * (width + 2)))


def walk(
    left: Array, right: Array, matrix: Array, filler: Filler, setting: Setting, threads: int, mirror: bool
) -> None:
    """Fill ``matrix``. The shorter array is kept prepared in bands, and the longer passes by in strips.

    With ``mirror`` the arrays are one, and only the tiles on and under the diagonal are measured.
    """
    height, length, work = left.shape[0], right.shape[0], setting.backend.work
    if (
        threads == 1
        and not mirror
        and max(height, length) <= min(_ONE_TILE, most_rows(setting, 2 * _ONE_TILE + left.shape[1]))
    ):
        ours = filler.prepare(slice(0, height), move(left, work))
        filler.fill(ours, filler.prepare(slice(0, length), move(right, work)), matrix)
        return
    keep_left = height < length
    kept, passing = (left, right) if keep_left else (right, left)
    strip_rows, band_rows = _tile_shape(
        passing.shape[0],
        kept.shape[0],
        kept.shape[1],
        setting,
        threads,
        square=mirror,
        held=filler.holds_a_tile,
    )
    bands_at_once = max(1, setting.resources.for_rows // (band_rows * (24 * kept.shape[1] + 32) + 2048))
    bands: dict[int, Block] = {}

    def prepare(rows: Array, span: slice) -> Block:
        return filler.prepare(span, move(rows[span, :], work))

    def keep(span: slice) -> None:
        bands[span.start] = prepare(kept, span)

    def visit(span: slice) -> None:
        strip = bands[span.start] if mirror and span.start in bands else prepare(passing, span)
        for start in sorted(bands):
            if mirror and start > span.start:
                return
            filler.fill(*((bands[start], strip) if keep_left else (strip, bands[start])), matrix)
            if mirror:
                _mirror(matrix, span, bands[start].span)

    for chunk in slices(kept.shape[0], bands_at_once * band_rows):
        bands.clear()
        run(keep, slices(chunk.stop, band_rows, chunk.start), threads)
        # Under the diagonal the last strips are the longest, so they go first.
        run(visit, list(slices(passing.shape[0], strip_rows, chunk.start * mirror))[::-1], threads)


def _tile_shape(
    passing: int, kept: int, width: int, setting: Setting, threads: int, *, square: bool, held: bool
) -> tuple[int, int]:
    """Return the rows in a strip and in a band."""
    cells, rows = max(1, setting.resources.for_tile // _CELL_BYTES), most_rows(setting, width)
    if setting.backend.work is HOST:
        cells, rows = min(cells, _CACHED_CELLS), min(rows, max(_CACHED_VALUES // width, 4 * LANES))
    if not (held or square):
        cells = _WRITTEN_CELLS
    if square:
        side = _share(kept, min(rows, math.isqrt(cells)), 2 * threads - 1)
        return side, side
    band = _share(kept, min(rows, math.isqrt(cells)), 1)
    # Kernels pad a band to whole panels.
    return _share(passing, min(rows, cells // max(band, min(LANES, math.isqrt(cells)))), threads), band


def _share(count: int, most: int, takers: int) -> int:
    """Return the size of parts, in whole panels if ``most`` allows, that leave some for all ``takers``."""
    size = min(most, -(-count // (takers * LANES)) * LANES)
    return size - size % LANES or size


def _mirror(matrix: Array, rows: slice, columns: slice) -> None:
    """Copy a tile to its place above the diagonal, or make one on the diagonal agree with itself."""
    tile = matrix[rows, columns]
    matrix[columns, rows] = tile.T if rows != columns else namespace(matrix).minimum(tile, tile.T)
