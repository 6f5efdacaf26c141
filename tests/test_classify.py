"""``classify`` and the vote behind it."""

import datetime
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.neighbors import KNeighborsClassifier

import knn_xp as kx
from knn_xp.vote import probabilities, vote_weights, weighted_mean, winners
from tests import oracle
from tests.samples import sample

# Zhou Zhihua, Machine Learning, table 9.1: density and sugar content, in thousandths.
WATERMELONS = """
697 460  774 376  634 264  608 318  556 215  403 237  481 149  437 211  666  91  243 267
245  57  343  99  639 161  657 198  360 370  593  42  719 103  359 188  339 241  282 257
748 232  714 346  483 312  478 437  525 369  751 489  532 472  473 376  725 445  446 459
"""


def test_four_points(knn):
    X, queries = (
        knn.xp.rounded([[1, 1.1], [1, 1], [0, 0], [0, 0.1]]),
        knn.xp.rounded([[0, 0], [0, 1], [1, 1.2]]),
    )
    assert knn.classify(X, list("AABB"), queries[::2], 3).tolist() == ["B", "A"]
    assert knn.classify(X, list("AABB"), queries[1], 3) == "B"


def test_films(knn):
    X = [[3, 104], [2, 100], [1, 81], [101, 10], [99, 5], [98, 2]]
    assert knn.kneighbors(X, [18, 90], 3).indices.tolist() == [1, 2, 0]
    assert knn.classify(X, ["Romance"] * 3 + ["Action"] * 3, [18, 90], 3) == "Romance"


def test_watermelons(knn):
    melons = knn.xp.rounded(np.array(WATERMELONS.split(), int).reshape(-1, 2) / 1000)
    labels = knn.classify(melons[:17], knn.put([1] * 8 + [0] * 9), melons[17:], 5)
    assert labels.tolist() == [1, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1]


def test_iris_by_leave_one_out(knn):
    X, y = load_iris(return_X_y=True)
    assert (knn.classify(knn.xp.rounded(X), knn.put(y), None, 3) == y).sum() == 144


def test_iris_splits_most_often_miss_one_flower(engine):
    scores = Counter()
    for seed in range(200):
        X, X_test, y, y_test = kx.train_test_split(*load_iris(return_X_y=True), random_state=seed)
        scores[(kx.classify(X, y, X_test, 3, engine=engine) == y_test).sum(), len(y_test)] += 1
    assert scores.most_common(1)[0][0] == (29, 30)


def test_a_tied_vote(knn):
    assert knn.classify([[0], [10]], ["b", "a"], [1], 2) == "a"
    assert knn.classify([[0], [10]], ["b", "a"], [1], 2, ties="nearest") == "b"


def test_the_nearest_rule_chooses_only_among_the_tied_classes(knn):
    assert knn.classify([[0], [1], [2], [3], [4]], list("acbbc"), [0], 5, ties="nearest") == "c"


def test_exact_matches_take_all_the_weight(knn):
    X, query = [[0], [2.0**-40], [2.0**-40]], [0]
    assert knn.classify(X, list("baa"), query, 3) == "a"
    assert knn.classify(X, list("baa"), query, 3, weights="distance") == "b"


@pytest.mark.parametrize("classes", [3, 200])
@pytest.mark.parametrize("ties", ["lowest", "nearest"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_match_the_oracle(knn, weights, ties, classes):
    X, queries = (values[:400] for values in sample("lattice"))
    y = np.random.default_rng(0).integers(classes, size=len(X))
    labels = knn.classify(X, knn.put(y), queries, 6, weights=weights, ties=ties)
    assert labels.tolist() == oracle.classify(X, y, queries, 6, weights, ties)


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances**2)])
def test_votes_match_scikit_learn(engine, weights):
    X = sample("points")[0].astype(np.float64)
    y = np.random.default_rng(0).integers(4, size=len(X))
    expected = KNeighborsClassifier(6, weights=weights).fit(X[500:], y[500:]).predict(X[:600])
    labels = kx.classify(X[500:], y[500:], X[:600], 6, weights=weights, engine=engine, memory_limit="500KiB")
    assert_array_equal(labels, expected)


