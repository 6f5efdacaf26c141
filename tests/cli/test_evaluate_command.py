"""``evaluate``, ``tune``, ``demo`` and ``info``, against scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics
from sklearn.model_selection import LeaveOneOut, cross_val_predict, train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from knn_xp.cli import commands
from knn_xp.dispatch import gpu_count


@pytest.mark.parametrize(
    ("words", "peer"),
    [
        ("", KNeighborsClassifier()),
        ("-k 4 --metric manhattan --weights distance", KNeighborsClassifier(4, p=1, weights="distance")),
        ("--metric minkowski -p 3 --scale minmax", make_pipeline(MinMaxScaler(), KNeighborsClassifier(p=3))),
        ("--scale standard --device cpu --jobs 1", make_pipeline(StandardScaler(), KNeighborsClassifier())),
    ],
)
def test_figures_are_those_of_scikit_learn(run, points, words, peer):
    X, y, queries, truth = points
    expected = peer.fit(X, y).predict(queries)
    report = json.loads(run(f"evaluate train.csv test.csv --json --verbose {words}").stdout)
    assert [row["predicted"] for row in report["predictions"]] == expected.tolist()
    assert (report["total"], report["errors"]) == (30, np.sum(expected != truth))
    assert report["accuracy"] == pytest.approx(1 - report["error_rate"]) == np.mean(expected == truth)
    assert report["confusion_matrix"] == metrics.confusion_matrix(truth, expected).tolist()
    ours = [[row[key] for row in report["per_class"]] for key in ("precision", "recall", "f1", "total")]
    np.testing.assert_allclose(ours, metrics.precision_recall_fscore_support(truth, expected, average=None))


def test_leave_one_out(run, points):
    expected = cross_val_predict(KNeighborsClassifier(3), *points[:2], cv=LeaveOneOut())
    report = json.loads(run("evaluate train.csv -k 3 --json -v").stdout)
    assert [row["predicted"] for row in report["predictions"]] == expected.tolist()


def test_leave_one_out_in_several_batches(run):
    rows = np.random.default_rng(0).random((3000, 2))
    labels = np.where(rows[:, 0] < 0.5, "left", "right side")
    np.savez("rows.npz", X=rows, y=labels)
    nearest = KNeighborsClassifier(9).fit(rows, labels)
    report = json.loads(run("evaluate rows.npz -k 9 --memory-limit 1MiB --json -v").stdout)
    assert [row["predicted"] for row in report["predictions"]] == nearest.predict(None).tolist()


@pytest.mark.parametrize("size", [0.3, 20])
def test_a_seeded_split_learns_its_scaling_from_the_training_rows(run, points, size):
    X, queries, y, _ = train_test_split(*points[:2], test_size=size, random_state=7)
    expected = make_pipeline(MinMaxScaler(), KNeighborsClassifier()).fit(X, y).predict(queries)
    report = json.loads(
        run(f"evaluate train.csv --test-size {size} --seed 7 --scale minmax --json -v").stdout
    )
    assert [row["predicted"] for row in report["predictions"]] == expected.tolist()


def test_regression(run, points):
    X, _, queries, _ = points
    expected = KNeighborsRegressor().fit(X[:, 1:], X[:, 0]).predict(queries[:, 1:])
    report = json.loads(run("evaluate train.csv test.csv --regression --label a --json").stdout)
    assert report["r2"] == pytest.approx(metrics.r2_score(queries[:, 0], expected))
    assert report["mean_absolute_error"] == pytest.approx(
        metrics.mean_absolute_error(queries[:, 0], expected)
    )
    assert "--regression" in run("evaluate train.csv --label a", fails=True)
    assert "needs numbers" in run("evaluate train.csv --regression", fails=True)


@pytest.mark.parametrize(("ties", "errors"), [("lowest", 1), ("nearest", 0)])
def test_tie_rules(run, ties, errors):
    Path("train.csv").write_text("0,b\n10,a\n")
    Path("test.csv").write_text("1,b\n")
    assert (
        json.loads(run(f"evaluate train.csv test.csv -k 2 --ties {ties} --json").stdout)["errors"] == errors
    )


@pytest.mark.usefixtures("bars")
def test_the_report_for_people(run):
    result = run("evaluate train test -k 3 --verbose")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["2_9.txt", "2", "1", "wrong"] in lines
    assert ["2", "1", "1"] in lines
    assert "1 error of 3: error rate 33.33%, accuracy 66.67%" in result.stdout
    assert "on numpy" in result.stdout
    assert result.stderr == ""


def test_many_classes_and_control_characters(run):
    Path("many.csv").write_text("".join(f"{row},\x1b[2Jclass {row // 2}\n" for row in range(4000)))
    text = run("evaluate many.csv -k 1").stdout
    assert len(text.splitlines()) < 70
    assert "\\x1b[2Jclass" in text


def test_test_labels_that_training_lacks_are_pointed_out(run):
    Path("train.csv").write_text("x,label\n0,1\n1,2\n")
    Path("test.csv").write_text("x,label\n0,1\n1,two\n")
    result = run("evaluate train.csv test.csv -k 1 --json")
    assert json.loads(result.stdout)["errors"] == 1
    assert result.stderr.endswith("No training row has the test labels 'two'\n")


def test_a_whole_number_is_the_same_label_as_its_float(run):
    Path("train.csv").write_text("x,label\n0,0.5\n1,0.5\n8,2\n9,2\n")
    Path("test.csv").write_text("x,label\n9,2\n")
    assert "No training row" not in run("evaluate train.csv test.csv -k 1").stderr


def test_arrays_with_separate_labels(run, points):
    for name, array in zip(("X", "y", "queries", "truth"), points, strict=True):
        np.save(name, array)
    arrays = run("evaluate X.npy queries.npy --labels y.npy --test-labels truth.npy --json").stdout
    tables = run("evaluate train.csv test.csv --json").stdout
    assert json.loads(arrays)["confusion_matrix"] == json.loads(tables)["confusion_matrix"]
    assert "--test-labels" in run("evaluate X.npy queries.npy --labels y.npy", fails=True)


@pytest.mark.usefixtures("bars")
@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("evaluate nowhere", "nowhere: no such file"),
        ("evaluate numbers.csv", "--label"),
        ("evaluate train broken", "3_0.txt, line 2: 3 digits instead of 4"),
        ("evaluate train test -k 7", "6 training rows"),
        ("evaluate train -k 6", "each leaves itself out"),
        ("evaluate train test --test-size 0.5", "not both"),
        ("evaluate train -p 3", "minkowski"),
        ("evaluate train --device tpu", "device must be"),
        ("evaluate train --plot picture.txt", "must end in"),
        ("tune test/1_0.txt", "two classes"),
    ],
)
def test_complaints(run, line, complaint):
    Path("numbers.csv").write_text("5,2\n3,4\n")
    Path("broken").mkdir()
    Path("broken/3_0.txt").write_text("0110\n011\n0110\n0110\n")
    assert complaint in run(line, fails=True)


@pytest.mark.usefixtures("bars")
@pytest.mark.skipif(gpu_count() > 0, reason="needs a machine without a GPU")
def test_a_missing_gpu_says_what_to_install(run):
    assert "cupy" in run("evaluate train test --device cuda", fails=True)


def test_tune(run, points):
    X, y = points[:2]
    predictions = [cross_val_predict(KNeighborsClassifier(k), X, y, cv=LeaveOneOut()) for k in (1, 2, 3)]
    scores = np.mean(np.array(predictions) == y, axis=1)
    report = json.loads(run("tune train.csv --max-k 3 --json").stdout)
    assert (report["scores"], report["best_k"]) == (scores.tolist(), scores.argmax() + 1)
    assert f"Best: k = {report['best_k']}" in run("tune train.csv --max-k 3").stdout


@pytest.mark.usefixtures("bars", "points")
@pytest.mark.parametrize(
    "line",
    [
        "evaluate train test -k 3",
        "evaluate odd.csv -k 1",
        "evaluate train.csv --regression --label a",
        "tune train",
    ],
)
def test_plots(run, line):
    pytest.importorskip("matplotlib")
    Path("odd.csv").write_text("1,$\\oops$\n2,$\\oops$\n8,好瓜\n9,好瓜\n", encoding="utf-8")
    run(line, "--plot", "picture.png")
    with Image.open("picture.png") as picture:
        assert picture.convert("L").getextrema() == (0, 255)


def test_demo(run):
    text = run("demo").stdout
    assert "errors of 450" in text
    assert "read as" in text
    assert "@@" in text


def test_info(run):
    text = run("info").stdout
    assert np.__version__ in text
    assert "threads" in text


@pytest.mark.parametrize("command", commands.commands)
def test_each_help_has_an_example(run, command):
    assert f"  knn-xp {command}" in run(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("words", "errors", "total"),
    [
        ("digits.zip/trainingDigits digits.zip/testDigits -k 3", 12, 946),
        ("digits.zip/trainingDigits digits.zip/testDigits -k 3 --ties nearest", 12, 946),
        ("dating.txt -k 3", 206, 1000),
        ("dating.txt -k 3 --scale minmax", 51, 1000),
    ],
)
def test_textbook_results(run, data_folder, monkeypatch, words, errors, total):
    monkeypatch.chdir(data_folder)
    assert f"{errors} errors of {total}:" in run(f"evaluate {words}").stdout
