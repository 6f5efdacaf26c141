"""Choosing k: the nearest k rows are a prefix of the nearest k + 1, so one search scores every candidate."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from knn_xp.compat import Array, move, place_of, take_rows, to_host
from knn_xp.inputs import as_rows, check_finite, check_k
from knn_xp.labels import check_targets, encode_labels, gather
from knn_xp.scaling import learn_scaling
from knn_xp.search.index import borrow
from knn_xp.search.select import Neighbours
from knn_xp.vote import Weights, check_rules, vote_weights, weighted_mean, winners


class Selection(NamedTuple):
    """The score of each candidate k.

    Attributes
    ----------
    best_k : int
        The smallest k with the highest score.
    ks : ndarray of shape (candidates,)
    scores : ndarray of shape (candidates,)
        Accuracy, or R squared for regression.
    """

    best_k: int
    ks: np.ndarray
    scores: np.ndarray


def select_k(
    X: Any,
    y: Any,
    ks: Iterable[int] = range(1, 21),
    *,
    cv: Any = None,
    groups: Any = None,
    regression: bool = False,
    weights: Weights = "uniform",
    ties: str = "lowest",
    scale: str = "none",
    **options: Any,
) -> Selection:
    """Score every candidate k, with the scores that refitting at each k would give.

    >>> X, y = [[0], [1], [2], [10], [11], [12]], list("aaabbb")
    >>> select_k(X, y, ks=[1, 3, 5])
    Selection(best_k=1, ks=array([1, 3, 5]), scores=array([1., 1., 0.]))

    Parameters
    ----------
    X : array of shape (rows, columns) or (images, height, width)
    y : sequence of length rows
        Labels, or for regression numbers of shape (rows,) or (rows, outputs).
    ks : iterable of int
    cv : int, scikit-learn splitter or iterable of (train, test) row numbers, optional
        As for ``GridSearchCV``; scores are then means over the folds. By default each row is predicted
        from all the others, and those predictions are scored together.
    groups : sequence of length rows, optional
        Passed to the splitter.
    regression : bool
    weights, ties
        As for `classify`.
    scale : {"none", "minmax", "standard"}
        Learnt from each fold's training rows, or without ``cv`` from all rows.
    metric, p, engine, device, memory_limit, n_jobs
        As for `Index`.

    Returns
    -------
    Selection
    """
    check_rules(weights, ties)
    rows, _ = as_rows(X, "X")
    count = rows.shape[0]
    if not isinstance(ks, Iterable):
        raise TypeError(f"ks must list the candidates, as in range(1, 21), but is {ks!r}.")
    candidates = [check_k(k, count, leaving_one_out=True) for k in ks]
    if not candidates:
        raise ValueError("ks is empty, but at least one candidate k is needed.")
    targets, classes = (check_targets(y, count), 0) if regression else _class_codes(y, count)

    def score(train: np.ndarray | None, test: np.ndarray | None) -> np.ndarray:
        known, queries = _some(rows, train), None if test is None else _some(rows, test)
        scaling = learn_scaling(known, scale)
        known, queries = scaling.apply(known), None if queries is None else scaling.apply(queries)
        index = borrow(known, queries, **options)
        work = index.setting.backend.work
        known_targets = move(_some(targets, train), work)

        def predict(found: Neighbours) -> tuple[Array]:
            near, answers = gather(known_targets, found.indices), []
            for k in candidates:
                votes = vote_weights(found.distances[:, :k], weights)
                first = near[:, :k, ...]
                answers.append(
                    weighted_mean(first, votes) if regression else winners(first, votes, classes, ties)[0]
                )
            return (work.xp.stack(answers, axis=1),)

        # Delivered to the work's own place, where float64 exists.
        checked = index.check_queries(queries)._replace(place=work)
        predicted = to_host(index.map_neighbours(checked, max(candidates), predict)[0])
        truth = _some(targets, test)[:, None, ...]
        return _r_squared(truth, predicted) if regression else np.mean(predicted == truth, axis=0)

    if cv is None:
        if groups is not None:
            raise ValueError("groups has no effect without cv; pass a splitter such as GroupKFold.")
        scores = score(None, None)
    else:
        from knn_xp.estimators.folds import folds

        check_finite(rows, "X")
        scores = np.mean([score(*fold) for fold in folds(cv, X, targets, groups, not regression)], axis=0)
    listed = np.array(candidates)
    return Selection(int(listed[scores == scores.max()].min()), listed, scores)


def _class_codes(y: Any, rows: int) -> tuple[np.ndarray, int]:
    classes, codes = encode_labels(y, rows)
    if classes.dtype.kind == "f" and np.any(classes != np.floor(classes)) and 2 * len(classes) > rows:
        raise ValueError(
            f"y has {len(classes)} different values in {rows} rows, some with fractions, so it does not look "
            "like classes. Ask for regression, or pass the labels as text."
        )
    return codes, len(classes)


def _some(values: Array, rows: np.ndarray | None) -> Array:
    return values if rows is None else take_rows(values, move(rows, place_of(values)))


def _r_squared(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return R squared for each k, averaged over outputs. A constant output scores 1 if met, and else 0."""
    if len(truth) < 2:
        raise ValueError("R squared needs at least 2 test rows in a fold. For leave-one-out, leave cv out.")
    # A power of two changes no rounding, and keeps the squares in range.
    exponents = np.frexp(np.abs(truth).max(axis=0))[1]
    truth, predicted = np.ldexp(truth, -exponents), np.ldexp(predicted, -exponents)
    missed = np.square(predicted - truth).sum(axis=0)
    total = np.square(truth - truth.mean(axis=0)).sum(axis=0)
    scores = np.where(total > 0, 1 - missed / np.where(total > 0, total, 1), missed == 0)
    return np.mean(scores.reshape(len(scores), -1), axis=1)
