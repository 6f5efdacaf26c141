"""The full distance matrix, beside scikit-learn, SciPy and faiss: ``python -m benchmarks.pairwise``."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import faiss
import numpy as np
from scipy.spatial.distance import cdist
from sklearn import metrics

import knn_xp as kx
from benchmarks import results
from benchmarks.tables import duration, ratio, table
from benchmarks.timing import OURS, Contestant

Matrix = Callable[[], np.ndarray]


class Case(NamedTuple):
    """Random rows. With ``right`` 0, the left rows are measured against themselves."""

    left: int
    right: int
    columns: int
    dtype: str
    metric: str = "euclidean"

    def __str__(self) -> str:
        right = f"{self.right:,}" if self.right else "itself"
        return f"{self.left:,} by {right}, {self.columns} {self.dtype}, {self.metric}"


CASES = [
    Case(10, 10, 16, "float64"),
    Case(100, 100, 64, "float32"),
    Case(1, 100_000, 128, "float32"),
    Case(32, 100_000, 128, "float32"),
    Case(1000, 1000, 128, "float32"),
    Case(5000, 5000, 3, "float64"),
    Case(5000, 5000, 128, "float32"),
    Case(5000, 5000, 128, "float32", "sqeuclidean"),
    Case(5000, 5000, 128, "float64"),
    Case(5000, 0, 784, "float32"),
    Case(2000, 10_000, 784, "uint8"),
    Case(5000, 5000, 384, "float32", "cosine"),
    Case(3000, 3000, 3, "float64", "manhattan"),
    Case(2000, 2000, 128, "float32", "manhattan"),
    Case(2000, 2000, 32, "float64", "chebyshev"),
    Case(1000, 1000, 784, "uint8", "hamming"),
]


def _faiss(A: np.ndarray, B: np.ndarray | None, metric: str) -> np.ndarray:
    """Return float32 distances, whatever the input, with the steps that a faiss user has to add."""
    A = np.array(A, np.float32, copy=True if metric == "cosine" else None)
    B = A if B is None else np.array(B, np.float32, copy=True if metric == "cosine" else None)
    if metric == "cosine":
        for rows in (A, B):
            faiss.normalize_L2(rows)
        similar = faiss.pairwise_distances(A, B, faiss.METRIC_INNER_PRODUCT)
        return np.subtract(1, similar, out=similar)
    kind = {"manhattan": faiss.METRIC_L1, "chebyshev": faiss.METRIC_Linf}.get(metric, faiss.METRIC_L2)
    distances = faiss.pairwise_distances(A, B, kind)
    if metric == "euclidean":
        np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
    return distances


def _scipy(A: np.ndarray, B: np.ndarray | None, metric: str) -> np.ndarray:
    return cdist(A, A if B is None else B, "cityblock" if metric == "manhattan" else metric)


def _ways(A: np.ndarray, B: np.ndarray | None, metric: str) -> list[tuple[str, Matrix]]:
    ways: list[tuple[str, Matrix]] = [
        (OURS, functools.partial(kx.pairwise_distances, A, B, metric=metric)),
        ("SciPy", functools.partial(_scipy, A, B, metric)),
    ]
    for n_jobs in (None, -1):
        ways.append(
            ("scikit-learn", functools.partial(metrics.pairwise_distances, A, B, metric, n_jobs=n_jobs))
        )
    if metric == "sqeuclidean":
        ways.append(("scikit-learn", functools.partial(metrics.euclidean_distances, A, B, squared=True)))
    if metric != "hamming":
        ways.append(("faiss", functools.partial(_faiss, A, B, metric)))
    return ways


def race(case: Case, repeats: int) -> dict[str, Any]:
    """Return each library's best way, with its median time and its worst relative error in the first rows."""
    random = np.random.default_rng(0)
    shape = (case.left + case.right, case.columns)
    rows = (random.integers(0, 256, shape) if case.dtype == "uint8" else random.normal(size=shape)).astype(
        case.dtype
    )
    A, B = rows[: case.left], rows[case.left :] if case.right else None
    truth = _scipy(A[:20].astype(np.float64), A if B is None else B, case.metric)
    apart = truth > 1e-12
    # Left to itself, a small job would not wait for the kernels to load.
    kx.pairwise_distances(A, B, metric=case.metric, engine="compiled")
    everyone = [Contestant(name, "", run) for name, run in _ways(A, B, case.metric)]
    fresh = 16 * case.left * (case.right or case.left)
    errors = [np.abs(each.take_turn(fresh)[:20][apart] / truth[apart] - 1).max() for each in everyone]
    # One run is enough to place a peer that is slow, and far slower than another.
    hopeless = max(0.1, 2.5 * min(peer.seconds for peer in everyone[1:]))
    for _ in range(repeats - 1):
        for contestant in everyone:
            if contestant.name == OURS or contestant.seconds < hopeless:
                contestant.take_turn(fresh)
    contestants: dict[str, dict[str, float]] = {}
    for contestant, error in sorted(zip(everyone, errors, strict=True), key=lambda pair: pair[0].seconds):
        contestants.setdefault(contestant.name, {"seconds": contestant.seconds, "error": float(error)})
    return {"contestants": contestants}


@click.command()
@click.option("--repeats", default=5, type=click.IntRange(1), help="Turns for each contestant.")
@click.option("--only", default="", help="Run the cases whose names contain this text.")
def main(repeats: int, only: str) -> None:
    """Time pairwise_distances beside its peers."""
    measured = {str(case): race(case, repeats) for case in CASES if only in str(case)}
    names = [OURS, "scikit-learn", "SciPy", "faiss"]
    rows = [
        [
            case,
            *(
                f"{duration(entry['seconds'])} ({entry['error']:.0e})" if entry else ""
                for entry in map(result["contestants"].get, names)
            ),
            ratio(results.speed_up(result)),
        ]
        for case, result in measured.items()
    ]
    click.echo(table(["Case", *names, "Speed-up"], rows))
    click.echo(f"\nThe worst relative error is in brackets. Saved {results.save('pairwise', measured)}.")


if __name__ == "__main__":
    main()
