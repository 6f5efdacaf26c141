"""What each engine offers the planner and at what cost, and when ``engine="auto"`` turns to kernels.

Costs are nanoseconds on one core. Only their ratios matter, and only to speed.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from knn_xp.compat import HOST, Array, item_size
from knn_xp.metrics import Metric
from knn_xp.search.copies import first_copies
from knn_xp.search.embedding import Embedding
from knn_xp.search.plan import Copies, FindCopies, Plan, Screen
from knn_xp.search.portable import DirectScreen, ProductScreen
from knn_xp.search.prepare import Training
from knn_xp.search.survey import Survey


class Cost(NamedTuple):
    """A fixed cost, plus one for each column."""

    fixed: float
    each: float

    def __call__(self, width: float) -> float:
        return self.fixed + self.each * width


class Trees(NamedTuple):
    """What a tree of boxes costs: for each row and level, for each row and column, and its least leaf.

    ``query`` is the cost of a walk, with that for each neighbour. Projected coordinates add ``projected_walk``.
    """

    row: Cost
    guide_column: float
    least_leaf: Callable[[Embedding], int]
    query: Cost = Cost(0, 0)
    projected_walk: float = 0.0


class Code(NamedTuple):
    """A number format that a screen can compare: its cost a pair, steps either side of zero, and bytes.

    ``screen`` is set for a format that the engine's own screen lacks.
    """

    name: str
    pair: Cost
    levels: float
    item_size: float = 4
    screen: type[Screen] | None = None

    def embedding(self, survey: Survey) -> Embedding:
        return survey.as_bytes if self.name == "uint8" else survey.embedding


@dataclass(frozen=True, eq=False)
class Engine:
    """A pair of screens with their costs. ``codes`` lists a metric's formats from coarsest to finest."""

    direct: type[Screen]
    screened: type[Screen]
    codes: Callable[[Metric, int], list[Code]]
    setup: float
    encode_row: Cost
    # For each query, given the metric, the rows, their width and item size, the queries in a batch, and k.
    direct_work: Callable[[Metric, int, int, int, int, int], float]
    verify_cost: Cost
    most_axes: int
    # For each query of a screen without a tree, given the rows and k.
    selection_work: Callable[[int, int], float] = lambda rows, k: 0.0
    # Bringing a byte from memory, which the queries of one batch share.
    byte_cost: float = 0.015
    # And that for a row to be verified, if the rows are too many for the cache.
    scattered_byte: float = 0.0
    # Storing a column of a row's code in fresh memory, and listing a survivor that is not among the nearest.
    store_column: float = 0.0
    spare_survivor: float = 0.0
    # A multiply-add in projecting a row.
    projecting: float = 0.018
    # The size of the copy that screens make of a row whose dtype or layout they cannot read.
    copied_bytes: Callable[[Array], int] = lambda rows: 0
    first_copies: FindCopies = first_copies
    # Finding the copies of one row on the host, as the survey does, and of all the rows where that is elsewhere.
    thin_row: Cost = Cost(60, 3)
    thin_on_device: Callable[[int, int], float] | None = None
    # A screen for any plan that searches only the distinct rows. Without one, k copies of each are searched.
    distinct: type[Screen] | None = None
    # A look for repeated rows that is quick enough for a job of so many nanoseconds, which has no survey.
    worth_thinning: Callable[[Array, float, int], bool] = lambda rows, work, memory: False
    panel_rows: int = 1
    eagerness: float = 1.3
    bit_code: Code | None = None
    trees: Trees | None = None

    def held_size(self, rows: Array) -> int:
        """Return the bytes of one value as screens read it."""
        return self.copied_bytes(rows) // rows.shape[1] or item_size(rows)

    def verify_pair(self, rows: int, width: int, item_bytes: int, together: int = 0) -> float:
        """Return the cost of a pair, if so many are verified ``together`` and can share their rows' trips."""
        afar = min(1.0, rows * width * item_bytes / 4e7) / max(1, together / rows)
        scattered = afar * self.scattered_byte * (200 + width * item_bytes)
        return self.verify_cost(width * (0.4 if item_bytes == 1 else 1)) + scattered

    def thinning_cost(self, rows: int, width: int) -> float:
        return self.thin_on_device(rows, width) if self.thin_on_device else rows * self.thin_row(width)

    def thinned(self, plan: Plan, k: int) -> Plan:
        """Return ``plan`` for rows that are often repeated."""
        if self.distinct is not None:
            return replace(plan, screen=self.distinct, distinct=True)
        return replace(plan, copies=Copies(k, self.first_copies)) if plan.code else plan

    def bits(self, metric: Metric, width: int) -> Code | None:
        """Return the format for two-valued rows, if counting differing bits measures this metric."""
        return (
            self.bit_code if width >= 16 and metric.name not in ("cosine", "chebyshev", "minkowski") else None
        )

    def projected_code(self, codes: list[Code]) -> Code:
        """Return the coarsest format that can hold principal coordinates, whose sizes differ widely."""
        return next(code for code in codes if code.levels > 500)


