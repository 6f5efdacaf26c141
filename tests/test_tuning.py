import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection, neighbors
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import knn_xp as kx

RNG = np.random.default_rng(3)
X = RNG.random((90, 3), np.float32).astype(float) * [1, 2, 4]
LABELS = np.array(["b", "c", "a"])[(X.sum(axis=1) + RNG.normal(size=90)).astype(int) % 3]
NUMBERS = X[:, :2] + RNG.normal(size=(90, 2))
KS = [9, 1, 2, 4]
MASK = np.arange(90) % 3 == 0
SPLITS = [
    4,
    model_selection.KFold(3, shuffle=True, random_state=0),
    model_selection.ShuffleSplit(2, train_size=0.5, test_size=0.2, random_state=0),
    [(~MASK, MASK)],
]


def reference(y, weights):
    kind = neighbors.KNeighborsClassifier if y is LABELS else neighbors.KNeighborsRegressor
    return kind(weights=weights)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("y", [LABELS, NUMBERS[:, 0], NUMBERS], ids=["labels", "numbers", "two outputs"])
class TestScoresEqualRefitting:
    def test_by_leave_one_out(self, y, weights):
        expected = [reference(y, weights).set_params(n_neighbors=k).fit(X, y).score(None, y) for k in KS]
        found = kx.select_k(X, y, KS, weights=weights, regression=y is not LABELS, memory_limit="100kB")
        assert_allclose(found.scores, expected, rtol=1e-12)
        assert (found.ks.tolist(), found.best_k) == (
            KS,
            min(k for k, s in zip(KS, expected, strict=True) if s == max(expected)),
        )

    @pytest.mark.parametrize("cv", SPLITS)
    @pytest.mark.parametrize("scale", ["none", "standard"])
    def test_by_folds(self, y, weights, cv, scale):
        model = make_pipeline(
            StandardScaler() if scale == "standard" else "passthrough", reference(y, weights)
        )
        grid = model_selection.GridSearchCV(model, {model.steps[1][0] + "__n_neighbors": KS}, cv=cv).fit(X, y)
        found = kx.select_k(X, y, KS, cv=cv, weights=weights, scale=scale, regression=y is not LABELS)
        assert_allclose(found.scores, grid.cv_results_["mean_test_score"], rtol=1e-12)


@pytest.mark.parametrize("ties", ["lowest", "nearest"])
@pytest.mark.parametrize(
    "cv", [model_selection.StratifiedKFold(3), model_selection.ShuffleSplit(3, test_size=0.3, random_state=1)]
)
def test_ties_fall_as_they_would_on_refitting(ties, cv):
    rng = np.random.default_rng(0)
    bits, y = rng.integers(0, 2, (200, 5)), rng.integers(0, 3, 200)
    grid = model_selection.GridSearchCV(kx.KNeighborsClassifier(ties=ties), {"n_neighbors": KS}, cv=cv)
    assert_array_equal(
        kx.select_k(bits, y, KS, cv=cv, ties=ties).scores, grid.fit(bits, y).cv_results_["mean_test_score"]
    )


def test_a_splitter_sees_the_rows():
    class ByFirstColumn(model_selection.KFold):
        def split(self, rows, y=None, groups=None):
            yield rows[:, 0] < 0.7, rows[:, 0] >= 0.7

    early = X[:, 0] < 0.7
    expected = neighbors.KNeighborsClassifier(3).fit(X[early], LABELS[early]).score(X[~early], LABELS[~early])
    assert kx.select_k(X, LABELS, [3], cv=ByFirstColumn()).scores[0] == expected


def test_a_weight_function_may_work_in_place():
    def in_place(distances):
        distances *= -9
        return np.exp(distances)

    found, expected = (
        kx.select_k(X, NUMBERS, KS, regression=True, weights=weights).scores
        for weights in (in_place, lambda distances: np.exp(-9 * distances))
    )
    assert_array_equal(found, expected)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_r_squared_does_not_depend_on_the_unit(unit):
    found, expected = (kx.select_k(X, y, KS, regression=True).scores for y in (unit * NUMBERS, NUMBERS))
    assert_allclose(found, expected)


def test_groups():
    cv, groups = model_selection.GroupKFold(3), np.arange(90) // 7
    expected = model_selection.cross_val_score(
        neighbors.KNeighborsClassifier(3), X, LABELS, cv=cv, groups=groups
    )
    assert kx.select_k(X, LABELS, [3], cv=cv, groups=groups).scores[0] == pytest.approx(expected.mean())


@pytest.mark.parametrize("options", [{}, {"cv": 3, "scale": "minmax"}])
def test_backends(xp, engine, options):
    for y, regression in ((LABELS, False), (NUMBERS, True)):
        found = kx.select_k(xp.asarray(X), y, KS, regression=regression, engine=engine, **options)
        assert_array_equal(found.scores, kx.select_k(X, y, KS, regression=regression, **options).scores)


def test_textbook_figures(data_folder):
    assert kx.select_k(*load_iris(return_X_y=True), [3]).scores[0] == 144 / 150
    dating = kx.read_dataset(data_folder / "dating.txt")
    scores = [kx.select_k(dating.X, dating.y, [3], scale=scale).scores[0] for scale in ("none", "minmax")]
    assert scores == [0.794, 0.949]


def test_leave_one_out_does_not_import_scikit_learn():
    code = "import sys, knn_xp; knn_xp.select_k([[0], [1]], [0, 1], [1]); print('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (LABELS, {"ks": [90]}, "from 1 to 89"),
        (LABELS, {"ks": [70], "cv": 3}, "from 1 to 60"),
        (LABELS, {"ks": [0]}, "k=0"),
        (LABELS, {"ks": []}, "empty"),
        (LABELS[:5], {}, "90 rows"),
        (NUMBERS[:, 0], {}, "regression"),
        (LABELS, {"groups": LABELS}, "without cv"),
        (LABELS, {"cv": [([0, 1], [90])]}, "below 90"),
        (LABELS, {"cv": []}, "at least one fold"),
        (NUMBERS, {"cv": model_selection.LeaveOneOut(), "regression": True}, "leave cv out"),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(ValueError, match=message):
        kx.select_k(X, y, **options)
