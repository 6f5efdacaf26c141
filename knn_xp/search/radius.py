"""Radius search: the same search with a fixed threshold, and more room for the queries that fill theirs."""

from collections.abc import Callable
from typing import NamedTuple

from knn_xp.compat import Array, move, place_of, slices, take_rows, true_cells
from knn_xp.search.driver import Request
from knn_xp.search.prepare import Training
from knn_xp.search.select import NO_ROW, Neighbours

_FIRST_ROOM = 32
_FIRST_BATCH = 64


class Within(NamedTuple):
    """The training rows near each query. Those of query i are at ``offsets[i]:offsets[i + 1]``.

    Attributes
    ----------
    distances : array of shape (pairs,), float64
    indices : array of shape (pairs,), int64
    offsets : array of shape (queries + 1,), int64
    """

    distances: Array
    indices: Array
    offsets: Array


def search_within(
    nearest: Callable[[Request], Neighbours],
    training: Training,
    queries: Array,
    radius: float,
    leave_self_out: bool,
) -> Within:
    """Return the rows within ``radius`` of each query, given a search for the nearest k within a radius."""
    work, rows, count = training.setting.backend.work, training.rows.shape[0], queries.shape[0]
    xp, budget = work.xp, training.setting.resources.for_batch
    nothing = work.arange(0)
    owners, indices, distances = [nothing], [nothing], [xp.astype(nothing, xp.float64)]

    def collect(members: Array, room: int) -> int:
        """Search with ``room`` places a query, again with more where they ran out, and return the pairs found."""
        pairs = 0
        while members.shape[0]:
            room, crowded = min(room, rows), []
            for batch in slices(members.shape[0], budget // (64 * room)):
                some = members[batch]
                found = nearest(Request(take_rows(queries, move(some, place_of(queries))), room, radius))
                inside = (found.distances <= radius) & (found.indices != NO_ROW)
                full = inside[:, -1] & (room < rows)
                inside = inside & ~full[:, None]
                if leave_self_out:
                    inside = inside & (found.indices != some[:, None])
                owners.append(xp.take(some, true_cells(inside)[0]))
                indices.append(found.indices[inside])
                distances.append(found.distances[inside])
                del found
                pairs += owners[-1].shape[0]
                crowded.append(some[full])
            members, room = xp.concat(crowded), 6 * room
        return pairs

    # A few queries spread over the input show how much room the rest are likely to need.
    everyone = work.arange(count)
    is_trial = everyone % max(1, count // _FIRST_BATCH) == 0
    trial = everyone[is_trial]
    typical = collect(trial, _FIRST_ROOM) // max(1, trial.shape[0])
    collect(everyone[~is_trial], _FIRST_ROOM + 2 * typical)
    all_owners = xp.concat(owners)
    order = xp.argsort(all_owners, stable=True)
    offsets = xp.searchsorted(xp.take(all_owners, order), work.arange(count + 1))
    return Within(xp.take(xp.concat(distances), order), xp.take(xp.concat(indices), order), offsets)
