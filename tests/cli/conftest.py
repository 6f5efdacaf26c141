"""A working folder with small data sets in it, and a way to run the command there."""

import numpy as np
import pytest
from click.testing import CliRunner

from knn_xp.cli import commands


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run ``knn-xp`` with the given words. With ``fails=True``, return its one line of complaint."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, fails=False):
        result = CliRunner().invoke(commands, [*line.split(), *map(str, more)], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.stderr.splitlines()[-1] if fails else result

    return run


@pytest.fixture
def points(tmp_path):
    """``train.csv`` and ``test.csv``, whose columns are on very different scales."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3, 120)
    X = (rng.normal(size=(120, 3)) + codes[:, None]) * [1, 100, 0.01]
    y = np.array(["ant", "bee", "cow"])[codes]
    lines = [",".join(map(str, [*row, label])) + "\n" for row, label in zip(X.tolist(), y, strict=True)]
    (tmp_path / "train.csv").write_text("".join(["a,b,c,kind\n", *lines[:90]]))
    (tmp_path / "test.csv").write_text("".join(["a,b,c,kind\n", *lines[90:]]))
    return X[:90], y[:90], X[90:], y[90:]


@pytest.fixture
def bars(tmp_path):
    """Folders of 4 x 4 matrices: upright bars are 1 and flat ones 2. ``test/2_9.txt`` is mislabelled."""
    upright, flat = "0110\n" * 4, "0000\n1111\n1111\n0000\n"
    files = {f"train/{label}_{n}.txt": text for label, text in ((1, upright), (2, flat)) for n in range(3)}
    files |= {"test/1_0.txt": upright, "test/2_0.txt": flat, "test/2_9.txt": upright}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
