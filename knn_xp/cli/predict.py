"""``knn-xp predict``."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import click
import numpy as np

from knn_xp.cli import options
from knn_xp.cli.console import progress, say
from knn_xp.cli.files import check_output
from knn_xp.cli.scoring import Hardware, Scorer, model_template
from knn_xp.cli.writers import Writer
from knn_xp.io.atomic import write_atomically
from knn_xp.io.dataset import Request, row_numbers
from knn_xp.io.model import read_model
from knn_xp.io.read import read_batches

_CONNECTION_SECONDS = 10


@click.command()
@click.argument("model_file", metavar="MODEL")
@click.argument("path", metavar="INPUT")
@click.option("--output", "-o", metavar="FILE", help="Where to write.  [default: standard output]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    help="CSV or JSON Lines.  [default: jsonl for .jsonl, .ndjson and .json, otherwise csv]",
)
@click.option("--probabilities", is_flag=True, help="Add each class's share of the vote.")
@click.option(
    "--neighbours", "--neighbors", is_flag=True, help="Add each neighbour's name, label and distance."
)
@options.input_options
@options.hardware_options
@click.option("--scheduler", metavar="ADDRESS", help="Search on the Dask cluster with this scheduler.")
def predict(
    model_file: str,
    path: str,
    output: str | None,
    form: str | None,
    probabilities: bool,
    neighbours: bool,
    request: Request,
    hardware: Hardware,
    scheduler: str | None,
) -> None:
    """Write a name, a label and its share of the vote for each row of INPUT.

    Input of any size is streamed through MODEL. An output file appears only once it is complete.

    \b
    Examples:
      knn-xp predict model.npz testDigits -o predictions.csv
      knn-xp predict model.npz seven.png --probabilities --neighbours
    """
    output = None if output == "-" else output
    check_output(output, [model_file, path])
    if form is None:
        form = "jsonl" if output and output.lower().endswith((".jsonl", ".ndjson", ".json")) else "csv"
    model = read_model(model_file)
    if probabilities and model.kind == "regressor":
        raise ValueError(f"{model_file}: is a regressor, so it has no class probabilities")
    with ExitStack() as stack:
        client = stack.enter_context(_cluster(scheduler)) if scheduler else None
        request = replace(request, labelled=False, like=model_template(model))
        batches = stack.enter_context(closing(read_batches(path, request)))
        batch = next(batches)
        expected = batch.expected_rows
        scorer = Scorer(model, hardware, expected or len(batch.X), client)
        writer = Writer(scorer.labels.classes if scorer.labels else None)
        if neighbours:
            known = np.array(model.row_names or row_numbers(0, len(model.rows)), object)
            writer = replace(writer, training_names=known, training_labels=scorer.targets)
        write = writer.csv if form == "csv" else writer.jsonl
        stream = stack.enter_context(write_atomically(output)) if output else sys.stdout.buffer
        # A bar would garble rows that are scrolling past on the same terminal.
        advance = stack.enter_context(progress(expected, hidden=stream.isatty()))
        count, all_batches = 0, chain([batch], batches)
        for batch in all_batches:
            start = 0
            for answers in scorer.score(batch.X, probabilities):
                names = batch.names[start : start + len(answers.labels)]
                stream.write(write(names, answers, count == 0).encode(errors="backslashreplace"))
                start, count = start + len(names), count + len(names)
                advance(len(names))
        stream.flush()
    say(batch.notes)
    say([f"Wrote {count} prediction{'s' * (count != 1)} to {output}"] if output else [])


@contextmanager
def _cluster(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs Dask: pip install 'dask[array,distributed]'") from None
    try:
        client = Client(address, timeout=_CONNECTION_SECONDS, set_as_default=False)
    except OSError:
        raise OSError(f"no Dask scheduler answers at {address}; start one with `dask scheduler`") from None
    with client:
        yield client
