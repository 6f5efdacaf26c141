"""The cases of scikit-learn's ``test_neighbors.py`` that must fail here, and why.

Each entry is a pattern for the case's name, the reason, and the exception that it has to fail with.
"""

import pytest

from knn_xp.estimators.checks import InputError

FAILED = pytest.fail.Exception
SPARSE_METRICS = "cityblock|cosine|euclidean|l1|l2|manhattan"
NOT_IN_A_KD_TREE = "braycurtis|canberra|haversine|mahalanobis|minkowski|seuclidean"

SPARSE = [
    r"test_precomputed_sparse_(knn|radius|invalid)\[.*",
    r"test_radius_neighbors_returns_array_of_objects\[csr.*",
    r"test_radius_neighbors_sort_results\[brute-precomputed\]",
    r"test_kneighbors_(classifier|regressor)_sparse",
    r"test_(kneighbors|radius_neighbors)_graph_sparse\[.*",
    rf"test_valid_brute_metric_for_auto_algorithm\[.*-({SPARSE_METRICS})\]",
    r"test_sparse_metric_callable\[.*",
    r"test_pipeline_with_nearest_neighbors_transformer",
]

DIFFERENCES = [
    *((pattern, "sparse input", InputError) for pattern in SPARSE),
    (r"test_neighbors_validate_parameters\[csr.*", "sparse input: refused in other words", AssertionError),
    (r"test_unsupervised_inputs\[.*", "tree internals: fits to an existing tree", InputError),
    (r"test_auto_algorithm\[.*", "tree internals: asks which tree was chosen", AttributeError),
    (
        r"test_neighbors_minkowski_semimetric_algo_(warn|error)\[.*",
        "tree internals: trees need p >= 1",
        FAILED,
    ),
    (rf"test_neighbors_metrics\[.*-({NOT_IN_A_KD_TREE})\]", "tree internals: a k-d tree lacks these", FAILED),
    (r"test_k_and_radius_neighbors_duplicates\[.*", "order among ties: the lower row wins", AssertionError),
    (r"test_nearest_neighbors_validate_params", "wording of a message", AssertionError),
    (r"test_KNeighborsClassifier_raise_on_all_zero_weights", "wording of a message", AssertionError),
]
