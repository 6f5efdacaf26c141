"""The same answers as scikit-learn's estimators, wherever its ties and rounding leave no doubt."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.datasets import load_iris
from sklearn.manifold import Isomap
from sklearn.metrics import DistanceMetric
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import knn_xp as kx

PREDICTORS = [
    ("KNeighborsClassifier", 6),
    ("KNeighborsRegressor", 6),
    ("RadiusNeighborsClassifier", 0.6),
    ("RadiusNeighborsRegressor", 0.6),
]
METRICS = [
    {"metric": "manhattan"},
    {"metric": "infinity"},
    {"metric": "cosine"},
    {"p": 3},
    {"p": 1.5, "metric_params": {"w": [1, 2, 3, 4]}},
    {"metric": "canberra"},
    {"metric": "correlation"},
    {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 2, 3, 4])}},
    {"metric": "mahalanobis", "metric_params": {"VI": np.eye(4) + 0.5}},
    {"metric": lambda a, b, power: np.sum(np.abs(a - b) ** power), "metric_params": {"power": 0.7}},
]


def relative_weights(distances):
    """Depends on all of a query's distances, so padding would show."""
    weights = [1 / (row + row.mean()) for row in distances]
    return np.fromiter(weights, object) if distances.dtype == object else np.array(weights)


@pytest.mark.parametrize("outputs", [0, slice(None)], ids=["one output", "two outputs"])
@pytest.mark.parametrize("weights", ["uniform", "distance", relative_weights])
@pytest.mark.parametrize(("name", "size"), PREDICTORS)
def test_predictions(problem, name, size, weights, outputs):
    y = (problem.labels if "Classifier" in name else problem.numbers)[:, outputs]
    ours, theirs = (getattr(home, name)(size, weights=weights).fit(problem.X, y) for home in (kx, neighbors))
    for queries in (problem.queries, problem.X, None):
        assert_allclose(ours.predict(queries), theirs.predict(queries), rtol=1e-12)
        if "Classifier" in name:
            assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries), rtol=1e-12)
    if y.ndim == 1 or "Regressor" in name:
        scale = problem.X[:, 0]
        assert ours.score(None, y, scale) == pytest.approx(theirs.score(None, y, scale), rel=1e-12)
    for attribute in (name for name in vars(theirs) if name.endswith("_")):
        assert_array_equal(getattr(ours, attribute), getattr(theirs, attribute))


@pytest.mark.parametrize("options", METRICS)
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_metrics(problem, options, leave_one_out):
    X, queries = problem.X[:50], None if leave_one_out else problem.queries
    ours = kx.NearestNeighbors(memory_limit="40kB", **options).fit(X)
    theirs = neighbors.NearestNeighbors(**options).fit(X)
    distances, indices = theirs.kneighbors(queries)
    assert_array_equal(ours.kneighbors(queries, return_distance=False), indices)
    assert_allclose(ours.kneighbors(queries)[0], distances, atol=1e-12)
    radius = 1.0001 * np.median(distances[:, -1])
    graphs = [model.radius_neighbors_graph(queries, radius, "distance") for model in (ours, theirs)]
    assert type(graphs[0]) is type(graphs[1])
    assert_allclose(graphs[0].toarray(), graphs[1].toarray(), atol=1e-12)


def test_precomputed_ties_go_to_the_lower_row():
    bits = np.random.default_rng(0).integers(0, 2, (300, 6))
    distances = cdist(bits, bits, "cityblock")
    model = kx.NearestNeighbors(metric="precomputed").fit(distances)
    assert_array_equal(model.kneighbors(distances)[1], np.argsort(distances, kind="stable")[:, :5])
    np.fill_diagonal(distances, np.inf)
    assert_array_equal(model.kneighbors()[1], np.argsort(distances, kind="stable")[:, :5])


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "haversine"},
        {"metric": "seuclidean", "metric_params": {"V": [1, 3]}},
        {"p": 3, "metric_params": {"w": [1, 2]}},
    ],
)
@pytest.mark.parametrize("k", [1, 50, 400])
def test_ties_in_a_tree_go_to_the_lower_row(options, k):
    rng = np.random.default_rng(0)
    X, queries = rng.uniform(-1.5, 1.5, (12, 2))[rng.integers(0, 12, 400)], rng.uniform(-1.5, 1.5, (90, 2))
    model = kx.NearestNeighbors(memory_limit="1MB", **options).fit(X)
    metric = DistanceMetric.get_metric(model.effective_metric_, **model.effective_metric_params_)
    distances, found = metric.pairwise(queries, X), model.kneighbors(queries, k)
    assert_array_equal(found[1], np.argsort(distances, kind="stable")[:, :k])
    assert_allclose(found[0], np.sort(distances)[:, :k])
    for radius in (0, 1, 6, np.inf):
        assert_array_equal(model.radius_neighbors_graph(queries, radius).toarray(), distances <= radius)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "haversine"},
        {"metric": "seuclidean", "metric_params": {"V": [1, 3]}},
        {"metric": "mahalanobis", "metric_params": {"VI": np.eye(2) + 0.3}},
    ],
)
def test_a_tree_keeps_a_row_right_at_the_radius_and_none_beyond(problem, options):
    model = kx.NearestNeighbors(**options).fit(problem.X[:, :2])
    for query in problem.queries[:, None, :2]:
        radius = model.radius_neighbors(query, np.inf, sort_results=True)[0][0][4]
        counts = [
            model.radius_neighbors_graph(query, reach).nnz for reach in (radius, np.nextafter(radius, 0))
        ]
        assert counts == [5, 4]


