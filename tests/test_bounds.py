"""Each bound of docs/exactness.md holds for every pair, and fails once one of its margins is removed."""

import functools
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import array_api_strict
import numpy as np
import pytest
from numba import njit

import knn_xp as kx
from knn_xp.compat import place_of
from knn_xp.kernels.cpu import direct, staging
from knn_xp.kernels.cpu import encode as encoding
from knn_xp.kernels.cpu import screen as code_screen
from knn_xp.kernels.cpu.bounds import floor_of, screen_radius
from knn_xp.kernels.cpu.candidates import Scored, collect
from knn_xp.kernels.cpu.costs import Way
from knn_xp.kernels.cpu.formats import ABOVE, BELOW
from knn_xp.kernels.cpu.keeping import AT_ONCE
from knn_xp.kernels.cpu.marking import score_panels
from knn_xp.kernels.cpu.matrix import as_held
from knn_xp.kernels.cpu.projecting import project
from knn_xp.kernels.cpu.scan import scan_memory, scan_words
from knn_xp.metrics import Metric
from knn_xp.search import embedding as embeddings
from knn_xp.search import product
from knn_xp.search.embedding import Embedding, contracted
from knn_xp.search.leaves import Leaves
from knn_xp.search.plan import Plan, Setting
from tests import oracle, plans
from tests.hostile import hostile, pick

METRICS = ["euclidean"] * 3 + ["sqeuclidean", "manhattan", "chebyshev", "cosine", "cosine", "hamming"]


class Case(NamedTuple):
    """``distances`` has shape (queries, rows)."""

    X: np.ndarray
    queries: np.ndarray
    distances: np.ndarray
    plan: Plan
    setting: Setting


def make_case(engine, number):
    rng = np.random.default_rng(number)
    X, queries, _ = hostile(rng, 130, pick(rng, [1, 1, 2, 3, 8, 16, 17, 40, 100]), 6)
    metric = {"metric": pick(rng, METRICS)}
    if engine == "portable" and metric["metric"] == "hamming":
        metric = {"metric": "minkowski", "p": pick(rng, [0.5, 1.5, 3, 400])}
    elif engine == "compiled" and number % 8 == 7:
        metric = {"metric": "minkowski", "p": pick(rng, [1.5, 2.5, 3, 8])}
    index = kx.Index(X, engine=engine, expected_queries=0, copy=False, **metric)
    planner = plans.RandomPlanner(rng, index._training, engine)
    plan = next(plan for plan in iter(planner.draw, None) if plan.code)
    distances = oracle.deciding_distances(X, queries, **metric)
    return Case(X, queries, distances, replace(plan, allowance=np.inf), index.setting)


cached_case = functools.cache(make_case)


def broken(holds, engine, cases=cached_case, count=1000):
    """Return the number of the first case in which a bound fails, or None."""
    with np.errstate(all="ignore"):
        return next((number for number in range(count) if not holds(cases(engine, number))), None)


def flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values)


def crude_product(left, right, bits, towards):
    """Multiply as the worst hardware might: operands cut to ``bits``, directed rounding, and no subnormals."""
    left, right = (
        (flushed(side).view(np.int32) & -(1 << 24 - bits)).view(np.float32) for side in (left, right)
    )
    sums = np.zeros((len(left), len(right)), np.float32)
    # The rows' own terms go first, so that every later addition is rounded at their size.
    for column in reversed(range(left.shape[1])):
        exact = sums + flushed(np.outer(left[:, column], right[:, column].astype(np.float64)))
        sums = exact.astype(np.float32)
        overshot = np.abs(sums) > np.abs(exact) if towards == 0 else sums < exact
        sums = flushed(np.where(overshot, np.nextafter(sums, np.float32(towards)), sums))
    return sums


def product_holds(case, bits=None, towards=0.0, change=lambda code: None):
    """No row scores above the limit for its own distance."""
    setting = case.setting
    if bits == 8:
        elsewhere = place_of(array_api_strict.zeros(1))
        setting = setting._replace(backend=replace(setting.backend, product=elsewhere))
    code = product.ProductCode(case.plan, setting, case.X.shape[1])
    change(code)
    rows, (queries, limits_for) = code.of_rows(case.X), code.of_queries(case.queries)
    crude = bits and case.plan.code == "float32"
    scores = crude_product(queries, rows, bits, towards) if crude else queries @ rows.T
    return (scores <= limits_for(case.distances.T).T).all()


def leaves_hold(case):
    """No leaf is farther than the reach of any row in it."""
    if case.plan.guide is None:
        return True
    leaves = Leaves(case.X, case.plan.guide, 4, case.setting)
    nearest = np.array([case.distances[:, leaves.order[span]].min(axis=1) for span in leaves.spans])
    return (leaves.gaps(case.queries) <= leaves.reach(nearest)).all()


