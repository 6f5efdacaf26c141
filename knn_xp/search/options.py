"""The screens that could serve a job, each with its estimated cost in nanoseconds on one core."""

import math
from typing import NamedTuple

import numpy as np

from knn_xp.compat import Array
from knn_xp.search.embedding import Embedding
from knn_xp.search.engines import Code, Engine, within_reach
from knn_xp.search.plan import Plan
from knn_xp.search.prepare import Training, are_bytes
from knn_xp.search.survey import SAMPLE_ROWS, Survey

_GUIDE_WIDTH = 16
_PROJECTIONS = (8, 16, 32, 64, 128, 192, 256)


class Job(NamedTuple):
    """How many queries will come in all, how many at a time, their k, and the first of them if they have come."""

    queries: int
    batch: int
    k: int
    examples: Array | None = None

    @property
    def verified_together(self) -> int:
        """The pairs that can share their rows' trips from memory."""
        return min(self.batch, 256) * self.k

    def common_size(self, row_size: int) -> int:
        """Return the bytes of a value as queries meet rows. Bytes are quicker only if both sides have them."""
        at_hand = row_size == 1 and isinstance(self.examples, np.ndarray)
        return 4 if at_hand and not are_bytes(np.asarray(self.examples)[:1]) else row_size


class Option(NamedTuple):
    """A screen, with the cost of coding a row and a query, of selecting, and of a pair, and the rows to verify."""

    code: Code
    embedding: Embedding
    row: float
    query: float
    selection: float
    pair: float
    survivors: float
    guide: Embedding | None = None
    leaf_rows: int = 0


