"""The layout of a text table, found from its first lines: separator, title, header and column kinds."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from knn_xp.io.columns import LABEL_HEADERS, Kind, header_key, text_kind
from knn_xp.io.dataset import Request
from knn_xp.io.numbers import TRUTHS, counts_up, has_unit, is_missing, is_number

# In order of preference: a later separator often occurs inside the cells of an earlier one.
SEPARATORS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", "  ": "space", " ": "space"}


MAX_COLUMNS = 2**20


class Row(NamedTuple):
    """A record that is not blank, without its trailing empty cells."""

    line: int
    end: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """How a table is written.

    The data starts after line `skip`, and `titles` lines above are not part of the table. It is `numbered`
    if its first column counts up by one for many rows.
    """

    separator: str
    header: list[str] | None
    kinds: list[Kind]
    skip: int
    titles: int
    numbered: bool


def split_rows(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Row]:
    """Split lines into cells. Blank records are yielded too, with no cells."""
    if separator.startswith(" "):
        gap = re.compile(rf"\s{{{len(separator)},}}|\t")
        lines = (gap.sub(" " if separator == " " else "\t", line.strip()) + "\n" for line in lines)
    reader = csv.reader(lines, delimiter="\t" if separator == "  " else separator, skipinitialspace=True)
    line = first_line
    for record in reader:
        cells = list(map(str.strip, record))
        while cells and not cells[-1]:
            cells.pop()
        end = first_line + reader.line_num - 1
        yield Row(line, end, cells)
        line = end + 1


def find_layout(lines: list[str], request: Request, place: str) -> Layout:
    """Work out the layout from the first lines of a file."""
    long_lines = [line for line in lines if len(line) > MAX_COLUMNS]
    if any(len(re.split(r"[\s;|,]+", line, maxsplit=MAX_COLUMNS)) > MAX_COLUMNS for line in long_lines):
        raise ValueError(f"{place}: is over the limit of {MAX_COLUMNS:,} columns; save it as .npy instead")
    separator, rows = _split_best(lines)
    if not rows:
        raise ValueError(f"{place}: the file is empty")
    with_numbers = [row for row in rows if any(map(is_number, row.cells))]
    if not with_numbers:
        raise ValueError(
            f"{place}: has no rows of numbers; line {rows[0].line} starts {rows[0].cells[0][:40]!r}"
        )
    width = _commonest_width(with_numbers)
    body = [row for row in with_numbers if len(row.cells) == width]
    # The first of these rows may be a header, so it has no say in what the columns hold.
    below = [[row.cells[position] for row in body[1:] or body] for position in range(width)]
    kinds = [_kind(cells) for cells in below]
    above = rows[: rows.index(body[0])]
    header = _find_header(above, body[0], below, kinds, request, place)
    if header:
        titles, skip = rows.index(header), header.end
    else:
        titles = _count_titles(rows[: len(above) + 1])
        skip = rows[titles].line - 1
    data = [row.cells for row in rows if row.line > skip]
    names = header and _column_names(header, width, [row.cells[0] for row in body], separator, place)
    kinds = [
        _kind([cells[position] for cells in data if position < len(cells)])
        for position in range(len(names) if names else width)
    ]
    numbered = len(data) >= 10 and counts_up([cells[0] for cells in data])
    return Layout(separator, names, kinds, skip, titles, numbered)


def _commonest_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _split_best(lines: list[str]) -> tuple[str, list[Row]]:
    """Choose the first separator that gives even rows with numbers in them, or else uneven ones."""
    uneven = None
    for separator in SEPARATORS:
        if not any(separator in line or (separator == " " and "\t" in line) for line in lines):
            continue
        try:
            rows = [row for row in split_rows(lines, separator) if row.cells]
        except csv.Error:  # under the wrong separator, a long line is one overlong cell
            continue
        numeric = [row for row in rows if any(map(is_number, row.cells))]
        split = [
            row for row in numeric if len(row.cells) > 1 and not any(map(_is_several_numbers, row.cells))
        ]
        if 2 * len(split) <= len(numeric) or 4 * len(split) < sum(
            any(map(str.isdigit, line)) for line in lines
        ):
            continue
        if len({len(row.cells) for row in split}) == 1:
            return separator, rows
        uneven = uneven or (separator, rows)
    return uneven or (",", [row for row in split_rows(lines, ",") if row.cells])


def _is_several_numbers(cell: str) -> bool:
    parts = cell.split()
    return len(parts) > 1 and all(map(is_number, parts)) and not is_number(cell)


def _kind(cells: list[str]) -> Kind:
    given = [cell for cell in cells if not is_missing(cell)]
    if not given:
        return Kind.NUMBERS if any(cells) else Kind.EMPTY
    # Half is enough, so that a slip in a column of numbers is reported rather than making it text.
    if 2 * sum(map(is_number, given)) >= len(given):
        return Kind.NUMBERS
    if all(cell.lower() in TRUTHS for cell in given):
        return Kind.TRUTHS
    if all(has_unit(cell) or is_number(cell) for cell in given):
        return Kind.OTHER
    return text_kind(given)


def _find_header(
    above: list[Row], first: Row, below: list[list[str]], kinds: list[Kind], request: Request, place: str
) -> Row | None:
    """Find the header among the rows above the first full row with a number in it, or in that row."""
    if request.header is False:
        return None

    def is_data(row: Row) -> bool:
        recurs = any(cell in column for cell, column in zip(row.cells, below, strict=False) if cell)
        return recurs or all(map(is_missing, row.cells)) or any(map(is_number, row.cells))

    shortest = len(kinds) - (len(kinds) > 2)
    candidates = [row for row in above if len(row.cells) >= shortest and not is_data(row)]
    if candidates:
        return max(candidates, key=lambda row: sum(map(bool, row.cells)))
    return first if request.header or _is_header_with_numbers(first, below, kinds, request, place) else None


def _is_header_with_numbers(
    row: Row, below: list[list[str]], kinds: list[Kind], request: Request, place: str
) -> bool:
    """Headers can hold numbers: years, wavelengths, or the 0, 1, 2 that pandas gives unnamed columns."""
    words = [cell for cell, column in zip(row.cells, below, strict=True) if cell not in column]
    words = [header_key(cell) for cell in words if not is_number(cell)]
    known = LABEL_HEADERS if request.label is None else (*LABEL_HEADERS, header_key(str(request.label)))
    trained = request.like.columns if request.like else None
    if set(known) & set(words) or (
        trained and trained.header and set(trained.feature_names) <= set(row.cells)
    ):
        return True
    numbers = [cell for cell in row.cells if is_number(cell)]
    positional = len(numbers) > 1 and numbers == [str(position) for position in range(len(numbers))]
    over_text = any(
        is_number(cell) and kind != Kind.NUMBERS for cell, kind in zip(row.cells, kinds, strict=True)
    )
    if positional and (over_text or not row.cells[0]):
        return True
    whole = [int(cell) for cell in numbers if cell.isdecimal() and len(cell) < 10]
    rises = len(whole) == len(numbers) > 2 and all(left < right for left, right in pairwise(whole))
    new_category = len(below[0]) >= 10 and any(
        kind == Kind.CATEGORIES and cell not in column
        for cell, kind, column in zip(row.cells, kinds, below, strict=True)
    )
    if rises and len(below[0]) > 1 and (new_category or (positional and len(numbers) == len(kinds))):
        raise ValueError(
            f"{place}, line {row.line}: cannot tell whether this is a header or a row of data; "
            "pass --header or --no-header"
        )
    return False


def _count_titles(rows: list[Row]) -> int:
    """Count the rows above a headerless table, whose first full row is the last of `rows`.

    A short row with a number in it may be damaged data, so it is a title only if it is set apart.
    """
    for count, row in enumerate(rows[:-1]):
        set_apart = row.cells[0].startswith("#") or rows[-1].line > rows[-2].end + 1
        has_numbers = any(map(is_number, row.cells))
        if is_number(row.cells[0]) or (has_numbers and not set_apart):
            return count
        if not has_numbers and len(row.cells) == len(rows[-1].cells) and not set_apart:
            return count
    return len(rows) - 1


def _column_names(header: Row, width: int, first_column: list[str], separator: str, place: str) -> list[str]:
    # numpy.savetxt marks its header as a comment.
    names = header.cells[1:] if header.cells[0] == "#" and len(header.cells) > width else header.cells
    names = [names[0].removeprefix("# "), *names[1:]]
    # R's write.table leaves out the header of the row names altogether.
    if len(names) == width - 1 and (counts_up(first_column) or _kind(first_column) == Kind.NAMES):
        return ["", *names]
    if len(names) < width or (len(names) > width and separator == " "):
        raise ValueError(
            f"{place}, line {header.line}: the header has {len(names)} names, but the rows have {width} cells"
        )
    return names
