"""Parquet tables, read by pyarrow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from knn_xp.io.arrays import check_finite
from knn_xp.io.columns import Kind, assign_columns, text_kind
from knn_xp.io.dataset import BATCH_BYTES, Dataset, Request, row_numbers
from knn_xp.io.source import MAX_LOADED_BYTES, Source


def read_parquet(source: Source, request: Request) -> Iterator[Dataset]:
    """Yield the table a batch of rows at a time."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ImportError(f"{source}: reading Parquet needs pyarrow: pip install pyarrow") from None
    with source.open() as stream:
        try:
            yield from _read(pyarrow.parquet.ParquetFile(stream), request, str(source))
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{source}: not a valid Parquet file: {error}") from None


def _read(file: Any, request: Request, place: str) -> Iterator[Dataset]:
    header = file.schema_arrow.names
    row_bytes = 8 * len(header)
    if request.whole and file.metadata.num_rows * row_bytes > MAX_LOADED_BYTES:
        raise ValueError(
            f"{place}: {file.metadata.num_rows:,} rows of {len(header):,} columns are over the limit of "
            f"{MAX_LOADED_BYTES:,} bytes in memory"
        )
    # pandas saves an index as columns like any other, unless it is a plain range.
    saved_index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    index = [name for name in saved_index if isinstance(name, str)]
    columns, start = None, 0
    for batch in file.iter_batches(max(1, 4 * BATCH_BYTES // max(row_bytes, 1024))):
        if columns is None:
            kinds = [_kind(column) for column in batch.columns]
            columns = assign_columns(header, kinds, request, place, index)
            notes = (f"{place}: Parquet, {columns.describe(kinds)}",)
        label = columns.label if request.labelled else None
        for position in [*columns.features, *([] if label is None else [label])]:
            where = f"{place}, {columns.title(position)}"
            if batch[position].null_count:
                row = start + batch[position].is_null().index(True).as_py()
                raise ValueError(f"{where}, row {row} (counted from 0): the value is missing")
            if position != label and kinds[position] not in (Kind.NUMBERS, Kind.TRUTHS):
                raise ValueError(f"{where}: holds {batch[position].type}, where numbers are needed")
        X = np.stack([_values(batch[position]) for position in columns.features], axis=1)
        check_finite(X, place, start)
        y = None
        if label is not None:
            y = (
                _values(batch[label])
                if kinds[label] == Kind.NUMBERS
                else np.array(_text(batch[label]), object)
            )
            check_finite(y, f"{place}, {columns.title(label)}", start)
        names = row_numbers(start, len(X)) if columns.name is None else _text(batch[columns.name])
        yield Dataset(X, y, names, columns, notes, file.metadata.num_rows)
        start += len(X)


def _kind(column: Any) -> Kind:
    from pyarrow import types

    if types.is_integer(column.type) or types.is_floating(column.type) or types.is_decimal(column.type):
        return Kind.NUMBERS
    if types.is_boolean(column.type):
        return Kind.TRUTHS
    if types.is_nested(column.type):
        return Kind.OTHER
    return Kind.EMPTY if types.is_null(column.type) else text_kind(_text(column[:1000]))


def _values(column: Any) -> np.ndarray:
    values = column.to_numpy(zero_copy_only=False)
    return values.astype(np.float64) if values.dtype == object else values  # decimals come as objects


def _text(column: Any) -> list[str]:
    return [str(value) for value in column.to_pylist()]
