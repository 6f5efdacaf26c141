"""The libraries to compare with, one adapter each.

An adapter yields every way of running its library that might be the fastest on a workload, and the best one
is reported. Each way starts from the workload's own arrays, so conversions are timed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from benchmarks.workloads import Workload

# Build takes the training rows and returns a search, which maps queries and k to row numbers.
Search: TypeAlias = Callable[[np.ndarray, int], np.ndarray]
Build: TypeAlias = Callable[[np.ndarray], Search]
Ways: TypeAlias = Iterator[tuple[str, Build]]

_MOST_TREE_COLUMNS = 16


def _float32(rows: np.ndarray, metric: str) -> np.ndarray:
    """Return float32 rows, scaled to length 1 for cosine so that Euclidean search ranks them."""
    if metric != "cosine":
        return np.ascontiguousarray(rows, np.float32)
    import faiss

    unit = np.array(rows, np.float32, order="C")
    faiss.normalize_L2(unit)
    return unit


def _floats(rows: np.ndarray) -> np.ndarray:
    return rows if rows.dtype.kind == "f" else rows.astype(np.float32)


def _suits_a_tree(workload: Workload) -> bool:
    return workload.X.shape[1] <= _MOST_TREE_COLUMNS and workload.metric != "cosine"


def _needs_a_tree(workload: Workload) -> bool:
    """Tell whether a scan of every pair would take minutes where a tree takes a second."""
    return workload.X.shape[1] <= 4 and len(workload.X) * len(workload.searched) > 2e10


def _fitted(model: Any, convert: Callable[[np.ndarray], np.ndarray], X: np.ndarray) -> Search:
    model.fit(convert(X))
    return lambda queries, k: model.kneighbors(convert(queries), k)[1]


def scikit_learn(workload: Workload) -> Ways:
    from sklearn.neighbors import NearestNeighbors

    # Its scans already use every core through BLAS or OpenMP; only its trees need n_jobs.
    if not _needs_a_tree(workload):
        scan = NearestNeighbors(algorithm="brute", metric=workload.metric)
        yield "brute", functools.partial(_fitted, scan, np.asarray)
        if workload.X.dtype == np.uint8:
            yield "brute, float32", functools.partial(_fitted, scan, _floats)
    if _suits_a_tree(workload):
        tree = NearestNeighbors(algorithm="kd_tree", metric=workload.metric, n_jobs=-1)
        yield "k-d tree", functools.partial(_fitted, tree, np.asarray)


def faiss_flat(workload: Workload) -> Ways:
    import faiss

    metric = {"manhattan": faiss.METRIC_L1, "cosine": faiss.METRIC_INNER_PRODUCT}.get(
        workload.metric, faiss.METRIC_L2
    )
    usual = faiss.cvar.distance_compute_blas_threshold

    def build(threshold: int, X: np.ndarray) -> Search:
        rows = _float32(X, workload.metric)
        if workload.one_at_a_time and threshold:
            # An index takes less time to call than `faiss.knn`, and uses its loops for one query.
            index = faiss.IndexFlat(rows.shape[1], metric)
            index.add(rows)
            return lambda queries, k: index.search(_float32(queries, workload.metric), k)[1]

        def search(queries: np.ndarray, k: int) -> np.ndarray:
            faiss.cvar.distance_compute_blas_threshold = threshold
            try:
                return faiss.knn(_float32(queries, workload.metric), rows, k, metric)[1]
            finally:
                faiss.cvar.distance_compute_blas_threshold = usual

        return search

    if _needs_a_tree(workload):
        return
    yield "BLAS" if workload.metric != "manhattan" else "loops", functools.partial(build, 0)
    batch = 1 if workload.one_at_a_time else len(workload.searched)
    if workload.one_at_a_time or (
        workload.metric != "manhattan" and (batch <= 256 or batch * workload.X.shape[1] < usual)
    ):
        yield "loops", functools.partial(build, 2**31 - 1)


def faiss_panorama(workload: Workload) -> Ways:
    import faiss

    rows, columns = workload.X.shape

    def build(X: np.ndarray) -> Search:
        floats = _float32(X, workload.metric)
        index = faiss.index_factory(columns, f"PCA{columns},FlatL2Panorama{columns // 16}")
        index.train(floats[:10_000])
        index.add(floats)
        return lambda queries, k: index.search(_float32(queries, workload.metric), k)[1]

    # Rotating the rows costs as much as a flat search for `columns` queries, so with fewer it cannot win.
    repaid = workload.one_at_a_time or len(workload.searched) > columns
    if workload.metric != "manhattan" and rows > columns >= 32 and repaid:
        yield "PCA", build


def faiss_hamming(workload: Workload) -> Ways:
    import faiss

    def build(X: np.ndarray) -> Search:
        packed = np.packbits(X, axis=1)
        return lambda queries, k: faiss.knn_hamming(np.packbits(queries, axis=1), packed, k)[1]

    bits = all(rows.dtype == np.uint8 and rows.max() <= 1 for rows in (workload.X, workload.searched))
    if bits and workload.metric != "cosine":
        yield "packed bits", build


def onedal(workload: Workload) -> Ways:
    from sklearnex.neighbors import NearestNeighbors

    if not _needs_a_tree(workload):
        scan = NearestNeighbors(algorithm="brute", metric=workload.metric)
        yield "brute", functools.partial(_fitted, scan, _floats)
    if workload.metric == "cosine":
        unit = functools.partial(_float32, metric="cosine")
        yield "brute, unit rows", functools.partial(_fitted, NearestNeighbors(algorithm="brute"), unit)
    if _suits_a_tree(workload) and workload.metric == "euclidean":
        yield "k-d tree", functools.partial(_fitted, NearestNeighbors(algorithm="kd_tree"), _floats)


def pykdtree(workload: Workload) -> Ways:
    from pykdtree.kdtree import KDTree

    def build(X: np.ndarray) -> Search:
        tree = KDTree(_floats(X))
        return lambda queries, k: tree.query(_floats(queries), k)[1].reshape(-1, k)

    if _suits_a_tree(workload) and workload.metric == "euclidean":
        yield "k-d tree", build


def scipy_tree(workload: Workload) -> Ways:
    from scipy.spatial import KDTree

    def build(X: np.ndarray) -> Search:
        tree, p = KDTree(X, leafsize=16, balanced_tree=False), 1 if workload.metric == "manhattan" else 2
        return lambda queries, k: tree.query(queries, k, p=p, workers=-1)[1].reshape(-1, k)

    if _suits_a_tree(workload):
        yield "k-d tree", build


PEERS: dict[str, Callable[[Workload], Ways]] = {
    "scikit-learn": scikit_learn,
    "faiss flat": faiss_flat,
    "faiss Panorama": faiss_panorama,
    "faiss Hamming": faiss_hamming,
    "oneDAL": onedal,
    "pykdtree": pykdtree,
    "SciPy": scipy_tree,
}