@njit(_nrt=False)
def _list_every_row(panels, words, terms, judge, distances, memory, bounds):
    pending, scratch = scan_memory(memory, len(words), panels.rows, np.int64(0))
    form, floor, group = panels.form, floor_of(judge), scratch.homes
    for query in range(len(words)):
        group[0], scratch.reaches[query], scratch.marks[0] = query, np.inf, 0
        pending.counts[query], pending.radii[query], pending.triggers[query] = 0, np.inf, panels.rows
        arrays = (
            panels.words,
            panels.terms,
            words,
            terms,
            scratch.reaches,
            group,
            scratch.scores,
            scratch.marks,
        )
        score_panels((form.comparison, form.words, 1, 0, len(panels.words)), arrays)
        scored = Scored(form, floor, terms[query], panels.terms, 0, scratch.scores[0])
        collect(pending, query, scored, scratch.marks[0], panels.rows)
        for row in range(pending.counts[query]):
            bounds[0, query, row], bounds[1, query, row] = pending.lows[query, row], pending.highs[query, row]
            bounds[2, query, row] = screen_radius(judge, distances[query, row])


def kernel_bounds(case):
    """Return the kernels' lower and upper bounds for every pair, and its distance as a radius."""
    screen = code_screen.CodeScreen(case.X, replace(case.plan, guide=None), case.setting)
    codes = code_screen.encode(case.queries, case.plan.embedding, screen._form, longest=screen._longest)
    bounds = np.full((3, *case.distances.shape), np.nan, np.float32)
    memory = np.empty(scan_words(*case.distances.shape, 0), np.int32)
    _list_every_row(screen._panels, *codes, screen._judge, case.distances, memory, bounds)
    assert not np.isnan(bounds[2]).any()
    return bounds


def lower_bounds_hold(case):
    lows, _, radii = kernel_bounds(case)
    return (lows <= radii).all()


def upper_bounds_hold(case):
    """A row's upper bound rules out no row that is as near, or nearer. An infinite k-th distance is an error."""
    lows, highs, _ = kernel_bounds(case)
    as_near = case.distances[:, :, None] <= np.where(np.isinf(case.distances), -1, case.distances)[:, None, :]
    return (~as_near | (lows[:, :, None] <= highs[:, None, :])).all()


def finds_rows_at_the_radius(case, nearest, k=8):
    """Tell whether ``nearest(queries, k, radii)`` keeps rows exactly at a given radius, and at one that it finds."""
    order = np.argsort(case.distances, stable=True)[:, :k]
    ranked = np.take_along_axis(case.distances, order, axis=1)
    # A group of queries shares its rows, so each radius gets a group to itself.
    found = nearest(case.queries.repeat(16 * k, axis=0), k, ranked.repeat(16))
    if not np.array_equal(found.distances[::16].reshape(-1, k, k).diagonal(axis1=1, axis2=2), ranked):
        return False
    found = nearest(case.queries, k, np.full(len(ranked), np.inf))
    return ((found.indices == order) | np.isinf(ranked)).all()


def screen_holds(case, abreast):
    screen = code_screen.CodeScreen(case.X, case.plan, case.setting)
    screen._goes_abreast = lambda *_: abreast
    return finds_rows_at_the_radius(case, functools.partial(screen.nearest, part=(0, 1)))


def staging_holds(case, scouts=False, k=8, abreast=True):
    metric, rows = case.setting.metric, as_held(case.X)

    def nearest(queries, k, radii):
        queries = as_held(queries)
        job = metric, len(queries), rows.shape[1], rows.itemsize, queries.itemsize
        runs = len(rows) // AT_ONCE * (scouts and metric.name != "cosine")
        with (
            mock.patch.object(direct, "quickest_way", return_value=Way(abreast, len(queries), 1)),
            mock.patch.object(staging, "runs_to_scout", return_value=runs),
        ):
            route = direct.route_for.__wrapped__(job, 0, len(rows), k, 1, 1 << 20)
        return direct.follow(route, queries, rows, radii)[0]

    return metric.name == "hamming" or finds_rows_at_the_radius(case, nearest, k)


def estimates_hold(case):
    """Only float32 is estimated, so the values are first rounded to that."""
    X, queries = (np.nan_to_num(values.astype(np.float32)) for values in (case.X, case.queries))
    metric = case.setting.metric
    distances = oracle.deciding_distances(
        X, queries, metric.name, metric.p if metric.name == "minkowski" else None
    )
    return staging_holds(case._replace(X=X, queries=queries, distances=distances), abreast=False)


BOUNDS = {
    "product": (product_holds, "portable"),
    "product in TF32, truncating": (functools.partial(product_holds, bits=11), "portable"),
    "product in TF32, rounding up": (functools.partial(product_holds, bits=11, towards=np.inf), "portable"),
    "product in bfloat16, truncating": (functools.partial(product_holds, bits=8), "portable"),
    "leaves": (leaves_hold, "portable"),
    "lower bounds": (lower_bounds_hold, "compiled"),
    "upper bounds": (upper_bounds_hold, "compiled"),
    "scan": (functools.partial(screen_holds, abreast=False), "compiled"),
    "packets": (functools.partial(screen_holds, abreast=True), "compiled"),
    "staging": (staging_holds, "compiled"),
    "scouting": (functools.partial(staging_holds, scouts=True), "compiled"),
    "winners": (functools.partial(staging_holds, k=1), "compiled"),
    "estimates": (estimates_hold, "compiled"),
}


