"""Estimators to and from the model file that the command line also uses."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from knn_xp.compat import HOST, to_host
from knn_xp.estimators import models
from knn_xp.estimators.base import Base
from knn_xp.estimators.classifying import Classifying
from knn_xp.estimators.supervised import Supervised
from knn_xp.estimators.targets import ClassTargets
from knn_xp.io.model import read_model, write_model
from knn_xp.saved import SavedModel

_CLASSES: dict[str, type[Base]] = {
    "classifier": models.KNeighborsClassifier,
    "regressor": models.KNeighborsRegressor,
    "radius_classifier": models.RadiusNeighborsClassifier,
    "radius_regressor": models.RadiusNeighborsRegressor,
    "neighbours": models.NearestNeighbors,
    "transformer": models.KNeighborsTransformer,
}
_OTHER_PARAMETERS = ("algorithm", "leaf_size", "mode", "outlier_label")


def save(model: Base, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator to exactly ``path``, as plain arrays and JSON that later releases can read.

    The file is the same wherever the model was fitted: ``device``, ``engine``, ``memory_limit``, ``n_jobs``
    and ``progress`` are left out. A model with a function for its metric or weights needs pickle instead.
    """
    kind = next((kind for kind, cls in _CLASSES.items() if isinstance(model, cls)), None)
    if kind is None:
        raise TypeError(
            f"save(model, path) takes one of knn_xp's estimators, not a {type(model).__name__}. Use joblib "
            "for a pipeline, or the estimator's own scale= in place of a scaler."
        )
    model._check_fitted()
    params, training = model.get_params(deep=False), model._training
    others = {name: params[name] for name in _OTHER_PARAMETERS if name in params}
    votes: dict[str, Any] = {}
    if isinstance(model, Supervised):
        votes["targets"], votes["sample_weight"] = model._targets.joined()
        votes["weights"] = model.weights or "uniform"
    if isinstance(model, Classifying):
        targets = model._targets
        votes |= {"ties": model.ties, "class_weight": _as_pairs(targets.class_weights)}
        used = [np.count_nonzero(np.bincount(output.values)) for output in targets.outputs(HOST)]
        if used != [len(classes) for classes in targets.classes]:
            others["classes"] = targets.classes
    saved = SavedModel(
        kind=kind,
        rows=to_host(training.items()),
        k=params.get("n_neighbors"),
        radius=params.get("radius"),
        metric=training.metric.name,
        p=training.metric.p,
        metric_params=training.metric.params or None,
        scaling=training.scaling(),
        parameters=others,
        feature_names=list(model.feature_names_in_) if hasattr(model, "feature_names_in_") else None,
        **votes,
        **model._file_notes,
    )
    write_model(saved, path)


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """Return the fitted estimator in a file from `save` or ``knn-xp fit``. Nothing in the file is run.

    Parameters
    ----------
    path : str or path
    device, engine, memory_limit, n_jobs, progress
        How to search on this machine.

    Raises
    ------
    ValueError
        If the file is not a model, is damaged, or was written in a newer format.
    """
    if unknown := options.keys() - {"device", "engine", "memory_limit", "n_jobs", "progress"}:
        raise TypeError(
            f"load has no option {unknown.pop()!r}; call set_params on the model that it returns."
        )
    saved = read_model(path)
    model = _CLASSES[saved.kind](**options)
    try:
        _restore(model, saved)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{os.fspath(path)}: the model cannot be loaded: {error}") from None
    return model


def _restore(model: Base, saved: SavedModel) -> None:
    model.set_params(**_parameters(saved, model))
    rows = saved.rows
    if isinstance(model, Classifying):
        # Not as fit reads labels: it takes 2.5 for a mistake, which the command line allows as a class.
        labels, classes = np.asarray(saved.targets), saved.parameters.get("classes")
        class_weight = getattr(model, "class_weight", None)
        model._fit_targets(
            rows, rows, ClassTargets(labels, saved.sample_weight, class_weight, classes), saved.scaling
        )
    elif isinstance(model, Supervised):
        model._fit_targets(
            rows, rows, model._read_targets(saved.targets, saved.sample_weight, len(rows)), saved.scaling
        )
    else:
        model._fit(rows, rows, saved.scaling)
    if saved.feature_names:
        model.feature_names_in_ = np.array(saved.feature_names, dtype=object)
    model._file_notes = {"row_names": saved.row_names, "extras": saved.extras}


def _parameters(saved: SavedModel, model: Base) -> dict[str, Any]:
    class_weights = saved.class_weights()
    params = {name: saved.parameters[name] for name in _OTHER_PARAMETERS if name in saved.parameters}
    params |= {
        "n_neighbors": saved.k,
        "radius": saved.radius,
        "metric": saved.metric,
        "p": saved.p or 2,
        "metric_params": {name: _restored(value) for name, value in (saved.metric_params or {}).items()}
        or None,
        "weights": saved.weights,
        "ties": saved.ties,
        "class_weight": class_weights[0] if len(class_weights) == 1 else class_weights or None,
        "scale": saved.scaling.method,
    }
    return {name: params[name] for name in params.keys() & model.get_params(deep=False).keys()}


def _as_pairs(class_weights: list[Any]) -> list[Any] | None:
    """JSON keys can only be text, so weights are stored as [label, weight] pairs."""
    if all(each is None for each in class_weights):
        return None
    return [list(map(list, each.items())) if isinstance(each, Mapping) else each for each in class_weights]


def _restored(value: Any) -> Any:
    return np.array(value) if isinstance(value, list) else value
