"""What the planner hands to the driver, and what the driver asks of a screen."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from knn_xp.compat import Array
from knn_xp.dispatch import Backend
from knn_xp.metrics import Metric
from knn_xp.resources import Resources
from knn_xp.search.embedding import Embedding
from knn_xp.search.select import Neighbours

# Nanoseconds of work.
_WORTH_A_THREAD, _HEAD_START, _TASK, _LONGEST_TASK = 1e5, 4e4, 4e6, 3e8
# Queries that kernels take abreast, and those that share the rows' trips from memory.
_GROUP, _BLOCK = 16, 256
_CACHED_BYTES = 4 << 20
# Queries that a screen must fail before preparing its fallback costs less than searching them directly.
REPAYS_A_FALLBACK = 32
_FEW = 2 * REPAYS_A_FALLBACK


class NotPruning(Exception):
    """A screen let so many rows through that the plan's fallback would be faster."""


class NotFinite(Exception):
    """The training rows hold NaN or infinity."""


class Setting(NamedTuple):
    """What stays the same through all the searches of one index."""

    metric: Metric
    backend: Backend
    resources: Resources


# See `knn_xp.search.copies.first_copies`.
FindCopies: TypeAlias = Callable[[Array, int, Embedding, Resources], Array]


class Copies(NamedTuple):
    """How many copies of a row to keep, unless k is larger, and the function that finds them."""

    kept: int
    find: FindCopies


class Record:
    """How a plan has fared with a few queries at a time. Once it has failed many in a row, it rests for a while."""

    failed = resting = 0

    def note(self, queries: int, pruned: bool) -> None:
        if queries <= _FEW:
            self.failed = 0 if pruned else self.failed + queries
            self.resting = min(4 * self.failed, 1024) if self.failed >= REPAYS_A_FALLBACK else 0


@dataclass(frozen=True, eq=False)
class Plan:
    """How to search. Plans differ in speed, never in their answers.

    Attributes
    ----------
    screen : type
        The screen to build.
    code : str or None
        The number format that the screen compares, or None to verify every row.
    embedding : Embedding or None
        The map from rows to the points that are coded.
    guide : Embedding or None
        The map to the few coordinates that a tree of bounding boxes splits on, if there is a tree.
    leaf_rows : int
        The least number of rows in a leaf of that tree.
    copies : Copies or None
        If set, only the first few copies of a repeated row are searched.
    distinct : bool
        Whether the screen itself searches only one copy of a repeated row.
    narrow : bool
        Whether to try holding the rows as bytes.
    allowance : float
        The share of all pairs that the screen may verify before it gives way to ``fallback``.
    chunk_rows : int or None
        If set, the rows are prepared this many at a time for one search, and not kept.
    record : Record
        What the CPU's screen has seen of its own success.
    """

    screen: "type[Screen]"
    code: str | None = None
    embedding: Embedding | None = None
    guide: Embedding | None = None
    leaf_rows: int = 0
    copies: Copies | None = None
    distinct: bool = False
    narrow: bool = False
    allowance: float = math.inf
    fallback: "Plan | None" = None
    chunk_rows: int | None = None
    record: Record = field(default_factory=Record)

    def or_fallback(self, queries: int) -> "Plan":
        """Return the first plan that is not resting. A large batch loses little by trying one that is."""
        if self.record.resting <= 0 or queries > _FEW or self.fallback is None:
            return self
        self.record.resting -= queries
        return self.fallback.or_fallback(queries)

    def allowed_pairs(self, rows: int, queries: int, k: int) -> float:
        """Return how many pairs a block of queries may verify before its screen gives up."""
        return self.allowance * rows * max(queries, 32) + 8 * k * queries

    def __str__(self) -> str:
        steps = []
        if self.copies is not None:
            steps.append(f"keep the first {self.copies.kept} copies of each repeated row")
        if self.distinct:
            steps.append("search one of the copies of each repeated row")
        if self.guide is not None:
            steps.append(f"skip far leaves of a tree on {self.guide.width} coordinates")
        if self.embedding is None:
            steps.append("compute every distance directly")
        else:
            axes = self.embedding.axes
            columns = "all columns" if axes is None else f"{axes.shape[1]} principal axes"
            steps.append(f"screen {columns} as {self.code}, then verify the survivors")
        return f"{self.screen.engine} engine: {'; '.join(steps)}"


class Screen(Protocol):
    """Some training rows, prepared for finding the nearest of them.

    Construction and ``nearest`` raise ``NotFinite`` if they meet NaN or infinity, and between them they look at
    every row.
    """

    engine: Any

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None: ...

    @staticmethod
    def row_bytes(rows: Array, plan: Plan) -> int:
        """Return the memory that preparing one row takes."""

    def tiling(self, queries: int, k: int, like: Array) -> tuple[int, int]:
        """Return how many queries to search at once, and into how many parts to cut the rows for each.

        They will be some of the rows of ``like``.
        """

    def arrange(self, queries: Array) -> Array | None:
        """Return an order that puts similar queries together, or None if order does not matter."""

    def nearest(
        self, queries: Array, k: int, radii: Array, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        """Return each query's ``k`` nearest rows in part ``part[0]`` of ``part[1]``.

        All the rows of a part come before those of the next. Rows beyond a query's entry in ``radii`` may be left out.
        The call may share its work among ``threads``. Raises ``NotPruning`` past the allowance.
        """


def share_work(
    queries: int, k: int, work: float, memory: int, resources: Resources, stored: int = 1
) -> tuple[int, int]:
    """Return a `Screen.tiling` for queries that each take ``work`` nanoseconds and ``memory`` bytes.

    Blocks are long enough to share trips from memory and hide the interpreter, and short enough to even out
    threads, let Ctrl-C in, and keep queries of ``stored`` bytes in the cache until they are verified.
    """
    threads = max(1, min(resources.threads, int(queries * work / _WORTH_A_THREAD)))
    most = max(1, resources.for_tile // memory)
    size = max(1, min(queries, max(_BLOCK, min(int(_TASK / work), _CACHED_BYTES // stored)), most))
    blocks = -(-queries // size)
    # With few queries it is better to share out the rows, if that saves more than merging their answers costs.
    merging = 6e4 / queries + 30 * k * threads
    if (queries < _GROUP * threads and work > 2 * merging) or (
        queries < 64 * threads and work > 20 * merging
    ):
        return size, max(-(-threads // blocks), int(size * work / _LONGEST_TASK))
    blocks = -(-blocks // threads) * threads
    # The calling thread takes the first block, and starts on it before another thread has woken.
    lead = min(queries // 4, int(_HEAD_START / work)) if blocks == threads > 1 else 0
    size = min(most, queries, -(-(queries + lead) // (blocks * _GROUP)) * _GROUP)
    return size, max(1, int(size * work / _LONGEST_TASK))


def block_bytes(each: int, scratch: int, together: int, resources: Resources) -> int:
    """Return the ``memory`` for `share_work`, if only ``together`` queries at a time also need ``scratch`` bytes.

    Half of a tile is left for such scratch.
    """
    return 2 * each + (scratch if 2 * together * scratch > resources.for_tile else 0)
