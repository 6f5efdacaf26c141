"""Time knn_xp and its peers on one workload, taking turns, and have their answers checked."""

import functools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import knn_xp as kx
from benchmarks.checking import count_wrong
from benchmarks.peers import PEERS, Build, Search
from benchmarks.workloads import Workload

OURS = "knn_xp"

# BLAS and OpenMP threads spin for a while after their work, which would slow the next contestant.
_PAUSE = 0.15
# Quick searches are repeated for this long in each turn, so that waking up is not what gets timed.
_LEAST_TURN = 0.05


@dataclass
class Contestant:
    name: str
    way: str
    run: Callable[[], np.ndarray]
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    def take_turn(self, fresh_bytes: int = 0) -> np.ndarray:
        """Time a turn. A virtual machine may have handed free pages back, so ``fresh_bytes`` are touched first."""
        time.sleep(_PAUSE)
        np.ones(fresh_bytes, np.uint8)
        times: list[float] = []
        while sum(times) < _LEAST_TURN:
            start = time.perf_counter()
            answer = self.run()
            times.append(time.perf_counter() - start)
        self.times.append(statistics.median(times))
        return answer


def race(workload: Workload, repeats: int, *, peers: bool = True, effort: float = 4e9) -> dict[str, Any]:
    """Return the median times and wrong answers of every contestant, with our plan and working memory."""
    ours, facts = _prepare_ours(workload)
    rivals, absent = _prepare_peers(workload) if peers else ([], [])
    everyone = [ours, *rivals]
    answers = [ours.take_turn(), *(_without_self(workload, rival.take_turn()) for rival in rivals)]
    # One run is enough to place a peer that is slow, and far slower than another.
    hopeless = max(0.3, 2.5 * min((rival.seconds for rival in rivals), default=0))
    close = [rival for rival in rivals if rival.seconds < hopeless or rival.name == workload.against]
    for _ in range(repeats - 1):
        for contestant in (ours, *close):
            contestant.take_turn()

    wrong, checked = count_wrong(workload, answers, effort)
    calls = len(workload.searched) if workload.one_at_a_time else 1
    contestants: dict[str, dict[str, Any]] = {}
    for contestant, mistakes in sorted(zip(everyone, wrong, strict=True), key=lambda pair: pair[0].seconds):
        times = [seconds / calls for seconds in contestant.times]
        entry = {
            "seconds": contestant.seconds / calls,
            "wrong": mistakes,
            "way": contestant.way,
            "runs": times,
        }
        contestants.setdefault(contestant.name, entry)
    about = {"workload": str(workload), "target": workload.target, "against": workload.against}
    return about | facts | {"checked": checked, "not_installed": absent, "contestants": contestants}


def _prepare_ours(workload: Workload) -> tuple[Contestant, dict[str, Any]]:
    """Warm the kernels, then find the plan and the peak memory beyond the answers in an untimed run."""
    X, queries, k = workload.X, workload.queries, workload.k
    options: dict[str, Any] = {"metric": workload.metric, "engine": workload.engine}
    if workload.engine == "auto":
        # Left to itself, a small job would not wait for the kernels to load.
        kx.kneighbors(X[:256], X[:1], 1, metric=workload.metric, engine="compiled")
    if workload.one_at_a_time:
        index = kx.Index(X, **options)
        run = functools.partial(_each, lambda query, k: index.search(query, k).indices, workload.searched, k)
    else:
        index = kx.Index(X, copy=False, expected_queries=len(workload.searched), **options)
        run = functools.partial(lambda: kx.kneighbors(X, queries, k, **options).indices)
    index.search(workload.searched[:1] if workload.one_at_a_time else queries, k)
    tracemalloc.start()
    answer = run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    facts = {"plan": index.plan, "working_bytes": max(0, peak - 2 * answer.nbytes)}
    return Contestant(OURS, workload.engine, run), facts


def _prepare_peers(workload: Workload) -> tuple[list[Contestant], list[str]]:
    rivals, absent = [], []
    for name, adapter in PEERS.items():
        try:
            rivals += [Contestant(name, way, _peer_run(workload, build)) for way, build in adapter(workload)]
        except ImportError:
            absent.append(name)
    return rivals, absent


def _peer_run(workload: Workload, build: Build) -> Callable[[], np.ndarray]:
    if workload.one_at_a_time:
        return functools.partial(_each, build(workload.X), workload.searched, workload.k)
    return lambda: build(workload.X)(workload.searched, workload.k + (workload.queries is None))


def _each(search: Search, queries: np.ndarray, k: int) -> np.ndarray:
    return np.concatenate([search(query, k) for query in queries[:, None]])


def _without_self(workload: Workload, indices: np.ndarray) -> np.ndarray:
    """Drop each row from its own k + 1 neighbours. Peers are not charged for this."""
    if workload.queries is not None:
        return indices
    self_last = np.argsort(indices == np.arange(len(indices))[:, None], axis=1, kind="stable")
    return np.take_along_axis(indices, self_last[:, :-1], axis=1)
