"""Every backend gives NumPy's answers, where the queries were, with no global switch set."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import knn_xp as kx

OPTIONS = [{}, {"scale": "standard"}, {"metric": "canberra"}]


def pair(xp, problem, name, y, size, **options):
    """Return an estimator fitted on the backend, and one fitted on NumPy arrays."""
    weight = np.floor(8 * problem.X[:, 0])
    model, plain = (getattr(kx, name)(size, weights="distance", **options) for _ in range(2))
    return model.fit(*map(xp.asarray, (problem.X, y, weight))), plain.fit(problem.X, y, weight)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("name", "size"), [("KNeighborsClassifier", 4), ("RadiusNeighborsClassifier", 2.5)])
def test_classifiers(xp, engine, problem, name, size, options):
    y = problem.labels[:, 0]
    model, plain = pair(xp, problem, name, y, size, engine=engine, **options)
    queries = xp.asarray(problem.queries)
    for given, same in ((queries, problem.queries), (None, None)):
        labels, shares = model.predict(given), model.predict_proba(given)
        assert type(labels) is type(shares) is type(queries)
        assert labels.device == shares.device == queries.device
        assert_array_equal(xp.host(labels), plain.predict(same))
        assert_array_equal(xp.host(shares), xp.rounded(plain.predict_proba(same)))
    assert isinstance(model.predict(problem.queries), np.ndarray)
    assert model.score(None, xp.asarray(y)) == plain.score(None, y)


@pytest.mark.parametrize(("name", "size"), [("KNeighborsRegressor", 4), ("RadiusNeighborsRegressor", 0.6)])
def test_regressors(xp, engine, problem, name, size):
    model, plain = pair(xp, problem, name, problem.numbers, size, engine=engine)
    queries, truth = xp.asarray(problem.queries), problem.numbers[:30]
    assert_array_equal(xp.host(model.predict(queries)), xp.rounded(plain.predict(problem.queries)))
    assert model.score(queries, xp.asarray(truth)) == plain.score(problem.queries, truth)


@pytest.mark.parametrize("options", OPTIONS)
def test_searches_after_adding_rows(xp, problem, options):
    model = (
        kx.NearestNeighbors(**options).fit(xp.asarray(problem.X[:50])).partial_fit(xp.asarray(problem.X[50:]))
    )
    plain, queries = kx.NearestNeighbors(**options).fit(problem.X), xp.asarray(problem.queries)
    distances, indices = model.kneighbors(queries)
    assert type(indices) is type(queries)
    assert_array_equal(xp.host(distances), xp.rounded(plain.kneighbors(problem.queries)[0]))
    for graph in ("kneighbors_graph", "radius_neighbors_graph"):
        expected = getattr(plain, graph)(problem.queries, mode="distance").toarray()
        assert_array_equal(getattr(model, graph)(queries, mode="distance").toarray(), expected)


def test_text_labels_stay_on_the_host(xp, problem):
    y = problem.labels.astype(str)
    predicted = kx.KNeighborsClassifier().fit(xp.asarray(problem.X), y).predict(xp.asarray(problem.queries))
    assert_array_equal(predicted, kx.KNeighborsClassifier().fit(problem.X, y).predict(problem.queries))


def test_saving_and_pickling(xp, problem, tmp_path):
    model, plain = pair(xp, problem, "KNeighborsClassifier", problem.labels, 4, scale="minmax")
    kx.save(model, tmp_path / "model.npz")
    expected = plain.predict_proba(problem.queries)
    assert_array_equal(kx.load(tmp_path / "model.npz").predict_proba(problem.queries), expected)
    model.predict(xp.asarray(problem.queries))
    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(xp.host(copy.predict(xp.asarray(problem.queries))), plain.predict(problem.queries))


def test_a_pickle_from_a_gpu_loads_without_one(problem):
    model = kx.KNeighborsRegressor().fit(problem.X, problem.numbers)
    expected = model.predict(problem.queries)
    copy = pickle.loads(pickle.dumps(model.set_params(device="cuda:99")))
    with pytest.raises(ValueError, match="cuda:99"):
        copy.predict(problem.queries)
    assert_array_equal(copy.set_params(device="cpu").predict(problem.queries), expected)
