"""Take a first look at short rows, for which keeping a list costs more than the scores do.

Only the lowest score in each run of a few rows is kept. Those give the radii, and show the few runs to look into.
"""

import numpy as np

from knn_xp.kernels.cpu.abreast import Run, tighten
from knn_xp.kernels.cpu.bounds import score_limits
from knn_xp.kernels.cpu.formats import BELOW
from knn_xp.kernels.cpu.groups import Search, group_of
from knn_xp.kernels.cpu.jit import helper
from knn_xp.kernels.cpu.keeping import AT_ONCE, RADIUS, lowest_scores
from knn_xp.kernels.cpu.vectors import SHORT, lanes_above, load_short
from knn_xp.metrics import Metric


def runs_to_scout(metric: Metric, queries: int, rows: int, words: int, k: int) -> int:
    """Return how many runs the rows make, or 0 unless they are short and few runs would be looked into."""
    pays = words <= 8 and rows >= 4 * min(queries, SHORT) * k * (words + 2)
    # Under cosine a row may score NaN, which the lowest of its run would hide.
    return rows // AT_ONCE if pays and metric.name != "cosine" else 0


@helper
def scout(search: Search, number: int, run: Run, rows: int, lowest: np.ndarray, spans: np.ndarray) -> int:
    """List for `advance` the spans of a run in which rows may survive, and return the list's length.

    The rows must have no slack, and score NaN only against a query whose slack is infinite.
    """
    group, form, count = group_of(search, number), search.form, rows // AT_ONCE
    lowest_scores(
        (form.comparison, form.words, count), (run.words, run.terms, group.words, group.terms, lowest)
    )
    if search.distances.shape[1] <= min(count, len(group.slots)):
        tighten(search, group, lowest, count)
    reach = load_short(group.terms, RADIUS * SHORT) + load_short(group.terms, BELOW * SHORT)
    limits, listed = score_limits(form, reach), np.uint64(0)
    for place in range(count):
        spans[listed], spans[listed + np.uint64(1)] = place * AT_ONCE, (place + 1) * AT_ONCE
        listed += np.uint64(2 * (lanes_above(load_short(lowest, place * SHORT), limits) != 0xFFFF))
    spans[listed], spans[listed + np.uint64(1)] = count * AT_ONCE, rows
    return int(np.int64(listed)) + 2
