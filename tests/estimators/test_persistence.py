"""``save`` and ``load``, alone and with the command line, and ordinary pickling."""

import csv
import io
import subprocess
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import knn_xp as kx

MODELS = [
    kx.KNeighborsClassifier(4, weights="distance", ties="nearest", class_weight=[{3: 2.5}, "balanced"]),
    kx.KNeighborsClassifier(np.int64(3), p=np.inf, scale="standard", algorithm="brute"),
    kx.KNeighborsRegressor(metric="mahalanobis", metric_params={"VI": np.eye(4) + 1 / 3}),
    kx.KNeighborsRegressor(p=3, metric_params={"w": np.arange(1.0, 5)}),
    kx.RadiusNeighborsClassifier(0.2, outlier_label=[3, 8], metric="manhattan"),
    kx.RadiusNeighborsRegressor(np.inf, weights="distance", scale="minmax"),
    kx.NearestNeighbors(n_neighbors=None, radius=0.4),
    kx.KNeighborsTransformer(mode="connectivity", metric="cosine"),
]


def answers(model, queries):
    if hasattr(model, "predict"):
        return getattr(model, "predict_proba", model.predict)(queries)
    return (model.transform if hasattr(model, "transform") else model.radius_neighbors_graph)(
        queries
    ).toarray()


def command(*arguments):
    start = [sys.executable, "-c", "from knn_xp.cli import main; main()"]
    return subprocess.run([*start, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_round_trips(problem, model, tmp_path):
    extra = [problem.numbers[:, 0]] if hasattr(model, "predict") else []
    model = clone(model).fit(problem.X, problem.labels, *extra)
    kx.save(model, tmp_path / "model")
    joblib.dump(model, tmp_path / "dump")
    for copy in (kx.load(tmp_path / "model"), joblib.load(tmp_path / "dump", mmap_mode="r")):
        assert type(copy) is type(model)
        np.testing.assert_equal(copy.get_params(), model.get_params())
        assert_array_equal(answers(copy, problem.queries), answers(model, problem.queries))
        kx.save(copy, tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()


def test_data_frames_and_announced_classes(tmp_path):
    pd = pytest.importorskip("pandas")
    X = pd.DataFrame({"width": [0, 1], "height": [0.5, 9]})
    model = kx.KNeighborsClassifier(1).partial_fit(X, pd.Series(["b", "=é\n"]), classes=["c"])
    kx.save(model, tmp_path / "model.npz")
    loaded = kx.load(tmp_path / "model.npz", n_jobs=1)
    assert (loaded.classes_.tolist(), loaded.predict(X).tolist()) == (["=é\n", "b", "c"], ["b", "=é\n"])
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(X[["height", "width"]])


@pytest.mark.parametrize(
    ("y", "classes"),
    [([[10, "a"], [2, "b"]], None), ([2**63 + 1, 2**63 + 2], [-1]), ([2**63 + 1, 2**63 + 2], [5, 2**63 + 3])],
)
def test_labels_that_share_no_dtype_are_saved_whole(y, classes, tmp_path):
    X = [[0], [1]]
    model = kx.KNeighborsClassifier(1).partial_fit(X, y, classes)
    kx.save(model, tmp_path / "model.npz")
    loaded = kx.load(tmp_path / "model.npz")
    assert loaded.predict(X).tolist() == y
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (kx.KNeighborsRegressor(), NotFittedError, "not fitted"),
        (kx.KNeighborsRegressor(weights=np.exp).fit([[0]], [0]), ValueError, "pickle"),
        (kx.NearestNeighbors(metric=max).fit([[0]]), ValueError, "pickle"),
        (make_pipeline(kx.NearestNeighbors()).fit([[0]]), TypeError, "joblib"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(model, error, message, tmp_path):
    (tmp_path / "model.npz").write_text("old")
    with pytest.raises(error, match=message):
        kx.save(model, tmp_path / "model.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_command_line_and_python_share_models(problem, tmp_path):
    stretch, y = [1, 1000, 1, 0.01], np.array(["ant", "bee", "cat"])[problem.labels[:, 0] // 5 + 1]
    X, queries = problem.X * stretch, problem.queries * stretch
    np.savez(tmp_path / "train.npz", X=X, y=y)
    np.save(tmp_path / "queries.npy", queries)

    def predicted_by_command():
        table = command("predict", tmp_path / "model.npz", tmp_path / "queries.npy")
        return [row["label"] for row in csv.DictReader(io.StringIO(table))]

    command("fit", tmp_path / "train.npz", "-k", 4, "--scale", "minmax", "-o", tmp_path / "model.npz")
    expected = kx.KNeighborsClassifier(4, scale="minmax").fit(X, y).predict(queries).tolist()
    assert kx.load(tmp_path / "model.npz").predict(queries).tolist() == expected == predicted_by_command()

    model = kx.KNeighborsClassifier(metric="manhattan", scale="standard", class_weight={"bee": 3})
    kx.save(model.fit(X, y.astype(object), problem.numbers[:, 0]), tmp_path / "model.npz")
    assert predicted_by_command() == model.predict(queries).tolist()
