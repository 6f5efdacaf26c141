"""Codes for tensor cores. A row's score, ``term - 2 * (query . row)``, bounds its distance from below.

Bytes become int8, whose products are exact. Anything else becomes float16, with the rounding measured and
added to its slack. ``docs/gpu.md`` derives the terms.
"""

from collections.abc import Callable

import numpy as np

from knn_xp.compat import Array, as_float64, move
from knn_xp.kernels.cuda.gemm import ALIGNMENT
from knn_xp.kernels.cuda.launch import launch, readable
from knn_xp.metrics import LANES, unit_rows
from knn_xp.search.embedding import UNDERFLOW
from knn_xp.search.plan import Plan, Setting

# Scores of bytes, at most 3 * 128**2 a column, stay within int32 up to this many columns.
MOST_BYTE_COLUMNS = 1 << 15

# (radius + slack)**2 <= (1 + t) * radius**2 + (1 + 1/t) * slack**2 separates the query's part from the row's.
_SHARE = 2.0**-9
_LARGEST_HALF = 2.0**15
_HIGHEST_INT32 = 2**31 - 1


class TensorCode:
    """The counterpart of `ProductCode`. A row's code is padded with zeros, then has its 32-bit term."""

    item_size = 4
    projects = False

    def __init__(self, plan: Plan, setting: Setting, columns: int) -> None:
        if plan.embedding is None:
            raise ValueError("A tensor code needs an embedding.")
        self._embedding, self.place = plan.embedding, setting.backend.work
        self._reach = setting.metric.reach(columns, norm=2.0)
        self._centre = move(plan.embedding.centre, self.place)
        self._exact = plan.code == "uint8"
        self._dtype, self._score = ("int8", "int32") if self._exact else ("float16", "float32")
        self._row_bytes = self.size(plan)
        # Cosine scales the queries to length 1 in float64 first.
        self.query_bytes = (32 if plan.embedding.unit else 2) * columns + 64
        # Tensor cores truncate their sums, which errs by under two units in the last place for each term.
        self._summation = 2 * (columns + 16) * 2.0**-23

    @staticmethod
    def size(plan: Plan) -> int:
        """Return the bytes in one row's code."""
        code = (1 if plan.code == "uint8" else 2) * (plan.embedding.width if plan.embedding else 0)
        return -(-code // ALIGNMENT) * ALIGNMENT + ALIGNMENT

    def coordinates(self, codes: Array) -> Array:
        """Return a view of what is multiplied."""
        return codes.view(self._dtype)[:, : -ALIGNMENT // np.dtype(self._dtype).itemsize]

    def terms(self, codes: Array) -> Array:
        """Return a view of the rows' terms."""
        return codes.view(self._score)[:, -1]

    def blank_rows(self, count: int) -> Array:
        """Return row codes that score higher than any real row."""
        codes = self.place.xp.zeros((count, self._row_bytes), dtype=np.uint8)
        self.terms(codes)[...] = _HIGHEST_INT32 if self._exact else 2.0**120
        return codes

    def of_rows(self, rows: Array) -> Array:
        codes, squares, slack = self._encode(rows)
        if not self._exact:
            spread = (1 + 1 / _SHARE) * slack * slack
            squares = squares - spread - 2 * self._summation * (squares + spread)
        self.terms(codes)[...] = squares.astype(self._score)
        return codes

    def of_queries(self, queries: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the codes, and a function from radii to the highest score of any row within them."""
        xp = self.place.xp
        codes, squares, slack = self._encode(queries)

        def limits(radii: Array) -> Array:
            reach = self._embedding.scale * self._reach(radii) + slack
            if self._exact:
                highest = xp.floor((1 + 2.0**-40) * reach * reach - squares)
                return xp.minimum(highest, _HIGHEST_INT32 - 1).astype(np.int32)
            highest = (1 + _SHARE) * (1 + self._summation) * reach * reach
            return (highest - (1 - 2 * self._summation) * squares + UNDERFLOW**2).astype(np.float32)

        return codes, limits

    def _encode(self, rows: Array) -> tuple[Array, Array, Array]:
        """Return codes without terms, their squared lengths, and their slack."""
        xp, embedding, (count, width) = self.place.xp, self._embedding, rows.shape
        rows = readable(unit_rows(as_float64(rows)) if embedding.unit else rows)
        codes = xp.zeros((count, self._row_bytes), dtype=np.uint8)
        squares, errors = (xp.empty(count, dtype=np.float64) for _ in range(2))
        low, high = (0.0, 255.0) if self._exact else (-_LARGEST_HALF, _LARGEST_HALF)
        size = np.dtype(self._dtype).itemsize
        launch(
            "encode",
            LANES * count,
            *(rows, rows.dtype.itemsize, count, width),
            *(self._centre, float(embedding.scale), low, high),
            *(codes, size, self._row_bytes // size, squares, errors),
        )
        return codes, squares, (1 + 2.0**-30) * xp.sqrt(errors) + 2.0**-50 * xp.sqrt(squares) + UNDERFLOW
