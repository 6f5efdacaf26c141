"""The ``knn-xp`` command. Each subcommand has a module; ``scoring.py`` joins them to the library."""

import io
import os
import signal
import sys
from typing import Any

import click

from knn_xp import __version__
from knn_xp.cli.console import printable
from knn_xp.cli.demo import demo
from knn_xp.cli.evaluate import evaluate
from knn_xp.cli.fit import fit
from knn_xp.cli.info import info
from knn_xp.cli.predict import predict
from knn_xp.cli.tune import tune


class _Commands(click.Group):
    """Ends every foreseeable failure with one line and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            # Python flushes once more as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except (ValueError, TypeError, OSError, ImportError) as error:
            about_file = (
                isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
            )
            raise click.ClickException(printable(about_file or error)) from error
        except MemoryError as error:
            raise click.ClickException(f"the data does not fit in memory. {error}") from error


@click.group(
    cls=_Commands,
    commands=[demo, evaluate, fit, predict, tune, info],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="knn-xp")
def commands() -> None:
    """Exact k-nearest-neighbour classification and regression for files.

    \b
    Example:
      knn-xp demo
      knn-xp evaluate trainingDigits testDigits -k 3
    """


def main() -> None:
    """Run the command line."""
    # Unwinding removes a half-written output, which the default action of SIGTERM would leave behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    commands(prog_name="knn-xp")
