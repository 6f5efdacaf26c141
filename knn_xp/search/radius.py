"""Radius search: the same search with a fixed threshold, and more room for the queries that fill theirs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from knn_xp.compat import HOST, Array, move, place_of, put_rows, slices, take_rows
from knn_xp.search.driver import Request
from knn_xp.search.prepare import Training
from knn_xp.search.select import Neighbours

_LEAST_ROOM = 32
# A trial takes this many queries. On the host, the first search has this many places to share among its queries.
_TRIAL, _FIRST_PLACES = 32, 1 << 15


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


class _Part(NamedTuple):
    """The pairs of some queries, one query after another, and how many each has."""

    members: Array
    counts: Array
    distances: Array
    indices: Array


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

    def collect(members: Array, room: int, likely: int) -> Iterator[_Part]:
        """Search with ``room`` places a query, and again with more where they ran out."""
        while members.shape[0]:
            room, crowded = min(room, rows), []
            for batch in slices(members.shape[0], budget // (64 * room)):
                some = members[batch]
                asked = take_rows(
                    queries, batch if members.shape[0] == count else move(some, place_of(queries))
                )
                found = nearest(Request(asked, room, radius, likely=min(likely, room)))
                inside = found.distances <= radius
                full = inside[:, -1] & (room < rows)
                crowded.append(some[full])
                if crowded[-1].shape[0]:
                    inside = inside & ~full[:, None]
                if leave_self_out:
                    inside = inside & (found.indices != some[:, None])
                counts = xp.astype(xp.count_nonzero(inside, axis=1), xp.int64, copy=False)
                yield _Part(some, counts, found.distances[inside], found.indices[inside])
                del found, inside
            members, room, likely = xp.concat(crowded), 8 * room, 2 * room

    def first_room(asked: int) -> int:
        return max(_LEAST_ROOM, min(_FIRST_PLACES, budget // 64) // max(asked, 4) if work is HOST else 0)

    everyone, room, likely = work.arange(count), first_room(count), _LEAST_ROOM // 2
    if count > 8 * _TRIAL:
        # A few queries spread over the input show how much room is likely to be needed.
        trial = everyone[:: count // _TRIAL]
        counts = xp.concat([part.counts for part in collect(trial, first_room(_TRIAL), likely)])
        likely = 1 + int(xp.sum(counts)) // trial.shape[0]
        room = _LEAST_ROOM // 2 + min(int(xp.max(counts)) * 5 // 4, 4 * likely)
    nothing = everyone[:0]
    parts = list(collect(everyone, room, likely)) or [
        _Part(nothing, nothing, xp.astype(nothing, xp.float64), nothing)
    ]
    return _in_order(parts, count)


def _in_order(parts: list[_Part], count: int) -> Within:
    """Join parts. The first have all ``count`` queries in order, and any others those that were left empty there."""
    place = place_of(parts[0].counts)
    xp = place.xp
    if sum(part.members.shape[0] for part in parts) == count:
        _, counts, distances, indices = (
            xp.concat(values) if parts[1:] else values[0] for values in zip(*parts, strict=True)
        )
        return Within(distances, indices, xp.cumulative_sum(counts, include_initial=True))
    counts = xp.empty(count, dtype=xp.int64, device=place.device)
    for part in parts:
        put_rows(counts, part.members, part.counts)
    offsets = xp.cumulative_sum(counts, include_initial=True)
    found = [xp.empty(int(offsets[-1]), dtype=kind, device=place.device) for kind in (xp.float64, xp.int64)]
    for part in parts:
        if part.indices.shape[0]:
            ends, pairs = xp.cumulative_sum(part.counts), place.arange(part.indices.shape[0])
            shifts = xp.take(offsets, part.members + 1) - ends
            targets = pairs + xp.take(shifts, xp.searchsorted(ends, pairs, side="right"))
            put_rows(found[0], targets, part.distances)
            put_rows(found[1], targets, part.indices)
    return Within(found[0], found[1], offsets)
