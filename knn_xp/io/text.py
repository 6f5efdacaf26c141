"""Text files, read a block of lines at a time."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from knn_xp.io.source import Source

MAX_LINE_CHARACTERS = 2**26
_SNIFFED_BYTES = 2**20
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Accented Western words are often taken for other code pages, such as Big5 or cp1250, so those must be asked for.
_CODE_PAGES = ["cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030"]
# A table's numbers would drown out its few words. The pattern leaves wide characters whole.
_NUMBERS = re.compile(rb"[-+.,;|\d\s]{2,}")


@contextmanager
def open_text(source: Source, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Open a text file in the given encoding, or else in the one that its bytes suggest."""
    encoding = _guess_encoding(source) if encoding is None else encoding
    with source.open() as stream:
        try:
            text = io.TextIOWrapper(stream, encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}; give a name such as utf-8 or cp1252") from None
        try:
            with text:
                yield text
        except UnicodeError:
            raise ValueError(
                f"{source}: cannot be read as {encoding} text; save it as UTF-8, or pass --encoding"
            ) from None


def _guess_encoding(source: Source) -> str:
    import chardet

    words = b",".join(dict.fromkeys(_NUMBERS.split(source.head(_SNIFFED_BYTES))))
    guess = chardet.detect(words, max_bytes=_SNIFFED_BYTES, include_encodings=_UNICODE + _CODE_PAGES)[
        "encoding"
    ]
    return "utf-8" if guess is None or guess == "ascii" else guess


def read_lines(text: IO[str], size: int, place: str) -> list[str]:
    """Read about `size` characters, and on to the end of a line."""
    # Given utf-8 or utf-16-le by name, Python keeps the byte-order mark, which would spoil the first cell.
    block = text.read(size).removeprefix("\ufeff")
    rest = text.readline(MAX_LINE_CHARACTERS)
    if len(rest) == MAX_LINE_CHARACTERS:
        raise ValueError(f"{place}: has a line over the limit of {MAX_LINE_CHARACTERS:,} characters")
    return io.StringIO(block + rest).readlines()
