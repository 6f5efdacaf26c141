"""A fitted model as plain data: what the command line and the estimators both save and load."""

import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from knn_xp.inputs import as_rows, check_finite
from knn_xp.labels import check_sample_weight, check_targets, encode_labels, row_scales
from knn_xp.metrics import get_metric
from knn_xp.scaling import METHODS, Scaling
from knn_xp.search.index import Index
from knn_xp.vote import check_rules

KINDS = ("classifier", "regressor", "radius_classifier", "radius_regressor", "neighbours", "transformer")


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedModel:
    """Training data and settings, all on the host. Making one checks that they fit together.

    To predict, search ``index()`` for ``scaling.apply(queries)``, and vote with ``weights``, ``ties`` and
    ``vote_scales()``.

    Attributes
    ----------
    kind : str
        One of ``KINDS``. "classifier" and "regressor" vote among the ``k`` nearest rows.
    rows : ndarray of shape (rows, columns) or (images, height, width)
        The training rows as given, before scaling.
    targets : ndarray of shape (rows,) or (rows, outputs), or None
        Labels, or numbers to regress on. None for "neighbours" and "transformer".
    k, radius, metric, p, metric_params, weights, ties
        As for the estimators, except that ``p`` is None unless the metric is "minkowski".
    scaling : Scaling
    sample_weight : ndarray of shape (rows,), or None
    class_weight : list or None
        For each output: None, "balanced", or a list of [label, weight] pairs.
    parameters : dict
        The estimator's other parameters.
    feature_names, row_names : list of str, or None
    extras : dict
        Any JSON that has no effect on the prediction for a given row.
    """

    kind: str
    rows: np.ndarray
    targets: np.ndarray | None = None
    k: int | None = 5
    radius: float | None = None
    metric: str = "euclidean"
    p: float | None = None
    metric_params: dict[str, Any] | None = None
    weights: str = "uniform"
    ties: str = "lowest"
    scaling: Scaling = field(default_factory=Scaling)
    sample_weight: np.ndarray | None = None
    class_weight: list[Any] | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    feature_names: list[str] | None = None
    row_names: list[str] | None = None
    extras: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._check_settings()
        self._check_rows()
        self._check_targets()

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of one row or image."""
        return self.rows.shape[1:]

    def index(self, build: Callable[..., Any] = Index, **options: Any) -> Any:
        """Return an index of the scaled rows. ``options`` are those of ``build``, apart from the metric."""
        if self.metric_params:
            raise ValueError("This model's metric has parameters, so it needs knn_xp.load in Python.")
        try:
            get_metric(self.metric, self.p)
        except ValueError:
            raise ValueError(f"This model's metric, {self.metric!r}, needs knn_xp.load in Python.") from None
        return build(self.scaling.apply(self.rows), metric=self.metric, p=self.p, **options)

    def vote_scales(self, output: int = 0) -> np.ndarray | None:
        """Return what each training row's vote is multiplied by, or None if all count alike."""
        if self.sample_weight is not None and not self.sample_weight.all():
            raise ValueError("This model passes over rows of weight 0, so it needs knn_xp.load in Python.")
        return self._scales(output)

    def class_weights(self) -> list[Any]:
        """Return ``class_weight`` with its pairs as dictionaries."""
        return [dict(each) if isinstance(each, list) else each for each in self.class_weight or ()]

    def _scales(self, output: int) -> np.ndarray | None:
        if self.class_weight is None or self.targets is None:
            return self.sample_weight
        count = len(self.rows)
        labels = encode_labels(self.targets.reshape(count, -1)[:, output], count)
        return row_scales(labels, self.sample_weight, self.class_weights()[output])

    def _check_settings(self) -> None:
        _require(isinstance(self.kind, str) and self.kind in KINDS, f"kind must be one of {', '.join(KINDS)}")
        _require(isinstance(self.metric, str), "metric must be a name; save a function with pickle or joblib")
        _require(
            isinstance(self.weights, str), "weights must be a name; save a function with pickle or joblib"
        )
        check_rules(self.weights, self.ties)
        optional = self.kind == "neighbours"
        by_radius = self.kind.startswith("radius")
        if self.k is not None or not (optional or by_radius):
            _require(_is(self.k, numbers.Integral, 1), "k must be a whole number, 1 or more")
        if self.radius is not None or by_radius:
            _require(_is(self.radius, numbers.Real, 0), "radius must be a number, 0 or more")
        _require(self.p is None or _is(self.p, numbers.Real, math.ulp(0)), "p must be a number above 0")
        tables = (self.parameters, self.extras, {} if self.metric_params is None else self.metric_params)
        _require(
            all(isinstance(table, dict) for table in tables),
            "parameters, metric_params and extras must be dictionaries",
        )

    def _check_rows(self) -> None:
        _require(isinstance(self.rows, np.ndarray) and self.rows.size > 0, "rows must be an array of rows")
        rows, _ = as_rows(self.rows, "rows")
        if self.metric != "nan_euclidean":
            check_finite(rows, "rows")
        for name, count in (("row_names", rows.shape[0]), ("feature_names", rows.shape[1])):
            names = getattr(self, name)
            _require(
                names is None
                or (
                    isinstance(names, list) and len(names) == count and all(isinstance(n, str) for n in names)
                ),
                f"{name} must be a list of {count} names",
            )
        method, offset, spread = self.scaling.method, self.scaling.offset, self.scaling.spread
        _require(method in METHODS, f"scale must be one of {', '.join(METHODS)}")
        if method == "none":
            suitable = offset is None and spread is None
        else:
            suitable = all(_is_finite(values, self.item_shape) for values in (offset, spread))
            suitable = suitable and bool(np.all(np.asarray(spread) > 0))
        _require(suitable, f"offset and spread must suit scale={method!r} on rows of shape {self.item_shape}")

    def _check_targets(self) -> None:
        targets, count = self.targets, len(self.rows)
        if self.sample_weight is not None:
            _require(_holds(self.sample_weight, "f"), "sample_weight must be an array of floats")
            check_sample_weight(self.sample_weight, count)
        if self.kind in ("neighbours", "transformer"):
            _require(targets is None, f"a model of kind {self.kind!r} has no targets")
            return
        if targets is None or not _holds(targets, "biufUO") or targets.ndim not in (1, 2) or not targets.size:
            raise ValueError(
                "In a model, targets must be an array of numbers or text, with 1 or 2 dimensions."
            )
        if self.kind.endswith("regressor"):
            _require(self.class_weight is None, "only a classifier has class_weight")
            check_targets(targets, count)
            return
        _require(len(targets) == count, f"there must be a label for each of the {count} rows")
        if targets.dtype == object:
            plain = all(isinstance(label, str | numbers.Real | np.bool_) for label in targets.flat)
            _require(plain, "labels must be numbers or text; save others with pickle or joblib")
        elif targets.dtype.kind == "U":
            characters = np.frombuffer(targets.tobytes(), targets.dtype.byteorder + "u4")
            _require(characters.max() <= sys.maxunicode, "labels must be valid text")
        columns = targets.reshape(count, -1)
        _require(
            self.class_weight is None
            or (isinstance(self.class_weight, list) and len(self.class_weight) == columns.shape[1]),
            "class_weight must have an entry for each output",
        )
        for output in range(columns.shape[1]):
            encode_labels(columns[:, output], count)
            self._scales(output)


def _require(condition: Any, rule: str) -> None:
    if not condition:
        raise ValueError(f"In a model, {rule}.")


def _is(value: Any, kind: type, least: float) -> bool:
    if isinstance(value, bool) or not isinstance(value, kind):
        return False
    number: Any = value
    return bool(least <= number <= sys.float_info.max or number == math.inf)


def _holds(values: Any, kinds: str) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in kinds


def _is_finite(values: Any, shape: tuple[int, ...]) -> bool:
    return _holds(values, "f") and values.shape == shape and bool(np.isfinite(values).all())
