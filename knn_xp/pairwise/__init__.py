"""The full matrix of distances.

``matrix`` checks the input and chooses a method, ``walk`` cuts the job into tiles, and ``tiles`` fills one.
``formula`` holds the quick ways to a distance with their error bounds, which ``docs/pairwise.md`` derives.
"""

from knn_xp.pairwise.matrix import pairwise_distances

__all__ = ["pairwise_distances"]
