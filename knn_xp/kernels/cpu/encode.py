"""Round rows to codes, measuring each row's rounding error as it is made."""

import functools
import math
from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.distance import accumulate, combine
from knn_xp.kernels.cpu.formats import (
    ABOVE,
    BELOW,
    BITS,
    FLOAT32,
    INT8,
    INT8_LEVELS,
    OWN,
    QUERY_TERMS,
    STEP,
    TOTAL,
    UINT8,
    Format,
    format_of,
    summation,
)
from knn_xp.kernels.cpu.jit import Steady, inline
from knn_xp.kernels.cpu.matrix import Matrix, as_matrix, fetch_ahead, values
from knn_xp.kernels.cpu.projecting import project
from knn_xp.kernels.cpu.ranges import is_safe, largest_value
from knn_xp.kernels.cpu.vectors import (
    absolute,
    cast,
    lanes_above,
    larger_size,
    largest_size,
    load,
    maximum,
    minimum,
    nonzero,
    rint,
    splat,
    store,
    total,
)
from knn_xp.metrics import LANES
from knn_xp.search.embedding import CLIP, UNDERFLOW, Embedding
from knn_xp.search.prepare import require_finite

# Two codes no longer than this, rounding included, have a dot product that fits int32.
_LONGEST_CODE = 46_000.0


class Codes(NamedTuple):
    """Rows as 32-bit ``words``, with the ``terms`` that ``formats`` names for each."""

    words: np.ndarray
    terms: np.ndarray

    @property
    def points(self) -> np.ndarray:
        return self.words.view(np.float32)


def encode(
    rows: np.ndarray, embedding: Embedding, form: Format, *, unsigned: bool = False, longest: float = math.inf
) -> Codes:
    """Return the codes of ``rows`` in the given format. ``unsigned`` offsets int8 codes to start at 0.

    Their slack holds against codes no longer than ``longest``.
    """
    if embedding.axes is not None:
        return recode(projected(rows, embedding), form, unsigned=unsigned)
    return _unprojected(rows, embedding, form, unsigned, longest)


def longest_code(own_terms: np.ndarray) -> float:
    """Bound the length of Euclidean codes by their ``OWN`` terms. The least bound keeps `_from_afar` from underflow."""
    return math.sqrt(own_terms.max()) * (1 + 2.0**-18) + 2.0**-20


def projected(rows: np.ndarray, embedding: Embedding) -> Codes:
    """Return the projected points of ``rows`` as float32 codes, which bound distances only from below."""
    exact_squares = format_of("float32", 2, rows.shape[1])
    centred = _unprojected(rows, embedding, exact_squares, False)
    return Codes(project(embedding, centred.points, centred.terms).view(np.int32), centred.terms)


def recode(points: Codes, form: Format, *, unsigned: bool) -> Codes:
    """Round float32 codes to another format, adding to their slack."""
    codes = _unprojected(points.points, _identity(points.words.shape[1]), form, unsigned)
    codes.terms[:, :STEP] += points.terms[:, :STEP] * np.float32(1 + summation(points.words.shape[1]))
    return codes


@functools.lru_cache(16)
def _identity(width: int) -> Embedding:
    return Embedding(np.zeros(width), 1.0)


