"""Find single nearest rows without a list. If each query's second lowest score is out of reach, the lowest wins."""

import numpy as np

from knn_xp.kernels.cpu.abreast import Run
from knn_xp.kernels.cpu.bounds import floor_of, score_limits, upper_bounds
from knn_xp.kernels.cpu.distance import MINKOWSKI, measure_rows
from knn_xp.kernels.cpu.formats import ABOVE, BELOW
from knn_xp.kernels.cpu.groups import Search, group_of, scratch_of
from knn_xp.kernels.cpu.jit import layer
from knn_xp.kernels.cpu.keeping import AT_ONCE, RADIUS, two_lowest
from knn_xp.kernels.cpu.vectors import SHORT, lanes_above, load_short, minimum, read_as

# Without slack scores are whole numbers. Up to this a key holds all of one, so a tie is true and the first row wins it.
_EXACT_KEYS = 2.0**20


@layer
def pick_winners(search: Search, first: int, run: Run, rows: int) -> bool:
    """Answer the one group's queries from ``first`` on, or return False if any has two rows that might be nearest.

    The rows must be as `knn_xp.kernels.cpu.scouting.scout` needs them.
    """
    group, form, keys = group_of(search, 0), search.form, scratch_of(search).owners
    two_lowest((form.comparison, form.words, rows), (run.words, run.terms, group.words, group.terms, keys))
    # A key's last bits are not the score's, so the lowest is rounded up and the second down.
    lowest, second = (
        read_as(load_short(keys, 0) | (AT_ONCE - 1), np.float32),
        read_as(load_short(keys, SHORT) & -AT_ONCE, np.float32),
    )
    radii = upper_bounds(form, floor_of(search.judge), lowest, load_short(group.terms, ABOVE * SHORT))
    reach = minimum(radii, load_short(group.terms, RADIUS * SHORT)) + load_short(group.terms, BELOW * SHORT)
    judge, clear = search.judge, lanes_above(second, score_limits(form, reach))
    if judge.measure.metric != MINKOWSKI:
        clear |= ~lanes_above(load_short(group.terms, ABOVE * SHORT), 0) & ~lanes_above(lowest, _EXACT_KEYS)
    if clear & 0xFFFF != 0xFFFF:
        return False
    for lane in range(min(SHORT, len(search.distances) - first)):
        query, row = first + lane, run.first_slot + keys[2 * SHORT + lane] + (keys[lane] & (AT_ONCE - 1))
        search.indices[query, 0] = row
        measure_rows(judge.measure, search.queries, query, judge.rows, keys[:0], row, search.distances[query])
    return True
