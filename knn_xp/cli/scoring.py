"""From a data set to a model, and from a model to answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from knn_xp.compat import slices, to_host
from knn_xp.inputs import check_k
from knn_xp.io.columns import Columns
from knn_xp.io.dataset import Dataset, Template
from knn_xp.io.numbers import is_number
from knn_xp.io.read import template_of
from knn_xp.labels import encode_labels
from knn_xp.metrics import get_metric
from knn_xp.saved import SavedModel
from knn_xp.scaling import learn_scaling
from knn_xp.search.select import Neighbours
from knn_xp.vote import probabilities, vote_weights, weighted_mean, winners

# What is handled at once: values of the rows to scale, and cells of the answers, which end up as text.
_MOST_SCALED_VALUES = 2**22
_MOST_CELLS = 2**18


@dataclass(frozen=True)
class Rules:
    """The options that decide predictions."""

    k: int = 5
    metric: str = "euclidean"
    p: float | None = None
    weights: str = "uniform"
    ties: str = "lowest"
    scale: str = "none"
    regression: bool = False


@dataclass(frozen=True)
class Hardware:
    """The options that decide only where and how fast they are made; see `Index`."""

    device: str = "auto"
    n_jobs: int | None = None
    memory_limit: str | None = None


class Answers(NamedTuple):
    """Predictions for some rows. A regression has no `shares` or `probabilities`."""

    labels: np.ndarray
    shares: np.ndarray | None
    probabilities: np.ndarray | None
    neighbours: Neighbours


def targets_of(data: Dataset, regression: bool, place: str) -> np.ndarray:
    """Return the labels, as floats for a regression."""
    y = np.asarray(data.y)
    if regression and y.dtype.kind not in "biuf":
        example = next((label for label in y.tolist() if not is_number(label)), y[0].item())
        raise ValueError(f"{place}: --regression needs numbers, but one label is {example!r}; check --label")
    return y.astype(np.float64) if regression else y


def training_targets(data: Dataset, regression: bool, place: str) -> np.ndarray:
    """Return the labels, unless they are of no use as the classes that were asked for."""
    y = targets_of(data, regression, place)
    if regression:
        return y
    if y.dtype.kind == "f" and np.any(y != np.floor(y)) and 2 * len(np.unique(y)) > len(y):
        raise ValueError(
            f"{place}: the labels are measurements, not classes; pass --regression, or check --label"
        )
    if np.all(y == y[0]):
        raise ValueError(
            f"{place}: every row has the label {y[0].item()!r}, but two classes or more are needed"
        )
    return y


def fit_model(data: Dataset, rules: Rules, place: str) -> SavedModel:
    """Make a model of labelled training data."""
    targets = training_targets(data, rules.regression, place)
    check_k(rules.k, len(data.X))
    get_metric(rules.metric, rules.p)
    return SavedModel(
        kind="regressor" if rules.regression else "classifier",
        rows=data.X,
        targets=targets,
        k=rules.k,
        metric=rules.metric,
        p=rules.p if rules.metric == "minkowski" else None,
        weights=rules.weights,
        ties=rules.ties,
        scaling=learn_scaling(data.X, rules.scale),
        feature_names=data.feature_names,
        row_names=data.names,
        extras={"columns": asdict(data.columns)} if data.columns else {},
    )


def model_template(model: SavedModel) -> Template:
    """Describe a model's training data, for inputs to be matched to."""
    count = math.prod(model.item_shape)
    columns = Columns(model.feature_names, count, range(count)) if model.feature_names else None
    if "columns" in model.extras:
        columns = Columns.from_json(model.extras["columns"], count)
    return template_of(Dataset(model.rows, None, [], columns))


class Scorer:
    """Searches and votes for one model.

    Parameters
    ----------
    model : SavedModel
        A classifier or a regressor with one output.
    hardware : Hardware
    expected_rows : int
        About how many rows will be scored, which decides how much preparation pays.
    client : dask.distributed.Client, optional
        A cluster to search on.
    """

    def __init__(self, model: SavedModel, hardware: Hardware, expected_rows: int, client: Any = None) -> None:
        count, self.targets = len(model.rows), np.ravel(np.asarray(model.targets))
        if model.kind not in ("classifier", "regressor") or len(self.targets) != count:
            raise ValueError(
                "only k-neighbour models with one output work here; use knn_xp.load for this one"
            )
        self.model, self.k = model, check_k(model.k, count)
        self.labels = encode_labels(self.targets, count) if model.kind == "classifier" else None
        self._scales = model.vote_scales()
        options: dict[str, Any] = asdict(hardware) | {"expected_queries": expected_rows}
        if client is None:
            self.index: Any = model.index(copy=False, **options)
        else:
            from knn_xp.distributed import ShardedIndex

            self.index = model.index(ShardedIndex, client=client, **options)

    def score(self, X: np.ndarray, with_probabilities: bool = False) -> Iterator[Answers]:
        """Yield answers for the rows of `X`, a bounded number at a time."""
        classes = len(self.labels.classes) if self.labels and with_probabilities else 0
        size = _MOST_CELLS // (self.k + classes + 3)
        if self.model.scaling.method != "none":
            size = min(size, _MOST_SCALED_VALUES // X[0].size)
        for rows in slices(len(X), size):
            queries = self.model.scaling.apply(X[rows].reshape(-1, X[0].size))
            yield self._vote(self.index.search(queries, self.k), with_probabilities)

    def score_training_rows(self, keep: Callable[[Answers], tuple[np.ndarray, ...]]) -> tuple[Any, ...]:
        """Predict each training row from all the others, and join what `keep` takes from each batch."""

        def answer(found: Neighbours) -> tuple[np.ndarray, ...]:
            return keep(self._vote(Neighbours(*map(to_host, found))))

        return self.index.map_neighbours(self.index.check_queries(None), self.k, answer)

    def _vote(self, found: Neighbours, with_probabilities: bool = False) -> Answers:
        scales = None if self._scales is None else self._scales[found.indices]
        votes = vote_weights(found.distances, self.model.weights, scales)
        if self.labels is None:
            return Answers(weighted_mean(self.targets[found.indices], votes), None, None, found)
        classes, codes = self.labels.classes, self.labels.codes[found.indices]
        chosen, shares = winners(codes, votes, len(classes), self.model.ties)
        table = probabilities(codes, votes, len(classes)) if with_probabilities else None
        return Answers(classes[chosen], shares, table, found)