@pytest.mark.parametrize("bound", BOUNDS)
def test_the_bound_holds(bound):
    assert broken(*BOUNDS[bound]) is None


@pytest.mark.parametrize("bound", [bound for bound in BOUNDS if not bound.startswith("product in")])
def test_the_bound_holds_while_the_processor_flushes_to_zero(bound):
    torch = pytest.importorskip("torch")
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot be told to flush")
    try:
        # The deciding distances change too, since subnormal values now read as zero.
        assert broken(*BOUNDS[bound], cases=make_case) is None
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("skew", [0, 1e-7, 1e-3, 1])
def test_contracted_axes_lengthen_no_vector(skew):
    rng = np.random.default_rng(0)
    for width, count in [(1, 1), (17, 1), (17, 8), (40, 40), (300, 128)] * 4:
        axes = np.linalg.qr(rng.standard_normal((width, count)))[0] + skew * rng.standard_normal(
            (width, count)
        )
        assert np.linalg.norm(contracted(axes).astype(np.float64), 2) <= 1


def altering(owner, name, alter):
    """Return a patch that passes the results of a function through ``alter``."""
    original = getattr(owner, name)
    return owner, name, lambda *values, **options: alter(original(*values, **options))


def without_term(term):
    def alter(codes):
        codes.terms[:, term] = np.where(np.isinf(codes.terms[:, term]), np.inf, 0)
        return codes

    return altering(code_screen, "encode", alter)


def fixing(name, value):
    """Return a patch that holds an attribute of every `ProductCode` at ``value``."""
    return product.ProductCode, name, property(lambda self: value, lambda self, given: None)


def without_slack(owner, name):
    """Return a patch for a function whose last result is the slack."""
    return altering(owner, name, lambda results: (*results[:-1], np.zeros_like(results[-1])))


def altering_format(**fields):
    return altering(code_screen, "format_of", lambda form: form._replace(**fields))


def project_without_slack(embedding, centred, terms):
    terms[:, ABOVE] = np.inf
    return project(embedding, centred, terms.copy())


NO_OFFSET = altering(Metric, "reach", lambda reach: reach._replace(offset=0.0))
MARGINS = [
    ("product", "summation", fixing("_summation", 0.0)),
    ("product in TF32, truncating", "summation", fixing("_summation", 0.0)),
    ("product in TF32, truncating", "rounding operands first", fixing("_bits", 53)),
    ("product in bfloat16, truncating", "rounding operands to 8 bits", fixing("_bits", 11)),
    ("product in TF32, rounding up", "underflow", (embeddings, "UNDERFLOW", 0.0)),
    ("product", "slack", without_slack(product.ProductCode, "_points")),
    ("product", "projection", without_slack(Embedding, "project")),
    ("product", "the reach's offset", NO_OFFSET),
    ("leaves", "slack", without_slack(Embedding, "points")),
    ("lower bounds", "slack", without_term(BELOW)),
    ("lower bounds", "projection", (encoding, "project", project_without_slack)),
    ("lower bounds", "the reach's offset", NO_OFFSET),
    ("lower bounds", "stretch", altering_format(stretch=1.0)),
    ("lower bounds", "cancellation", altering_format(cancellation=0.0)),
    ("lower bounds", "the length of rows", altering(code_screen, "longest_code", lambda length: length / 64)),
    ("upper bounds", "slack", without_term(ABOVE)),
    ("upper bounds", "the length of rows", altering(code_screen, "longest_code", lambda length: length / 64)),
    ("upper bounds", "cancellation", altering_format(cancellation=0.0)),
    ("upper bounds", "spread", altering_format(spread=1.0)),
    ("staging", "spread", altering(staging, "format_of", lambda form: form._replace(spread=1.0))),
    ("scan", "the slack of points", without_slack(code_screen.CodeScreen, "_encode")),
    ("packets", "the slack of points", without_slack(code_screen.CodeScreen, "_encode")),
    ("packets", "slack below", without_term(BELOW)),
    ("packets", "slack above", without_term(ABOVE)),
    ("staging", "rounding", (staging, "_ROUNDING", 2.0**-60)),
    ("scouting", "rounding", (staging, "_ROUNDING", 2.0**-60)),
    ("winners", "rounding", (staging, "_ROUNDING", 2.0**-60)),
    ("staging", "underflow", (staging, "UNDERFLOW", 2.0**-140)),
    ("staging", "stretch", altering(staging, "format_of", lambda form: form._replace(stretch=1.0))),
]


@pytest.mark.parametrize(
    ("bound", "patch"), [pytest.param(bound, patch, id=f"{bound}: {name}") for bound, name, patch in MARGINS]
)
def test_the_bound_fails_without_a_margin(monkeypatch, bound, patch):
    monkeypatch.setattr(*patch, raising=False)
    assert broken(*BOUNDS[bound], count=3000) is not None
