"""``knn-xp demo``."""

import click

from knn_xp.cli import options
from knn_xp.cli.scoring import Hardware, Rules
from knn_xp.cli.trial import Mistake, Trial, split
from knn_xp.io.dataset import Dataset, row_numbers

_SHADES = "  ..::++**##@@@@@"  # one for each of the 17 grey levels


@click.command()
@options.hardware_options
def demo(hardware: Hardware) -> None:
    """Score the handwritten digits that come with scikit-learn.

    \b
    Example:
      knn-xp demo
    """
    from sklearn.datasets import load_digits

    digits, rules = load_digits(), Rules(k=3)
    data = Dataset(digits.images.astype("uint8"), digits.target, row_numbers(0, len(digits.target)))
    training, test = split(data, 0.25, seed=0)
    click.echo("Handwritten digits of 8 x 8 pixels (UCI; Alpaydin and Kaynak)")
    click.echo(f"{len(training.X)} training images, {len(test.X)} test images, k = {rules.k}\n")
    trial = Trial(training, test, rules, hardware, ("digits", "digits"))
    click.echo(trial.report())
    for mistake in trial.mistakes(1):
        click.echo(f"\nA misclassified digit beside its nearest neighbours:\n\n{_draw(mistake)}")
    click.echo("\nTry your own files: knn-xp evaluate TRAIN TEST -k 3")


def _draw(mistake: Mistake) -> str:
    captions = [f"{mistake.labels[0]}, read as {mistake.predicted}"]
    captions += [f"neighbour {rank}: {label}" for rank, label in enumerate(mistake.labels[1:], 1)]
    # Two characters make a pixel about square.
    drawings = [["".join(2 * _SHADES[level] for level in row) for row in image] for image in mistake.images]
    lines = [captions, *zip(*drawings, strict=True)]
    return "\n".join(" | ".join(cell.ljust(16) for cell in line).rstrip() for line in lines)
