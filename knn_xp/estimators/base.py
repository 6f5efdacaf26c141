"""What all the estimators share: their options, fitting, and checking queries."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, MultiOutputMixin
from sklearn.exceptions import NotFittedError
from sklearn.neighbors._base import NeighborsBase
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from knn_xp.compat import Array, Place, to_host
from knn_xp.estimators.checks import check_items
from knn_xp.estimators.metric import choose_metric
from knn_xp.estimators.training import Searcher, TrainingRows
from knn_xp.scaling import Scaling
from knn_xp.search.index import Queries
from knn_xp.search.radius import Within

_PROGRESS_STEPS = 50
_LEAST_PROGRESS_STEP = 1024


def can_grow(estimator: "Base") -> bool:
    return estimator.metric != "precomputed"


@dataclass(eq=False, repr=False, kw_only=True)
class Base(MultiOutputMixin, BaseEstimator):
    """The options of every estimator, which `KNeighborsClassifier` describes.

    The classes are dataclasses so that scikit-learn finds a full signature with no list written six times.
    """

    algorithm: str = "auto"
    leaf_size: int = 30
    metric: Any = "minkowski"
    p: float | None = 2
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = None
    scale: str = "none"
    engine: str = "auto"
    device: str | None = None
    memory_limit: int | str | None = None
    progress: bool = False

    _parameter_constraints: ClassVar[dict[str, Any]] = NeighborsBase._parameter_constraints

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        # Every fit asks for these, and reading the signature again would take a quarter of a small one.
        return list(super()._get_param_names())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.input_tags.allow_nan = self.metric == "nan_euclidean"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_training")

    @property
    def _fit_X(self) -> np.ndarray:
        # scikit-learn's graph functions read this. The rows may be held as bytes, which would wrap around.
        return to_host(self._training.items()).reshape(self.n_samples_fit_, -1).astype(np.float64)

    def _fit(self, X: Any, items: Array, scaling: Scaling | None = None) -> None:
        """Index ``items``, the checked form of ``X``. If that fails, an earlier fit stays as it was."""
        self._validate_params()
        metric = choose_metric(self.metric, self.p, self.metric_params)
        if metric.name == "precomputed" and self.scale != "none":
            raise ValueError(f"scale={self.scale!r} cannot apply to precomputed distances; use 'none'.")
        training = TrainingRows(items, metric, scaling or self.scale)
        training.searcher(self._search_options())
        self._check_column_names(X, reset=True)
        self._training = training
        # What a model file knew about the rows, to be saved again for as long as they stay the same.
        self._file_notes: dict[str, Any] = {}
        self.n_features_in_, self.n_samples_fit_ = math.prod(training.item_shape), training.count
        self.effective_metric_, self.effective_metric_params_ = metric.effective()

    def _add(self, rows: np.ndarray) -> None:
        self._training.add(rows)
        self.n_samples_fit_ = self._training.count
        self._file_notes.pop("row_names", None)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call fit first.")

    def _check_column_names(self, X: Any, *, reset: bool) -> None:
        if hasattr(X, "columns") or hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)

    def _check_like_training(self, X: Any) -> Array:
        self._check_column_names(X, reset=False)
        items = check_items(X, self.metric)
        if (width := math.prod(items.shape[1:])) != self.n_features_in_:
            raise ValueError(
                f"X has {width} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input."
            )
        return items

    def _search_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("engine", "device", "memory_limit", "n_jobs")}

    def _prepare(self, X: Any, place: Place | None = None) -> tuple[Searcher, Queries]:
        """Return the index and checked queries. Answers go to ``place``, or else to where ``X`` is."""
        self._check_fitted()
        items = None if X is None else self._check_like_training(X)
        searcher = self._training.searcher(self._search_options())
        queries = self._training.check_queries(searcher, items)
        return searcher, queries if place is None else queries._replace(place=place)

    @contextlib.contextmanager
    def _progress(self, queries: int) -> Iterator[tuple[int, Callable[[int], object]]]:
        """Yield the most queries to search at once, and a function to call with the number just done."""
        if not self.progress:
            yield queries, lambda done: None
            return
        from tqdm import tqdm

        with tqdm(total=queries, unit=" queries") as bar:
            yield max(_LEAST_PROGRESS_STEP, queries // _PROGRESS_STEPS), bar.update

    def _graph(self, found: Within, mode: str) -> Any:
        values = found.distances if mode == "distance" else np.ones(len(found.indices))
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        # Most of scikit-learn takes only 32-bit indices, which a sparse array would not choose by itself.
        index = np.int32 if max(len(values), self.n_samples_fit_) < 2**31 else np.int64
        return kind(
            (values, found.indices.astype(index), found.offsets.astype(index)),
            shape=(len(found.offsets) - 1, self.n_samples_fit_),
        )


def check_mode(mode: Any) -> None:
    if mode not in ("connectivity", "distance"):
        raise ValueError(f"mode must be 'connectivity' or 'distance', but is {mode!r}.")


class Unsupervised(Base):
    def fit(self, X: Any, y: Any = None) -> Self:
        """Remember ``X``, of shape (rows, columns) or (images, height, width)."""
        self._fit(X, check_items(X, self.metric))
        return self

    @available_if(can_grow)
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows. The result is that of fitting all the rows at once."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        self._add(self._training.checked_copy(self._check_like_training(X)))
        return self
