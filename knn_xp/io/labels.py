"""Labels that were read as text."""

from __future__ import annotations

import math
import re
import unicodedata

import numpy as np

MAX_LABEL_CHARACTERS = 1000
# A leading zero marks a code, such as 007, whose spelling matters.
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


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
