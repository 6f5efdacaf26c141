"""Choose the plan that should be fastest, from the job's size and a survey of the rows."""

import math
from dataclasses import replace

from knn_xp.compat import item_size
from knn_xp.search.embedding import Embedding
from knn_xp.search.engines import PORTABLE, Code, Engine, choose_engine
from knn_xp.search.plan import Plan
from knn_xp.search.prepare import Training
from knn_xp.search.survey import SAMPLE_ROWS, Survey

# The error bounds assume that this many roundings stay far below 1.
_MOST_COLUMNS = 1 << 16
_GUIDE_WIDTH = 16
_PROJECTIONS = (8, 16, 32, 48, 64, 96, 128, 192, 256)


class Planner:
    """Keeps an index's plan, and makes a new one when the work has outgrown it."""

    def __init__(self, training: Training, engine: str, expected_queries: int) -> None:
        self._training, self.engine_name, self._expected = training, engine, expected_queries
        self._seen = 0
        self._made_for: tuple[Engine, int, int] = (PORTABLE, 0, 0)
        self.latest: Plan | None = None

    def expect(self, queries: int) -> None:
        """Note that this many queries are about to arrive, perhaps in several batches."""
        self._expected = max(self._expected, self._seen + queries)

    def plan_for(self, queries: int, k: int) -> Plan:
        """Return the plan for a search that is about to run, or with no queries for searches to come."""
        training, plan = self._training, self.latest
        self._seen += queries
        total = max(self._expected, self._seen, 1)
        if plan is not None and training.most_rows(plan) < training.rows.shape[0]:
            # Chunks are prepared again for every search, so earlier queries repay nothing.
            total = max(queries, 1)
        old_engine, old_total, old_k = self._made_for
        # Once kernels are loaded there is no reason to go back.
        engine = choose_engine(self.engine_name, training, total) if old_engine is PORTABLE else old_engine
        outgrown = engine is not old_engine or not old_total / 4 <= total <= 4 * old_total or k > 8 * old_k
        if plan is None or outgrown or k > (plan.copies or k):
            k = k if queries else 16
            plan = choose_plan(training, engine, total, k)
            training.forget()
            self.latest, self._made_for = plan, (engine, total, k)
        return plan


def choose_plan(training: Training, engine: Engine, queries: int, k: int) -> Plan:
    """Return the cheapest plan. All costs are estimates, in nanoseconds on one core."""
    (rows, width), metric = training.rows.shape, training.setting.metric
    direct = Plan(engine.direct)
    direct_pair = engine.direct_pair(width, item_size(training.rows), metric)
    codes = engine.codes(metric, width)
    least = engine.setup + rows * engine.encode_row(width)
    if not codes or width > _MOST_COLUMNS or queries * rows * direct_pair < least or 4 * k > rows:
        return direct

    # Looking at the rows is only worth a small share of the search that it might speed up.
    plain = least + queries * (rows * codes[0].pair(width) + 4 * k * engine.verify_pair(width, 4))
    affordable = min(
        plain / (25 * (8 * width + 200)), training.setting.resources.for_batch / (24 * width + 1024)
    )
    survey = Survey(training, min(SAMPLE_ROWS, int(affordable)))
    surveyed = min(affordable, rows) >= 256
    narrow = survey.holds_bytes and item_size(training.rows) > 1 and queries * k > rows / 16 and width >= 32
    verify = engine.verify_pair(width, 1 if narrow else item_size(training.rows))
    copies = k if surveyed and queries * (survey.copies - 2 * k) * verify > rows * (30 + 2 * width) else None
    if copies:
        rows = min(rows, int(survey.distinct_rows * k))

    def with_fallbacks(plan: Plan, later: list[Code]) -> Plan:
        """Chain finer codes over all columns behind ``plan``. Each takes over once it would be cheaper."""
        if not later:
            return replace(
                plan, narrow=narrow, copies=copies, fallback=direct, allowance=direct_pair / verify
            )
        guide = plan.guide if plan.guide is None or plan.guide.axes is None else None
        finer = Plan(engine.screened, later[0].name, later[0].embedding(survey), guide, plan.leaf_rows)
        spare = 2 * later[0].pair(width) + engine.encode_row(width) / queries
        allowance = min(spare, direct_pair) / verify
        return replace(
            plan, narrow=narrow, copies=copies, fallback=with_fallbacks(finer, later[1:]), allowance=allowance
        )

    bits = engine.bits(metric, width)
    if bits is not None and survey.as_bits is not None:
        return with_fallbacks(Plan(engine.screened, bits.name, survey.as_bits), codes)

    # Each option is a plan, the codes that may follow it, its cost a row and a pair, and its survivors.
    measured = surveyed and survey.measurable
    options = []
    for place, code in enumerate(codes):
        survivors = survey.survivors_of_rounding(k, code.levels) if measured else k
        plan = Plan(engine.screened, code.name, code.embedding(survey))
        options.append((plan, codes[place + 1 :], engine.encode_row(width), code.pair(width), 2 * survivors))
    guide = survey.embedding if width <= _GUIDE_WIDTH else None
    if measured and metric.p == 2 and width > _GUIDE_WIDTH and survey.contrast > 1.4:
        most = min(width // 2, engine.most_axes, int(plain / (8 * 0.05 * SAMPLE_ROWS * width)))
        found = survey.find_axes(most) if most >= _PROJECTIONS[0] else 0
        guide = survey.projection(min(found, _GUIDE_WIDTH), remainder=False) if found else None
        code = engine.projected_code(codes)
        for size in sorted({min(size, found) for size in _PROJECTIONS} - {0}):
            embedding = survey.projection(size)
            row = engine.encode_row(width) + engine.encode_row(size) + 0.012 * width * size
            survivors = 3 * survey.survivors_of_projection(k, embedding)
            options.append(
                (Plan(engine.screened, code.name, embedding), codes, row, code.pair(size), survivors)
            )

    costs = {direct: queries * rows * direct_pair}
    followers: dict[Plan, list[Code]] = {}
    trees = [(None, 0, 0.0, 1.0)]
    if engine.has_trees and guide is not None and (guide.axes is not None or metric.p > 0):
        trees.append((guide, *_tree_costs(survey, guide, rows, queries, k)))
    for plan, later, row, pair, survivors in options:
        for tree_guide, leaf_rows, tree_row, visited in trees:
            candidate = replace(plan, guide=tree_guide, leaf_rows=leaf_rows)
            followers[candidate] = later
            costs[candidate] = rows * (row + tree_row) + queries * (
                rows * visited * pair + survivors * verify
            )
    best = min(costs, key=costs.__getitem__)
    return best if best is direct else with_fallbacks(best, followers[best])


def _tree_costs(
    survey: Survey, guide: Embedding, rows: int, queries: int, k: int
) -> tuple[int, float, float]:
    """Return a tree's leaf size, its cost a row, and the share of rows that a query is likely to visit."""
    # Deeper trees prune more, but each level takes a pass over the rows.
    leaf_rows = max(32 if guide.width <= 4 else 64 if guide.axes is None else 192, 4 * rows // queries)
    if rows < 4 * leaf_rows:
        return leaf_rows, math.inf, 1.0
    row = 20 + 5 * math.log2(rows / leaf_rows)
    if guide.axes is not None:
        return leaf_rows, row + 0.4 * len(guide.centre), survey.share_within(0, guide) ** 0.3
    leaves = (1 + 1.1 * (k / leaf_rows) ** (1 / guide.width)) ** guide.width
    return leaf_rows, row, min(1.0, leaves * leaf_rows / rows)
