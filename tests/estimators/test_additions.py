"""What scikit-learn's estimators lack: tie rules, vote scales, adding rows, images and progress."""

import collections
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.ensemble import BaggingClassifier

import knn_xp as kx


@pytest.mark.parametrize("model", [kx.KNeighborsClassifier(2), kx.RadiusNeighborsClassifier(20)])
@pytest.mark.parametrize(("ties", "label"), [("lowest", "a"), ("nearest", "b")])
def test_tied_votes(model, ties, label):
    assert model.set_params(ties=ties).fit([[0], [10]], ["b", "a"]).predict([[1]]).tolist() == [label]


@pytest.mark.parametrize("class_weight", [None, "balanced", {-2: 3, 8: 0.5}])
def test_weights_scale_votes(problem, class_weight):
    y, weight = problem.labels[:, 0], problem.numbers[:, 0]
    by_class = class_weight or {}
    if class_weight == "balanced":
        by_class = {label: 1 / weight[y == label].sum() for label in set(y)}
    expected = []
    for row in cdist(problem.queries, problem.X):
        votes = collections.Counter()
        for near in np.argsort(row)[:7]:
            votes[y[near]] += weight[near] * by_class.get(y[near], 1) / row[near]
        expected.append([votes[label] / votes.total() for label in (-2, 3, 8)])
    model = kx.KNeighborsClassifier(7, weights="distance", class_weight=class_weight).fit(
        problem.X, y, weight
    )
    assert_allclose(model.predict_proba(problem.queries), expected)
    assert_array_equal(model.predict(problem.queries), model.classes_[np.argmax(expected, axis=1)])


def test_each_output_has_its_own_class_weights():
    model = kx.KNeighborsClassifier(3, class_weight=[{1: 9}, None]).fit(
        [[0], [1], [2]], [[0, 0], [0, 0], [1, 1]]
    )
    assert model.predict([[0]]).tolist() == [[1, 0]]


@pytest.mark.parametrize("model", [kx.KNeighborsRegressor(3), kx.RadiusNeighborsRegressor(5)])
def test_exact_matches_take_all_the_weight_unless_they_have_none(model):
    X, y = [[0], [0], [1]], [2, 4, 100]
    model.set_params(weights="distance")
    assert model.fit(X, y).predict([[0]]) == 3
    assert model.fit(X, y, [3, 1, 1]).predict([[0]]) == 2.5
    assert model.fit(X, y, [0, 0, 1]).predict([[0]]) == 100


@pytest.mark.parametrize("metric", ["euclidean", "canberra", "haversine", "precomputed"])
def test_rows_of_no_weight_take_no_part(problem, metric):
    X, y, weight = problem.X[:, :2], problem.numbers[:, 0], np.arange(120) % 3
    X, kept = cdist(X, X) if metric == "precomputed" else X, weight > 0
    narrow = X[:, kept] if metric == "precomputed" else X
    model = kx.KNeighborsRegressor(metric=metric).fit(X, y, weight)
    without = kx.KNeighborsRegressor(metric=metric).fit(narrow[kept], y[kept], weight[kept])
    assert_array_equal(model.predict(X), without.predict(narrow))
    assert_array_equal(model.predict(None)[kept], without.predict(None))
    assert_array_equal(model.predict(None)[~kept], without.predict(narrow[~kept]))
    assert_array_equal(model.kneighbors(X)[1][:, 0], np.arange(120))


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_bagging(share):
    X, y = load_iris(return_X_y=True)
    bag = BaggingClassifier(kx.KNeighborsClassifier(), 40, max_samples=share, oob_score=True, random_state=0)
    assert 0.93 < bag.fit(X, y).oob_score_ < 0.99


def test_radius_votes_with_very_uneven_counts():
    rng = np.random.default_rng(1)
    X, y = rng.exponential(size=(1500, 1)) ** 2, rng.random(1500)
    inside = cdist(X, X) <= 0.05
    predicted = [
        kx.RadiusNeighborsRegressor(0.05, memory_limit=limit).fit(X, y).predict(X) for limit in (None, "1MB")
    ]
    assert_allclose(predicted[0], inside @ y / inside.sum(axis=1))
    assert_array_equal(*predicted)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "hamming"])
