"""What is voted on: labels, regression targets and the weights of rows, checked and numbered."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_array_api_obj

from knn_xp.compat import HOST, Array, Place, move, namespace, place_of, take_rows, to_host
from knn_xp.inputs import as_array, check_finite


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
    if labels.dtype.kind in "biuUS":
        return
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
    return _numbered(_checked(y, rows), place)


def labels_among(y: Any, rows: int, indices: np.ndarray) -> tuple[Labels, np.ndarray]:
    """Do `encode_labels` for at least the rows in ``indices``, and return where those are among the codes."""
    labels = _checked(y, rows)
    # Objects are all compared, so that labels which cannot be sorted never pass.
    if rows < 4 * indices.size + 4096 or labels.dtype == object:
        return _numbered(labels, HOST), indices
    return _numbered(labels[indices.ravel()], HOST), np.arange(indices.size).reshape(indices.shape)


def _checked(y: Any, rows: int) -> np.ndarray:
    labels = host_labels(y)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"y must have one label for each of the {rows} rows, but has shape {labels.shape}.")
    labels = labels.reshape(rows)
    check_present(labels)
    return labels


def _numbered(labels: np.ndarray, place: Place) -> Labels:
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