class Options:
    """Surveys the rows as far as the job can repay, and prices each way to screen them."""

    def __init__(self, training: Training, engine: Engine, job: Job) -> None:
        (rows, width), metric = training.rows.shape, training.setting.metric
        threads = training.setting.resources.threads
        self._engine, self._job, self._metric, self._width = engine, job, metric, width
        self._codes = engine.codes(metric, width)
        stored = engine.held_size(training.rows)
        # Looking at the rows is only worth a small share of the plain search that it might speed up.
        query = rows * self._codes[0].pair(width) + job.k * engine.verify_pair(rows, width, stored)
        self._budget = (rows * engine.encode_row(width) + job.queries * query) / 12 / math.sqrt(threads)
        memory = training.setting.resources.for_batch / (24 * width + 1024)
        sampled = min(SAMPLE_ROWS, rows, int(min(memory, (self._budget - 1e5) / (6 * width + 500))))
        self._survey = survey = Survey(training, sampled, engine.first_copies, job.examples)
        # On a GPU, narrowing takes longer than the verifying that it would speed up.
        often_verified = (
            width >= 32 and job.queries * job.k > rows / 2 and not training.setting.backend.on_gpu
        )
        copied = engine.copied_bytes(training.rows) > 0
        self._narrow = stored > 1 and (often_verified or copied) and survey.holds_bytes
        self._direct_plan = Plan(engine.direct, narrow=self._narrow)
        self._stored = job.common_size(1 if self._narrow else stored)
        self._verify = engine.verify_pair(rows, width, self._stored, job.verified_together)
        self.surveyed = sampled >= 96
        self._training, self._rows = training, rows
        # Only a search that takes far longer can repay the look for repeated rows.
        looking = 5e4 + 20 * math.sqrt(rows) * engine.thin_row(width)
        kept = job.k if engine.distinct is None else 1
        if job.queries * query > looking * (4 if self.bits() is None else 64) and survey.copies > kept:
            thinned = min(rows, math.ceil(survey.distinct_rows * kept))
            ties = (survey.copies - kept) * self._verify
            spared = (rows - thinned) * (engine.encode_row(width) + job.queries * self._codes[0].pair(width))
            if job.queries * ties + spared > engine.thinning_cost(rows, width):
                self._rows, self._job = thinned, job._replace(k=min(job.k, thinned))
        self._guide: Embedding | None = None

    @property
    def _thinned(self) -> bool:
        return bool(self._rows < self._training.rows.shape[0])

    def cost(self, option: Option) -> float:
        spare = max(0.0, option.survivors - self._job.k) * self._engine.spare_survivor
        search = self._rows * option.pair + option.selection + option.survivors * self._verify + spare
        return self._rows * option.row + self._job.queries * (option.query + search)

    def direct_cost(self) -> float:
        rows = self._rows if self._engine.distinct else self._training.rows.shape[0]
        job = self._job
        return job.queries * self._engine.direct_work(
            self._metric, rows, self._width, self._stored, job.batch, job.k
        )

    def direct(self) -> Plan:
        plan, training = self._direct_plan, self._training
        thin = self._thinned or self._engine.worth_thinning(
            training.rows, self.direct_cost(), training.setting.resources.for_batch
        )
        return self._engine.thinned(plan, self._job.k) if thin else plan

    def _option(self, code: Code, embedding: Embedding, survivors: float, projecting: float = 0.0) -> Option:
        width = embedding.width
        pair = code.pair(width) + self._engine.byte_cost * (code.item_size * width + 16) / self._job.batch
        coding = projecting + self._engine.encode_row(width)
        selecting = self._engine.selection_work(self._rows, self._job.k)
        if embedding.axes is not None:
            selecting *= 2 * self._engine.eagerness
        stored = self._engine.store_column * width * min(1.0, code.item_size)
        return Option(code, embedding, coding + stored, coding, selecting, pair, survivors)

    def bits(self) -> Option | None:
        """Return the count of differing bits, if the rows seem to have two values. Nothing else is as fast."""
        code = self._engine.bits(self._metric, self._width)
        if code is None or self._survey.as_bits is None:
            return None
        return self._option(code, self._survey.as_bits, self._job.k)

    def over_all_columns(self) -> list[Option]:
        survey, k, options = self._survey, self._job.k, []
        for code in self._codes:
            if self.surveyed and len(self._codes) > 1 and survey.measurable:
                survivors = max(k, 1.5 * survey.survivors_of_rounding(k, code.levels) - 0.4 * k)
            else:
                # Twice the spread of Gaussian rows, since clusters and long tails both round worse.
                survivors = min(
                    self._rows, k * math.exp(min(20.0, 12 * math.sqrt(self._width) / code.levels))
                )
            if self._metric.name == "minkowski":
                dimension = survey.dimension if self.surveyed and survey.measurable else self._width
                survivors = within_reach(self._metric, self._rows, dimension, survivors)
            options.append(self._option(code, code.embedding(survey), survivors))
        return options

    def projected(self, rival: float) -> list[Option]:
        """Return projections of several widths, if principal axes could cost less than ``rival`` by enough."""
        survey, engine, width, job = self._survey, self._engine, self._width, self._job
        if not (self.surveyed and self._metric.p == 2 and width > _GUIDE_WIDTH and survey.measurable):
            return []
        # However well they prune, every row and query is coded and projected, and the nearest are verified.
        least = 3 * (self._rows + job.queries) * engine.encode_row(width) + job.queries * job.k * self._verify
        budget = (rival - least) / 8 / math.sqrt(self._training.setting.resources.threads)
        most = min(width // 2, engine.most_axes, survey.affordable_axes(budget))
        found = survey.find_axes(most) if most >= _PROJECTIONS[0] and survey.contrast > 1.4 else 0
        if not found:
            return []
        self._guide = survey.projection(min(found, _GUIDE_WIDTH), remainder=False)
        code, options = engine.projected_code(self._codes), []
        for size in sorted({min(size, found) for size in _PROJECTIONS}):
            embedding = survey.projection(size)
            # Without upper bounds, rows are verified before the radius has settled.
            survivors = engine.eagerness * survey.survivors_of_projection(job.k, embedding)
            options.append(
                self._option(
                    code, embedding, survivors, engine.encode_row(width) + engine.projecting * width * size
                )
            )
        return options

    def with_trees(self, options: list[Option]) -> list[Option]:
        """Return ``options`` again, each behind a tree of boxes."""
        trees, rows, job = self._engine.trees, self._rows, self._job
        guide = self._survey.embedding if self._width <= _GUIDE_WIDTH else self._guide
        if trees is None or guide is None or self._metric.p == 0:
            return []
        # Deeper trees prune more, but each level takes a pass over the rows.
        leaf_rows = max(trees.least_leaf(guide), 4 * rows // job.queries, job.k // 2)
        if rows < 4 * leaf_rows:
            return []
        if guide.axes is None:
            leaves = (1 + 1.1 * (job.k / leaf_rows) ** (1 / guide.width)) ** guide.width
            visited = min(1.0, 1.5 * leaves * leaf_rows / rows)
            # That holds for rows that fill their space. Clusters and flat shapes leave much of it empty.
            if visited > 0.05 and self.surveyed and self._metric.p == 2 and self._survey.measurable:
                visited = min(visited, 1.5 * self._survey.share_in_reach(job.k, leaf_rows))
        else:
            visited = self._survey.share_within(job.k, guide) ** 0.35
        row = trees.row(math.log2(rows / leaf_rows))
        guiding = trees.guide_column * self._width
        walk = trees.query(job.k) + (0 if guide.axes is None else trees.projected_walk)
        # A visit's overhead is about that of a few dozen more columns.
        overhead = self._codes[0].pair(4096 / leaf_rows)
        return [
            option._replace(
                row=option.row + row + guiding,
                query=option.query + 2 * guiding,
                selection=walk,
                pair=visited * (option.pair + overhead),
                survivors=job.k + 0.6 * max(0.0, option.survivors - job.k),
                guide=guide,
                leaf_rows=leaf_rows,
            )
            for option in options
        ]

    def with_fallbacks(self, option: Option, finer: list[Code], *, is_fallback: bool = False) -> Plan:
        """Return the plan for ``option``, with the ``finer`` codes to take over once they would be cheaper."""
        direct_pair = self.direct_cost() / self._job.queries / self._rows
        if option.embedding.axes is None and option.code in finer:
            finer = finer[finer.index(option.code) + 1 :]
        if finer:
            following = self._option(finer[0], finer[0].embedding(self._survey), self._job.k)
            if option.guide is not None and option.guide.axes is None:
                following = following._replace(guide=option.guide, leaf_rows=option.leaf_rows)
            fallback = self.with_fallbacks(following, finer, is_fallback=True)
            instead = min(1.5 * following.pair + following.row / self._job.queries, direct_pair)
        else:
            fallback, instead = self._engine.thinned(self._direct_plan, self._job.k), direct_pair
        # The survey may have overrated the screen, but not so as to give it up for one that it rated lower.
        allowance = max(instead / self._verify, 2 * option.survivors / self._rows)
        screen = option.code.screen or self._engine.screened
        steps = option.code.name, option.embedding, option.guide, option.leaf_rows
        plan = Plan(screen, *steps, narrow=self._narrow, allowance=allowance, fallback=fallback)
        # Repeated rows that the survey missed are one reason for a screen to fail.
        return self._engine.thinned(plan, self._job.k) if is_fallback or self._thinned else plan
