"""``knn-xp fit``."""

import click

from knn_xp.cli import options
from knn_xp.cli.console import printable
from knn_xp.cli.files import check_output, read_labelled
from knn_xp.cli.scoring import Rules, fit_model
from knn_xp.io.dataset import Request, describe_shape
from knn_xp.io.model import write_model


@click.command()
@click.argument("train")
@click.option("--output", "-o", metavar="MODEL", required=True, help="The model file to write.")
@options.k_option
@options.rule_options
@options.training_options
def fit(train: str, output: str, rules: Rules, request: Request) -> None:
    """Save the rows of TRAIN and the voting rules as a model.

    \b
    Example:
      knn-xp fit trainingDigits -k 3 -o model.npz
    """
    check_output(output, [train, request.labels])
    model = fit_model(read_labelled(train, request), rules, train)
    write_model(model, output)
    rows = f"{len(model.rows)} rows of {describe_shape(model.item_shape)} values"
    click.echo(f"Saved a {model.kind} to {printable(output)}: {rows}, k = {rules.k}")
