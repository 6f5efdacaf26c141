"""A screen over only the distinct rows."""

import numpy as np

from knn_xp.compat import take_rows
from knn_xp.kernels.cpu.copies import EqualRows
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.matrix import as_held, held_dtype
from knn_xp.kernels.cpu.screen import CodeScreen
from knn_xp.search.plan import Plan, Setting
from knn_xp.search.select import Neighbours


class DistinctScreen:
    """Either compiled screen, searching one of each set of equal rows."""

    engine = "compiled"

    def __init__(self, rows: np.ndarray, plan: Plan, setting: Setting) -> None:
        rows = as_held(rows, setting.resources.threads)
        self._distinct = EqualRows(rows)
        self._count = len(self._distinct.firsts)
        kept = rows if self._count == len(rows) else take_rows(rows, self._distinct.firsts)
        self._screen = _inner(plan)(kept, plan, setting)

    @staticmethod
    def row_bytes(rows: np.ndarray, plan: Plan) -> int:
        return _inner(plan).row_bytes(rows, plan) + rows.shape[1] * held_dtype(rows.dtype).itemsize + 48

    def tiling(self, queries: int, k: int, like: np.ndarray) -> tuple[int, int]:
        # The copies of one part's rows would not all come before those of the next.
        size, parts = self._screen.tiling(queries, k, like)
        return min(size, -(-queries // parts)), 1

    def arrange(self, queries: np.ndarray) -> np.ndarray | None:
        return self._screen.arrange(queries)

    def nearest(
        self, queries: np.ndarray, k: int, radii: np.ndarray, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        # A row outside the nearest k sets has the first rows of all those before it.
        found = self._screen.nearest(queries, min(k, self._count), radii, part, threads)
        return self._distinct.with_copies(found, k)


def _inner(plan: Plan) -> type[CodeScreen | DirectKernel]:
    return CodeScreen if plan.code else DirectKernel
