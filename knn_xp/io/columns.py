"""Which columns of a table are features, which is the label and which names the rows."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod
from typing import Any

from knn_xp.io.dataset import Request, list_some

LABEL_HEADERS = ("label", "labels", "class", "target")
_NAME_HEADERS = ("name", "filename", "id", "rownames", "row.names", "unnamed: 0", "__index_level_0__")


class Kind(Enum):
    """What a column holds."""

    NUMBERS = auto()
    TRUTHS = auto()
    CATEGORIES = auto()  # text that repeats
    NAMES = auto()  # text that does not
    OTHER = auto()  # neither plain numbers nor text, and too much like a feature to leave out
    EMPTY = auto()


@dataclass(frozen=True)
class Columns:
    """The parts that a table's columns play, as positions counted from 0."""

    header: Sequence[str] | None
    width: int
    features: Sequence[int]
    label: int | None = None
    name: int | None = None

    @classmethod
    def from_json(cls, saved: Any, feature_count: int) -> Columns:
        """Rebuild the columns that a model file holds, checking that they suit its rows."""
        columns = cls(**saved)
        positions = [*columns.features, *(p for p in (columns.label, columns.name) if p is not None)]
        in_range = all(type(position) is int and 0 <= position < columns.width for position in positions)
        named = columns.header is None or len(columns.header) == columns.width
        if not (in_range and named and len(set(columns.features)) == len(columns.features) == feature_count):
            raise ValueError("the model's record of its columns does not suit its rows; fit it again")
        return columns

    @property
    def feature_names(self) -> list[str]:
        """The headers of the features, or nothing without a header."""
        return [self.header[position] for position in self.features] if self.header else []

    def title(self, position: int) -> str:
        """Name a column for a message."""
        named = self.header and position < self.width and self.header[position]
        return f"column {position + 1} ({named[:60]!r})" if named else f"column {position + 1}"

    def describe(self, kinds: Sequence[Kind]) -> str:
        """Say what each column is used for."""
        parts = [f"{len(self.features)} feature{'s' * (len(self.features) != 1)}"]
        for role, position in (("labels", self.label), ("row names", self.name)):
            if position is not None:
                parts.append(f"{role} in {self.title(position)}")
        used = {*self.features, self.label, self.name}
        unused = [
            self.title(position)
            for position in range(self.width)
            if position not in used
            and (kinds[position] != Kind.EMPTY or (self.header and self.header[position]))
        ]
        if unused:
            parts.append(
                "left out " + ", ".join(unused[:5]) + f" and {len(unused) - 5} more" * (len(unused) > 5)
            )
        return ", ".join(parts)


def text_kind(cells: list[str]) -> Kind:
    """Tell names from categories."""
    return Kind.NAMES if len(set(cells)) > 0.9 * len(cells) else Kind.CATEGORIES


