"""Reading labelled data for a command, and keeping its output away from its inputs."""

from collections.abc import Iterable
from pathlib import Path

from knn_xp.cli.console import say
from knn_xp.io import idx, images
from knn_xp.io.dataset import Dataset, Request
from knn_xp.io.read import read_whole
from knn_xp.io.source import Source, file_on_disk


def read_labelled(path: str, request: Request, labels_option: str = "--labels") -> Dataset:
    """Read a data set that must have labels, and say how it was read."""
    data = read_whole(path, request)
    if data.y is None:
        if data.columns:
            advice = "name the label column with --label NAME or --label NUMBER (-1 is the last)"
        elif data.names[0] == "0":
            advice = f"give their file with {labels_option}, or for .npz their array with --label"
        else:
            advice = "name the files LABEL_N, such as 7_12, or put each class in a subfolder"
        raise ValueError(f"{path}: found no labels; {advice}")
    say(data.notes)
    return data


def check_output(output: str | None, inputs: Iterable[str | None]) -> None:
    """Refuse, before any work is done, an output that cannot be written or that would damage an input."""
    if output is None:
        return
    target = Path(output)
    if target.is_dir():
        raise ValueError(f"{output}: is a folder; name a file to write")
    if not target.parent.is_dir():
        raise ValueError(f"{output}: there is no folder {target.parent}")
    for path in (file_on_disk(path) for path in inputs if path):
        labels = idx.labels_beside(Source(str(path)))
        for file in (path, Path(labels.path)) if labels else (path,):
            if target.exists() and file.exists() and target.samefile(file):
                raise ValueError(f"{output}: is an input, and will not be overwritten; choose another name")
        inside = any(
            place.is_relative_to(path.resolve()) for place in (target.resolve(), target.parent.resolve())
        )
        if inside and target.suffix.lower() in (".txt", *images.SUFFIXES):
            raise ValueError(f"{output}: would be taken for part of the input {path}; write it elsewhere")
