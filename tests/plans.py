"""Make an index follow a random plan, and record which shortcuts it takes, so small cases can reach them all."""

from dataclasses import replace

import numpy as np

from knn_xp.compat import to_host
from knn_xp.search.embedding import Embedding, contracted
from knn_xp.search.engines import choose_engine
from knn_xp.search.plan import Plan
from knn_xp.search.survey import Survey
from tests.hostile import pick


def projection(rng, embedding, rows):
    """Return ``embedding`` with axes that span a few of ``rows``, and so keep some distances whole."""
    width, remainder = rows.shape[1], bool(rng.integers(2))
    count = min(pick(rng, [1, 2, 7, 16, 33]), width) - remainder
    sample = embedding.centred(rows[rng.integers(len(rows), size=max(count, 1))])
    axes = contracted(np.linalg.qr(sample.T)[0])[:, :count]
    return replace(embedding, axes=np.ascontiguousarray(axes), remainder=remainder)


def _unsuited(rng, embedding):
    """Return an embedding as an unlucky sample might give it: off centre, and at the wrong scale."""
    scale = np.clip(embedding.scale * 10 ** rng.uniform(-20, 14), 2.0**-900, 2.0**900)
    return replace(embedding, centre=embedding.centre * rng.integers(2), scale=float(scale))


class RandomPlanner:
    """Stands in for an index's planner. It ignores costs, and keeps only to what each engine offers."""

    def __init__(self, rng, training, engine):
        self._rng, self._training, self._engine = rng, training, choose_engine(engine, training, 1)
        self._survey = Survey(training, 0, self._engine.first_copies)
        self.latest = self.draw()

    def expect(self, queries):
        pass

    def note(self, plan, queries, k):
        pass

    def without_plan(self, queries, k):
        return None

    def plan_for(self, queries, k, examples=None):
        return self.latest

    def draw(self, depth=0):
        rng, engine, metric = self._rng, self._engine, self._training.setting.metric
        rows, width = self._training.rows.shape
        # Every code is valid at every width, though the planner finds some too slow at some.
        codes = {code.name: code for size in (1, 17) for code in engine.codes(metric, size)}
        if (bits := engine.bits(metric, 16)) is not None:
            codes[bits.name] = bits
        if not codes or rng.random() < 0.15 + 0.4 * depth:
            plan = Plan(engine.direct, narrow=rng.random() < 0.2)
            return engine.thinned(plan, 1) if rng.random() < 0.2 else plan
        code, guide = pick(rng, codes.values()), None
        if code is bits:
            embedding = self._survey.as_bits or Embedding(np.zeros(width), 1.0, low=0.0, high=1.0)
        else:
            embedding = code.embedding(self._survey)
        if rng.random() < 0.1:
            embedding = _unsuited(rng, embedding)
        if code is not bits and code.name != "uint8" and engine.trees:
            embedding, guide = self._with_axes(embedding)
        # An allowance below zero gives up at the first row verified, and others part of the way through.
        allowance = pick(rng, [-1e9, 0.0, 0.01]) if rng.random() < 0.2 else None
        plan = Plan(
            code.screen or engine.screened,
            code.name,
            embedding,
            guide,
            pick(rng, [32, 32, 96]) + rows // 16 * (engine.screened.engine == "portable"),
            narrow=rng.random() < 0.2,
            chunk_rows=1 + rows // pick(rng, [2, 5]) if rng.random() < 0.08 else None,
            **({} if allowance is None else {"allowance": allowance, "fallback": self.draw(depth + 1)}),
        )
        return engine.thinned(plan, pick(rng, [1, 1, 16])) if rng.random() < 0.25 else plan

    def _with_axes(self, embedding):
        """Return ``embedding`` or a projection of it, and perhaps a guide for a tree."""
        rng, guide = self._rng, embedding
        if self._training.setting.metric.p == 2 and (embedding.width > 16 or rng.random() < 0.3):
            projected = projection(rng, embedding, to_host(self._training.rows))
            if projected.axes.size:
                guide = replace(projected, axes=np.ascontiguousarray(projected.axes[:, :16]), remainder=False)
            if rng.random() < 0.6:
                embedding = projected
        return embedding, guide if guide.width <= 16 and rng.random() < 0.5 else None


def force_plan(rng, index, engine):
    with np.errstate(all="ignore"):
        index._planner = RandomPlanner(rng, index._training, engine)


def watch(index, tiling=None):
    """Return a set that fills with the names of the paths that ``index`` takes.

    ``tiling`` overrides the queries in a block, and the parts that the rows are cut into where a screen can.
    """
    training, paths, fallbacks = index._training, set(), set()
    prepare = training.prepared

    def prepared(span, plan, k):
        chunk, engine = prepare(span, plan, k), plan.screen.engine
        rows = span.stop - span.start if chunk.numbers is None else chunk.numbers.shape[0]
        rows = chunk.screen._count if plan.distinct else rows
        projects = plan.embedding is not None and plan.embedding.axes is not None
        has_tree = plan.guide is not None and rows >= 2 * plan.leaf_rows
        paths.add(f"{engine}: {plan.code or 'direct'}" + ", projected" * projects + ", tree" * has_tree)
        taken = {
            "copies left out": rows < span.stop - span.start,
            "chunks": span.start > 0,
            "fallback": plan in fallbacks,
            "rows in parts": tiling
            and tiling[1] > 1
            and engine == "compiled"
            and not (has_tree or plan.distinct or training.setting.backend.on_gpu),
        }
        paths.update(f"{engine}: {name}" for name, happened in taken.items() if happened)
        fallbacks.add(plan.fallback)
        if tiling:
            parts = tiling[1] if taken["rows in parts"] else 1
            chunk.screen.tiling = lambda queries, k, like: (min(queries, tiling[0]), parts)
        return chunk

    training.prepared = prepared
    return paths
