"""Arrays stored as a header and then raw values, as IDX and NumPy files are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from knn_xp.io.dataset import BATCH_BYTES, describe_shape
from knn_xp.io.source import MAX_ITEM_BYTES, MAX_LOADED_BYTES, Source


@dataclass(frozen=True)
class StoredArray:
    """An array whose values start `offset` bytes into `source`.

    Making one checks the header's claim, so nothing is allocated for a size that the file cannot hold.
    """

    source: Source
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool = False

    def __post_init__(self) -> None:
        claim = f"{self.source}: the header gives the shape {describe_shape(self.shape) or '()'}"
        if not 0 < len(self.shape) <= 8 or min(self.shape) <= 0 or not self.dtype.itemsize:
            raise ValueError(f"{claim}, which is not a set of rows")
        if self.offset + self.nbytes > self.source.capacity():
            raise ValueError(f"{claim}, or {self.nbytes:,} bytes, but the file is too short; it is cut off")
        if self.nbytes // self.shape[0] > MAX_ITEM_BYTES:
            raise ValueError(f"{claim}, which is over the limit of {MAX_ITEM_BYTES:,} bytes for one row")
        if not self.source.gzipped and self.offset + self.nbytes < self.source.capacity():
            raise self._surplus()

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> np.ndarray:
        """Return the whole array: mapped read-only if the file allows, and otherwise in memory."""
        if self._mappable:
            order = "F" if self.fortran_order else "C"
            return np.memmap(self.source.path, self.dtype, "r", self.offset, self.shape, order)  # type: ignore[call-overload]
        if self.nbytes > MAX_LOADED_BYTES:
            raise ValueError(
                f"{self.source}: {self.nbytes:,} bytes is over the limit of {MAX_LOADED_BYTES:,} in memory; "
                "unpack it, so that it can be mapped"
            )
        values = bytearray()
        for piece in self._pieces(BATCH_BYTES):
            values += piece
        return np.frombuffer(values, self.dtype).reshape(self.shape, order="F" if self.fortran_order else "C")

    def batches(self) -> Iterator[np.ndarray]:
        """Yield the rows a few at a time."""
        row_bytes = self.nbytes // self.shape[0]
        # Short rows are capped in number, because each also gets a name and a result.
        rows = max(1, BATCH_BYTES // max(row_bytes, 256))
        if self.fortran_order:
            whole = self.load()
            yield from (whole[start : start + rows] for start in range(0, len(whole), rows))
        else:
            for piece in self._pieces(rows * row_bytes):
                yield np.frombuffer(piece, self.dtype).reshape(-1, *self.shape[1:])

    @property
    def _mappable(self) -> bool:
        return not self.source.archive and not self.source.gzipped

    def _pieces(self, size: int) -> Iterator[bytes]:
        with self.source.open() as stream:
            stream.read(self.offset)
            for start in range(0, self.nbytes, size):
                yield self._read_exactly(stream, start, min(size, self.nbytes - start))
            if stream.read(1):
                raise self._surplus()

    def _read_exactly(self, stream: IO[bytes], start: int, size: int) -> bytes:
        piece = stream.read(size)
        if len(piece) < size:
            raise ValueError(
                f"{self.source}: the values end after {start + len(piece):,} bytes of the "
                f"{self.nbytes:,} that the header gives; the file is cut off"
            )
        return piece

    def _surplus(self) -> ValueError:
        return ValueError(
            f"{self.source}: goes on after the {describe_shape(self.shape)} values that its header gives, "
            f"at byte {self.offset + self.nbytes:,}; the header is wrong, or files were joined"
        )
