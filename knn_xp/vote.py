"""The one vote: from neighbours to labels, class probabilities and regression means.

Weights are summed in a fixed order, so votes are as identical between backends as neighbours are.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import is_array_api_obj

from knn_xp.compat import HOST, Array, Place, move, namespace, place_of, take_rows, tally, to_host
from knn_xp.inputs import as_array, check_finite
from knn_xp.metrics import ordered_sum

Weights: TypeAlias = str | Callable[[Array], Any] | None

# A sum of weighted targets below this may have lost terms to underflow.
_LEAST_SAFE_SUM = 2.0**-960


class Labels(NamedTuple):
    """Labels as numbers: row i has the label ``classes[codes[i]]``.

    Attributes
    ----------
    classes : ndarray of shape (classes,)
        The distinct labels, sorted, on the host.
    codes : array of shape (rows,), int64
    """

    classes: np.ndarray
    codes: Array


def host_labels(y: Any) -> np.ndarray:
    """Return labels as a NumPy array, without turning numbers into text or rounding large whole numbers."""
    if isinstance(y, np.ma.MaskedArray) and np.any(y.mask):
        raise ValueError(f"y is masked in row {np.argwhere(y.mask)[0, 0]}. Drop unlabelled rows.")
    if is_array_api_obj(y):
        return np.asarray(to_host(y))
    if hasattr(y, "__array__"):
        return np.asarray(y)
    if isinstance(y, str | set | frozenset | Mapping) or not isinstance(y, Iterable):
        raise TypeError(f"y must list one label for each row, in order, but is {y!r:.60}.")
    given = np.fromiter(y, dtype=object)
    if not _are_scalars(given):
        items = list(map(_unboxed, given))
        given = np.array(items, object) if list in map(type, items) else np.fromiter(items, object)
        if not _are_scalars(given):
            return given
    return _typed(given)


def join_labels(parts: Sequence[np.ndarray], axis: int = 0) -> np.ndarray:
    """Concatenate labels. NumPy alone would round large whole numbers to join them with another type."""
    joined = np.concatenate(parts, axis)
    if joined.dtype.kind == "f" and any(part.dtype.kind in "iu" for part in parts):
        return _typed(np.concatenate(parts, axis, dtype=object))
    return joined


def _unboxed(item: Any) -> Any:
    """Turn an array into Python values. Equal tensors hash differently, so each would be a class of its own."""
    return to_host(item).tolist() if is_array_api_obj(item) and not isinstance(item, np.generic) else item


def _are_scalars(labels: np.ndarray) -> bool:
    kinds = set(map(type, labels.flat))
    return all(issubclass(kind, int | float | complex | str | bytes | np.generic) for kind in kinds)


def _typed(given: np.ndarray) -> np.ndarray:
    """Give an object array of scalars a dtype of NumPy's, if one holds every value unchanged."""
    labels = np.asarray(given.tolist())
    # Among text, a NaN would have become the label "nan".
    kept_nan = (given != given) & (labels.dtype.kind == "f")
    return given if labels.dtype.kind in "USf" and not np.all((labels == given) | kept_nan) else labels


def check_present(labels: np.ndarray) -> None:
    """Refuse labels, of shape (rows,) or (rows, outputs), that stand for a missing one."""
    try:
        missing = labels != labels
    except TypeError as error:
        raise TypeError(f"The labels in y must all be present: {error}. Drop unlabelled rows.") from None
    if labels.dtype == object:
        missing |= np.equal(labels, np.array(None))
    if missing.any():
        row = np.argwhere(missing)[0, 0]
        raise ValueError(f"y has no label (NaN or None) in row {row}. Drop unlabelled rows.")


