"""The real data sets, from the folder that ``KNN_XP_DATA`` names."""

import functools
import os
from pathlib import Path

import numpy as np

import knn_xp as kx

HOW_TO_GET = """\
The other workloads need real data. Set KNN_XP_DATA to a folder that holds:
  fashion-mnist/  the four *-ubyte.gz files of Fashion-MNIST (Zalando Research), from
                  github.com/zalandoresearch/fashion-mnist or Debian's dataset-fashion-mnist
  digits.zip      UCI's handwritten digits (Alpaydin and Kaynak) as 32 x 32 text files, from chapter 2
                  of the code for Peter Harrington's Machine Learning in Action"""


class MissingData(Exception):
    """A data set is not in the data folder."""


def data_file(name: str) -> Path:
    folder = os.environ.get("KNN_XP_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise MissingData(name)
    return Path(folder) / name


@functools.cache
def fashion(part: str) -> np.ndarray:
    """Return the "train" or "t10k" images as uint8 rows of 784 pixels."""
    return kx.read_dataset(data_file(f"fashion-mnist/{part}-images-idx3-ubyte.gz")).X.reshape(-1, 784)


def fashion_neighbours() -> np.ndarray | None:
    """Return each test image's 10 nearest training rows, if the folder has them."""
    try:
        with np.load(data_file("fashion-mnist/neighbours.npz")) as stored:
            return stored["indices"]
    except MissingData:
        return None


@functools.cache
def digits(part: str) -> np.ndarray:
    """Return the "training" or "test" digits as uint8 rows of 1,024 zeros and ones."""
    return kx.read_dataset(data_file("digits.zip") / f"{part}Digits").X.reshape(-1, 1024)
