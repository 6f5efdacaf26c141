"""Search and vote in one call."""

from typing import Any

from knn_xp.compat import Array
from knn_xp.labels import decode_labels, encode_labels, gather, labels_among
from knn_xp.search.index import borrow
from knn_xp.search.select import Neighbours
from knn_xp.search.small import search_small
from knn_xp.vote import Weights, check_rules, in_pieces, vote_weights, winners


def classify(
    X: Any,
    y: Any,
    queries: Any = None,
    k: int = 5,
    *,
    weights: Weights = "uniform",
    ties: str = "lowest",
    **options: Any,
) -> Any:
    """Label each query by a vote of its ``k`` nearest rows of ``X``.

    >>> X, y = [[1, 1.1], [1, 1], [0, 0], [0, 0.1]], ["A", "A", "B", "B"]
    >>> print(classify(X, y, [0, 0], k=3))
    B

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
    y : sequence of length rows
        Labels of any sortable type.
    queries : array of shape (queries, columns) or (queries, height, width), optional
        One row or image on its own gives one label. Without queries, each row is labelled by the others.
    k : int
    weights : {"uniform", "distance"} or callable
        A callable maps distances of shape (queries, k) to weights of that shape.
    ties : {"lowest", "nearest"}
        Whether a tied vote goes to the lowest class or to the one with the nearest member.
    metric, p, engine, device, memory_limit, n_jobs
        As for `Index`.

    Returns
    -------
    array of shape (queries,)
        Where the queries were; text labels stay on the host.
    """
    check_rules(weights, ties)

    def vote(found: Neighbours) -> tuple[Array]:
        votes = vote_weights(found.distances, weights)
        return (winners(gather(labels.codes, found.indices), votes, len(labels.classes), ties)[0],)

    metric = options.pop("metric", "euclidean")
    if (found := search_small(X, queries, k, metric, options)) is not None:
        labels, places = labels_among(y, len(X), found.indices)
        (codes,) = in_pieces(vote, Neighbours(found.distances, places), weights, None)
    else:
        index = borrow(X, queries, metric=metric, **options)
        _, backend, resources = index.setting
        labels = encode_labels(y, len(index), backend.work)
        (codes,) = index.map_neighbours(
            index.check_queries(queries), k, lambda found: in_pieces(vote, found, weights, resources.threads)
        )
    return decode_labels(labels.classes, codes)
