"""Known results on real data. These need the folder that ``KNN_XP_DATA`` names."""

import numpy as np
import pytest

import knn_xp as kx
from tests import oracle


@pytest.fixture(scope="module")
def digits(data_folder):
    return [kx.read_dataset(data_folder / "digits.zip" / part) for part in ("trainingDigits", "testDigits")]


@pytest.fixture(scope="module")
def fashion(data_folder):
    folder = data_folder / "fashion-mnist"
    return [kx.read_dataset(folder / f"{part}-images-idx3-ubyte.gz") for part in ("train", "t10k")]


@pytest.fixture(scope="module")
def fashion_neighbours(data_folder):
    with np.load(data_folder / "fashion-mnist" / "neighbours.npz") as stored:
        return np.sqrt(stored["squared_distances"].astype(np.float64)), stored["indices"]


def test_digits_on_every_backend(knn, digits):
    train, test = digits
    assert (knn.classify(train.X, train.y, test.X, 3) != test.y).sum() == 12


@pytest.mark.parametrize(("k", "ties", "errors"), [(1, "lowest", 13), (3, "nearest", 12), (5, "lowest", 19)])
def test_digits(numpy_knn, digits, k, ties, errors):
    train, test = digits
    assert (numpy_knn.classify(train.X, train.y, test.X, k, ties=ties) != test.y).sum() == errors


def test_digits_as_floats(numpy_knn, digits):
    X, queries = (part.X for part in digits)
    found = numpy_knn.kneighbors(X.astype(np.float32), queries.astype(np.float32), 3)
    oracle.assert_identical(found, kx.kneighbors(X, queries, 3, engine="portable"))


def test_every_fashion_query_gets_its_exact_neighbours(numpy_knn, fashion, fashion_neighbours):
    train, test = fashion
    oracle.assert_identical(numpy_knn.kneighbors(train.X, test.X, 10), fashion_neighbours)


def test_fashion_queries_that_float32_gets_wrong_one_at_a_time(numpy_knn, fashion, fashion_neighbours):
    train, test = fashion
    index = numpy_knn.index(train.X.astype(np.float32))
    for query in (1055, 6659):
        oracle.assert_identical(
            index.search(test.X[query], 5), [row[query, :5] for row in fashion_neighbours]
        )


@pytest.mark.parametrize(
    ("k", "ties", "correct"),
    [
        (1, "lowest", 8497),
        (3, "lowest", 8541),
        (5, "lowest", 8554),
        (9, "lowest", 8519),
        (3, "nearest", 8556),
        (5, "nearest", 8567),
        (9, "nearest", 8526),
    ],
)
def test_fashion_accuracy(fashion, k, ties, correct):
    train, test = fashion
    assert (kx.classify(train.X, train.y, test.X, k, ties=ties) == test.y).sum() == correct


def test_dating_by_leave_one_out(numpy_knn, data_folder):
    dating = kx.read_dataset(data_folder / "dating.txt")
    scaled = (dating.X - dating.X.min(axis=0)) / np.ptp(dating.X, axis=0)
    correct = [(numpy_knn.classify(X, dating.y, None, 3) == dating.y).sum() for X in (dating.X, scaled)]
    assert correct == [794, 949]
