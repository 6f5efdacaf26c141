"""Scoring labelled rows against a model: the job that ``evaluate`` and ``demo`` share."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from knn_xp.caching import cached_property
from knn_xp.cli.console import progress
from knn_xp.cli.results import Comparison, Residuals
from knn_xp.cli.scoring import Answers, Hardware, Rules, Scorer, fit_model, targets_of
from knn_xp.io.dataset import Dataset
from knn_xp.split import train_test_split

_NEIGHBOURS_SHOWN = 5


@dataclass(frozen=True)
class Mistake:
    """A misclassified image and then its nearest neighbours, with their true labels."""

    images: np.ndarray
    labels: list[Any]
    predicted: Any


class Trial:
    """Predictions for `test`, or without it for each training row from all the others."""

    def __init__(
        self,
        training: Dataset,
        test: Dataset | None,
        rules: Rules,
        hardware: Hardware,
        places: tuple[str, str],
    ) -> None:
        start = time.perf_counter()
        self.training, self.test, self.regression = training, test or training, rules.regression
        model = fit_model(training, rules, places[0])
        self.truth = targets_of(self.test, rules.regression, places[1])
        scorer = Scorer(model, hardware, len(self.truth))
        self._targets = scorer.targets
        with progress(len(self.truth)) as advance:

            def keep(answers: Answers) -> tuple[np.ndarray, ...]:
                advance(len(answers.labels))
                return answers.labels, answers.neighbours.indices[:, :_NEIGHBOURS_SHOWN].copy()

            if test:
                batches = map(keep, scorer.score(test.X))
                self.predicted, self._nearest = map(np.concatenate, zip(*batches, strict=True))
            else:
                self.predicted, self._nearest = scorer.score_training_rows(keep)
        self.seconds = time.perf_counter() - start
        self.backend: str = scorer.index.plan

    @cached_property
    def result(self) -> Comparison | Residuals:
        """The predictions set against the truth."""
        return (Residuals if self.regression else Comparison.of)(self.truth, self.predicted)

    def report(self) -> str:
        """The result, the time and the backend, for people."""
        return f"{self.result.report()}\nFitted and scored in {self.seconds:.3f} s on {self.backend}"

    def mistakes(self, most: int) -> list[Mistake]:
        """Some misclassified images, spread over the test set."""
        wrong = self.result.mistakes if isinstance(self.result, Comparison) else np.empty(0, int)
        shape = self.training.X.shape[1:]
        return [
            Mistake(
                np.stack([self.test.X[row].reshape(shape), *self.training.X[self._nearest[row]]]),
                [self.truth[row].item(), *self._targets[self._nearest[row]].tolist()],
                self.predicted[row].item(),
            )
            for row in wrong[np.linspace(0, len(wrong) - 1, min(most, len(wrong))).astype(int)]
        ]


def split(data: Dataset, test_size: float, seed: int) -> tuple[Dataset, Dataset]:
    """Hold out a share of the rows or, from 1 up, a number of them."""
    rows = np.arange(len(data.X))
    size = int(test_size) if test_size >= 1 and test_size.is_integer() else test_size
    training, test, _, _ = train_test_split(rows, rows, test_size=size, random_state=seed)
    return data.take(training), data.take(test)
