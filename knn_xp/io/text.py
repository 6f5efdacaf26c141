"""Text files, read a block of lines at a time."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from knn_xp.io.source import Source

MAX_LINE_CHARACTERS = 2**26
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp932", "cp949", "gb18030", "big5"]


@contextmanager
def open_text(source: Source, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open a text file in the given encoding, or else in the one that its bytes suggest."""
    if encoding is None:
        import chardet

        sample = _accented_cells(source)
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS + _CODE_PAGES)["encoding"] or "utf-8"
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; give a name such as utf-8 or cp1252") from None
    with source.open() as stream:
        try:
            with io.TextIOWrapper(stream, encoding) as text:
                yield text
        except UnicodeError:
            raise ValueError(
                f"{source}: cannot be read as {encoding} text; save it as UTF-8, or pass --encoding"
            ) from None


def read_lines(text: IO[str], size: int, place: str) -> list[str]:
    """Read about `size` characters, and on to the end of a line."""
    block = text.read(size)
    rest = text.readline(MAX_LINE_CHARACTERS)
    if len(rest) == MAX_LINE_CHARACTERS:
        raise ValueError(f"{place}: has a line over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return io.StringIO(block + rest).readlines()


def _accented_cells(source: Source) -> bytes:
    """The first cells that are not plain ASCII. Numbers say nothing about an encoding, and drown them out."""
    with source.open() as stream:
        blocks = iter(lambda: stream.read(2**16) + stream.readline(2**16), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
    return b" ".join(cell for cell in re.split(rb"[,;\t\r\n]", block) if not cell.isascii())
