"""The slow, obvious answers that the tests compare with. Nothing here comes from knn_xp."""

from collections import Counter

import numpy as np


def distances(X, queries, metric="euclidean", p=None):
    """Return every distance, of shape (queries, rows), straight from the values in float64."""
    X, queries = np.asarray(X, np.float64), np.asarray(queries, np.float64)
    return np.array([_distances_to(X, query, metric, p) for query in queries]).reshape(len(queries), len(X))


def _distances_to(X, query, metric, p):
    if metric == "cosine":
        products, squares = (X * query).sum(axis=1), (X * X).sum(axis=1) * (query * query).sum()
        # A ratio of squares keeps equal angles between whole-number rows tied.
        return 1 - np.sign(products) * np.sqrt(np.minimum(products**2 / np.where(squares, squares, 1), 1))
    gaps = np.abs(X - query)
    match metric:
        case "euclidean":
            return np.sqrt((gaps**2).sum(axis=1))
        case "sqeuclidean":
            return (gaps**2).sum(axis=1)
        case "manhattan":
            return gaps.sum(axis=1)
        case "chebyshev":
            return gaps.max(axis=1)
        case "minkowski":
            return (gaps**p).sum(axis=1) ** (1 / p)
        case "hamming":
            return (gaps > 0).mean(axis=1)
    raise ValueError(metric)


def kneighbors(X, queries, k, metric="euclidean", p=None):
    """Return distances and indices by a stable sort. Without queries, each row leaves itself out."""
    matrix = distances(X, X if queries is None else queries, metric, p)
    if queries is None:
        np.fill_diagonal(matrix, np.inf)
    indices = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(matrix, indices, axis=1), indices


def within(X, queries, radius, metric="euclidean", p=None):
    """Return the distances, indices and offsets of the rows at most ``radius`` from each query."""
    nearest, indices = kneighbors(X, queries, len(X) - (queries is None), metric, p)
    inside = nearest <= radius
    return nearest[inside], indices[inside], np.concatenate([[0], np.cumsum(inside.sum(axis=1))])


def vote(labels, nearest, weights="uniform", ties="lowest"):
    """Return the winner among one query's neighbours, given their labels and distances in order."""
    totals = Counter()
    for label, distance in zip(labels, nearest, strict=True):
        if weights == "uniform":
            totals[label] += 1
        else:
            totals[label] += distance == 0 if nearest[0] == 0 else 1 / distance
    # Sums of reciprocals that are equal on paper can differ in their last bit.
    leaders = [label for label, total in totals.items() if total >= max(totals.values()) * (1 - 1e-12)]
    return min(leaders) if ties == "lowest" else leaders[0]


def classify(X, y, queries, k, weights="uniform", ties="lowest", metric="euclidean"):
    nearest, indices = kneighbors(X, queries, k, metric)
    return [
        vote(np.asarray(y)[rows].tolist(), row, weights, ties)
        for row, rows in zip(nearest, indices, strict=True)
    ]


def assert_matches(found, expected, metric="euclidean"):
    """Require the oracle's rows, and its distances but for the order of summation."""
    np.testing.assert_array_equal(found[1], expected[1])
    tolerance = 1e-13 if found[0].dtype == np.float64 else 2.0**-23
    # Cosine subtracts from 1, so its rounding is absolute.
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=1e-14 * (metric == "cosine"))


def assert_decided(found, distances):
    """Check answers, bit for bit, against the deciding distances of all pairs."""
    order = np.argsort(distances, axis=1, kind="stable")[:, : found[1].shape[1]]
    assert_identical(found, (np.take_along_axis(distances, order, axis=1), order))


def assert_identical(found, expected):
    """Require the same rows and the same bits, after rounding for a device that has no float64."""
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_array_equal(found[0], np.asarray(expected[0], found[0].dtype))


def deciding_distances(X, queries, metric="euclidean", p=None):
    """Return `distances` by the operations that docs/exactness.md lists: to the last bit, and in any range."""
    X, queries = np.asarray(X, np.float64)[None, :, :], np.asarray(queries, np.float64)[:, None, :]
    with np.errstate(all="ignore"):
        if metric == "cosine":
            X, queries = (
                np.where(_is_extreme(_lane_sum(rows * rows))[..., None], _shrunk(rows), rows)
                for rows in (X, queries)
            )
            products, squares = _lane_sum(X * queries), _lane_sum(X * X) * _lane_sum(queries * queries)
            return 1 - np.sign(products) * np.sqrt(np.minimum(products**2 / np.where(squares, squares, 1), 1))
        gaps = np.abs(X - queries)
        if metric == "hamming":
            return np.count_nonzero(gaps, axis=-1) / X.shape[-1]
        if metric == "chebyshev":
            return gaps.max(axis=-1)
        p = p or (1 if metric == "manhattan" else 2)
        sums = _lane_sum(_terms(gaps, p))
        if metric in ("manhattan", "sqeuclidean"):
            return sums
        roots, extreme = _root(sums, p), _is_extreme(sums)
        largest = gaps[extreme].max(axis=-1)
        redone = largest * _root(_lane_sum(_terms(_shrunk(gaps[extreme]), p)), p)
        roots[extreme] = np.where(np.isinf(largest), np.inf, redone)
        return roots


def goes_by_products(p):
    return p in [halves / 2 for halves in range(2, 17)]


def _terms(gaps, p):
    if not goes_by_products(p):
        return gaps**p
    terms = gaps
    for _ in range(int(p) - 1):
        terms = terms * gaps
    return terms if p == int(p) else terms * np.sqrt(gaps)


def _root(sums, p):
    return np.sqrt(sums) if p == 2 else np.float_power(sums, 1 / p)


def _is_extreme(sums):
    return (sums < 2.0**-400) | (sums > 2.0**400)


def _shrunk(rows):
    largest = np.abs(rows).max(axis=-1, keepdims=True)
    return rows / np.where(largest, largest, 1)


def _lane_sum(terms):
    lanes = np.zeros((32, *terms.shape[:-1]))
    for start in range(0, terms.shape[-1], 32):
        some = np.moveaxis(terms[..., start : start + 32], -1, 0)
        lanes[: len(some)] += some
    for half in (16, 8, 4, 2, 1):
        if half < terms.shape[-1]:
            lanes[:half] += lanes[half : 2 * half]
    return lanes[0]
