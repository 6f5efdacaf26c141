"""Text files, read a block of lines at a time."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from knn_xp.io.source import Source

MAX_LINE_CHARACTERS = 2**26
_SNIFFED_BYTES = 2**20
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Accented Western text is often taken for Big5 or cp1250, so those must be asked for.
_CODE_PAGES = ["cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030"]


@contextmanager
def open_text(source: Source, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open a text file in the given encoding, or else in the one that its bytes suggest."""
    if encoding is None:
        import chardet

        with source.open() as stream:
            start = stream.read(_SNIFFED_BYTES)
        guess = chardet.detect(start, max_bytes=_SNIFFED_BYTES, include_encodings=_ENCODINGS + _CODE_PAGES)
        encoding = guess["encoding"] or "utf-8"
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
