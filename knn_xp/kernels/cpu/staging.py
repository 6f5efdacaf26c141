"""Search rows that have not been prepared, by coding a few at a time as groups of queries pass over them.

The codes lose so little that only the queries need slack: bytes are compared exactly, and the rest in float32.
A row whose cosine distances have no bounds is coded as NaN, which survives for every query. So are the first k rows
of zeros. Later ones tie with those and lose, so they are coded as infinite.
"""

import math

import numpy as np

from knn_xp.kernels.cpu.abreast import FINISH, PAUSE, Run, advance, begin
from knn_xp.kernels.cpu.bounds import Judge
from knn_xp.kernels.cpu.distance import COSINE, Measure, measure_of
from knn_xp.kernels.cpu.formats import (
    ABOVE,
    BELOW,
    FLOAT32,
    OWN,
    ROW_TERMS,
    SQUARES_UINT8,
    Format,
    format_of,
    term_place,
)
from knn_xp.kernels.cpu.groups import (
    LINE,
    Group,
    Room,
    Search,
    divide,
    group_of,
    line_start,
    room_for,
    words_in,
)
from knn_xp.kernels.cpu.jit import (
    HAS_INTEGER_PRODUCTS,
    HAS_VNNI,
    cut,
    helper,
    inline,
    layer,
    shared,
    whole_vectors,
)
from knn_xp.kernels.cpu.matrix import MOST_BYTE_COLUMNS, Matrix, eight_values, fetch_ahead, next_stack, values
from knn_xp.kernels.cpu.ranges import largest_value, unsafe_lanes
from knn_xp.kernels.cpu.scouting import runs_to_scout, scout
from knn_xp.kernels.cpu.stacks import STACK, one_for_each_row, row_totals, zeros_8
from knn_xp.kernels.cpu.vectors import (
    SHORT,
    absolute,
    add_products,
    cast,
    lane_of,
    larger_size,
    largest_size,
    load,
    load_short,
    maximum,
    minimum,
    paired_products,
    root,
    splat,
    splat_short,
    store,
    total,
    where_less,
)
from knn_xp.kernels.cpu.winners import pick_winners
from knn_xp.metrics import LANES, Metric, Reach
from knn_xp.search.embedding import UNDERFLOW

# In words: the most that are coded once for all groups, and otherwise those that are coded at a time.
ALL_AT_ONCE, _AT_A_TIME = 1 << 17, 1 << 13
# What rounding float64 to float32 can do to a query and to a row as far from the centre, with as much to spare.
_ROUNDING = 2.0**-22
# Each group that has a clear winner for k=1 earns a try, up to this many, and each that has none costs two.
_TRIES = 12
# Without VNNI, bytes are multiplied as 16-bit numbers.
_BYTES_IN_A_WORD = 4 if HAS_VNNI else 2


