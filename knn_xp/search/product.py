"""Codes whose dot products bound squared distances from below, whatever precision a matmul really uses.

A library may round float32 operands to TF32 or bfloat16 before multiplying. Coordinates are therefore rounded
that far beforehand, with the change added to their slack, so that only the error of summation is left.
``docs/exactness.md`` derives the terms.
"""

from collections.abc import Callable

from knn_xp.compat import Array, namespace, squared_lengths
from knn_xp.search.embedding import UNDERFLOW
from knn_xp.search.plan import Plan, Setting

# (radius + slack)**2 <= (1 + t) * radius**2 + (1 + 1/t) * slack**2 separates the query's part from the row's.
_SHARE = 1 / 64


def _pieces(width: int) -> int:
    """Return the columns that a row's squared length is split over.

    With three, rounding them loses almost nothing. Tensor cores want the whole to be a multiple of four.
    """
    return 3 + -(width + 3) % 4


class ProductCode:
    """Row codes ``(x, |x|**2 - margins)`` and query codes ``(-2 q, 1)``, in float32 or float64."""

    def __init__(self, plan: Plan, setting: Setting, columns: int) -> None:
        if plan.embedding is None:
            raise ValueError("A product screen needs an embedding.")
        self._embedding, self._work = plan.embedding, setting.backend.work
        self._reach = setting.metric.reach(columns, norm=2.0)
        self.projects = plan.embedding.axes is not None
        self._pieces = _pieces(plan.embedding.width)
        self.query_bytes = 32 * columns
        xp, single = self._work.xp, plan.code == "float32"
        self._dtype, self.item_size = (xp.float32, 4) if single else (xp.float64, 8)
        # The device for products may have no float64.
        self.place = setting.backend.product if single else self._work
        # TF32 keeps 11 significant bits. torch and JAX can also choose bfloat16, which keeps 8.
        self._bits = (11 if self.place.library in ("numpy", "cupy") else 8) if single else 53
        # Each addition errs by under two units in the last place of the sum of all the terms' sizes, which
        # also covers tensor cores, where sums are truncated.
        self._summation = 2 * (plan.embedding.width + 16) * float(xp.finfo(self._dtype).eps)

    @staticmethod
    def size(plan: Plan) -> int:
        """Return the bytes in one row's code."""
        width = plan.embedding.width if plan.embedding else 0
        return (width + _pieces(width)) * (4 if plan.code == "float32" else 8)

    def blank_rows(self, count: int) -> Array:
        """Return row codes that score higher than any real row."""
        xp = self._work.xp
        codes = xp.zeros(
            (count, self._embedding.width + self._pieces), dtype=self._dtype, device=self._work.device
        )
        codes[:, -1] = 2.0**120
        return codes

    def of_rows(self, rows: Array) -> Array:
        xp = namespace(rows)
        points, squares, slack = self._points(rows)
        spread = (1 + 1 / _SHARE) * slack * slack
        rest = squares - spread - 3 * self._summation * (squares + spread)
        columns = [points]
        for _ in range(self._pieces):
            columns.append(self._rounded(rest)[:, None])
            rest = rest - columns[-1][:, 0]
        return xp.concat([xp.astype(column, self._dtype, copy=False) for column in columns], axis=1)

    def of_queries(self, queries: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Return the codes, and a function from radii to the highest score of any row within them."""
        xp = namespace(queries)
        points, squares, slack = self._points(queries)
        ones = xp.ones((queries.shape[0], self._pieces), dtype=self._dtype, device=self._work.device)

        def limits(radii: Array) -> Array:
            reach = self._embedding.scale * self._reach(radii) + slack
            highest = (1 + _SHARE) * (1 + self._summation) * reach * reach - (
                1 - 2 * self._summation
            ) * squares
            return xp.astype(highest + UNDERFLOW**2, self._dtype)

        return xp.concat([xp.astype(-2 * points, self._dtype), ones], axis=1), limits

    def _points(self, rows: Array) -> tuple[Array, Array, Array]:
        xp = namespace(rows)
        exact, slack = self._embedding.points(rows)
        points = self._rounded(exact)
        squares = squared_lengths(points)
        return points, squares, slack + 2.0**-self._bits * (1 + 2.0**-6) * xp.sqrt(squares)

    def _rounded(self, values: Array) -> Array:
        """Round float64 values to the nearest with ``self._bits`` significant bits (Veltkamp's splitting)."""
        if self._bits == 53:
            return values
        scaled = values * (2.0 ** (53 - self._bits) + 1)
        return scaled - (scaled - values)
