"""What `scan` and `packets` have in common: the codes that they are given, and their tasks' allowance."""

from typing import NamedTuple

import numpy as np

from knn_xp.kernels.cpu.crew import dismiss
from knn_xp.kernels.cpu.formats import Format
from knn_xp.kernels.cpu.jit import inline, shared
from knn_xp.kernels.cpu.matrix import Matrix, rows_from
from knn_xp.kernels.cpu.shares import Shares, Task, merge_parts, report, spend
from knn_xp.metrics import LANES


class Panels(NamedTuple):
    """The training codes: ``words`` of shape (panels, words, 32) and ``terms`` of shape (panels, 4, 32)."""

    form: Format
    rows: int
    words: np.ndarray
    terms: np.ndarray


class Block(NamedTuple):
    """Queries with their codes, their points in the tree's coordinates, their radii, and room for their answers."""

    values: Matrix
    words: np.ndarray
    terms: np.ndarray
    points: np.ndarray
    point_slack: np.ndarray
    radii: np.ndarray
    distances: np.ndarray
    indices: np.ndarray


class Allowance(NamedTuple):
    """The rows that tasks may verify: so many at the ``start``, and more after ``each``."""

    start: int
    each: int


@shared
def rows_in(panels: Panels, part: tuple[int, int]) -> tuple[int, int]:
    """Return the span of part ``part[0]`` of ``part[1]``, if the rows are in no tree."""
    count = len(panels.words)
    first, last = count * part[0] // part[1] * LANES, count * (part[0] + 1) // part[1] * LANES
    return min(panels.rows, first), min(panels.rows, last)


@inline
def allowed_by(progress: float, allowance: int) -> float:
    """Return how much of an allowance may be gone part of the way through, so that a hopeless search ends soon."""
    return allowance * (0.15 + 0.85 * progress)


@inline
def share_of(
    task: Task, shares: Shares, whole: Block, part: tuple[int, int], memory: np.ndarray
) -> tuple[Block, tuple[int, int], int]:
    """Return a task's queries, its piece of a ``part`` of the rows, and the most that it may verify."""
    own = slice(task.start, task.start + len(task.distances))
    block = Block(
        rows_from(whole.values, task.start),
        whole.words[own],
        whole.terms[own],
        whole.points[own],
        whole.point_slack[own],
        whole.radii[own],
        task.distances,
        task.indices,
    )
    piece = part[0] * shares.parts + task.part, part[1] * shares.parts
    return block, piece, spend(memory, np.int64(0)) // shares.seats


@inline
def account(memory: np.ndarray, allowance: Allowance, given: int, left: int) -> bool:
    """Record a task, which is unfinished if it has less than nothing ``left``. Tell whether to go on."""
    spend(memory, given - left - allowance.each)
    return report(memory, left < 0)


@inline
def finish(
    seat: int, board: np.ndarray, invited: int, shares: Shares, memory: np.ndarray, whole: Block
) -> bool:
    """Wait for the helpers, and complete the answers if every task did. Tell whether they have."""
    dismiss(board, invited)
    complete = report(memory, np.bool_(False))
    if complete and not seat:
        merge_parts(shares, memory, whole.distances, whole.indices)
    return complete