def words_of(metric: Metric, width: int, in_bytes: bool) -> int:
    """Return the words in a row's code. Bytes are packed, unless too few to repay it or enough to overflow."""
    squares = metric.norm == 2 and metric.name != "cosine"
    packed = in_bytes and HAS_INTEGER_PRODUCTS and squares and 8 <= width <= MOST_BYTE_COLUMNS
    return -(-width // _BYTES_IN_A_WORD) if packed else width


def abreast_figures(
    metric: Metric, count: int, rows: int, width: int, in_bytes: bool, k: int, memory: int
) -> tuple[tuple[float, ...], int]:
    """Return the figures that `nearest_abreast` takes for so many queries and rows, and its words of memory."""
    form = format_of("float32", measure_of(metric).norm, width, metric.spread(width))
    if (words := words_of(metric, width, in_bytes)) < width:
        form = form._replace(comparison=SQUARES_UINT8)
    in_turn = rows * (words + ROW_TERMS) <= min(ALL_AT_ONCE, memory // 16)
    tile = whole_vectors(rows if in_turn else 1 + _AT_A_TIME // (words + ROW_TERMS))
    runs = runs_to_scout(metric, count, rows, words, k) if in_turn else 0
    room = room_for(count, rows, words, k, memory, in_turn=in_turn)
    margins = form.stretch, form.spread, *metric.reach(width, metric.norm), 0 if in_bytes else UNDERFLOW
    figures = form.comparison, words, tile, runs, *room, *margins, _ROUNDING
    return figures, LINE + sum(_stage_sizes(tile, runs, words, width)) + words_in(room)


@shared
def _stage_sizes(tile: int, runs: int, words: int, width: int) -> tuple[int, int, int, int, int, int]:
    """Return the words for scouted scores, rows' terms, their codes, queries' codes, spans and the centre."""
    # Codes are written in whole vectors, which spill over.
    codes, asked = tile * words + LANES, SHORT * words + LANES
    return SHORT * runs, tile * ROW_TERMS, codes, asked, 2 * runs + 2, 2 * (width + LANES)


@layer
def nearest_abreast(
    figures: np.ndarray,
    measure: Measure,
    queries: Matrix,
    rows: Matrix,
    first: int,
    last: int,
    radii: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    memory: np.ndarray,
) -> bool:
    """Fill in the answers from a span of the rows, and tell whether all the values were plainly finite."""
    comparison, words, tile, runs = int(figures[0]), int(figures[1]), int(figures[2]), int(figures[3])
    room = Room(int(figures[4]), int(figures[5]), int(figures[6]), int(figures[7]), int(figures[8]))
    stretch, spread, factor, offset, rooted, underflow, rounding = figures[9:]
    form = Format(FLOAT32, comparison, measure.norm, words, 0.0, stretch, spread)
    judge = Judge(measure, rows, memory[:0], Reach(factor, offset, rooted > 0), 1.0, stretch)
    groups, lists, ranking, deferred = divide(memory, room)
    no_terms = lists[:0].view(np.float32)
    search = Search(form, judge, no_terms, queries, distances, indices, groups, lists, ranking, deferred)
    sizes, rest = _stage_sizes(tile, runs, words, rows.width), memory[words_in(room) :]
    lowest, rest = cut(rest[line_start(rest) :], sizes[0])
    terms, rest = cut(rest, sizes[1])
    codes, rest = cut(rest, sizes[2])
    asked, rest = cut(rest, sizes[3])
    spans, rest = cut(rest, sizes[4])
    unit = measure.metric == COSINE
    centred = max(queries.item_size, rows.item_size) == 8 and not unit
    centre, zeros = rest[: sizes[5] if centred else 0].view(np.float64), rest[: np.int64(unit)]
    _find_centre(queries, len(radii), centre)
    terms[:] = 0
    tries = _TRIES * (distances.shape[1] == len(groups) == 1 and 0 < last - first <= tile and not unit)
    finite, count, own = True, len(radii), lists[:SHORT]
    for base in range(0, count, SHORT * len(groups)):
        starts = range(base, min(count, base + SHORT * len(groups)), SHORT)
        for number, query in enumerate(starts):
            group = group_of(search, number)
            zeros[:], stop = SHORT, min(count, query + SHORT)
            finite &= _code(form, queries, query, stop, zeros, centre, asked, own, np.bool_(True))
            begin(search, group, query, radii, asked, np.int64(0))
            _give_terms(
                search, group, own, min(SHORT, count - query), underflow, rounding * (centred or unit)
            )
        zeros[:] = distances.shape[1]
        for start in range(first, last, tile):
            stop = min(last, start + tile)
            if not base or last - first > tile:
                finite &= _code(form, rows, start, stop, zeros, centre, codes, terms, np.bool_(False))
            spans[0], spans[1] = 0, stop - start
            run = Run(codes, terms.view(np.float32), False, start)
            if tries > 0:
                if pick_winners(search, base, run, stop - start):
                    tries = min(tries + 1, _TRIES)
                    continue
                tries -= 2
            for number, query in enumerate(starts):
                listed = (
                    scout(search, number, run, stop - start, lowest.view(np.float32), spans) if runs else 2
                )
                advance(search, number, query, run, spans[:listed], FINISH if stop == last else PAUSE)
    return finite


@inline
def _find_centre(queries: Matrix, count: int, centre: np.ndarray) -> None:
    """Fill ``centre`` with the median of three queries, over and over, so that a vector can start at any column."""
    if len(centre):
        for column in range(0, queries.width, LANES):
            one, two = values(queries, 0, column), values(queries, count // 2, column)
            three = values(queries, count - 1, column)
            store(centre, column, maximum(minimum(one, two), minimum(maximum(one, two), three)))
        for column in range(queries.width, len(centre)):
            centre[column] = centre[column - queries.width]


@helper
def _code(
    form: Format,
    rows: Matrix,
    first: int,
    last: int,
    zeros: np.ndarray,
    centre: np.ndarray,
    words: np.ndarray,
    terms: np.ndarray,
    are_queries: bool,
) -> bool:
    """Write the codes of some rows or queries, and the own terms of bytes. Tell whether all are finite.

    ``zeros`` is empty, or under cosine counts down the rows of zeros that are still wanted.
    """
    if len(zeros):
        return _as_unit_length(rows, first, last, zeros, words)
    if form.comparison != SQUARES_UINT8:
        return _as_float32(rows, first, last, centre, words)
    # |x - q|^2 = |x - 128|^2 + (|q|^2 - |128|^2) - 2 x.(q - 128), also over the zeros that pad both to a vector.
    shift, middle = (128, 0) if are_queries else (0, 128)
    for row in range(last - first):
        squares = splat_short(0, np.int32)
        for column in range(0, rows.width, LANES):
            fetch_ahead(rows, first + row, column)
            given = load(rows.data, np.uint8, (first + row) * rows.width + column, rows.width - column)
            centred = cast(given, np.int16) - middle
            squares = squares + paired_products(centred, centred)
            position = row * form.words * _BYTES_IN_A_WORD + column
            if HAS_VNNI:
                store(words, position, given - shift)
            else:
                store(words, position, cast(given, np.int16) - shift)
        place = row if are_queries else term_place(row, OWN)
        terms[np.uint64(place)] = total(squares) - shift * shift * whole_vectors(rows.width)
    return True


@inline
def _as_float32(rows: Matrix, first: int, last: int, centre: np.ndarray, points: np.ndarray) -> bool:
    """Convert rows as one long run of values, less the ``centre`` if there is one."""
    run, sizes = Matrix(rows.data, rows.item_size, last * rows.width), splat(0, np.float32)
    column, step = 0, LANES % rows.width
    for position in range(first * rows.width, run.width, LANES):
        fetch_ahead(run, 0, position)
        if len(centre):
            point = cast(values(run, 0, position) - load(centre, np.float64, column, LANES), np.float32)
            column += step - rows.width * (column + step >= rows.width)
        elif rows.item_size == 4:
            point = load(rows.data, np.float32, position, run.width - position)
        else:
            point = cast(load(rows.data, np.uint8, position, run.width - position), np.float32)
        sizes = larger_size(sizes, absolute(point))
        store(points, position - first * rows.width, point)
    return bool(largest_size(sizes) < math.inf)


@inline
def _as_unit_length(rows: Matrix, first: int, last: int, zeros: np.ndarray, points: np.ndarray) -> bool:
    """Scale rows to length 1 and round them to float32."""
    finite, count = True, last - first
    for place in range(0, count, STACK):
        starts, lanes = next_stack(rows, points[:0], first, place, count), zeros_8(np.float64)
        for column in range(0, rows.width, 8):
            given = eight_values(rows, starts, column)
            lanes = add_products(lanes, given, given)
        squares = row_totals(lanes)
        factors, unsafe = one_for_each_row(1, np.float64) / root(squares), unsafe_lanes(squares)
        for lane in range(min(STACK, count - place)):
            row, factor, shift = first + place + lane, lane_of(factors, lane), 0.0
            if unsafe >> lane & 1:
                largest = largest_value(rows, row)
                finite, factor = finite and largest < math.inf, math.nan
                if largest == 0 and zeros[0]:
                    zeros[0] -= 1
                elif largest == 0:
                    factor, shift = 0.0, math.inf
            for column in range(0, rows.width, 8):
                point = eight_values(rows, (row * rows.width,), column) * factor + shift
                store(points, (row - first) * rows.width + column, cast(point, np.float32))
    return finite


@inline
def _give_terms(
    search: Search, group: Group, own: np.ndarray, members: int, underflow: float, rounding: float
) -> None:
    """Give a group's queries their slack, which also covers the rounding of any row within their reach."""
    slack = splat_short(underflow, np.float32)
    if rounding:
        lengths, points = splat_short(0, np.float32), group.words.view(np.float32)
        for word in range(search.form.words):
            lengths = lengths + absolute(load_short(points, word * SHORT))
        # Near a query that is this far out, rows may have overflowed.
        limit, unbounded = splat_short(2.0**60, np.float32), splat_short(math.inf, np.float32)
        slack = where_less(lengths, limit, slack + lengths * rounding, unbounded)
    store(group.terms, BELOW * SHORT, slack)
    store(group.terms, ABOVE * SHORT, slack)
    for lane in range(SHORT):
        group.terms.view(np.int32)[OWN * SHORT + lane] = own[min(lane, members - 1)]
