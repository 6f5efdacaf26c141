"""Labels: reading a file of them, and giving a type to those that were read as text."""

from __future__ import annotations

import math
import re
import unicodedata
from itertools import chain, islice

import numpy as np

from knn_xp.io import idx, npy
from knn_xp.io.arrays import label_vector
from knn_xp.io.columns import LABEL_HEADERS, header_key
from knn_xp.io.numbers import counts_up, is_missing, is_number
from knn_xp.io.source import Source, open_source
from knn_xp.io.text import open_text, read_lines

MAX_LABEL_CHARACTERS = 1000
# A leading zero marks a code, such as 007, whose spelling matters.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_ROW_NUMBER = re.compile(r'(\d+)"?[,;\t]')


def read_labels(path: str, count: int, encoding: str | None) -> np.ndarray:
    """Read `count` labels from an IDX or ``.npy`` file, or as an object array from text with one a line."""
    with open_source(path) as source:
        if not source.is_file():
            raise ValueError(f"{source}: is not a file of labels")
        head = source.head(len(npy.MAGIC))
        if head == npy.MAGIC:
            y = label_vector(npy.open_npy(source))
        elif idx.starts_like_idx(head):
            y = label_vector(idx.open_idx(source))
        else:
            y = np.array(_label_lines(source, count, encoding), object)
    if len(y) != count:
        found = f"{len(y):,}" if len(y) < count else "more"
        if y.dtype == object and len(y) == count + 1:
            found = f"one more; if {y[0][:40]!r} is a header, remove it"
        raise ValueError(f"{path}: needs one label for each of the {count:,} rows, but has {found}")
    return y


def _label_lines(source: Source, count: int, encoding: str | None) -> list[str]:
    """Read no more than it takes to show that there are too many."""
    with open_text(source, encoding) as text:
        blocks = iter(lambda: read_lines(text, 2**20, str(source)), [])
        lines = (line.strip().strip('"') for line in chain.from_iterable(blocks))
        labels = list(islice(filter(None, lines), count + 3))
    if labels and header_key(labels[0]) in (*LABEL_HEADERS, "y") and labels[0] not in labels[1:]:
        del labels[0]
    numbered = [_ROW_NUMBER.match(line) for line in labels[1:100]]
    if len(numbered) > 1 and counts_up([match[1] if match else "" for match in numbered]):
        raise ValueError(f"{source}: has several columns, as in {labels[1][:40]!r}; keep only the labels")
    distinct = set(labels)
    texts = {label for label in distinct if not is_number(label)}
    if texts and texts != distinct and all(map(is_missing, texts)):
        row = min(map(labels.index, texts))
        raise ValueError(
            f"{source}, row {row} (counted from 0): the label is missing ({labels[row]!r}); fill it in"
        )
    return labels


def parse_labels(texts: np.ndarray, place: str, check_spelling: bool) -> np.ndarray:
    """Turn an object array of text into integers or floats if all of it reads so, and else into strings."""
    codes: dict[str, int] = {}
    positions = np.array([codes.setdefault(text, len(codes)) for text in texts.tolist()])
    distinct = [unicodedata.normalize("NFC", text) for text in codes]
    longest = max(distinct, key=len)
    if len(longest) > MAX_LABEL_CHARACTERS:
        raise ValueError(
            f"{place}: the label {longest[:30]!r}... has {len(longest):,} characters, "
            f"over the limit of {MAX_LABEL_CHARACTERS:,}; look for an unclosed quote"
        )
    if all(map(_NUMBER.fullmatch, distinct)):
        values = np.array([float(text) for text in distinct])
        whole = values == np.floor(values)
        if whole.all() and np.abs(values).max() < 2**53:
            return values.astype(np.int64)[positions]
        # Longer integers are identifiers, which rounding would merge.
        if not all(text.lstrip("+-").isdigit() for text in distinct) and all(map(math.isfinite, values)):
            return values[positions]
    if check_spelling:
        _refuse_near_duplicates(distinct, place)
    return np.array(distinct)[positions]


def _refuse_near_duplicates(labels: list[str], place: str) -> None:
    """A slip of the keyboard would otherwise split a class in two."""
    seen: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        # Single letters in both cases are the classes of handwriting data.
        if len(label) > 1 and seen.setdefault(plain, label) != label:
            raise ValueError(
                f"{place}: the labels {seen[plain]!r} and {label!r} look like one class spelt in two ways; "
                "make them the same, or pass --exact-labels to keep them apart"
            )
