"""``fit`` and ``predict``."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler

import knn_xp as kx
from knn_xp.cli import scoring
from knn_xp.io import delimited

COMMAND = [sys.executable, "-m", "knn_xp"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_every_column_against_scikit_learn(run, points, monkeypatch):
    X, y, queries, _ = points
    scale = StandardScaler().fit(X).transform
    peer = KNeighborsClassifier(3, weights="distance").fit(scale(X), y)
    probabilities, (distances, indices) = peer.predict_proba(scale(queries)), peer.kneighbors(scale(queries))
    run("fit train.csv -k 3 --weights distance --scale standard -o model.npz")
    monkeypatch.setattr(scoring, "_MOST_CELLS", 40)
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 800)

    rows = rows_of(run("predict model.npz test.csv --probabilities --neighbours").stdout)
    assert [row["name"] for row in rows] == [str(row) for row in range(30)]
    assert [row["label"] for row in rows] == peer.predict(scale(queries)).tolist()
    np.testing.assert_allclose([float(row["share"]) for row in rows], probabilities.max(axis=1))
    np.testing.assert_allclose([float(row["probability_bee"]) for row in rows], probabilities[:, 1])
    assert [int(row["neighbour_2_name"]) for row in rows] == indices[:, 1].tolist()
    assert [row["neighbour_2_label"] for row in rows] == y[indices[:, 1]].tolist()
    np.testing.assert_allclose([float(row["neighbour_3_distance"]) for row in rows], distances[:, 2])

    run("predict model.npz test.csv --probabilities --neighbours -o out.jsonl")
    objects = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["label"] for row in objects] == [row["label"] for row in rows]
    np.testing.assert_allclose([list(row["probabilities"].values()) for row in objects], probabilities)
    assert [[int(near["name"]) for near in row["neighbours"]] for row in objects] == indices.tolist()


def test_regression_takes_columns_by_name(run, points):
    X, _, queries, _ = points
    run("fit train.csv --regression --label a -o model.npz")
    Path("new.csv").write_text("C;id;B\n" + "".join(f"{c};r{b};{b}\n" for _, b, c in queries.tolist()))
    rows = rows_of(run("predict model.npz new.csv").stdout)
    expected = KNeighborsRegressor().fit(X[:, 1:], X[:, 0]).predict(queries[:, 1:])
    np.testing.assert_allclose([float(row["label"]) for row in rows], expected)
    assert (list(rows[0]), rows[0]["name"]) == (["name", "label"], f"r{queries[0, 1]}")
    assert "regressor" in run("predict model.npz new.csv --probabilities", fails=True)


def test_labels_in_the_input_may_be_blank(run, points):
    run("fit train.csv -k 1 -o model.npz")
    Path("new.csv").write_text("a,b,c,kind\n1,2,3,\n1,2,3,ant\n")
    assert len(rows_of(run("predict model.npz new.csv").stdout)) == 2


def test_models_pass_between_python_and_the_command_line(run, points):
    X, y, queries, _ = points
    model = kx.KNeighborsClassifier(4, metric="manhattan").fit(X, y)
    kx.save(model, "python.npz")
    run("fit train.csv -k 4 --metric manhattan -o command.npz")
    expected = KNeighborsClassifier(4, p=1).fit(X, y).predict(queries).tolist()
    for name in ("python.npz", "command.npz"):
        assert [row["label"] for row in rows_of(run(f"predict {name} test.csv").stdout)] == expected
    kx.save(kx.NearestNeighbors().fit(X), "search.npz")
    assert "knn_xp.load" in run("predict search.npz test.csv", fails=True)


@pytest.mark.usefixtures("bars")
def test_a_dark_picture_against_bitmaps(run):
    run("fit train -k 3 -o model.npz")
    picture = Image.new("RGB", (90, 60), "white")
    picture.paste("black", (10, 30, 50, 50))
    picture.save("flat.png")
    result = run("predict model.npz flat.png")
    assert result.stdout == "name,label,share\nflat.png,2,1.0\n"
    assert "inverted" in result.stderr


def test_formulas_stay_text(run):
    Path("train.csv").write_text("name,x,label\n@a,0,=1+1\n+b,9,-2+3\n")
    run("fit train.csv -k 1 -o model.npz")
    rows = rows_of(run("predict model.npz train.csv --neighbours").stdout)
    cells = [[row[key] for key in ("name", "label", "neighbour_1_name", "neighbour_1_label")] for row in rows]
    assert cells == [["'@a", "'=1+1"] * 2, ["'+b", "'-2+3"] * 2]
    assert (
        json.loads(run("predict model.npz train.csv --format jsonl").stdout.splitlines()[0])["label"]
        == "=1+1"
    )
    Path("train.csv").write_text("x,label\n0,-1\n9,1\n")
    run("fit train.csv -k 1 -o model.npz")
    assert rows_of(run("predict model.npz train.csv").stdout)[0]["label"] == "-1"


@pytest.mark.usefixtures("bars", "points")
@pytest.mark.parametrize(
    "line",
    [
        "fit train.csv -o train.csv",
        "fit train.csv -o link.csv",
        "fit train -o train/1_0.txt",
        "fit images-idx3-ubyte -o labels-idx1-ubyte",
        "predict model.npz test.csv -o ./test.csv",
        "predict model.npz test.csv -o model.npz",
        "predict model.npz model.npz/rows -o model.npz",
        "evaluate train --plot train/3_0.png",
    ],
)
def test_inputs_are_never_overwritten(run, tmp_path, line):
    run("fit train.csv -o model.npz")
    os.link("train.csv", "link.csv")
    Path("images-idx3-ubyte").write_text("images")
    Path("labels-idx1-ubyte").write_text("labels")

    def snapshot():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = snapshot()
    assert " input" in run(line, fails=True)
    assert snapshot() == before


@pytest.mark.usefixtures("points")
def test_a_late_fault_leaves_the_old_output(run, monkeypatch):
    run("fit train.csv -o model.npz")
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 200)
    Path("new.csv").write_text("1,2,3\n" * 500 + "1,x,3\n")
    Path("out.csv").write_text("old")
    before = sorted(os.listdir())
    assert "new.csv, line 501, column 2" in run("predict model.npz new.csv -o out.csv", fails=True)
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("old", before)


@pytest.fixture
def long_job(run, points):
    run("fit train.csv -o model.npz")
    np.lib.format.open_memmap("long.npy", "w+", np.uint8, (20_000_000, 3))
    return [*COMMAND, "predict", "model.npz", "long.npy"]


@posix_only
def test_a_closed_pipe_ends_quietly(long_job):
    with subprocess.Popen(long_job, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"name,label,share\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_ends_quietly_and_leaves_the_old_output(long_job, number):
    Path("out.csv").write_text("old")
    before = sorted(os.listdir())
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*long_job, "-o", "out.csv"], stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, handler)
        while process.poll() is None and not any(
            os.path.getsize(new) for new in set(os.listdir()) - set(before)
        ):
            time.sleep(0.01)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("old", before)


@posix_only
def test_a_terminal_gets_a_progress_bar(long_job):
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with subprocess.Popen([*long_job, "-o", "out.csv"], stderr=terminal) as process:
        os.close(terminal)
        shown = os.read(screen, 1000)
        process.terminate()
    os.close(screen)
    assert b"/20.0M" in shown


@pytest.mark.usefixtures("bars")
def test_a_small_job_loads_no_heavy_library(run):
    line = [sys.executable, "-X", "importtime", *COMMAND[1:], "evaluate", "train", "test", "-k", "3"]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    loaded = {entry.rpartition("|")[2].strip() for entry in log.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {"sklearn", "scipy", "pandas", "numba", "cupy", "torch", "dask", "PIL", "matplotlib"}


@pytest.mark.usefixtures("points")
def test_a_cluster_gives_the_same_file(run, monkeypatch):
    distributed = pytest.importorskip("distributed")
    run("fit train.csv --scale minmax --weights distance -o model.npz")
    monkeypatch.setattr(scoring, "_MOST_CELLS", 150)
    line = "predict model.npz test.csv --probabilities --neighbours"
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **settings) as cluster:
        assert run(line, "--scheduler", cluster.scheduler_address).stdout == run(line).stdout
