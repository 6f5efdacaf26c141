"""Median splits in array API calls: runs of similar rows, each inside a box that can rule it out whole."""

from knn_xp.compat import Array, namespace, place_of, slices, squared_lengths, take_rows
from knn_xp.resources import run
from knn_xp.search.embedding import Embedding
from knn_xp.search.plan import Setting
from knn_xp.search.prepare import block_rows

# Each leaf costs a round of array calls for each block of queries.
_MOST_LEAVES = 256


class Leaves:
    """Rows ``order[span]`` form a leaf, for each of ``spans``."""

    def __init__(self, rows: Array, guide: Embedding, leaf_rows: int, setting: Setting) -> None:
        self._guide, self._setting = guide, setting
        self._reach = setting.metric.reach(rows.shape[1], norm=2.0)
        xp, count = namespace(rows), rows.shape[0]
        points, slack = self._points(rows, setting.resources.threads)
        leaves = [place_of(rows).arange(count)]
        while len(leaves) < _MOST_LEAVES and count // len(leaves) >= 2 * leaf_rows:
            leaves = [half for leaf in leaves for half in _halves(points, leaf)]
        self.order, self.spans, self._boxes = xp.concat(leaves), [slice(0, 0)], []
        for leaf in leaves:
            self.spans.append(slice(self.spans[-1].stop, self.spans[-1].stop + leaf.shape[0]))
            inside, margin = take_rows(points, leaf), take_rows(slack, leaf)[:, None]
            self._boxes.append((xp.min(inside - margin, axis=0), xp.max(inside + margin, axis=0)))
        del self.spans[0]

    def _points(self, rows: Array, threads: int) -> tuple[Array, Array]:
        place, count = place_of(rows), rows.shape[0]
        points = place.xp.empty((count, self._guide.width + 1), dtype=place.xp.float64, device=place.device)

        def fill(block: slice) -> None:
            points[block, :-1], points[block, -1] = self._guide.points(rows[block, :])

        run(fill, slices(count, 2 * block_rows(rows.shape[1], self._setting.resources)), threads)
        # Doubling covers the rounding of a box's edges and of the distance to them.
        return points[:, :-1], 2 * points[:, -1]

    def gaps(self, queries: Array) -> Array:
        """Return lower bounds of shape (leaves, queries), to compare with `reach`. The least marks a query's home."""
        xp = namespace(queries)
        points, slack = self._points(queries, 1)
        outside = (xp.maximum(low, points) - xp.minimum(high, points) for low, high in self._boxes)
        return xp.stack([xp.sqrt(squared_lengths(gaps)) - slack for gaps in outside])

    def reach(self, radii: Array) -> Array:
        return self._guide.scale * (1 + 2.0**-40) * self._reach(radii)


def _halves(points: Array, rows: Array) -> tuple[Array, Array]:
    xp, count = namespace(points), rows.shape[0]
    axis = int(xp.argmax(xp.var(take_rows(points, rows[:: 1 + count // 128]), axis=0)))
    ranked = take_rows(rows, xp.argsort(take_rows(points[:, axis], rows), stable=False))
    return ranked[: count // 2], ranked[count // 2 :]
