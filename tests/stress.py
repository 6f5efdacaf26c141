"""Compare searches of hostile data with the oracle: ``python -m tests.stress --cases 100000 --seed 0``.

A seed and a case's number fix its data, metric, backend, engine, threads, memory limit and plan.
"""

import argparse
import functools
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
import pytest

import knn_xp as kx
import knn_xp.kernels.cpu.direct  # Once loaded, kernels serve engine="auto", so a replay takes the same path.
from knn_xp.dispatch import gpu_count
from tests import oracle
from tests.conftest import Backend, Searcher
from tests.gpu import standin
from tests.hostile import DTYPES, hostile, pick
from tests.plans import force_plan, watch
from tests.samples import always_planned

METRICS = ["euclidean"] * 6 + ["sqeuclidean", "manhattan", "chebyshev", "cosine"] * 2 + ["hamming"] * 2
METRICS += ["minkowski"] * 3
# The slower a backend is on small arrays, the fewer cases it gets.
BACKENDS = ["numpy"] * 940 + ["torch"] * 48 + ["strict:device1"] * 5 + ["strict:no_float64"] * 5 + ["jax"] * 2
# Either side of each limit on a sum of integers.
_WIDE = [4097, 14_000, 14_001, 32_768, 32_769, 65_536]


@functools.cache
def _backend(name):
    try:
        return Backend(name)
    except ImportError:
        return Backend("numpy")


def _between(rng, low, high):
    """Return a whole number with an even chance of each order of magnitude."""
    return int(low * ((max(low, high) + 1) / low) ** rng.random())


