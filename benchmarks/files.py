"""Reading files and running the command line, beside the usual ways: ``python -m benchmarks.files``."""

import csv
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import knn_xp as kx
from benchmarks import datasets, results
from benchmarks.timing import OURS, Contestant

COMMAND = [sys.executable, "-m", "knn_xp"]

# The quickest plain script: it parses with NumPy, so nearly all its time is scikit-learn's.
SCRIPT = """
import sys
from pathlib import Path
import numpy as np
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import KNeighborsClassifier

def read(folder):
    files = sorted(Path(folder).iterdir())
    text = b"".join(b"".join(file.read_bytes().split()) for file in files)
    X = (np.frombuffer(text, np.uint8) - 48).reshape(len(files), -1).astype(np.float32)
    return X, np.array([int(file.name.split("_")[0]) for file in files])

(X, y), (queries, truth) = read(sys.argv[1]), read(sys.argv[2])
predicted = KNeighborsClassifier(3).fit(X, y).predict(queries)
print(confusion_matrix(truth, predicted))
print(np.sum(predicted != truth), "errors of", len(truth))
"""

# A child's peak memory as its parent sees it can be the parent's own, so the child reports it.
MEASURED_COMMAND = """
import sys, time
from pathlib import Path
from knn_xp import Index
from knn_xp.cli import commands

search, spent = Index.search, []
def timed(*arguments):
    start = time.perf_counter()
    found = search(*arguments)
    spent.append(time.perf_counter() - start)
    return found
Index.search = timed
commands(sys.argv[1:], standalone_mode=False)
print(sum(spent), Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def race(ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """Take turns, and check that both give the same answer."""
    contestants = [Contestant(OURS, "", ours), Contestant(peer, "", theirs)]
    for _ in range(repeats):
        answers = [contestant.take_turn() for contestant in contestants]
    times = {each.name: {"seconds": each.seconds, "runs": each.times} for each in contestants}
    return {"contestants": times, "same_answer": bool(np.array_equal(*answers))}


def csv_load(folder: Path, repeats: int) -> dict[str, Any]:
    path, pixels = folder / "fashion.csv", datasets.fashion("train")
    table = pd.DataFrame(pixels, columns=[f"pixel{column}" for column in range(784)])
    table.insert(0, "label", np.arange(len(table)) % 10)
    table.to_csv(path, index=False)
    # The frame is made an array only for the check, which is not timed.
    return race(
        lambda: kx.read_dataset(path).X, "pandas.read_csv", lambda: pd.read_csv(path).iloc[:, 1:], repeats
    )


def character_loop(folder: Path) -> np.ndarray:
    names = sorted(os.listdir(folder))
    X = np.zeros((len(names), 32, 32))
    for number, name in enumerate(names):
        with open(folder / name) as file:
            X[number] = [[int(character) for character in line.strip()] for line in file]
    return X


def digit_folder(folder: Path, repeats: int) -> dict[str, Any]:
    digits = folder / "trainingDigits"
    return race(lambda: kx.read_dataset(digits).X, "character loop", lambda: character_loop(digits), repeats)


def cold_evaluate(folder: Path, repeats: int) -> dict[str, Any]:
    def errors(*line: str) -> int:
        text = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stdout
        return int(text.partition(" errors of 946")[0].split()[-1])

    return race(
        lambda: errors(*COMMAND, "evaluate", "trainingDigits", "testDigits", "-k", "3"),
        "scikit-learn script",
        lambda: errors(sys.executable, "-c", SCRIPT, "trainingDigits", "testDigits"),
        repeats,
    )


def large_predict(folder: Path, count: int) -> dict[str, Any]:
    """Predict on test digits with 1% of their pixels flipped. Peak memory is read from Linux's /proc."""
    rng, test = np.random.default_rng(0), datasets.digits("test").reshape(-1, 32, 32)
    queries = np.lib.format.open_memmap(folder / "queries.npy", "w+", np.uint8, (count, 32, 32))
    for start in range(0, count, len(test)):
        part = queries[start : start + len(test)]
        part[:] = test[: len(part)] ^ (rng.random(part.shape, np.float32) < 0.01)
    queries.flush()
    subprocess.run([*COMMAND, "fit", "trainingDigits", "-k", "3", "-o", "model.npz"], cwd=folder, check=True)
    line = [sys.executable, "-c", MEASURED_COMMAND, "predict", "model.npz", "queries.npy", "-o", "out.csv"]
    for _ in range(2):  # the first run fills the cache of compiled kernels
        began = time.perf_counter()
        searching, kilobytes = subprocess.check_output(line, cwd=folder, text=True).split()
        seconds = time.perf_counter() - began
    with open(folder / "out.csv") as file:
        labels = np.array([int(row["label"]) for row in csv.DictReader(file)])
    training, sample = kx.read_dataset(folder / "trainingDigits"), slice(None, None, 499)
    expected = kx.classify(training.X, training.y, queries[sample], 3, engine="portable")
    return {
        "rows": count,
        "seconds": seconds,
        "share_searching": float(searching) / seconds,
        "peak_bytes": int(kilobytes) * 1024,
        "same_answer": len(labels) == count and bool(np.array_equal(labels[sample], expected)),
    }


@click.command()
@click.option("--repeats", default=5, show_default=True, help="Timed runs of each contestant.")
@click.option("--rows", default=1_000_000, show_default=True, help="Digit matrices to predict on.")
def main(repeats: int, rows: int) -> None:
    """Time the file readers and the command line."""
    measured = {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(datasets.data_file("digits.zip")) as archive:
                archive.extractall(scratch)
            for job in (csv_load, digit_folder, cold_evaluate):
                result = measured[job.__name__] = job(Path(scratch), repeats)
                times = ", ".join(
                    f"{name} {run['seconds']:.3g} s" for name, run in result["contestants"].items()
                )
                click.echo(f"{job.__name__}: {times}: {results.speed_up(result):.1f}x")
        except datasets.MissingData:
            raise click.ClickException(datasets.HOW_TO_GET) from None
        result = measured["large_predict"] = large_predict(Path(scratch), rows)
    click.echo(
        f"large_predict: {rows:,} rows in {result['seconds']:.1f} s, {result['share_searching']:.0%} of it "
        f"searching, peak memory {result['peak_bytes'] / 1e6:.0f} MB"
    )
    click.echo(f"Saved {results.save('files', measured)}")
    if differing := [name for name, result in measured.items() if not result["same_answer"]]:
        raise click.ClickException(f"The answers differ in {', '.join(differing)}")


if __name__ == "__main__":
    main()
