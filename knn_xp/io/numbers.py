"""Numbers as people write them: with a decimal point or comma, and with or without grouped thousands."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import pairwise

_MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"}
TRUTHS = {"false": 0, "true": 1}


def _number_pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}'\u2019\u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


# A plain space groups thousands only where the decimal mark is a comma; elsewhere it separates columns.
_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ". ")}
_TO_PLAIN = {
    decimal: str.maketrans(decimal + "\u2212", ".-", group + " '\u2019\u00a0\u202f")
    for decimal, group in (".,", ",.")
}
_WITH_UNIT = re.compile(r"[$€£¥<>~]\s?[-+]?[\d.,]+|[-+]?[\d.,]+\s?(?:[%€$£°]\w?|[^\W\d]{1,4})")


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return bool(_PATTERNS["."].fullmatch(cell) or _PATTERNS[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or one of the usual stand-ins for a number."""
    return cell.lower() in _MISSING


def has_unit(cell: str) -> bool:
    """Whether the cell is a quantity such as ``12 kg``, ``40%`` or ``$3``."""
    return bool(_WITH_UNIT.fullmatch(cell))


def counts_up(cells: list[str]) -> bool:
    """Whether the cells are whole numbers that rise by one, as row numbers do."""
    whole = all(cell.isdecimal() and len(cell) < 20 for cell in cells)
    return whole and all(int(after) == int(before) + 1 for before, after in pairwise(cells))


def plain_number(cell: str, decimal: str) -> str | None:
    """Spell the cell as Python does, or return None if it is no number under this decimal mark."""
    return cell.translate(_TO_PLAIN[decimal]) if _PATTERNS[decimal].fullmatch(cell) else None


def find_decimal(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """Find the decimal mark from the first cell that can be read in one way only.

    Returns
    -------
    decimal : str or None
        None if no cell settles it.
    doubtful : str or None
        Then, a cell such as ``1,234`` whose value depends on the mark, if there is one.
    """
    doubtful = None
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0], None
            if marks and (doubtful is None or ("," in cell and "," not in doubtful)):
                doubtful = cell
    return None, doubtful
