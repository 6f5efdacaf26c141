"""What people see on the terminal. Results go to standard output, and all else to standard error."""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click


def printable(text: object) -> str:
    """Spell out control characters, so that a label or file name cannot drive the terminal."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") else char for char in text)


def say(notes: Iterable[str]) -> None:
    """Write notes to standard error."""
    for note in notes:
        click.echo(printable(note), err=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows with the first column to the left and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells
    )


@contextmanager
def progress(total: int | None, hidden: bool = False) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts rows on a progress bar, which only a terminal shows."""
    if hidden or not sys.stderr.isatty():
        yield lambda rows: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=" rows", unit_scale=True, leave=False, delay=0.5) as bar:
        yield bar.update