def _unprojected(
    rows: np.ndarray, embedding: Embedding, form: Format, unsigned: bool, longest: float = math.inf
) -> Codes:
    count, width = rows.shape
    # Vectors are written whole, so each row spills into the next, and the last into this padding.
    words, terms = np.empty(count * form.words + LANES, np.int32), np.empty((count, QUERY_TERMS), np.float32)
    codes = Codes(words[:-LANES].reshape(count, form.words), terms)
    one = _bitmap_value(rows, embedding) if form.code == BITS else 0
    # Only the rounding of `scale` separates a bitmap's codes from its points.
    slack = 2.0**-21 * width if form.norm and one != 1 else 0.0
    if one and _pack_bits(as_matrix(rows), one, slack, *codes):
        return codes
    points = np.empty((min(count, LANES, 1 + 4096 // width), -(-width // LANES) * LANES), np.float32)
    mapping = embedding.centre, embedding.scale, embedding.unit, embedding.low, embedding.high
    scratch = points, np.empty((4, LANES), np.float32)
    if count and not _encode(
        as_matrix(rows), *mapping, form, INT8_LEVELS * unsigned, longest, *scratch, words, terms
    ):
        require_finite(rows)
    return codes


def _bitmap_value(rows: np.ndarray, embedding: Embedding) -> int:
    """Return the byte that becomes a set bit, if the rows are bytes and 0 becomes a clear one. Otherwise return 0."""
    one = min(255, max(1, round(1 / embedding.scale)))
    in_bytes = rows.itemsize == 1 and rows.dtype.kind in "ub"
    return one if in_bytes and embedding.scale == 1 / one and not np.count_nonzero(embedding.centre) else 0


@Steady
def _pack_bits(rows: Matrix, one: int, slack: float, words: np.ndarray, terms: np.ndarray) -> bool:
    """Pack bytes that are all 0 or ``one``, as bitmaps are, and tell whether they were."""
    strays = splat(0, np.uint8)
    for row, own in enumerate(terms):
        own[BELOW], own[ABOVE], own[STEP], own[OWN], own[TOTAL] = slack, slack, 1, 0, 0
        for word in range(words.shape[1]):
            given = load(rows.data, np.uint8, row * rows.width + word * LANES, rows.width - word * LANES)
            ones = nonzero(given)
            strays, words[row, word] = strays | (ones & nonzero(given - one)), lanes_above(ones, 0)
    return not lanes_above(nonzero(strays), 0)


@Steady
def _encode(
    rows: Matrix,
    centre: np.ndarray,
    scale: float,
    unit: bool,
    low: float,
    high: float,
    form: Format,
    offset: int,
    longest: float,
    points: np.ndarray,
    figures: np.ndarray,
    words: np.ndarray,
    terms: np.ndarray,
) -> bool:
    """Fill in ``words`` and ``terms``, and tell whether all the values were plainly finite.

    Each step runs over a few rows before the next starts, so that the processor can overlap short rows.
    """
    width, finite, measuring = rows.width, True, 1 + summation(rows.width)
    sizes, lengths, inverses, losses = figures[0], figures[1], figures[2], figures[3]
    for first in range(0, len(terms), len(points)):
        block = terms[first : first + len(points)]
        for row, own in enumerate(block):
            shrink, own[BELOW], own[ABOVE] = _to_unit_length(rows, first + row) if unit else (1.0, 0.0, 0.0)
            sizes[row], own[OWN] = _to_point(rows, first + row, centre, scale, unit, shrink, points[row])
        for row, own in enumerate(block):
            if not sizes[row] <= CLIP:
                finite &= sizes[row] < math.inf
                sizes[row], own[OWN], own[ABOVE] = CLIP, _clip(points[row], width, -CLIP, CLIP), math.inf
            lengths[row] = np.sqrt(own[OWN] * np.float32(width if form.norm == 1 else 1))
            own[STEP], own[TOTAL], losses[row] = 1, 0, 0
        if form.code == FLOAT32:
            for row in range(len(block)):
                for column in range(0, width, LANES):
                    store(words, (first + row) * width + column, load(points[row], np.float32, column, LANES))
        elif form.code <= UINT8:
            for row, own in enumerate(block):
                start = (first + row) * form.words
                own[OWN], losses[row], clipped = _to_unsigned(
                    points[row], width, low, high, form, words, start
                )
                if clipped:
                    lengths[row], own[ABOVE] = (
                        high * (width if form.norm == 1 else math.sqrt(width)),
                        math.inf,
                    )
        else:
            by_size = np.float32(1 / (INT8_LEVELS if form.code == INT8 else 32_000))
            by_length = np.float32(measuring / _LONGEST_CODE)
            for row, own in enumerate(block):
                own[STEP] = max(sizes[row] * by_size, lengths[row] * by_length, np.float32(UNDERFLOW))
                inverses[row] = np.float32(1) / own[STEP]
            for row, own in enumerate(block):
                rounding, start = (own[STEP], inverses[row], offset), (first + row) * form.words
                own[OWN], losses[row], own[TOTAL] = _to_signed(
                    points[row], width, rounding, form, words, start
                )
                if lengths[row] > 2 * longest:
                    own[STEP], losses[row] = _from_afar(
                        points[row], width, own[STEP], own[OWN], losses[row], longest
                    )
        for row, own in enumerate(block):
            lost = np.sqrt(losses[row]) if form.norm == 2 else losses[row]
            # Rounding to float32, and each later operation, errs by 2**-24 of a coordinate at most.
            slack = (lost + 2.0**-21 * lengths[row] + UNDERFLOW) * (measuring * measuring)
            if form.norm == 0:
                # Codes that differ come from values that differ. Only codes that lose nothing say the converse.
                lossless = rows.item_size == 1 and scale >= 2.0**-8 and lost == 0
                slack, own[ABOVE] = 0.0, own[ABOVE] if lossless else math.inf
            own[BELOW], own[ABOVE] = own[BELOW] + slack, own[ABOVE] + slack
            own[OWN] = (1 - form.cancellation) * own[OWN] * own[STEP] * own[STEP]
    return finite


@inline
def _to_point(
    rows: Matrix, row: int, centre: np.ndarray, scale: float, unit: bool, shrink: float, point: np.ndarray
) -> tuple[np.float32, np.float32]:
    """Write a row's float32 point, and return its largest size and its squared length."""
    sizes = squares = splat(0, np.float32)
    for column in range(0, rows.width, LANES):
        fetch_ahead(rows, row, column)
        exact = values(rows, row, column)
        if unit:
            exact = exact * shrink
        rounded = cast((exact - load(centre, np.float64, column, rows.width - column)) * scale, np.float32)
        sizes, squares = larger_size(sizes, absolute(rounded)), squares + rounded * rounded
        store(point, column, rounded)
    return largest_size(sizes), total(squares)


@inline
def _to_unit_length(rows: Matrix, row: int) -> tuple[float, float, float]:
    """Return the factor that gives a row length 1, and what to add to its slack below and above."""
    squares = splat(0, np.float64)
    for column in range(0, rows.width, LANES):
        fetch_ahead(rows, row, column)
        exact = values(rows, row, column)
        squares = squares + exact * exact
    if is_safe(total(squares)):
        return 1 / math.sqrt(total(squares)), 0.0, 0.0
    # A row of zeros is nearer the others as a point than by its cosine distance. An extreme row has no bound.
    return 0.0, 0.0 if largest_value(rows, row) == 0 else math.inf, math.inf


@inline
def _clip(point: np.ndarray, width: int, low: float, high: float) -> np.float32:
    """Clip a point in place, and return its squared length."""
    squares = splat(0, np.float32)
    for column in range(0, width, LANES):
        clipped = minimum(maximum(load(point, np.float32, column, LANES), low), high)
        squares = squares + clipped * clipped
        store(point, column, clipped)
    return total(squares)


@inline
def _to_unsigned(
    point: np.ndarray, width: int, low: float, high: float, form: Format, words: np.ndarray, start: int
) -> tuple[float, float, bool]:
    """Write bits or bytes. Return their sum, the rounding as `combine` measures it, and whether any was clipped."""
    sums = errors = beyond = splat(0, np.float32)
    for column in range(0, width, LANES):
        given = load(point, np.float32, column, LANES)
        clipped = minimum(maximum(given, low), high)
        code = rint(clipped)
        sums, beyond = sums + code, larger_size(beyond, absolute(given - clipped))
        errors = accumulate(form.norm, errors, clipped - code)
        if form.code == BITS:
            words[start + column // LANES] = lanes_above(code, 0.5)
        else:
            store(words, 4 * start + column, cast(cast(code, np.int32), np.uint8))
    return total(sums), combine(form.norm, errors), lanes_above(beyond, 0) != 0


@inline
def _to_signed(
    point: np.ndarray,
    width: int,
    rounding: tuple[float, float, int],
    form: Format,
    words: np.ndarray,
    start: int,
) -> tuple[int, float, int]:
    """Write multiples of a step. Return the code's and the rounding's squared lengths, and a query's sum."""
    step, inverse, offset = rounding
    errors, squares, sums = splat(0, np.float32), splat(0, np.int32), splat(0, np.int32)
    for column in range(0, width, LANES):
        given = load(point, np.float32, column, LANES)
        steps = rint(given * inverse)
        code, lost = cast(steps, np.int32), given - steps * step
        errors, squares, sums = errors + lost * lost, squares + code * code, sums + code
        if form.code == INT8:
            store(words, 4 * start + column, cast(code + offset, np.uint8))
        else:
            store(words, 2 * start + column, cast(code, np.int16))
    return total(squares), total(errors), 0 if offset else total(sums)


@inline
def _from_afar(
    point: np.ndarray, width: int, step: float, squared_code: float, loss: float, longest: float
) -> tuple[float, float]:
    """Return the step that makes a code as long as its point, and the squared rounding as short codes see it.

    Seen from near the origin, two far points at the same distance from it differ by only their angle (Ptolemy).
    """
    squares = splat(0, np.float64)
    for column in range(0, width, LANES):
        exact = cast(load(point, np.float32, column, LANES), np.float64)
        squares = squares + exact * exact
    length, steps = math.sqrt(total(squares)), math.sqrt(np.float64(squared_code))
    lost = math.sqrt(loss) + abs(length - step * steps)
    return length / steps, (lost * longest / length) ** 2
