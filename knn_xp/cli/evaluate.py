"""``knn-xp evaluate``."""

import json
from dataclasses import asdict, replace

import click
import numpy as np

from knn_xp.cli import options, plots
from knn_xp.cli.console import say, table
from knn_xp.cli.files import check_output, read_labelled
from knn_xp.cli.results import Comparison, Residuals
from knn_xp.cli.scoring import Hardware, Rules
from knn_xp.cli.trial import Trial, split
from knn_xp.io.dataset import Request, list_some
from knn_xp.io.read import template_of
from knn_xp.io.style import is_image_shape


@click.command()
@click.argument("train")
@click.argument("test", required=False)
@options.k_option
@options.rule_options
@click.option("--test-size", type=float, help="Without TEST, hold out this share, or number, of the rows.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="The seed of that split.")
@options.training_options
@click.option("--test-labels", metavar="FILE", help="As --labels, for TEST.")
@options.hardware_options
@options.json_option
@click.option("--verbose", "-v", is_flag=True, help="List each prediction beside its true label.")
@click.option("--plot", metavar="FILE.png", help="Draw the confusion matrix and misclassified images.")
def evaluate(
    train: str,
    test: str | None,
    rules: Rules,
    test_size: float | None,
    seed: int,
    request: Request,
    test_labels: str | None,
    hardware: Hardware,
    as_json: bool,
    verbose: bool,
    plot: str | None,
) -> None:
    """Measure how well the rows of TRAIN predict those of TEST.

    Without TEST, each row is predicted from all the others (leave-one-out), unless --test-size is given.

    \b
    Examples:
      knn-xp evaluate trainingDigits testDigits -k 3
      knn-xp evaluate dating.csv -k 3 --scale minmax --plot errors.png
    """
    if test and test_size is not None:
        raise click.UsageError("give either TEST or --test-size, not both")
    if test_labels and not test:
        raise click.UsageError("--test-labels needs TEST")
    check_output(plot, [train, test, request.labels, test_labels])
    plots.check_plot(plot)
    training, held_out, method = read_labelled(train, request), None, "leave-one-out"
    if test:
        request = replace(request, labels=test_labels, like=template_of(training))
        held_out, method = read_labelled(test, request, "--test-labels"), "test set"
    elif test_size is not None:
        (training, held_out), method = split(training, test_size, seed), f"split with seed {seed}"
    trial = Trial(training, held_out, rules, hardware, (train, test or train))
    if isinstance(trial.result, Comparison):
        known = Comparison.of(trial.truth, np.unique(np.asarray(training.y)))
        unknown = known.classes[np.setdiff1d(known.truth, known.predicted)].astype(str).tolist()
        say([f"No training row has the test labels {list_some(unknown)}"] if unknown else [])
    rows = zip(trial.test.names, trial.truth.tolist(), trial.predicted.tolist(), strict=True)
    if as_json:
        report = trial.result.figures() | {
            "method": method,
            "seconds": trial.seconds,
            "backend": trial.backend,
        }
        report |= asdict(rules) | {"p": "inf" if rules.p == np.inf else rules.p}
        if verbose:
            report["predictions"] = [
                dict(zip(("name", "true", "predicted"), row, strict=True)) for row in rows
            ]
        click.echo(json.dumps(report))
    else:
        if verbose:
            click.echo(_listing(list(rows), trial) + "\n")
        click.echo(f"{len(training.X)} training rows, k = {rules.k}, {rules.metric}, {method}\n")
        click.echo(trial.report())
    if plot and isinstance(trial.result, Comparison):
        mistakes = trial.mistakes(8) if is_image_shape(training.X.shape[1:]) else []
        plots.plot_classes(plot, trial.result, mistakes)
    elif plot and isinstance(trial.result, Residuals):
        plots.plot_residuals(plot, trial.result)


def _listing(rows: list[tuple[object, ...]], trial: Trial) -> str:
    wrong = set(trial.result.mistakes.tolist()) if isinstance(trial.result, Comparison) else set()
    marked = [(*row, "wrong" * (number in wrong)) for number, row in enumerate(rows)]
    return table([("name", "true", "predicted", ""), *marked])