@pytest.mark.parametrize("dtype", ["u1", "f2", ">f8"])
def test_radius_answers_do_not_depend_on_the_size_of_the_job(engine, metric, dtype):
    X = (np.random.default_rng(2).integers(0, 30, (200, 40)) / 7).astype(dtype)
    model = kx.NearestNeighbors(metric=metric, engine=engine).fit(X)
    radius = model.kneighbors(X[:1], 20)[0].max()
    few, many = (model.radius_neighbors(queries, radius, sort_results=True) for queries in (X[:3], X))
    assert len(few[0][0]) >= 20
    np.testing.assert_equal([list(part) for part in few], [list(part[:3]) for part in many])


def test_radius_votes_keep_to_the_memory_limit():
    X = np.random.default_rng(1).random((1500, 2))
    model = kx.RadiusNeighborsRegressor(np.inf, memory_limit="8MiB", engine="portable").fit(X, X[:, 0])
    tracemalloc.start()
    try:
        predicted, peak = model.predict(X), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(predicted, X[:, 0].mean())
    assert peak < 8 * 2**20


def test_a_longer_outlier_label_is_not_cut_short():
    model = kx.RadiusNeighborsClassifier(outlier_label="unknown").fit([[0], [5]], ["a", "b"])
    with pytest.warns(UserWarning, match="not in training classes"):
        assert model.predict([[0], [20]]).tolist() == ["a", "unknown"]


@pytest.mark.parametrize(
    "options", [{}, {"scale": "standard", "class_weight": "balanced"}, {"metric": "canberra"}]
)
def test_partial_fit_equals_fit(problem, options):
    order = np.argsort(-problem.labels[:, 0], kind="stable")
    X, y, weight = problem.X[order], problem.labels[order, 0].astype(str), problem.numbers[:, 0]
    weight[:40] = 1
    model = kx.KNeighborsClassifier(**options)
    for start in range(0, 120, 20):
        part, so_far = slice(start, start + 20), slice(start + 20)
        model.partial_fit(X[part], y[part], sample_weight=weight[part] if start >= 40 else None)
        whole = kx.KNeighborsClassifier(**options).fit(X[so_far], y[so_far], weight[so_far])
        assert_array_equal(model.classes_, whole.classes_)
        assert_array_equal(model.predict_proba(problem.queries), whole.predict_proba(problem.queries))


def test_partial_fit_announces_classes():
    model = kx.KNeighborsClassifier(1, class_weight={2: 3}).partial_fit([[0]], [1], classes=[0, 1, 2])
    assert model.predict_proba([[5]]).tolist() == [[0, 1, 0]]
    assert model.partial_fit([[4]], [0]).predict_proba([[5]]).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("first", [2**60, 2**63])
@pytest.mark.parametrize("other", [5, -1, 2.0])
def test_large_labels_are_not_rounded_to_join_another_type(first, other):
    X, labels = [[0], [1], [2]], [first + 1, first + 2]
    y = np.array(labels, np.uint64)
    added = kx.KNeighborsClassifier(1).fit(X[:2], y).partial_fit(X[2:], [other])
    assert added.predict(X).tolist() == [*labels, other]
    announced = kx.KNeighborsClassifier(1).partial_fit(X[:2], y, classes=[other])
    assert announced.predict(X[:2]).tolist() == labels
    lonely = kx.RadiusNeighborsClassifier(0.1, outlier_label=[other, first + 1]).fit(X[:2], np.c_[y, y])
    assert lonely.predict(X[:2]).tolist() == np.c_[y, y].tolist()


@pytest.mark.parametrize("row", [list, tuple])
def test_outputs_of_different_types_come_back_as_given(row):
    X, y = [[0], [1]], [[10, "a"], [2, "b"]]
    assert kx.KNeighborsClassifier(1).fit(X, list(map(row, y))).predict(X).tolist() == y


def test_a_batch_may_have_no_weight():
    model = kx.KNeighborsRegressor(1).fit([[0]], [1])
    assert model.predict([[5]]) == 1
    assert model.partial_fit([[5]], [2], sample_weight=[0]).predict([[5]]) == 1
    assert model.partial_fit([[6]], [3]).predict([[5]]) == 3