def within_reach(metric: Metric, rows: int, dimension: float, k: float) -> float:
    """Estimate the rows that a screen must pass to find ``k``. In another norm than the metric's, they are more."""
    return max(k, min(rows / 2, 2 * k * 1.15 ** min(dimension, 200))) if metric.name == "minkowski" else k


def _direct_work(
    pair: Cost, metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int
) -> float:
    return rows * pair(width * (0.5 if item_bytes == 1 else 1) * (2 if metric.name == "cosine" else 1))


def _product_codes(metric: Metric, width: int, speed: float = 1.0) -> list[Code]:
    # The Euclidean norm bounds the others, but too loosely to prune once their ratio can be large.
    if metric.name == "hamming" or (metric.p != 2 and width ** abs(min(1 / metric.p, 4) - 0.5) > 4):
        return []
    single = Code("float32", Cost(0.5 / speed, 0.017 / speed), 2.0**10)
    return [single, Code("float64", Cost(1 / speed, 0.035 / speed), 2.0**24, 8)]


PORTABLE = Engine(
    DirectScreen,
    ProductScreen,
    _product_codes,
    setup=6e5,
    encode_row=Cost(150, 5),
    direct_work=functools.partial(_direct_work, Cost(10, 1.5)),
    verify_cost=Cost(150, 1.5),
    most_axes=256,
    trees=Trees(Cost(400, 60), 2.5, lambda guide: 1200),
)

# Estimated from the rates of a large card. The survey runs on the host, so true times keep it from outlasting
# the search. Principal axes cost more to find than they could save, and leaves are too small to fill it.
PORTABLE_ON_GPU = replace(
    PORTABLE,
    codes=lambda metric, width: _product_codes(metric, width, speed=300),
    encode_row=Cost(1, 0.1),
    direct_work=functools.partial(_direct_work, Cost(0.3, 0.02)),
    verify_cost=Cost(2, 0.03),
    most_axes=0,
    byte_cost=0.0004,
    thin_on_device=lambda rows, width: 1.5e6 + rows * (2 + 0.08 * width),
    trees=None,
)

# Importing Numba and loading cached kernels takes about this long.
_KERNEL_START = 5e8


class _Usage:
    """The jobs that this process has run on the host under ``engine="auto"``."""

    jobs = 0
    work = 0.0


def kernels_loaded() -> bool:
    return "knn_xp.kernels.cpu.direct" in sys.modules


def wants_kernels(engine: str, work: float) -> bool:
    """Tell whether a job on the host, which takes ``work`` nanoseconds without kernels, should use them.

    A small job on its own is over before Numba could start, but in a loop of them the start is soon repaid.
    """
    if engine != "auto":
        return engine == "compiled"
    if kernels_loaded():
        return True
    in_a_loop = _Usage.jobs >= 16 or (_Usage.jobs >= 2 and _Usage.work > _KERNEL_START / 8)
    _Usage.jobs, _Usage.work = _Usage.jobs + 1, _Usage.work + work
    return in_a_loop or work >= _KERNEL_START


def choose_engine(name: str, training: Training, queries: int) -> Engine:
    """Return the engine for searching ``training`` with this many queries."""
    metric, backend, _ = training.setting
    if backend.on_gpu:
        if name == "portable" or backend.work.library != "cupy":
            return PORTABLE_ON_GPU
        from knn_xp.kernels.cuda.engine import engine_for

        return engine_for(training)
    if backend.product is not HOST or metric.needs_pow:
        return PORTABLE
    rows, width = training.rows.shape
    codes = PORTABLE.codes(metric, width)
    pair = (
        codes[0].pair(width)
        if codes
        else PORTABLE.direct_work(metric, 1, width, item_size(training.rows), 1, 1)
    )
    if not wants_kernels(name, rows * (queries * pair + PORTABLE.encode_row(width))):
        return PORTABLE
    from knn_xp.kernels.cpu.engine import COMPILED

    return COMPILED
