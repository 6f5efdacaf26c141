"""scikit-learn's three metric parameters, read as one choice."""

import copy
import warnings
from typing import Any, NamedTuple

import numpy as np

from knn_xp.inputs import check_finite
from knn_xp.metrics import get_metric

_TREE_NAMES = {"p": "minkowski", "infinity": "chebyshev"}


class MetricChoice(NamedTuple):
    """A metric's name or function, its order if it is "minkowski", and its other parameters."""

    name: Any
    p: float | None
    params: dict[str, Any]

    @property
    def is_native(self) -> bool:
        """Whether `Index` has this metric."""
        try:
            get_metric(self.name, self.p)
        except ValueError:
            return False
        return not self.params

    def check_values(self, rows: np.ndarray) -> None:
        """Refuse infinity, and NaN unless the metric takes it for a missing value."""
        check_finite(np.where(np.isnan(rows), 0, rows) if self.name == "nan_euclidean" else rows, "X")

    def effective(self) -> tuple[Any, dict[str, Any]]:
        """Return the metric and its parameters as scikit-learn reports them."""
        if self.p is None:
            return self.name, dict(self.params)
        plain = get_metric(self.name, self.p).name
        if self.params or plain == "minkowski":
            return "minkowski", {"p": self.p, "w": None, **self.params}
        return plain, {}


def choose_metric(metric: Any, p: float | None, metric_params: dict[str, Any] | None) -> MetricChoice:
    # Weights and covariances are copied, like the rows, so that later changes cannot reach the model.
    params = {
        name: copy.deepcopy(value) if name in ("w", "V", "VI") else value
        for name, value in (metric_params or {}).items()
        if name != "w" or value is not None
    }
    if "p" in params and p is not None:
        warnings.warn(
            "Parameter p is found in metric_params, so the estimator's own p is ignored.",
            SyntaxWarning,
            stacklevel=2,
        )
    if metric == "pyfunc":
        if not callable(params.get("func")):
            raise ValueError(
                "metric='pyfunc' needs metric_params={'func': ...}; or pass the function as metric."
            )
        metric = params.pop("func")
    name = _TREE_NAMES.get(metric, metric) if isinstance(metric, str) else metric
    if name != "minkowski":
        return MetricChoice(name, None, params)
    order = params.pop("p", p)
    get_metric(name, order)
    return MetricChoice(name, 2 if order is None else order, params)