def header_key(name: str) -> str:
    """What is compared when columns are matched by name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def assign_columns(
    header: Sequence[str] | None,
    kinds: Sequence[Kind],
    request: Request,
    place: str,
    index: Sequence[str] = (),
) -> Columns:
    """Give each column its part, following the training table where there is one.

    `index` has the headers of any columns that the file itself marks as identifying its rows.
    """
    table = _Table(header, kinds, place, index)
    trained = request.like.columns if request.like else None
    if trained and trained.header and header and all(trained.feature_names):
        return table.match_names(trained, request)
    columns = table.infer(request)
    if request.like and len(columns.features) != prod(request.like.shape):
        if trained and trained.width == len(kinds) and request.label is None:
            return replace(trained, header=header)
        raise ValueError(
            f"{place}: has {len(columns.features)} columns of numbers, but the training data has "
            f"{prod(request.like.shape)} features; use --label or --ignore for columns that are not features"
        )
    return columns


class _Table:
    def __init__(
        self, header: Sequence[str] | None, kinds: Sequence[Kind], place: str, index: Sequence[str]
    ) -> None:
        self.kinds, self.place = kinds, place
        self.name_headers = [*_NAME_HEADERS, *map(header_key, index)]
        self.columns = Columns(header, len(kinds), ())
        self.positions: dict[str, list[int]] = {}
        for position, name in enumerate(header or ()):
            self.positions.setdefault(header_key(name), []).append(position)

    def infer(self, request: Request) -> Columns:
        ignored = {self.find(column, "--ignore") for column in request.ignore}
        free = [position for position in range(len(self.kinds)) if position not in ignored]
        label = self.label_column(free, request)
        name = self.name_column(free, label)
        taken = {label, *self.identifiers(free)}
        free = [position for position in free if position not in taken]
        for position in free:
            if self.kinds[position] == Kind.OTHER:
                raise ValueError(
                    f"{self.place}, {self.columns.title(position)}: holds neither plain numbers nor text; "
                    f"remove any units from its cells, or name it with --ignore or --label"
                )
        features = [position for position in free if self.kinds[position] in (Kind.NUMBERS, Kind.TRUTHS)]
        if not features:
            raise ValueError(f"{self.place}: has no column of numbers to use as a feature")
        return replace(self.columns, features=features, label=label, name=name)

    def match_names(self, trained: Columns, request: Request) -> Columns:
        wanted = trained.feature_names
        if missing := [name for name in wanted if header_key(name) not in self.positions]:
            raise ValueError(f"{self.place}: lacks columns that the training data has: {list_some(missing)}")
        same_header = list(self.columns.header or ()) == list(trained.header or ())
        features = trained.features if same_header else [self.find(name, "a feature") for name in wanted]
        free = sorted(set(range(len(self.kinds))) - set(features))
        known = "" if trained.label is None else (trained.header or ())[trained.label]
        # A label given by number describes the training table, whose columns may be in another order.
        named = isinstance(request.label, str) and header_key(request.label) in self.positions
        if known and header_key(known) in self.positions and not named:
            request = replace(request, label=known)
        label = self.label_column(free, request)
        if label is not None and label in features and request.labelled:
            raise ValueError(
                f"{self.place}, {self.columns.title(label)}: is a feature of the training data, so it cannot be "
                "the label; give --label by name"
            )
        return replace(self.columns, features=features, label=label, name=self.name_column(free, label))

    def find(self, column: str | int, purpose: str) -> int:
        """Find a column by its name, or by its number from 1; -1 is the last."""
        header, width = self.columns.header or (), len(self.kinds)
        if isinstance(column, str) and (matches := self.positions.get(header_key(column))):
            if len(matches) > 1:
                matches = [position for position in matches if header[position] == column]
            if len(matches) != 1:
                raise ValueError(f"{self.place}: several columns are named {column!r}; rename all but one")
            return matches[0]
        if str(column).removeprefix("-").isdecimal() and 1 <= abs(number := int(column)) <= width:
            return number - 1 if number > 0 else width + number
        names = f"one of {list_some(list(header), 10)}, or " if header else ""
        raise ValueError(
            f"{self.place}: no column {column!r} for {purpose}; give {names}a number from 1 to {width}"
        )

    def named(self, names: Sequence[str], among: list[int]) -> list[int]:
        return [position for name in names for position in self.positions.get(name, ()) if position in among]

    def identifiers(self, free: list[int]) -> list[int]:
        """Columns whose header says that they identify rows, the most telling first."""
        unnamed_first = [position for position in self.named([""], free) if position == 0]
        return self.named(self.name_headers, free) + unnamed_first

    def name_column(self, free: list[int], label: int | None) -> int | None:
        candidates = self.identifiers(free) + [p for p in free if self.kinds[p] == Kind.NAMES]
        return next((p for p in candidates if p != label and self.kinds[p] != Kind.EMPTY), None)

    def label_column(self, free: list[int], request: Request) -> int | None:
        if request.label is not None:
            return self.find(request.label, "--label")
        candidates = self.named(LABEL_HEADERS, free)
        if not request.labelled:
            return next(iter(candidates), None)
        identifiers = self.identifiers(free)
        repeating = [position for position in free if self.kinds[position] == Kind.CATEGORIES]
        candidates = (
            candidates
            or [position for position in repeating if position not in identifiers]
            or repeating  # Fisher's irises often have their species under "Name"
            or [p for p in free if self.kinds[p] == Kind.NAMES and p not in identifiers]
        )
        if len(candidates) > 1:
            titles = " or ".join(map(self.columns.title, candidates[:5]))
            raise ValueError(f"{self.place}: the label could be {titles}; choose with --label")
        return next(iter(candidates), None)