@pytest.mark.parametrize("sort_results", [False, True])
def test_radius_order_and_one_radius_a_query(problem, sort_results):
    radii = np.linspace(0, 0.7, len(problem.queries))
    model = kx.NearestNeighbors(memory_limit="40kB").fit(problem.X)
    found = zip(*model.radius_neighbors(problem.queries, radii, sort_results=sort_results), strict=True)
    for (distances, indices), row, radius in zip(
        found, cdist(problem.queries, problem.X), radii, strict=True
    ):
        inside = [i for i in (np.argsort(row) if sort_results else range(len(row))) if row[i] <= radius]
        assert indices.tolist() == inside
        assert_allclose(distances, row[inside])


def test_graphs_keep_zero_distances():
    model = kx.NearestNeighbors(n_neighbors=1, radius=0).fit([[1], [1], [1]])
    assert model.kneighbors_graph(mode="distance").indices.tolist() == [1, 0, 0]
    assert model.radius_neighbors_graph(mode="distance").indices.tolist() == [1, 2, 0, 2, 0, 1]


def test_transformer_feeds_scikit_learn(problem):
    def embed(home):
        steps = home.KNeighborsTransformer(n_neighbors=8), Isomap(n_neighbors=8, metric="precomputed")
        return np.abs(make_pipeline(*steps).fit_transform(problem.X))

    assert_allclose(embed(kx), embed(neighbors), atol=1e-8)
    assert len(kx.KNeighborsTransformer().fit(problem.X).get_feature_names_out()) == len(problem.X)


def test_graph_functions_take_our_estimator(problem):
    ours = neighbors.kneighbors_graph(kx.NearestNeighbors().fit(problem.X), 3, include_self=True)
    assert (ours != neighbors.kneighbors_graph(problem.X, 3, include_self=True)).nnz == 0


def test_an_existing_grid_runs(problem):
    grid = {"n_neighbors": [1, 4], "algorithm": ["kd_tree", "brute"], "leaf_size": [5], "p": [1, 2]}
    ours, theirs = (
        GridSearchCV(home.KNeighborsClassifier(), grid, cv=3).fit(problem.X, problem.labels[:, 0])
        for home in (kx, neighbors)
    )
    assert_array_equal(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize(("scale", "scaler"), [("minmax", MinMaxScaler), ("standard", StandardScaler)])
def test_scale_equals_a_pipeline(problem, scale, scaler):
    X, queries, y = problem.X * [1, 1e3, 1e-3, 0], problem.queries * [1, 1e3, 1e-3, 1], problem.numbers
    expected = make_pipeline(scaler(), neighbors.KNeighborsRegressor()).fit(X, y).predict(queries)
    assert_allclose(kx.KNeighborsRegressor(scale=scale).fit(X, y).predict(queries), expected)


def test_iris_by_leave_one_out():
    X, y = load_iris(return_X_y=True)
    assert kx.KNeighborsClassifier(3).fit(X, y).score(None, y) == 144 / 150


def test_fashion(data_folder):
    train, test = (
        kx.read_dataset(data_folder / "fashion-mnist" / f"{part}-images-idx3-ubyte.gz")
        for part in ("train", "t10k")
    )
    model = kx.KNeighborsClassifier(5).fit(train.X, train.y)
    assert np.sum(model.predict(test.X) == test.y) == 8554
    assert np.sum(model.set_params(ties="nearest").predict(test.X) == test.y) == 8567


def test_sparse_input_is_refused(problem):
    with pytest.raises(TypeError, match=r"sparse.*toarray"):
        kx.NearestNeighbors().fit(sparse.csr_array(problem.X))
    with pytest.raises(TypeError, match="would put absent pairs at distance 0"):
        kx.NearestNeighbors(metric="precomputed").fit(neighbors.kneighbors_graph(problem.X, 3))