def test_a_weight_function_is_given_the_distances(knn):
    assert knn.classify([[0], [1], [9]], list("aab"), [0], 3, weights=lambda distances: distances) == "b"


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda distances: 0 * distances, "all zero"),
        (lambda distances: distances - 2, "negative"),
        (lambda distances: distances * np.nan, "NaN"),
        (lambda distances: distances[:, :1], r"\(1, 2\), but returned \(1, 1\)"),
        ("inverse", "but is 'inverse'"),
    ],
)
def test_bad_weights(knn, weights, message):
    with pytest.raises(ValueError, match=message):
        knn.classify([[0], [10]], [0, 1], [1], 2, weights=weights)


def test_bad_tie_rule():
    with pytest.raises(ValueError, match="'lowest' or 'nearest', but is 'random'"):
        kx.classify([[0], [10]], [0, 1], [1], 2, ties="random")


@pytest.mark.parametrize(
    "labels",
    [
        ["pear", "", "äpfel"],
        [b"z", b"y", b"x"],
        [-7, 10**12, 3],
        [2**63 + 1, 2**63 + 2, -1],
        [2**63 + 1, 2**63 + 2, 2**64 - 1],
        [0.1, -2.5, 1e300],
        [True, False, True],
        [datetime.date(2020, 1, day) for day in (3, 1, 2)],
        [(1, "b"), (1, "a"), (0, "c")],
    ],
    ids=lambda labels: repr(labels[0]),
)
def test_labels_come_back_as_given(knn, labels):
    predicted = knn.classify([[0], [1], [2]], labels, [[2], [0], [1]], 1).tolist()
    assert predicted == [labels[2], labels[0], labels[1]]
    assert type(predicted[0]) is type(labels[0])


def test_labels_listed_as_one_array_each(xp):
    labels = [xp.asarray(label) for label in (1, 0, 1)]
    assert kx.classify([[0], [1], [2]], labels, [[0]], 3).tolist() == [1]


def test_80_000_classes(knn):
    X, y = np.arange(80_000, dtype=np.float32)[:, None], np.arange(80_000)[::-1]
    labels = knn.classify(X, knn.put(y), X[[1, 40_000, 79_998]], 3)
    assert labels.tolist() == [79_997, 39_998, 0]


@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_labels_from_a_data_frame_go_by_position(dtype):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"x": [0, 1, 2], "y": list("cab")}, index=[2, 0, 1]).astype({"y": dtype})
    assert kx.classify(table[["x"]], table["y"], [[0], [2]], 1).tolist() == ["c", "b"]
    assert kx.classify(table[["x"]], table[["y"]], [[0], [2]], 1).tolist() == ["c", "b"]


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [
        ([0, 1], ValueError, r"each of the 3 rows, but has shape \(2,\)"),
        (np.eye(3), ValueError, r"shape \(3, 3\)"),
        ([0, np.nan, 1], ValueError, "in row 1"),
        (["a", "b", None], ValueError, "in row 2"),
        ([np.int8(1), None, np.int8(2)], ValueError, "in row 1"),
        (["a", np.nan, "b"], ValueError, "in row 1"),
        (["1", 1, 2], TypeError, "one sortable type"),
        ([["a"], [np.nan], ["b"]], ValueError, "in row 1"),
        (np.ma.masked_equal([4, 5, 6], 6), ValueError, "masked in row 2"),
        (None, TypeError, "y must list one label"),
        ({4, 5, 6}, TypeError, "in order"),
        ({0: "a", 1: "b", 2: "c"}, TypeError, "in order"),
    ],
    ids=str,
)
def test_bad_labels(labels, error, message):
    with pytest.raises(error, match=message):
        kx.classify([[0], [1], [2]], labels, [[0]], 1)


def test_no_queries_give_no_labels(knn):
    assert knn.classify(np.eye(3), [4, 5, 6], np.empty((0, 3)), 2, weights="distance").shape == (0,)


