"""From scores to bounds on distances, in the screen's units. ``docs/exactness.md`` derives the margins."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_xp.kernels.cpu.distance import Measure
from knn_xp.kernels.cpu.formats import Format
from knn_xp.kernels.cpu.jit import inline
from knn_xp.kernels.cpu.matrix import Matrix
from knn_xp.kernels.cpu.vectors import maximum, root
from knn_xp.metrics import Reach


class Judge(NamedTuple):
    """What verifies a candidate. ``order`` gives the row in each slot of the panels, if they were reordered."""

    measure: Measure
    rows: Matrix
    order: np.ndarray
    reach: Reach
    scale: float
    stretch: float


@inline
def row_in(judge: Judge, slot: int) -> int:
    return judge.order[np.uint32(slot)] if len(judge.order) else slot


@inline
def screen_radius(judge: Judge, deciding: float) -> float:
    """Return how far a row at this deciding distance can be in the screen's units, with room for rounding."""
    reach = judge.reach.factor * (deciding + judge.reach.offset)
    return (math.sqrt(reach) if judge.reach.root else reach) * judge.scale * judge.stretch


@inline
def floor_of(judge: Judge) -> np.float32:
    """Return what `upper_bounds` adds for rows whose deciding distances underflow to the same."""
    return np.float32(2 * screen_radius(judge, 0.0))


@inline
def lower_bounds(form: Format, scores: Any, slack: Any) -> Any:
    scores = maximum(scores, 0)
    return maximum((root(scores) if form.norm == 2 else scores) - slack, 0)


@inline
def highest_scores(form: Format, scores: Any, own: Any) -> Any:
    """Add back what was taken off scores to cover their rounding, and that rounding."""
    return maximum(scores, 0) + own * (3 * form.cancellation)


@inline
def upper_bounds(form: Format, floor: np.float32, highest: Any, slack: Any) -> Any:
    return ((root(highest) if form.norm == 2 else highest) + slack) * (
        form.stretch * form.stretch * form.spread
    ) + floor


@inline
def score_limits(form: Format, reach: Any) -> Any:
    """Return the highest scores of rows whose codes are within ``reach``."""
    return reach * reach if form.norm == 2 else reach