def test_fractions_can_be_added_to_rows_held_as_bytes():
    X = np.random.default_rng(0).integers(0, 256, (300, 20, 20)).astype(float)
    model = kx.NearestNeighbors(n_neighbors=1).fit(X).partial_fit(X[:1] - 300.5)
    assert [found.item() for found in model.kneighbors(X[:1].reshape(1, -1) - 300.5)] == [0, 300]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[1, 2]], ["a"], "2 features"),
        ([[np.nan]], ["a"], "NaN"),
        ([[1]], [7], "text for both"),
        ([[1]], [["a", "b"]], "shape"),
    ],
)
def test_a_refused_batch_changes_nothing(X, y, message):
    model = kx.KNeighborsClassifier(1).fit([[0], [9]], ["a", "b"])
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        model.fit([[np.nan, 1]], [0])
    assert (model.n_samples_fit_, model.predict([[1], [8]]).tolist()) == (2, ["a", "b"])


@pytest.mark.parametrize("options", [{}, {"scale": "minmax"}, {"metric": "canberra"}])
@pytest.mark.parametrize("kind", [kx.KNeighborsClassifier, kx.KNeighborsRegressor])
def test_later_changes_to_the_input_have_no_effect(problem, kind, options):
    X, y, weight = problem.X, problem.labels[:, 0].astype(float), problem.numbers[:, 0]
    expected = kind(**options).fit(X, y, weight).predict(problem.queries)
    model = (
        kind(**options)
        .fit(X[:60], y[:60], weight[:60])
        .partial_fit(X[60:], y[60:], sample_weight=weight[60:])
    )
    X[:], y[:], weight[:] = 0, 0, 1
    assert_array_equal(model.predict(problem.queries), expected)


@pytest.mark.parametrize(("metric", "name", "nearest"), [("minkowski", "w", 1), ("seuclidean", "V", 0)])
def test_later_changes_to_a_metrics_weights_have_no_effect(metric, name, nearest):
    values = np.array([9.0, 1.0])
    model = kx.NearestNeighbors(n_neighbors=1, metric=metric, metric_params={name: values}).fit(np.eye(2))
    values[:] = 1, 9
    assert model.kneighbors([[0, 0]], return_distance=False) == nearest


@pytest.mark.parametrize(
    "labels", [[-7, 10**12, 3], [2**70, 1, 2**70 + 1], [True, False, True], ["x", "", "é"]]
)
def test_labels_come_back_as_given(labels):
    X = [[0], [1], [2]]
    assert kx.KNeighborsClassifier(1).fit(X, labels).predict(X).tolist() == labels


@pytest.mark.parametrize("model", [kx.KNeighborsRegressor(), kx.RadiusNeighborsRegressor(0.1)])
def test_progress_bar(model, capsys):
    X = np.random.default_rng(0).random((2500, 2))
    expected = model.fit(X, X[:, 0]).predict(None)
    assert capsys.readouterr().err == ""
    assert_array_equal(model.set_params(progress=True).predict(None), expected)
    assert "2500/2500" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"n_neighbors": 4}, None, "3 training rows.*k=4"),
        ({"n_neighbors": 2.5}, None, "n_neighbors"),
        ({"ties": "first"}, None, "ties must be"),
        ({"weights": "rank"}, None, "weights must be"),
        ({"weights": np.zeros_like}, None, "all zero"),
        ({"scale": "unit"}, None, "scale must be"),
        ({"engine": "fast"}, None, "engine must be"),
        ({"class_weight": {"0": 2}}, None, "not a label"),
        ({"class_weight": {0: -1}}, None, "not negative"),
        ({"metric": "precomputed"}, None, "square"),
        ({"metric": "correlation"}, None, "defined distance"),
        ({}, [1, -1, 1], "-1.0 in row 1"),
        ({}, [1, 1], r"shape \(3,\)"),
        ({"class_weight": {0: 0}}, None, "all zero"),
    ],
)
def test_bad_settings(options, weight, message):
    model = kx.KNeighborsClassifier(**{"n_neighbors": 1} | options)
    with pytest.raises(ValueError, match=message):
        model.fit([[0, 0], [1, 2], [2, 1]], [0, 1, 1], weight).predict([[0, 0]])


@pytest.mark.parametrize(
    ("fitted", "truth", "message"),
    [
        ([0, 1], ["0", "1"], "text for both"),
        ([b"0", b"1"], ["0", "1"], "text for both"),
        ([0, 1], [0, np.nan], "no label .* in row 1"),
        (["a", "b"], [None, "b"], "no label .* in row 0"),
    ],
)
def test_scoring_against_labels_that_could_never_be_right(fitted, truth, message):
    with pytest.raises(ValueError, match=message):
        kx.KNeighborsClassifier(1).fit([[0], [1]], fitted).score([[0], [1]], truth)