@pytest.fixture
def xp64(xp):
    """A backend on which votes are counted in place. The others count them on the host."""
    if not xp.exact:
        pytest.skip(f"{xp.name} has no float64")
    return xp


def test_a_mean_over_exact_matches_ignores_the_rest(xp64):
    votes = vote_weights(xp64.asarray([[0.0, 0.0, 1.0]]), "distance")
    assert xp64.host(weighted_mean(xp64.asarray([[2, 4, 100]]), votes)).tolist() == [3.0]


@pytest.mark.parametrize(("distance", "target"), [(1e-300, 1e10), (1e200, 1e-200), (0.25, 5e307), (4, 1)])
def test_a_mean_is_right_where_weights_times_targets_are_out_of_range(xp64, distance, target):
    votes = vote_weights(xp64.asarray(distance * np.array([[1.0, 3.0]])), "distance")
    targets = target * np.array([[[3.0, 1.0], [-1.0, 1.0]]])
    assert_allclose(xp64.host(weighted_mean(xp64.asarray(targets), votes)), [[2 * target, target]])
    assert_allclose(xp64.host(weighted_mean(xp64.asarray(targets[..., 0]), votes)), [2 * target])


@pytest.mark.parametrize("classes", [4, 500])
def test_the_winner_has_the_highest_probability_to_the_same_bit_on_every_backend(xp64, classes):
    rng = np.random.default_rng(0)
    codes, votes = rng.integers(classes, size=(50, 40)), 1 / rng.integers(1, 4, size=(50, 40))
    shares = xp64.host(probabilities(xp64.asarray(codes), xp64.asarray(votes), classes))
    winner, share = map(xp64.host, winners(xp64.asarray(codes), xp64.asarray(votes), classes))
    assert_allclose(
        shares, [np.bincount(*row, classes) / row[1].sum() for row in zip(codes, votes, strict=True)]
    )
    assert_array_equal(shares, probabilities(codes, votes, classes))
    assert_array_equal(winner, shares.argmax(axis=1))
    assert_array_equal(share, shares.max(axis=1))


def test_a_rare_text_label_among_many_rows_is_kept():
    y = np.array(["common", "usual"] * 5_000, dtype="U9")
    y[[1, 4_001]] = "a rarity", "very rare"
    X = np.arange(len(y))[:, None]
    assert kx.classify(X, y, X[[0, 1, 3, 4_001]], k=1).tolist() == [
        "common",
        "a rarity",
        "usual",
        "very rare",
    ]


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("ties", ["lowest", "nearest"])
def test_votes_that_threads_count_in_pieces(weights, ties):
    rng = np.random.default_rng(0)
    X, y, queries = (
        rng.integers(40, size=(300, 2)),
        rng.integers(7, size=300),
        rng.integers(40, size=(5_000, 2)),
    )
    wanted = oracle.classify(X, y, queries[::37], 24, weights, ties)
    for options in {}, {"n_jobs": 3}:
        found = kx.classify(X, y, queries, 24, weights=weights, ties=ties, engine="compiled", **options)
        np.testing.assert_array_equal(found[::37], wanted)
    model = kx.KNeighborsClassifier(24, weights=weights, ties=ties, n_jobs=3).fit(X, y)
    np.testing.assert_array_equal(model.predict(queries), found)


@pytest.mark.parametrize("kind", [np.int16, np.float32, str, object])
def test_few_queries_among_many_labels(kind):
    rng = np.random.default_rng(0)
    X, y, queries = rng.random((9_000, 3)), rng.integers(-40, 40, 9_000).astype(kind), rng.random((20, 3))
    kx.kneighbors(X, queries, engine="compiled")
    found = kx.classify(X, y, queries, 4)
    assert found.dtype == y.dtype
    np.testing.assert_array_equal(found, oracle.classify(X, y, queries, 4))
    with pytest.raises(ValueError, match="no label"):
        kx.classify(X, np.append(np.ones(8_999), np.nan), queries, 4)
