"""Reading data sets from files, and saving models.

``read.py`` picks one reader a format. Every reader yields :class:`Dataset` batches, so that the same
code loads a training set whole and streams any amount of input through a model.
"""

from knn_xp.io.dataset import Dataset
from knn_xp.io.read import read_dataset

__all__ = ["Dataset", "read_dataset"]
