"""Options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from knn_xp.cli.scoring import Hardware, Rules
from knn_xp.io.dataset import Request
from knn_xp.metrics import NAMES
from knn_xp.scaling import METHODS

Command = Callable[..., None]


def _bundle(keyword: str, kind: type, *options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Make a decorator that adds options, and passes their values on as one dataclass."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def bundled(**values: Any) -> None:
            own = {field.name: values.pop(field.name) for field in fields(kind) if field.name in values}
            command(**values, **{keyword: kind(**own)})

        decorated: Command = bundled
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


k_option = click.option("-k", type=click.IntRange(min=1), default=Rules.k, help="How many neighbours vote.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")

rule_options = _bundle(
    "rules",
    Rules,
    click.option("--metric", type=click.Choice(NAMES), default=Rules.metric, help="The distance."),
    click.option("-p", type=float, help="The order of the minkowski metric."),
    click.option(
        "--weights",
        type=click.Choice(["uniform", "distance"]),
        default=Rules.weights,
        help="Count neighbours equally, or by 1 / distance.",
    ),
    click.option(
        "--ties",
        type=click.Choice(["lowest", "nearest"]),
        default=Rules.ties,
        help="Give a tied vote to the lowest class, or to the one with the nearest member.",
    ),
    click.option(
        "--scale",
        type=click.Choice(METHODS),
        default=Rules.scale,
        help="Rescale each feature, as learnt from the training rows.",
    ),
    click.option("--regression", is_flag=True, help="Predict the neighbours' mean, not a class."),
)

_TABLE_OPTIONS = (
    click.option(
        "--label",
        metavar="COLUMN",
        help="The label column, by name or number (1 is the first, -1 the last).",
    ),
    click.option("--ignore", metavar="COLUMN", multiple=True, help="A column to leave out. May be repeated."),
    click.option(
        "--header/--no-header", default=None, help="Whether a table has a header, if that is unclear."
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if that is unclear."),
    click.option(
        "--encoding", metavar="NAME", help="A table's encoding, such as cp1252, if it is misjudged."
    ),
)
input_options = _bundle("request", Request, *_TABLE_OPTIONS)
training_options = _bundle(
    "request",
    Request,
    *_TABLE_OPTIONS,
    click.option(
        "--labels", metavar="FILE", help="Training labels in a file of their own: IDX, .npy or text."
    ),
    click.option("--exact-labels", is_flag=True, help="Keep apart labels such as 'Cat' and 'cat'."),
)

hardware_options = _bundle(
    "hardware",
    Hardware,
    click.option(
        "--device",
        metavar="auto|cpu|cuda",
        default=Hardware.device,
        help="Where to search. 'auto' takes a GPU if one works and the job is large; 'cuda:1' names one.",
    ),
    click.option("--jobs", "n_jobs", type=click.IntRange(min=1), help="CPU threads.  [default: every core]"),
    click.option("--memory-limit", metavar="SIZE", help="Working memory for the search, such as 1GiB."),
)
