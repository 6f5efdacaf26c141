"""Clear a group's crowded list of repeated rows, which no look before the search found worth leaving out."""

import numpy as np

from knn_xp.kernels.cpu.bounds import row_in
from knn_xp.kernels.cpu.copies import differ
from knn_xp.kernels.cpu.groups import Group, Search, scratch_of
from knn_xp.kernels.cpu.jit import helper
from knn_xp.kernels.cpu.vectors import SHORT, load_short, read_as, store, total

# Rows that are watched at once, each with a hash of its scores, its last copy, and at most the copies up to that.
_WATCHED, _HASH, _LAST, _COPIES = 64, 0, 1, 2


@helper
def drop_spare_copies(search: Search, group: Group, count: int) -> int:
    """Shorten the list by rows that have k equal rows before them, and so lose every tie."""
    owners, places = scratch_of(search)[:2]
    watched, k, kept = places[: 3 * _WATCHED].reshape(_WATCHED, 3), search.distances.shape[1], np.uint64(0)
    watched[:] = 0
    for place in range(np.uint64(count)):
        scores, slot = load_short(group.scores, np.int64(place) * SHORT), group.slots[place]
        # Equal rows score alike, which is much quicker to see.
        digest, row = total(read_as(scores, np.int32)), np.int64(row_in(search.judge, slot))
        own, spare = watched[(digest * 0x2545F491 >> 26) & (_WATCHED - 1)], False
        if own[_COPIES] and own[_HASH] == digest and not differ(search.judge.rows, row, np.int64(own[_LAST])):
            spare = own[_COPIES] >= k and row > own[_LAST]
            own[_COPIES], own[_LAST] = own[_COPIES] + 1, max(row, own[_LAST])
        elif own[_COPIES] > 1:
            own[_COPIES] -= 1
        else:
            own[_HASH], own[_LAST], own[_COPIES] = digest, row, 1
        store(group.scores, np.int64(kept) * SHORT, scores)
        group.slots[kept], owners[kept] = slot, owners[place]
        kept += np.uint64(not spare)
    return int(np.int64(kept))