def _shape(rng):
    """Return rows, columns and queries that mostly keep the oracle to about a millisecond."""
    if rng.random() < 0.004:
        return _between(rng, 3, 12), pick(rng, _WIDE), 2
    width = pick(rng, [_between(rng, 1, 16), _between(rng, 17, 70), _between(rng, 1, 300)])
    size = 10 if rng.random() < 0.06 else 1
    most = size * min(3000, 24_000 // width)
    rows = _between(rng, 1, 100) if rng.random() < 0.15 else _between(rng, min(100, most), most)
    return (
        rows,
        width,
        _between(rng, 1, min(600 if rng.random() < 0.1 else 24, size * 90_000 // (rows * (width + 4)))),
    )


def _dtypes(xp):
    """Return the dtypes that a backend can hold."""
    unheld = [] if xp.exact else ["float64", "int64", "uint64"]
    return [dtype for dtype in DTYPES if dtype not in unheld + ["float16"] * (xp.library == "strict")]


def run_case(seed, number, notes, backends):
    """Check one search, and return each path that it took with whether the plan was forced.

    ``notes`` gets a description of the case, for the report of a failure.
    """
    rng = np.random.default_rng([seed, number])
    knn = Searcher(_backend(pick(rng, backends)), pick(rng, ["portable", "compiled", "compiled"]))
    rows, width, count = _shape(rng)
    X, queries, story = hostile(rng, rows, width, count, _dtypes(knn.xp))
    if knn.xp.exact and rows > 1 and rows * rows * (width + 4) < 150_000 and rng.random() < 0.4:
        queries = None
    metric = {"metric": pick(rng, METRICS)}
    if metric["metric"] == "minkowski":
        metric["p"] = pick(rng, [0.5, 1.5, 1.5, 1.7, 2.5, 3, 3, 8, 400])
    expected = oracle.deciding_distances(X, X if queries is None else queries, **metric)
    k = _between(rng, 1, min(rows - (queries is None), pick(rng, [20, 20, 20, 200, rows])))
    options = {"engine": knn.engine, "n_jobs": pick(rng, [1, 1, 1, 2, 5]), "copy": rng.random() < 0.5}
    if rng.random() < 0.15:
        options["memory_limit"] = int((X.size * 8 + rows * 100 + 400 * k) * pick(rng, [0.5, 2, 20]))
    notes += [*story, f"shape {X.shape}, {len(expected)} queries, k={k}", knn.xp.name, str(metric | options)]

    index = kx.Index(knn.put(X), expected_queries=0, **metric, **options)
    forced = rng.random() < 0.7
    if forced:
        force_plan(rng, index, knn.engine)
    else:
        index._planner.expect(pick(rng, [1, 10**3, 10**7, 10**7]))
        if number % 4:
            always_planned(index)
    tiling = (
        (_between(rng, 1 + len(expected) // 4, 600), pick(rng, [1, 2, 3])) if rng.random() < 0.2 else None
    )
    paths = watch(index, tiling)
    # Answers to host queries are never rounded to float32, which could not hold the largest.
    asked = knn.put(queries) if knn.xp.exact else queries
    if queries is None:
        np.fill_diagonal(expected, np.nan)
    order = np.argsort(expected, axis=1, kind="stable")
    ranked = np.take_along_axis(expected, order, axis=1)
    nearest = ranked[:, :k], order[:, :k]
    try:
        if np.isinf(ranked[:, k - 1]).any():
            with pytest.raises(ValueError, match="exceed the largest float64"):
                index.search(asked, k)
            paths.add("distances beyond float64")
        elif "p" in metric and not (oracle.goes_by_products(metric["p"]) and knn.xp.library == "numpy"):
            _check_up_to_rounding(knn.fetch(index.search(asked, k)), expected, ranked[:, :k])
        elif rng.random() < 0.08:
            radius = float(pick(rng, ranked[:, k - 1]))
            notes.append(f"radius={radius!r}")
            found, inside = knn.fetch(index.search_radius(asked, radius)), ranked <= radius
            _check_identical(found, ranked[inside], order[inside])
            np.testing.assert_array_equal(np.diff(found.offsets), inside.sum(axis=1))
            paths.add("radius")
        elif not forced and rng.random() < 0.2:
            _check_identical(knn.fetch(kx.kneighbors(knn.put(X), asked, k, **metric)), *nearest)
            paths.add("no index")
        else:
            if rng.random() < 0.15:
                # What the index prepared for one neighbour must not be trusted for more.
                _check_identical(knn.fetch(index.search(asked, 1)), ranked[:, :1], order[:, :1])
            _check_identical(knn.fetch(index.search(asked, k)), *nearest)
    finally:
        notes += ["forced plan" if forced else "chosen plan", *sorted(paths)]
    paths |= {f"backend: {knn.xp.name}", f"metric: {metric['metric']}", "all cases"}
    return {(path, forced) for path in paths | ({"leaving self out"} if queries is None else set())}


def _check_identical(found, distances, indices):
    # NumPy's assertions take longer than most searches here, so they only explain a failure.
    if not (np.array_equal(found.indices, indices) and np.array_equal(found.distances, distances)):
        oracle.assert_identical(found, (distances, indices))


def _check_up_to_rounding(found, expected, nearest):
    """A general power's last bits vary, so rows that nearly tie may come in either order."""
    assert (np.diff(np.sort(found.indices, axis=1)) > 0).all()
    np.testing.assert_allclose(np.take_along_axis(expected, found.indices, axis=1), nearest, 1e-12, 1e-320)
    np.testing.assert_allclose(found.distances, nearest, 1e-12, 1e-320)


def stress(seed, numbers, backends=BACKENDS):
    """Run some cases. Return how many took each path, and a report for each that failed."""
    reached, failures = Counter(), []
    for number in numbers:
        notes = []
        try:
            with warnings.catch_warnings(action="error"):
                reached.update(run_case(seed, number, notes, backends))
        except (Exception, pytest.fail.Exception):
            replay = f"python -m tests.stress --seed {seed} --first {number} --cases 1"
            replay += " --cupy" * (backends is not BACKENDS)
            failures.append(f"{traceback.format_exc(limit=-3)}{'; '.join(notes)}\nReplay with: {replay}\n")
            print(failures[-1], file=sys.stderr, flush=True)
    return reached, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cupy", action="store_true", help="use CuPy, or without a GPU its stand-in")
    given = parser.parse_args()
    if given.cupy and not gpu_count():
        standin.install()
    numbers = range(given.first, given.first + given.cases)
    reached, failures = stress(given.seed, numbers, ["cupy"] if given.cupy else BACKENDS)
    print("  forced   chosen  path")
    for path in sorted({path for path, _ in reached}):
        print(f"{reached[path, True]:8,} {reached[path, False]:8,}  {path}")
    print(f"{len(failures):,} of {given.cases:,} cases failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
