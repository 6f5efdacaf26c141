"""Choose the plan that should be fastest, from the job's size and a survey of the rows."""

import contextlib
import functools
import math
from dataclasses import replace

import numpy as np

from knn_xp.compat import HOST, Array
from knn_xp.resources import single_threaded_blas
from knn_xp.search.embedding import MOST_COLUMNS
from knn_xp.search.engines import PORTABLE, Engine, choose_engine
from knn_xp.search.options import Job, Options
from knn_xp.search.plan import Plan
from knn_xp.search.prepare import Training
from knn_xp.search.routines import Routines
from knn_xp.search.select import Neighbours
from knn_xp.search.small import TinySearches

_CACHED_BYTES = 8 << 20


class Planner:
    """Keeps an index's plan, and makes a new one when the work has outgrown it."""

    def __init__(self, training: Training, engine: str, expected_queries: int) -> None:
        self._training, self.engine_name, self._expected = training, engine, expected_queries
        self._seen = self._unusual = 0
        self._made_for: tuple[Engine, int, int] = (PORTABLE, 0, 0)
        self._plan: Plan | None = None
        may_skip = engine != "portable" and training.setting.backend.product is HOST
        self._tiny = TinySearches(training.rows, training.setting) if may_skip else None
        self._routines: Routines | None = None
        self.latest: Plan | None = None

    def without_plan(self, queries: np.ndarray, k: int) -> Neighbours | None:
        """Answer unchecked queries at once, if they are routine or there is too little to do for any plan to pay."""
        # Another thread may replace these at any time.
        routines, plan = self._routines, self._plan
        if routines and plan and queries.ndim == 2 and self._seen < 4 * self._made_for[1]:
            plan = plan.or_fallback(len(queries))
            if found := routines(plan, queries, k):
                self._seen, self._unusual, self.latest = self._seen + len(queries), 0, plan
                return found
        found = None if self._tiny is None else self._tiny(queries, k)
        if found is not None:
            self.latest = _direct_plan()
        return found

    def note(self, plan: Plan, queries: Array, k: int) -> None:
        """Let the like of a plain search that has just succeeded become routine."""
        if (routines := self._routines) and not self._unusual:
            routines.note(plan, queries, k)

    def expect(self, queries: int) -> None:
        """Note that this many queries are about to arrive, perhaps in several batches."""
        self._expected = max(self._expected, self._seen + queries)

    def plan_for(self, queries: int, k: int, examples: Array | None = None) -> Plan:
        """Return the plan for a search that is about to run, or with no queries for searches to come."""
        training, plan = self._training, self._plan
        self._seen += queries
        total = max(self._expected, self._seen, 1)
        if plan is not None and training.most_rows(plan) < training.rows.shape[0]:
            # Chunks are prepared again for every search, so earlier queries repay nothing.
            total = max(queries, 1)
        old_engine, old_total, old_k = self._made_for
        # Once kernels are loaded there is no reason to go back.
        engine = choose_engine(self.engine_name, training, total) if old_engine is PORTABLE else old_engine
        # A few queries with an unusual k cannot repay a new plan, nor should they spoil it for the rest.
        unusual = not (old_k - 64) / 16 <= k <= 8 * old_k
        self._unusual = (self._unusual + queries) * unusual
        other_k = unusual and 8 * self._unusual >= min(total, 2048)
        outgrown = engine is not old_engine or not old_total / 4 <= total <= 4 * old_total or other_k
        if plan is None or outgrown or plan.chunk_rows:
            k = k if queries else 16
            plan = choose_plan(training, engine, Job(total, queries or 4, k, examples))
            training.forget()
            self._plan, self._made_for = plan, (engine, total, k)
            in_kernels = engine is not PORTABLE and training.setting.backend.product is HOST
            self._routines = Routines(training) if in_kernels and not plan.chunk_rows else None
        elif queries and k > old_k and self._projection_fails(plan, queries, k):
            plan = _direct_plan()
        self.latest = plan = plan.or_fallback(queries)
        return plan

    def _projection_fails(self, plan: Plan, queries: int, k: int) -> bool:
        """Tell whether a projection, which verifies several times k rows, would lose to the direct kernel."""
        training, engine = self._training, self._made_for[0]
        projects = plan.embedding is not None and plan.embedding.axes is not None
        in_kernels = engine is not PORTABLE and training.setting.backend.product is HOST
        if not (projects and in_kernels) or plan.distinct or training.borrowed:
            return False
        (rows, width), stored = training.rows.shape, engine.held_size(training.rows)
        direct = engine.direct_work(training.setting.metric, rows, width, stored, queries, k)
        return direct < 4 * k * engine.verify_pair(rows, width, stored)


@functools.cache
def _direct_plan() -> Plan:
    from knn_xp.kernels.cpu.direct import DirectKernel

    return Plan(DirectKernel)


def choose_plan(training: Training, engine: Engine, job: Job) -> Plan:
    """Return the plan with the least estimated cost."""
    (rows, width), (metric, backend, resources) = training.rows.shape, training.setting
    stored, setup = engine.held_size(training.rows), engine.setup * math.sqrt(resources.threads)
    direct_cost = job.queries * engine.direct_work(
        metric, rows, width, job.common_size(stored), job.batch, job.k
    )
    # The least that any screen must do is to be chosen, to code each row and query, and to verify k for each.
    least = 2 * setup + (rows + job.queries) * engine.encode_row(width)
    least += job.queries * job.k * engine.verify_pair(rows, width, stored, job.verified_together)
    # Rows are coded a panel at a time, at the least.
    too_wide = width > MOST_COLUMNS or 8 * engine.panel_rows * width > resources.for_rows // 2
    if direct_cost < least or too_wide or not engine.codes(metric, width):
        direct = Plan(engine.direct)
        return (
            engine.thinned(direct, job.k)
            if engine.worth_thinning(training.rows, direct_cost, resources.for_batch)
            else direct
        )
    options = Options(training, engine, job)
    if (bits := options.bits()) is not None:
        # On a CPU, readying finer codes would take a good part of a short search.
        short = training.borrowed and not backend.on_gpu and options.cost(bits) < 8 * setup
        return options.with_fallbacks(bits, finer=[] if short else engine.codes(metric, width))
    # BLAS threads would go on spinning after the survey, in the way of ours.
    with single_threaded_blas() if options.surveyed else contextlib.nullcontext():
        plain = options.over_all_columns()
        plain += options.projected(min(options.direct_cost(), *map(options.cost, plain)))
        best = min(plain + options.with_trees(plain), key=options.cost)
    if options.cost(best) + setup >= options.direct_cost():
        return options.direct()
    plan = options.with_fallbacks(best, engine.codes(metric, width))
    if (
        training.borrowed
        and job.queries == job.batch
        and plan.guide is plan.copies is None
        and not plan.distinct
        and not backend.on_gpu
    ):
        # Codes that will be read once are best made in pieces, which stay in the cache and reuse their memory.
        size = max(_CACHED_BYTES // plan.screen.row_bytes(training.rows, plan), 8 * job.queries, 256 * job.k)
        return replace(plan, chunk_rows=size) if 2 * size < rows else plan
    return plan