def encode_labels(y: Any, rows: int, place: Place = HOST) -> Labels:
    """Check that ``y`` has one sortable label for each of ``rows`` training rows, and number them."""
    labels = host_labels(y)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"y must have one label for each of the {rows} rows, but has shape {labels.shape}.")
    labels = labels.reshape(rows)
    check_present(labels)
    try:
        classes, codes = _distinct(labels)
    except TypeError as error:
        raise TypeError(f"The labels in y must all be of one sortable type: {error}") from None
    return Labels(classes, move(codes.astype(np.int64, copy=False), place))


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if labels.dtype.kind in "iu" and labels.size and labels.min() >= 0 and labels.max() < labels.size:
        # Counting small whole numbers is several times faster than sorting them.
        numbers = labels.astype(np.intp, copy=False)
        present = np.bincount(numbers) > 0
        return np.flatnonzero(present).astype(labels.dtype), (np.cumsum(present) - 1)[numbers]
    if labels.dtype.kind in "US" and len(likely := np.unique(labels[:: 1 + labels.size // 2048])) < 256:
        # Sorting text is slow, and a sample usually shows every class.
        codes = np.searchsorted(likely[:-1], labels)
        if np.array_equal(likely[codes], labels):
            return likely, codes
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    # Comparing Python objects is slow, so only the distinct ones are sorted.
    code_of = {label: code for code, label in enumerate(sorted(set(labels)))}
    return np.fromiter(code_of, dtype=object), np.fromiter(map(code_of.__getitem__, labels), np.int64)


def check_targets(y: Any, rows: int) -> np.ndarray:
    """Return a float64 host copy of the numbers to regress on, of shape (rows,) or (rows, outputs)."""
    given = to_host(as_array(y, "y"))
    if given.ndim not in (1, 2) or len(given) != rows or not given.size:
        raise ValueError(f"y must have shape ({rows},) or ({rows}, outputs), but has shape {given.shape}.")
    check_finite(given.reshape(rows, -1), "y")
    return np.array(given, dtype=np.float64, order="C")


def check_sample_weight(sample_weight: Any, rows: int, *, allow_all_zero: bool = False) -> np.ndarray:
    """Return a float64 host copy of one weight a row, of shape (rows,). One number stands for all rows."""
    given = to_host(as_array(sample_weight, "sample_weight"))
    if given.shape not in ((), (rows,)):
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {given.shape}.")
    scales = np.full(rows, given, dtype=np.float64)
    if (wrong := ~((scales >= 0) & (scales < np.inf))).any():
        row = wrong.argmax()
        raise ValueError(f"sample_weight must be finite and not negative, but is {scales[row]} in row {row}.")
    if not (allow_all_zero or scales.any()):
        raise ValueError("sample_weight is zero in every row, but at least one weight must be above zero.")
    return scales


def row_scales(labels: Labels, sample_weight: np.ndarray | None, class_weight: Any) -> np.ndarray | None:
    """Return what each row's vote is multiplied by, of shape (rows,), or None if all count alike.

    ``class_weight`` maps labels to weights, 1 by default. "balanced" gives every class the same total.
    """
    if class_weight is None:
        return sample_weight
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(labels.codes, sample_weight)
        by_class = totals[totals > 0].mean() / np.where(totals > 0, totals, 1)
    elif isinstance(class_weight, Mapping):
        classes = labels.classes.tolist()
        # A fold may lack a class, so an unknown label counts as a slip only if some class goes unnamed.
        if (unknown := class_weight.keys() - set(classes)) and set(classes) - class_weight.keys():
            raise ValueError(
                f"class_weight names {unknown.pop()!r}, which is not a label in y: {labels.classes}."
            )
        by_class = as_array([class_weight.get(label, 1) for label in classes], "class_weight")
        if by_class.ndim != 1 or not np.all((by_class >= 0) & (by_class < np.inf)):
            raise ValueError(f"class_weight must be finite and not negative, but is {class_weight!r}.")
    else:
        raise ValueError(
            f"class_weight must be 'balanced' or map labels to weights, but is {class_weight!r}."
        )
    return by_class[labels.codes] * (1.0 if sample_weight is None else sample_weight)


def decode_labels(classes: np.ndarray, codes: Array) -> Any:
    """Return the labels for ``codes``, where the codes are. Any that a device can't hold stay on the host."""
    place = place_of(codes)
    if place is not HOST and classes.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            moved = move(classes, place)
            # Compared as floats, whole numbers that the move has rounded would still seem equal.
            intact = np.array_equal(to_host(moved).astype(classes.dtype), classes)
        if intact:
            with place.current():
                return gather(moved, codes)
    return classes[to_host(codes)]


def gather(values: Array, indices: Array) -> Array:
    """Return ``values[indices]``: the label codes, targets or weights of each neighbour."""
    xp = namespace(values)
    return xp.reshape(take_rows(values, xp.reshape(indices, (-1,))), (*indices.shape, *values.shape[1:]))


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
            return xp.ones_like(distances)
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
    return tally(codes, votes, classes) / ordered_sum(votes)[:, None]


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
        sums, totals = ordered_sum(targets * votes), ordered_sum(votes)
        means = sums / totals
    # Shares of the vote keep every product in range, but would round even the mean of whole numbers.
    unsafe = ~xp.isfinite(means) | ((xp.abs(sums) < _LEAST_SAFE_SUM) & (totals < 1))
    if xp.any(unsafe):
        return xp.where(unsafe, ordered_sum(targets * (votes / totals[..., None])), means)
    return means
