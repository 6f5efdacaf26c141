"""Selection by (distance, row number): the one tie rule, for tiles, chunks and shards alike."""

from typing import NamedTuple

from knn_xp.compat import Array, Place, kth_smallest, namespace, place_of, true_cells

# Marks a place that no row has filled yet. It sorts last, and never reaches a caller.
NO_ROW = 2**63 - 1


class Neighbours(NamedTuple):
    """The nearest training rows of each query, nearest first, with ties in row order.

    Attributes
    ----------
    distances : array of shape (queries, k), float64
    indices : array of shape (queries, k), int64
    """

    distances: Array
    indices: Array


def no_neighbours(place: Place, queries: int, k: int) -> Neighbours:
    xp = place.xp
    return Neighbours(
        xp.full((queries, k), xp.inf, dtype=xp.float64, device=place.device),
        xp.full((queries, k), NO_ROW, dtype=xp.int64, device=place.device),
    )


def merge(*parts: Neighbours, k: int, in_row_order: bool = False) -> Neighbours:
    """Return each query's ``k`` best neighbours among ``parts``, which hold different training rows.

    It is quicker if they are ``in_row_order``: all the rows of each part come before all those of the next.
    """
    xp = namespace(parts[0].distances)
    distances = xp.concat([part.distances for part in parts], axis=1)
    indices = xp.concat([part.indices for part in parts], axis=1)
    order = _order_by(distances) if in_row_order else _order_by(distances, indices)
    order = order[:, : min(k, distances.shape[1])]
    return Neighbours(
        xp.take_along_axis(distances, order, axis=1), xp.take_along_axis(indices, order, axis=1)
    )


def best_of_pairs(owners: Array, rows: Array, distances: Array, queries: int, k: int) -> Neighbours:
    """Return each query's ``k`` best among pairs (query ``owners[i]``, training row ``rows[i]``)."""
    place = place_of(distances)
    xp = place.xp
    if distances.shape[0] == 0:
        return no_neighbours(place, queries, k)
    order = _order_by(owners, distances, rows)
    starts = xp.searchsorted(xp.take(owners, order), place.arange(queries + 1))
    cells = starts[:-1][:, None] + place.arange(k)
    filled = cells < starts[1:][:, None]
    chosen = xp.take(order, xp.reshape(xp.where(filled, cells, 0), (-1,)))
    return Neighbours(
        xp.where(filled, xp.reshape(xp.take(distances, chosen), (queries, k)), xp.inf),
        xp.where(filled, xp.reshape(xp.take(rows, chosen), (queries, k)), NO_ROW),
    )


def best_of_matrix(distances: Array, k: int) -> Neighbours:
    """Return the ``k`` best columns, or all if there are fewer, of each row of a float64 distance matrix."""
    xp, (queries, columns) = namespace(distances), distances.shape
    if columns <= 4 * k or queries * columns <= 2048:
        order = xp.argsort(distances, axis=1, stable=True)[:, : min(k, columns)]
        return Neighbours(xp.take_along_axis(distances, order, axis=1), order)
    close = distances <= kth_smallest(distances, k)[:, None]
    return best_of_pairs(*true_cells(close), distances[close], queries, k)


def renumber(found: Neighbours, first: int, numbers: Array | None = None) -> Neighbours:
    """Turn positions among some training rows into row numbers: ``first + numbers[position]``."""
    if first == 0 and numbers is None:
        return found
    xp = namespace(found.indices)
    filled = found.indices != NO_ROW
    rows = xp.where(filled, found.indices, 0)
    if numbers is not None:
        rows = xp.reshape(xp.take(numbers, xp.reshape(rows, (-1,))), rows.shape)
    return Neighbours(found.distances, xp.where(filled, rows + first, NO_ROW))


def without_self(found: Neighbours, own_rows: Array) -> Neighbours:
    """Drop each query's own row from its k + 1 neighbours, or the last if earlier copies crowded it out."""
    xp = namespace(found.indices)
    if xp.all(found.indices[:, 0] == own_rows):
        return Neighbours(*(xp.asarray(values[:, 1:], copy=True) for values in found))
    is_self = xp.astype(found.indices == own_rows[:, None], xp.int8)
    is_self[:, -1] = 1
    past_self = place_of(is_self).arange(is_self.shape[1] - 1) >= xp.argmax(is_self, axis=1)[:, None]
    return Neighbours(*(xp.where(past_self, values[:, 1:], values[:, :-1]) for values in found))


def _order_by(*keys: Array) -> Array:
    """Sort the last axis by the first key, then the second, and so on."""
    xp = namespace(keys[0])
    order = xp.argsort(keys[-1], axis=-1, stable=True)
    for key in keys[-2::-1]:
        step = xp.argsort(xp.take_along_axis(key, order, axis=-1), axis=-1, stable=True)
        order = xp.take_along_axis(order, step, axis=-1)
    return order
