"""CSV, TSV and other text tables.

A block of lines goes to ``numpy.loadtxt``, which is quick and strict. Only a block that it declines is
read cell by cell, which either copes (grouped thousands, say) or names the faulty line and column.
"""

from __future__ import annotations

import csv
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby
from typing import IO

import numpy as np

from knn_xp.io.columns import Columns, Kind, assign_columns
from knn_xp.io.dataset import Dataset, Request, row_numbers
from knn_xp.io.layout import SEPARATORS, Layout, Row, find_layout, split_rows
from knn_xp.io.numbers import TRUTHS, find_decimal, is_missing, is_number, plain_number
from knn_xp.io.source import Source
from knn_xp.io.text import MAX_LINE_CHARACTERS, open_text, read_lines

_BLOCK_CHARACTERS = 2**22
# Earlier releases of loadtxt truncate 1.5 to fit an integer, where later ones refuse it.
_STRICT_INTEGERS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
_SWAP_MARKS = bytes.maketrans(b",.", b".,")

_Cells = dict[int, list[str]]  # the text of each column that is not a feature


def read_delimited(source: Source, request: Request) -> Iterator[Dataset]:
    """Yield the table a block of lines at a time."""
    place = str(source)
    with open_text(source, request.encoding) as text:
        lines = read_lines(text, _BLOCK_CHARACTERS, place)
        if lines and "\0" in lines[0].rstrip("\0\n"):
            raise ValueError(f"{place}: not a format that can be read; if it is text, pass --encoding")
        blocks = max(1, source.size() * (4 if source.gzipped else 1) / _BLOCK_CHARACTERS)
        line, count = 1, 0
        try:
            sampled = max(20, min(1000, 2**17 // max(map(len, lines[:50]), default=1)))
            layout = find_layout(lines[:sampled], request, place)
            parser = _Parser(layout, request, place, text.encoding)
            line, lines = layout.skip + 1, lines[layout.skip :]
            while lines := lines or read_lines(text, _BLOCK_CHARACTERS, place):
                batch, line = parser.parse(lines, text, line, count)
                lines = []
                if batch:
                    count += len(batch.X)
                    yield replace(batch, expected_rows=round(len(batch.X) * blocks))
        except csv.Error as error:
            raise ValueError(f"{place}, after line {line}: {error}; look for an unclosed quote") from None


def _swap_marks(texts: list[str]) -> list[str]:
    # Reading in text mode leaves no carriage return, which frees it to separate the pieces.
    return "\r".join(texts).encode().translate(_SWAP_MARKS).decode().split("\r")


class _Parser:
    """Parses blocks of one table, remembering its decimal mark once a cell has shown it."""

    def __init__(self, layout: Layout, request: Request, place: str, encoding: str) -> None:
        self.layout, self.place, self.encoding = layout, place, encoding
        columns = assign_columns(layout.header, layout.kinds, request, place)
        blank = columns.label is not None and layout.kinds[columns.label] == Kind.EMPTY
        self.columns: Columns = replace(columns, label=None) if blank else columns
        self.label = self.columns.label if request.labelled else None
        self.numeric_label = self.label is not None and layout.kinds[self.label] == Kind.NUMBERS
        self.decimal: str | None = request.decimal
        self.features = set(columns.features)
        self.others = [position for position in range(columns.width) if position not in self.features]
        # A column that was left out for being empty has to stay free of numbers.
        self.empty = [] if request.like else [p for p in self.others if layout.kinds[p] == Kind.EMPTY]
        self.empty = [position for position in self.empty if position != columns.label]

    def parse(self, lines: list[str], rest: IO[str], line: int, count: int) -> tuple[Dataset | None, int]:
        """Parse a block that starts at `line`, after `count` rows; also return the next line's number."""
        blank = " \t\n" + self.layout.separator
        filled = [text for text in lines if text.lstrip(blank)]
        if not filled:
            return None, line + len(lines)
        # Pixels are twice as quick to parse as bytes, and other numbers fail at the first row.
        parsed = self._quickly(filled, np.uint8) if _STRICT_INTEGERS else None
        parsed = parsed or self._quickly(filled)
        if self.decimal is None and (parsed is None or self._may_have_marks(*parsed, filled)):
            self._settle_decimal(lines, line)
            parsed = self._quickly(filled) if self.decimal == "," else parsed
        end = line + len(lines)
        if parsed is None:
            # A quoted cell may run on past the end of the block.
            more = iter(lambda: rest.readline(MAX_LINE_CHARACTERS), "")
            rows = split_rows(chain(lines, more), self.layout.separator, line)
            parsed, end = self._carefully(rows, end)
        X, cells = parsed
        if not len(X):
            return None, end
        names = row_numbers(count, len(X)) if self.columns.name is None else cells[self.columns.name]
        y = None if self.label is None else self._labels(cells[self.label])
        return Dataset(X, y, names, self.columns, (self._describe(),)), end

    def _may_have_marks(self, X: np.ndarray, cells: _Cells, lines: list[str]) -> bool:
        """A table of whole numbers never settles its decimal mark, and must not be searched for one."""
        texts = cells[self.label] if self.label is not None and self.numeric_label else []
        # Under semicolons even 1.000, which reads as a whole number, is in doubt.
        texts = lines if self.layout.separator == ";" else texts
        return any("," in text or "." in text for text in texts) or (
            X.dtype.kind == "f" and not np.array_equal(X, np.floor(X))
        )

    def _settle_decimal(self, lines: list[str], line: int) -> None:
        positions = [*self.columns.features, *([self.label or 0] if self.numeric_label else [])]

        def cells() -> Iterator[tuple[int, int, str]]:
            for row in split_rows(lines, self.layout.separator, line):
                yield from ((row.line, p, row.cells[p]) for p in positions if p < len(row.cells))

        self.decimal, doubtful = find_decimal(cell for _, _, cell in cells())
        # Semicolons are the sign of a spreadsheet whose points may well group thousands.
        if doubtful and ("," in doubtful or self.layout.separator == ";"):
            line, position = next(cell[:2] for cell in cells() if cell[2] == doubtful)
            mark = "," if "," in doubtful else "."
            raise self._fault(
                line,
                position,
                f"in {doubtful!r}, the {mark!r} could be a decimal mark or group thousands; "
                "pass --decimal . or --decimal ,",
            )
        if doubtful:
            self.decimal = "."

    def _quickly(self, lines: list[str], number: type = np.float64) -> tuple[np.ndarray, _Cells] | None:
        """Parse regular lines with NumPy, or return None."""
        separator, width = self.layout.separator, self.columns.width
        if lines[-1].count('"') % 2:
            return None
        # With one field for each run of features, NumPy fills them without a step in Python.
        fields: list[tuple] = []
        for is_feature, group in groupby(range(width), self.features.__contains__):
            run = list(group)
            fields += [(f"x{run[0]}", number, (len(run),))] if is_feature else [(str(p), object) for p in run]
        spare = 0 if separator[0] == " " else len(next(csv.reader(lines[:1], delimiter=separator))) - width
        fields += [(str(position), object) for position in range(width, width + spare)]
        # NumPy knows only the decimal point, so commas and points trade places while it reads.
        swap = _swap_marks if self.decimal == "," else list
        try:
            table = np.loadtxt(
                swap(lines),
                np.dtype(fields),
                delimiter=None if separator[0] == " " else swap([separator])[0],
                comments=None,
                quotechar='"',
                ndmin=1,
            )
        except ValueError:
            return None
        X = np.concatenate([table[field[0]] for field in fields if len(field) == 3], axis=1)
        if len(X) != len(lines) or not np.isfinite(X).all():
            return None
        if list(self.columns.features) != sorted(self.features):
            X = X[:, np.argsort(np.argsort(self.columns.features))]
        text = [field[0] for field in fields if len(field) == 2]
        cells = {int(name): list(map(str.strip, swap(table[name].tolist()))) for name in text}
        return (X, cells) if self._text_is_regular(cells) else None

    def _text_is_regular(self, cells: _Cells) -> bool:
        for position, column in cells.items():
            joined = "".join(column)
            if '"' in joined or (joined and (position >= self.columns.width or position in self.empty)):
                return False
        return self.label is None or not any(map(self._is_missing_label, set(cells[self.label])))

    def _is_missing_label(self, cell: str) -> bool:
        return is_missing(cell) if self.numeric_label else not cell

    def _carefully(self, rows: Iterator[Row], end: int) -> tuple[tuple[np.ndarray, _Cells], int]:
        """Parse cell by cell, up to line `end`; also return the number of the line after the last."""
        width = self.columns.width
        values: list[list[float]] = []
        cells: _Cells = {position: [] for position in self.others}
        needed = max(*self.features, self.label or 0) + 1
        for row in rows:
            if row.cells:
                if not needed <= len(row.cells) <= width:
                    position = min(len(row.cells), width)
                    problem = "a cell too many" if position == width else "the value is missing"
                    raise self._fault(
                        row.line, position, f"{problem}; the row has {len(row.cells)} cells of {width}"
                    )
                row.cells.extend([""] * (width - len(row.cells)))
                self._check_text(row)
                values.append([self._number(row, position) for position in self.columns.features])
                for position in self.others:
                    cells[position].append(row.cells[position])
            if row.end + 1 >= end:
                end = row.end + 1
                break
        return (np.array(values, float), cells), end

    def _check_text(self, row: Row) -> None:
        if self.label is not None and self._is_missing_label(row.cells[self.label]):
            raise self._fault(row.line, self.label, "the label is missing; fill it in or remove the row")
        for position in self.empty:
            if is_number(row.cells[position]):
                problem = (
                    f"a number in a column that is empty above; fill it in or pass --ignore {position + 1}"
                )
                raise self._fault(row.line, position, problem)
        for position in self.others if row.end > row.line else ():
            # An unclosed quote swallows the following rows into one cell.
            swallowed = row.cells[position].partition("\n")[2]
            if swallowed.count(self.layout.separator) >= max(1, self.columns.width - 1):
                raise self._fault(row.line, position, f"a quote is not closed until line {row.end}")

    def _number(self, row: Row, position: int) -> float:
        cell = row.cells[position]
        if cell.isdecimal() and len(cell) < 16:
            return int(cell)
        plain = plain_number(cell, self.decimal or ".")
        if plain and math.isfinite(number := float(plain)):
            return number
        if cell.lower() in TRUTHS:
            return TRUTHS[cell.lower()]
        if is_missing(cell):
            problem = f"the value is missing ({cell!r}); fill it in or remove the row"
        elif is_number(cell) and not plain:
            problem = f"{cell!r} does not fit the decimal mark {self.decimal!r} of the other numbers"
        else:
            problem = f"{cell[:40]!r} is not a{' finite' * bool(plain)} number"
        if row.line == self.layout.skip + 1 and not self.layout.header and not is_missing(cell):
            problem += "; if this line is the header, pass --header"
        raise self._fault(row.line, position, problem)

    def _labels(self, cells: list[str]) -> np.ndarray:
        if self.numeric_label:
            spelling = {cell: plain_number(cell, self.decimal or ".") or cell for cell in set(cells)}
            cells = [spelling[cell] for cell in cells]
        return np.array(cells, object)

    def _fault(self, line: int, position: int, problem: str) -> ValueError:
        return ValueError(f"{self.place}, line {line}, {self.columns.title(position)}: {problem}")

    def _describe(self) -> str:
        layout = self.layout
        parts = [f"{SEPARATORS[layout.separator]}-separated"]
        if self.encoding.lower() not in ("ascii", "utf-8", "utf-8-sig"):
            parts.append(f"{self.encoding} text")
        if self.decimal == ",":
            parts.append("decimal commas")
        if layout.titles:
            parts.append(f"{layout.titles} title line{'s' * (layout.titles > 1)} skipped")
        parts.append(f"header on line {layout.skip}" if layout.header else "no header")
        parts.append(self.columns.describe(layout.kinds))
        if layout.numbered and 0 in self.features:
            parts.append("but column 1 counts up by one: pass --ignore 1 if it is no feature")
        return f"{self.place}: {', '.join(parts)}"
