"""Pictures for ``--plot``. Matplotlib is loaded only when one is asked for."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from knn_xp.cli.console import printable
from knn_xp.cli.results import MOST_CLASSES_SHOWN, Comparison, Residuals
from knn_xp.cli.trial import Mistake
from knn_xp.io.atomic import write_atomically

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: str | None) -> None:
    """Refuse, before any work is done, a picture that could not be drawn."""
    if path is None:
        return
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"{path}: the name of a plot must end in one of {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs Matplotlib: pip install matplotlib")


def plot_classes(path: str, comparison: Comparison, mistakes: list[Mistake]) -> None:
    """Draw the confusion matrix, and beside it any misclassified images."""
    with _figure(path, (12, 7.5) if mistakes else (7, 6.5)) as figure:
        if mistakes:
            figure, gallery = figure.subfigures(1, 2, width_ratios=(7, 5))
            gallery.suptitle(
                f"{len(mistakes)} of {len(comparison.mistakes)} mistakes, each with its neighbours"
            )
            _draw_mistakes(gallery, mistakes)
        _draw_confusions(figure.subplots(), comparison)


def plot_residuals(path: str, residuals: Residuals) -> None:
    """Draw predicted values against true ones."""
    with _figure(path, (6, 6)) as figure:
        axes = figure.subplots()
        axes.plot(residuals.truth, residuals.predicted, ".", alpha=0.5, rasterized=True)
        axes.axline((residuals.truth[0],) * 2, slope=1, color="grey", linewidth=1)
        axes.set(xlabel="true value", ylabel="predicted value")


def plot_scores(path: str, ks: Sequence[int], scores: Sequence[float], best_k: int, measure: str) -> None:
    """Draw the score against k."""
    with _figure(path, (7, 4.5)) as figure:
        axes = figure.subplots()
        axes.plot(ks, scores, "o-", markersize=4)
        axes.plot(
            best_k,
            scores[ks.index(best_k)],
            "o",
            markersize=11,
            fillstyle="none",
            label=f"best: k = {best_k}",
        )
        axes.set(xlabel="k", ylabel=f"leave-one-out {measure}")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")


@contextmanager
def _figure(path: str, inches: tuple[float, float]) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    # Dollar signs in labels are not mathematics, and the font may lack their script.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=inches, layout="constrained")
        yield figure
        with write_atomically(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=110)


def _short(text: object, length: int) -> str:
    text = printable(text)
    return text if len(text) <= length else text[: length - 1] + "…"


def _draw_confusions(axes: Any, comparison: Comparison) -> None:
    wrong, count = comparison.mistakes, len(comparison.classes)
    involved = np.bincount(
        np.concatenate([comparison.truth[wrong], comparison.predicted[wrong]]), minlength=count
    )
    shown = np.sort(np.argsort(-involved, kind="stable")[:MOST_CLASSES_SHOWN])
    kept = np.isin(comparison.truth, shown) & np.isin(comparison.predicted, shown)
    codes = (np.searchsorted(shown, values[kept]) for values in (comparison.truth, comparison.predicted))
    matrix = Comparison(comparison.classes[shown], *codes).matrix()
    # The square root keeps a few mistakes visible beside a full diagonal.
    axes.imshow(np.sqrt(matrix), cmap="Blues")
    for (row, column), cell in np.ndenumerate(matrix):
        if cell:
            colour = "white" if cell > matrix.max() / 3 else "black"
            axes.text(
                column, row, cell, ha="center", va="center", color=colour, size=min(11, 150 / len(shown))
            )
    labels = [_short(label, 20) for label in comparison.classes[shown]]
    slant = {"rotation": 45, "ha": "right"} if max(map(len, labels)) > 2 else {}
    axes.set_xticks(range(len(shown)), labels, **slant)
    axes.set_yticks(range(len(shown)), labels)
    title = f"{len(wrong)} errors of {len(comparison.truth)}"
    title += f"; the {len(shown)} most confused of {count} classes" * (len(shown) < count)
    axes.set(xlabel="predicted label", ylabel="true label", title=title)


def _draw_mistakes(figure: Any, mistakes: list[Mistake]) -> None:
    grid = figure.subplots(max(4, len(mistakes)), len(mistakes[0].images), squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for row, mistake in zip(grid, mistakes, strict=False):
        images = mistake.images.astype(np.float64)
        images = (images - images.min()) / (np.ptp(images) or 1)
        captions = [f"{_short(mistake.labels[0], 9)} read as {_short(mistake.predicted, 9)}"]
        captions += [_short(label, 14) for label in mistake.labels[1:]]
        for column, (axes, image, caption) in enumerate(zip(row, images, captions, strict=True)):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set_title(caption, size=9, pad=2, color="black" if column else "firebrick")
