"""The one vote: from neighbours to labels, class probabilities and regression means.

Weights are summed in a fixed order, so votes are as identical between backends as neighbours are.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from knn_xp.compat import Array, is_all_ones, move, namespace, ones_like, place_of, slices, tally
from knn_xp.metrics import ordered_sum
from knn_xp.resources import run, thread_count
from knn_xp.search.select import Neighbours

Weights: TypeAlias = str | Callable[[Array], Any] | None

# A sum of weighted targets below this may have lost terms to underflow.
_LEAST_SAFE_SUM = 2.0**-960
# The neighbours, or classes, that are counted at a time.
_PIECE = 1 << 16


def check_rules(weights: Weights, ties: str = "lowest") -> None:
    if not (
        weights is None
        or callable(weights)
        or (isinstance(weights, str) and weights in ("uniform", "distance"))
    ):
        raise ValueError(
            f"weights must be 'uniform', 'distance' or a function of distances, but is {weights!r}."
        )
    if ties not in ("lowest", "nearest"):
        raise ValueError(f"ties must be 'lowest' or 'nearest', but is {ties!r}.")


def in_pieces(
    vote: Callable[[Neighbours], tuple[Array, ...]], found: Neighbours, weights: Weights, threads: int | None
) -> tuple[Array, ...]:
    """Return ``vote(found)``. On the host, threads take the queries in pieces that stay in the cache."""
    queries, k = found.indices.shape
    size = _PIECE // (k + 8) + 1
    # A function of the distances gets as many at once as memory allows, and on the caller's thread.
    if queries <= size or callable(weights) or not isinstance(found.indices, np.ndarray):
        return vote(found)
    results: dict[int, tuple[Array, ...]] = {}

    def count(piece: slice) -> None:
        results[piece.start] = vote(Neighbours(found.distances[piece], found.indices[piece]))

    run(count, slices(queries, size), thread_count(threads))
    return tuple(map(np.concatenate, zip(*(results[start] for start in sorted(results)), strict=True)))


def vote_weights(distances: Array, weights: Weights, scales: Array | None = None) -> Array:
    """Return each neighbour's weight, of shape (queries, k).

    With ``"distance"`` that is 1 / distance, and exact matches take all the weight. ``scales`` multiplies the
    weights; a neighbour scaled by 0 does not count as a match.
    """
    place = place_of(distances)
    xp = place.xp
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        if callable(weights):
            # The function may work in place, and the distances may serve further votes.
            given = weights(xp.asarray(distances, copy=True))
            votes = xp.astype(
                move(given if is_array_api_obj(given) else np.asarray(given), place), xp.float64
            )
            if votes.shape != distances.shape:
                raise ValueError(
                    f"The weight function must return the shape it is given, {tuple(distances.shape)}, "
                    f"but returned {tuple(votes.shape)}."
                )
        elif weights == "distance":
            votes = xp.ones_like(distances) / distances
        elif scales is None:
            return ones_like(distances)
        else:
            votes = xp.ones_like(distances)
        if scales is not None:
            votes = xp.where(scales == 0, 0.0, votes)
        matches = votes == xp.inf
        votes = xp.where(xp.any(matches, axis=1, keepdims=True), xp.astype(matches, xp.float64), votes)
        if scales is not None:
            votes = votes * scales
        totals = ordered_sum(votes)
    if not xp.all(xp.all(votes >= 0, axis=1) & (totals > 0) & (totals < xp.inf)):
        raise ValueError(
            "Some query's neighbours have all zero weights, or negative, NaN or too large ones. "
            "Use weights that are finite and not negative, with at least one above zero for each query."
        )
    return votes


def probabilities(codes: Array, votes: Array, classes: int) -> Array:
    """Return each class's share of the votes, of shape (queries, classes)."""
    return tally(codes, votes, classes) / (
        votes.shape[1] if is_all_ones(votes) else ordered_sum(votes)[:, None]
    )


def winners(codes: Array, votes: Array, classes: int, ties: str = "lowest") -> tuple[Array, Array]:
    """Return each query's winning class and its share of the votes, given its neighbours' ``codes``.

    A tie goes to the lowest class, or with ``ties="nearest"`` to the one with the nearest member.
    """
    xp, k = namespace(codes), codes.shape[1]
    slots = codes
    if classes > 4 * k:
        # Renumber the few classes that each query meets, in order, so that work does not grow with the rest.
        order = xp.argsort(codes, axis=1)
        ranked = xp.take_along_axis(codes, order, axis=1)
        steps = xp.astype(ranked != xp.concat([ranked[:, :1], ranked[:, : k - 1]], axis=1), xp.int64)
        slots, classes = (
            xp.take_along_axis(xp.cumulative_sum(steps, axis=1), xp.argsort(order, axis=1), axis=1),
            k,
        )
    shares = probabilities(slots, votes, classes)
    leader = xp.argmax(shares, axis=1, keepdims=True)
    top = xp.take_along_axis(shares, leader, axis=1)
    if slots is codes and ties == "lowest":
        return leader[:, 0], top[:, 0]
    leading = xp.take_along_axis(shares, slots, axis=1) == top if ties == "nearest" else slots == leader
    first = xp.argmax(xp.astype(leading, xp.int8), axis=1, keepdims=True)
    return xp.take_along_axis(codes, first, axis=1)[:, 0], top[:, 0]


def weighted_mean(targets: Array, votes: Array) -> Array:
    """Return the mean of the neighbours' ``targets``, of shape (queries, k) or (queries, k, outputs)."""
    xp = namespace(targets)
    targets = xp.astype(targets, xp.float64, copy=False)
    if targets.ndim == 3:
        targets, votes = xp.permute_dims(targets, (0, 2, 1)), votes[:, None, :]
    with np.errstate(over="ignore", invalid="ignore"):
        if is_all_ones(votes):
            sums, totals = ordered_sum(targets), np.full(votes.shape[:-1], float(votes.shape[-1]))
        else:
            sums, totals = ordered_sum(targets * votes), ordered_sum(votes)
        means = sums / totals
    # Shares of the vote keep every product in range, but would round even the mean of whole numbers.
    unsafe = ~xp.isfinite(means) | ((xp.abs(sums) < _LEAST_SAFE_SUM) & (totals < 1))
    if xp.any(unsafe):
        return xp.where(unsafe, ordered_sum(targets * (votes / totals[..., None])), means)
    return means
