"""Time the estimators and ``select_k`` against scikit-learn's: ``python -m benchmarks.estimators``."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import numpy as np
from sklearn import neighbors
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV

import knn_xp as kx
from benchmarks import datasets, results, tables
from benchmarks.timing import OURS, Contestant

SKLEARN, BARE = "scikit-learn", "bare search"
# A peer that takes longer than this many seconds is timed once.
_SLOW = 5


class Job(NamedTuple):
    """Ways to do one thing, and how to sum up an answer so that they can be compared."""

    name: str
    runs: dict[str, Callable[[], Any]]
    summary: Callable[[Any], str]


def _both(run: Callable[..., Any], *arguments: Any) -> dict[str, Callable[[], Any]]:
    return {
        OURS: functools.partial(run, kx, *arguments),
        SKLEARN: functools.partial(run, neighbors, *arguments),
    }


def _fit_and_ask(
    library: Any, name: str, method: str, X: np.ndarray, y: np.ndarray, queries: np.ndarray
) -> Any:
    return getattr(getattr(library, name)().fit(X, y), method)(queries)


def _iris_jobs() -> Iterator[Job]:
    X, y = load_iris(return_X_y=True)
    ways: list[tuple[str, str, Callable[[Any], str]]] = [
        ("KNeighborsClassifier", "predict", lambda labels: f"{np.sum(labels == y)} right"),
        ("KNeighborsRegressor", "predict", lambda means: f"mean {means.mean():.2f}"),
        ("KNeighborsTransformer", "transform", lambda graph: f"{graph.nnz} pairs"),
        ("NearestNeighbors", "kneighbors", lambda found: f"mean {found[0].mean():.4f}"),
        ("NearestNeighbors", "radius_neighbors", lambda found: f"{sum(map(len, found[1]))} pairs"),
        ("RadiusNeighborsClassifier", "predict", lambda labels: f"{np.sum(labels == y)} right"),
        ("RadiusNeighborsRegressor", "predict", lambda means: f"mean {means.mean():.2f}"),
    ]
    for name, method, summary in ways:
        targets = y.astype(float) if "Regressor" in name else y
        yield Job(f"iris, {name}.{method}", _both(_fit_and_ask, name, method, X, targets, X), summary)


def _fashion_jobs() -> Iterator[Job]:
    train, test = (
        kx.read_dataset(datasets.data_file(f"fashion-mnist/{part}-images-idx3-ubyte.gz"))
        for part in ("train", "t10k")
    )
    X, y, queries = train.X.reshape(-1, 784), np.asarray(train.y), test.X.reshape(-1, 784)

    def count_right(answer: Any) -> str:
        return "" if isinstance(answer, kx.Neighbours) else f"{np.sum(answer == test.y)} right"

    # scikit-learn's fast path needs floats, so it is timed on those too.
    for dtype in ("uint8", "float32"):
        rows, asked = X.astype(dtype), queries.astype(dtype)
        runs = _both(_fit_and_ask, "KNeighborsClassifier", "predict", rows, y, asked)
        yield Job(
            f"fashion as {dtype}, fit and predict",
            runs | {BARE: functools.partial(kx.kneighbors, rows, asked)},
            count_right,
        )

    rows, labels, ks = X[:10_000], y[:10_000], range(1, 21)
    grid = GridSearchCV(neighbors.KNeighborsClassifier(), {"n_neighbors": ks}, cv=5, refit=False)
    runs = {
        OURS: lambda: kx.select_k(rows, labels, ks, cv=5).scores,
        SKLEARN: lambda: grid.fit(rows, labels).cv_results_["mean_test_score"],
    }
    yield Job(
        "10,000 fashion rows, k = 1 to 20 by 5 folds",
        runs,
        lambda scores: f"k={ks[scores.argmax()]}, {scores.max():.4f}",
    )


def race(job: Job, repeats: int) -> dict[str, Any]:
    contestants = [Contestant(name, "", run) for name, run in job.runs.items()]
    job.runs[OURS]()
    answers = [job.summary(contestant.take_turn()) for contestant in contestants]
    for _ in range(repeats - 1):
        for contestant in contestants:
            if contestant.seconds < _SLOW:
                contestant.take_turn()
    return {
        "contestants": {
            contestant.name: {"seconds": contestant.seconds, "answer": answer, "runs": contestant.times}
            for contestant, answer in zip(contestants, answers, strict=True)
        }
    }


def estimator_table(measured: tables.Results) -> str:
    rows = []
    for name, result in measured.items():
        ours, theirs = (result["contestants"][who] for who in (OURS, SKLEARN))
        bare = results.speed_up(result, BARE)
        times = [f"{tables.duration(entry['seconds'])} ({entry['answer']})" for entry in (ours, theirs)]
        rows.append(
            [
                name,
                *times,
                tables.ratio(results.speed_up(result, SKLEARN)),
                f"{1 / bare - 1:+.0%}" if bare else "",
            ]
        )
    return tables.table(["Job", OURS, SKLEARN, "Speed-up", "Over the bare search"], rows)


@click.command()
@click.option("--repeats", type=click.IntRange(1), default=7, show_default=True)
@click.option("--only", default="", help="Run only the jobs whose name contains this.")
def main(repeats: int, only: str) -> None:
    """Time the estimators and select_k against scikit-learn's."""
    # Left to itself, a small job would not wait for the kernels to load.
    kx.kneighbors([[0.0]], [[0.0]], 1, engine="compiled")
    measured = {}
    try:
        for jobs in (_iris_jobs(), _fashion_jobs()):
            for job in jobs:
                if only in job.name:
                    measured[job.name] = race(job, repeats)
    except datasets.MissingData:
        click.echo(datasets.HOW_TO_GET, err=True)
    click.echo(estimator_table(measured))
    click.echo(f"Saved {results.save('estimators', measured)}")


if __name__ == "__main__":
    main()
