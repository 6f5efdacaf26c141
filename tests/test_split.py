"""``train_test_split`` on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import model_selection

import knn_xp as kx

X = np.arange(150 * 6, dtype=np.float32).reshape(150, 2, 3)
Y = np.arange(150)


@pytest.mark.parametrize(("seed", "test_size"), [(0, 0.2), (1, 0.2), (7, 0.33), (7, 1), (7, 149)])
def test_a_seed_gives_the_split_of_scikit_learn(xp, seed, test_size):
    given = xp.asarray(X)
    parts = kx.train_test_split(given, xp.asarray(Y), test_size=test_size, random_state=seed)
    expected = model_selection.train_test_split(X, Y, test_size=test_size, random_state=seed)
    for part, answer in zip(parts, expected, strict=True):
        assert (type(part), part.device) == (type(given), given.device)
        assert_array_equal(xp.host(part), answer)


def test_text_labels_stay_on_the_host_with_their_rows(xp):
    _, X_test, _, y_test = kx.train_test_split(xp.asarray(X), [f"row {row}" for row in Y], random_state=0)
    assert y_test.tolist() == [f"row {int(first) // 6}" for first in xp.host(X_test)[:, 0, 0]]


def test_without_a_seed_splits_differ_and_lose_no_row():
    (*_, train, test), (*_, other) = kx.train_test_split(X, Y), kx.train_test_split(X, Y)
    assert sorted([*train, *test]) == Y.tolist()
    assert len(test) == 30
    assert test.tolist() != other.tolist()


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_a_generator_is_used_and_advanced(generator):
    shared = generator(3)
    first, second = (kx.train_test_split(X, Y, random_state=shared)[3].tolist() for _ in range(2))
    assert first == kx.train_test_split(X, Y, random_state=generator(3))[3].tolist() != second


def test_data_frames_keep_their_columns_and_index():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"size": Y, "label": -Y}, index=Y[::-1])
    _, X_test, _, y_test = kx.train_test_split(table[["size"]], table["label"], random_state=0)
    assert X_test.index.equals(y_test.index)
    assert (
        X_test["size"].tolist() == (-y_test).tolist() == kx.train_test_split(X, Y, random_state=0)[3].tolist()
    )


@pytest.mark.parametrize("test_size", [0, 0.0, 1.0, 150, -1, 0.999, float("nan"), "half", None])
def test_bad_test_size(test_size):
    with pytest.raises(ValueError, match=f"test_size={test_size!r} .* 150 rows"):
        kx.train_test_split(X, Y, test_size=test_size)


def test_unequal_lengths():
    with pytest.raises(ValueError, match=r"\(150, 2, 3\) and \(149,\)"):
        kx.train_test_split(X, Y[1:])
