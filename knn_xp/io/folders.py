"""Data sets with one file a row: digit matrices or pictures."""

from __future__ import annotations

import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from knn_xp.io import digits, images
from knn_xp.io.dataset import BATCH_BYTES, Dataset, Request, describe_shape, list_some
from knn_xp.io.source import MAX_LOADED_BYTES, Source
from knn_xp.io.style import ImageStyle

_LABEL_N = re.compile(r"(.+)_\d+[^_]*")
_PAPERWORK = ("readme", "license", "licence")


def read_folder(folder: Source, request: Request) -> Iterator[Dataset]:
    """Read every digit matrix, or every picture, below `folder` in sorted name order."""
    names = folder.files()
    if not names and folder.archive:
        inside = sorted({name.split("/")[0] for name in folder.archive.namelist()})
        raise FileNotFoundError(f"{folder}: not found in the archive, which holds {list_some(inside)}")
    pictures = [name for name in names if name.lower().endswith(images.SUFFIXES)]
    matrices = [name for name in names if name.lower().endswith(".txt") and not _is_paperwork(name)]
    chosen = max(matrices, pictures, key=len)
    if not chosen:
        only = f", only {list_some(names)}; name the file to read" if names else ""
        raise ValueError(f"{folder}: holds no digit matrices (.txt) or pictures{only}")
    notes: tuple[str, ...] = ()
    if len(chosen) < len(names):
        kind = "pictures" if chosen is pictures else "digit matrices"
        notes = (f"{folder}: read the {kind} and left out {list_some(sorted(set(names) - set(chosen)))}",)
    yield from read_files(folder, chosen, request, notes)


def read_files(
    folder: Source, names: list[str], request: Request, notes: tuple[str, ...] = ()
) -> Iterator[Dataset]:
    """Read the named files of `folder`, which are all digit matrices or all pictures."""
    place = folder if len(names) > 1 else folder.child(names[0])
    labels = _labels(folder, names, request.label) if request.labelled else None
    style = request.like.style if request.like else None
    changes: Counter[str] = Counter()
    if not names[0].lower().endswith(images.SUFFIXES):
        stacks = digits.read_matrices(folder, names, style.shape if style and style.is_bitmap else None)
        if style and not style.is_bitmap:
            stacks = _matched((matrix * 255 for stack in stacks for matrix in stack), style, changes)
    elif request.like and not style:
        raise ValueError(f"{place}: pictures need a model trained on images, and this one has plain rows")
    else:
        style = style or ImageStyle(images.common_shape(folder, names))
        if request.whole and len(names) * math.prod(style.shape) > MAX_LOADED_BYTES:
            raise ValueError(
                f"{place}: {len(names):,} pictures of {describe_shape(style.shape)} are over the limit of "
                f"{MAX_LOADED_BYTES:,} bytes in memory; make them smaller first"
            )
        stacks = _matched((images.read_picture(folder, name) for name in names), style, changes)
    start = 0
    for stack in stacks:
        rows = slice(start, start + len(stack))
        start = rows.stop
        if start == len(names) and changes:
            counts = ", ".join(f"{count:,} {change}" for change, count in changes.items())
            notes += (f"{place}: converted pictures to match the training images: {counts}",)
        yield Dataset(stack, None if labels is None else labels[rows], names[rows], None, notes, len(names))


def _matched(pictures: Iterator[np.ndarray], style: ImageStyle, done: Counter[str]) -> Iterator[np.ndarray]:
    """Stack pictures in the given style, counting each kind of change in `done`."""
    batch = []
    for picture in pictures:
        pixels, changes = style.match(picture)
        done.update(changes)
        batch.append(pixels)
        if len(batch) * pixels.nbytes >= BATCH_BYTES:
            yield np.stack(batch)
            batch = []
    if batch:
        yield np.stack(batch)


def _is_paperwork(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith(_PAPERWORK)


def _labels(folder: Source, names: list[str], origin: str | int | None) -> np.ndarray | None:
    """Take labels from class subfolders or from ``LABEL_N`` names."""
    parts = [name.rpartition("/") for name in names]
    parents = [part[0] for part in parts]
    by_name = [(match := _LABEL_N.fullmatch(part[2])) and match[1] for part in parts]
    if origin not in ("folder", "name"):
        origin = _label_origin(folder, parents, by_name)
    if origin == "folder":
        own_name = os.path.basename(os.path.abspath(folder.path))
        return np.array([posixpath.basename(parent) or own_name for parent in parents], object)
    if not any(by_name):
        return None
    if not all(by_name):
        raise ValueError(
            f"{folder.child(names[by_name.index(None)])}: the name gives no label, as the others do; "
            "rename it LABEL_N, such as 7_12, or move it out"
        )
    return np.array(by_name, object)


def _label_origin(folder: Source, parents: list[str], by_name: list[str | None]) -> str:
    subfolders = sorted(set(parents))
    if len(subfolders) == 1:
        return "name"
    pairs = len(set(zip(parents, by_name, strict=True)))
    names_cut_across = all(by_name) and 1 < len(set(by_name)) < pairs and pairs > len(subfolders)
    if names_cut_across or len({posixpath.split(parent)[0] for parent in subfolders}) > 1 or "" in subfolders:
        raise ValueError(
            f"{folder}: cannot tell whether the subfolders {list_some([name or '.' for name in subfolders])} "
            f"are classes; name the one to read, such as {folder.child(subfolders[-1].split('/')[0])}, "
            "or pass --label folder or --label name"
        )
    return "folder"
