"""Choosing the reader for a path."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np

from knn_xp.io import digits, idx, images, npy
from knn_xp.io.arrays import read_array
from knn_xp.io.dataset import Dataset, Request, Template, describe_shape
from knn_xp.io.delimited import read_delimited
from knn_xp.io.folders import read_files, read_folder
from knn_xp.io.labels import parse_labels, read_labels
from knn_xp.io.parquet import read_parquet
from knn_xp.io.source import MAX_LOADED_BYTES, Source, file_on_disk, open_source
from knn_xp.io.style import ImageStyle, is_image_shape

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet")


def read_dataset(
    path: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    labels: str | os.PathLike[str] | None = None,
    ignore: Sequence[str | int] = (),
    header: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    exact_labels: bool = False,
    like: Dataset | None = None,
) -> Dataset:
    """Read digit matrices, pictures, a text or Parquet table, or an IDX, ``.npy`` or ``.npz`` file.

    Parameters
    ----------
    path : path-like
        A file or a folder, also inside a zip archive: ``digits.zip/testDigits``.
    label : str or int, optional
        The label column's name, or its number counted from 1 (-1 is the last). For ``.npz``, an array's
        name. For a folder, ``"folder"`` or ``"name"``.
    labels : path-like, optional
        A separate file of labels: IDX, ``.npy``, or text with one a line.
    ignore : sequence of str or int
        Columns to leave out.
    header : bool, optional
        Whether a text table has a header. This and the next two are found from the file by default.
    decimal : {".", ","}, optional
    encoding : str, optional
    exact_labels : bool
        Keep apart labels such as ``Cat`` and ``cat``, which a table is otherwise refused for.
    like : Dataset, optional
        Training data to match: columns are taken by name, and pictures are converted.

    Returns
    -------
    Dataset
        With ``X``, ``y`` (None if there are no labels), ``names`` and ``notes``.

    Raises
    ------
    ValueError
        If the input is malformed, ambiguous or over a limit. The message names the file and the place.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    request = Request(
        label=label,
        labels=None if labels is None else os.fspath(labels),
        ignore=(ignore,) if isinstance(ignore, (str, int)) else tuple(ignore),
        header=header,
        decimal=decimal,
        encoding=encoding,
        exact_labels=exact_labels,
        like=template_of(like) if like else None,
    )
    return read_whole(path, request)


def template_of(training: Dataset) -> Template:
    """Describe the form of training data, for other inputs to be matched to."""
    shape = training.X.shape[1:]
    return Template(shape, training.columns, ImageStyle.of(training.X) if is_image_shape(shape) else None)


def read_whole(path: str | os.PathLike[str], request: Request) -> Dataset:
    """Read all of an input into one data set."""
    batches, held = [], 0
    for batch in read_batches(path, replace(request, whole=True, labelled=request.labels is None)):
        batches.append(batch)
        held += 0 if isinstance(batch.X, np.memmap) else batch.X.nbytes
        if held > MAX_LOADED_BYTES:
            raise ValueError(f"{path}: is over the limit of {MAX_LOADED_BYTES:,} bytes in memory")
    last = batches[-1]
    X = last.X if len(batches) == 1 else np.concatenate([batch.X for batch in batches])
    y = None if last.y is None else np.concatenate([batch.y for batch in batches])
    if request.labels is not None:
        y = read_labels(request.labels, len(X), request.encoding)
    if y is not None and y.dtype == object:
        y = parse_labels(y, os.fspath(path), last.columns is not None and not request.exact_labels)
    return replace(
        last, X=X, y=y, expected_rows=None, names=list(chain.from_iterable(batch.names for batch in batches))
    )


def read_batches(path: str | os.PathLike[str], request: Request) -> Generator[Dataset, None, None]:
    """Yield an input in batches of bounded size. The last one has all the notes."""
    empty = True
    with open_source(path) as source:
        for batch in _choose_reader(source, request):
            if request.like:
                _check_shape(batch.X.shape[1:], request.like.shape, source)
            elif request.ignore and not batch.columns:
                raise ValueError(f"{source}: is not a table, so --ignore cannot leave out any of its columns")
            empty = False
            yield batch
    if empty:
        raise ValueError(f"{path}: has no rows of data")


def _choose_reader(source: Source, request: Request) -> Iterator[Dataset]:
    if source.archive and file_on_disk(source.path).suffix.lower() == ".npz":
        return read_array(*npy.open_npz(source, request), request)
    if not source.is_file():
        names = source.files() if source.archive else []
        # A zip of one table is that table.
        if len(names) != 1 or not names[0].lower().endswith(_TABLE_SUFFIXES):
            return read_folder(source, request)
        source = source.child(names[0])
    head = source.head(4096)
    if head.startswith(npy.MAGIC) or source.suffix == ".npy":
        return read_array(npy.open_npy(source), None, request)
    if idx.starts_like_idx(head) or re.search(
        r"idx\d-\w+$|\.idx\d?$", source.name.lower().removesuffix(".gz")
    ):
        labels = idx.labels_beside(source) if request.labelled else None
        return read_array(idx.open_idx(source), idx.open_idx(labels) if labels else None, request)
    if head.startswith(b"PAR1") or source.suffix == ".parquet":
        return read_parquet(source, request)
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{source}: is a workbook or an archive; save the sheet as CSV, or name it .zip")
    image_shape = request.like.shape if request.like and request.like.style else None
    is_matrix = source.suffix == ".txt" and digits.starts_like_matrix(head, image_shape)
    if (is_matrix or source.suffix in images.SUFFIXES) and not source.gzipped:
        return read_files(source.sibling(""), [source.name], request)
    return read_delimited(source, request)


def _check_shape(shape: tuple[int, ...], trained: tuple[int, ...], source: Source) -> None:
    """Flat rows may stand for images, but an image of other proportions is another image."""
    sides = [[side for side in sides if side > 1] for sides in (shape, trained)]
    if math.prod(shape) != math.prod(trained) or (min(map(len, sides)) > 1 and sides[0] != sides[1]):
        raise ValueError(
            f"{source}: each row has {describe_shape(shape)} values, "
            f"but each training row has {describe_shape(trained)}"
        )
