"""The fixed workloads, each with the speed-up that it aims for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import datasets


@dataclass(frozen=True)
class Workload:
    """A search to time.

    Attributes
    ----------
    queries : ndarray or None
        None searches for each row of ``X``, leaving itself out.
    one_at_a_time : bool
        Build outside the timing, and report the time of a call with a single query.
    target : float or None
        The speed-up to reach over ``against``, or over the fastest peer if that is None.
    known : ndarray of shape (queries, k or more) or None
        Rows that are known to include each query's nearest, which spares the oracle its scan.
    """

    X: np.ndarray
    queries: np.ndarray | None
    k: int
    metric: str = "euclidean"
    engine: str = "auto"
    one_at_a_time: bool = False
    target: float | None = None
    against: str | None = None
    known: np.ndarray | None = None

    @property
    def searched(self) -> np.ndarray:
        return self.X if self.queries is None else self.queries

    def __str__(self) -> str:
        count = len(self.searched)
        queries = "leave-one-out" if self.queries is None else f"{count:,} quer{'y' if count == 1 else 'ies'}"
        if self.one_at_a_time:
            queries = "a call of 1 query, no build"
        rows, columns = self.X.shape
        return f"{rows:,} x {columns:,} {self.X.dtype}, {queries}, k={self.k}, {self.metric}"


def _fashion(queries: int = 10_000) -> Workload:
    known = datasets.fashion_neighbours()
    X, test = datasets.fashion("train"), datasets.fashion("t10k")
    return Workload(X, test[:queries], 5, target=6, known=None if known is None else known[:queries])


def _fashion_float32() -> Workload:
    pixels, white = _fashion(), np.float32(255)
    return replace(pixels, X=pixels.X / white, queries=pixels.searched / white, target=4)


def _digit_batch() -> Workload:
    rng, test = np.random.default_rng(0), datasets.digits("test")
    queries = test[rng.integers(len(test), size=100_000)]
    queries ^= rng.integers(100, size=queries.shape, dtype=np.uint8) == 0
    return Workload(datasets.digits("training"), queries, 3, target=3)


def _gaussian(columns: int, decay: float, metric: str) -> Workload:
    rows = np.random.default_rng(0).standard_normal((110_000, columns), np.float32)
    rows *= np.arange(1, columns + 1, dtype=np.float32) ** -decay
    return Workload(rows[:100_000], rows[100_000:], 10, metric, target=2)


def _uniform_points() -> Workload:
    points = np.random.default_rng(0).random((1_100_000, 3), np.float32)
    return Workload(points[:1_000_000], points[1_000_000:], 10, target=1)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "fashion": _fashion,
    "fashion-portable": lambda: replace(_fashion(), engine="portable", target=3, against="faiss flat"),
    "fashion-float32": _fashion_float32,
    "fashion-k100": lambda: replace(_fashion(), k=100, target=4, known=None),
    "fashion-manhattan": lambda: replace(_fashion(1_000), metric="manhattan", target=10, known=None),
    "fashion-one-query": lambda: replace(_fashion(200), one_at_a_time=True, target=2),
    "digits": lambda: Workload(datasets.digits("training"), datasets.digits("test"), 3, target=2),
    "digit-batch": _digit_batch,
    "gaussian": lambda: _gaussian(128, 0.0, "euclidean"),
    "embeddings": lambda: _gaussian(384, 0.35, "cosine"),
    "points-3d": _uniform_points,
}
