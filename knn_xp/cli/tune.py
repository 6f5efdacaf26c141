"""``knn-xp tune``."""

import json
from dataclasses import asdict

import click

from knn_xp.cli import options, plots
from knn_xp.cli.console import table
from knn_xp.cli.files import check_output, read_labelled
from knn_xp.cli.scoring import Hardware, Rules, training_targets
from knn_xp.io.dataset import Request
from knn_xp.tuning import select_k


@click.command()
@click.argument("train")
@click.option("--max-k", type=click.IntRange(min=1), default=20, help="Try every k from 1 to this.")
@options.rule_options
@options.training_options
@options.hardware_options
@options.json_option
@click.option("--plot", metavar="FILE.png", help="Draw the score against k.")
def tune(
    train: str,
    max_k: int,
    rules: Rules,
    request: Request,
    hardware: Hardware,
    as_json: bool,
    plot: str | None,
) -> None:
    """Score each k on TRAIN by leave-one-out, and name the best.

    \b
    Example:
      knn-xp tune dating.csv --scale minmax --plot k.png
    """
    check_output(plot, [train, request.labels])
    plots.check_plot(plot)
    data = read_labelled(train, request)
    ks = list(range(1, max(1, min(max_k, len(data.X) - 1)) + 1))
    settings = asdict(rules) | asdict(hardware)
    del settings["k"]
    selection = select_k(data.X, training_targets(data, rules.regression, train), ks, **settings)
    scores, best = selection.scores.tolist(), selection.best_k
    measure, style = ("r2", ".4f") if rules.regression else ("accuracy", ".2%")
    if as_json:
        click.echo(json.dumps({"best_k": best, "ks": ks, "scores": scores, "measure": measure}))
    else:
        click.echo(table([("k", measure), *((k, format(scores[k - 1], style)) for k in ks)]))
        click.echo(f"\nBest: k = {best}, with leave-one-out {measure} {scores[best - 1]:{style}}")
    if plot:
        plots.plot_scores(plot, ks, scores, best, measure)
