"""scikit-learn's cross-validation splits, for ``select_k``."""

from typing import Any

import numpy as np
from sklearn.model_selection import check_cv


def folds(
    cv: Any, X: Any, targets: np.ndarray, groups: Any, stratify: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and test row numbers of each fold that ``GridSearchCV`` would use."""
    numbers = np.arange(len(targets))
    splits = check_cv(cv, targets, classifier=stratify).split(X, targets, groups)
    try:
        # Indexing turns masks and negative positions into row numbers.
        found = [(numbers[train], numbers[test]) for train, test in splits]
    except IndexError as error:
        raise ValueError(f"cv must give row numbers below {len(targets)}: {error}") from None
    if not found or not all(len(train) and len(test) for train, test in found):
        raise ValueError("cv must give at least one fold, and each needs both training and test rows.")
    return found
