"""A short cut for a few host queries like some that came before, which the driver would take longer to hand over."""

import math

import numpy as np

from knn_xp.inputs import check_finite
from knn_xp.search import driver
from knn_xp.search.plan import NotFinite, NotPruning, Plan
from knn_xp.search.prepare import Training
from knn_xp.search.select import Neighbours
from knn_xp.search.zeros import around_zeros

_MOST_KEPT = 256


def _kind(plan: Plan, queries: np.ndarray, k: int) -> tuple[object, ...]:
    """Return all that decides how the driver would tile a search."""
    return plan, queries.shape, queries.dtype, queries.flags.c_contiguous, k


class Routines:
    """The kinds of request that a screen answers in one call, with their radii."""

    def __init__(self, training: Training) -> None:
        self._training, self._threads = training, training.setting.resources.threads
        self._under_cosine = training.setting.metric.name == "cosine"
        self._radii: dict[tuple[object, ...], np.ndarray | None] = {}

    def note(self, plan: Plan, queries: np.ndarray, k: int) -> None:
        """Learn from a plain search that has passed every check."""
        kind = _kind(plan, queries, k)
        if kind not in self._radii and len(self._radii) < _MOST_KEPT:
            alone = driver.needs_only_the_screen(self._training, plan, driver.Request(queries, k))
            self._radii[kind] = np.full(len(queries), math.inf) if alone else None

    def __call__(self, plan: Plan, queries: np.ndarray, k: int) -> Neighbours | None:
        """Return the answers, or None to leave the search, and any fault in it, to the driver."""
        radii = self._radii.get(_kind(plan, queries, k))
        if radii is None or (chunk := self._training.kept(plan)) is None:
            return None
        # Coding the queries would show a bad value.
        if plan.code is None:
            check_finite(queries, "queries")

        def nearest(some: np.ndarray) -> Neighbours:
            return chunk.screen.nearest(some, k, radii[: len(some)], (0, 1), self._threads)

        try:
            with np.errstate(all="ignore"):
                found = around_zeros(nearest, queries, k) if self._under_cosine else nearest(queries)
        except (NotPruning, NotFinite):
            return None
        return None if math.inf in found.distances[:, -1].tolist() else found
