"""The screens written in array API calls alone, which run on every backend."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from knn_xp.compat import (
    Array,
    coarse_matmul,
    kth_smallest,
    move,
    namespace,
    place_of,
    put_rows,
    slices,
    smallest_columns,
    take_rows,
    true_cells,
)
from knn_xp.resources import run
from knn_xp.search.leaves import Leaves
from knn_xp.search.plan import Plan, Setting
from knn_xp.search.prepare import block_rows, require_finite
from knn_xp.search.product import ProductCode
from knn_xp.search.select import Neighbours, best_of_matrix, merge, no_neighbours, renumber
from knn_xp.search.survivors import Survivors

# Maps pairs of a query and a group to the scores of that group's rows, of shape (pairs, group).
Scores: TypeAlias = Callable[[Array, Array], Array]


class DirectScreen:
    """No screening: the deciding distance of every pair, a tile at a time."""

    engine = "portable"

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None:
        require_finite(rows)
        self._rows, self._metric, self._resources = rows, setting.metric, setting.resources
        self._pairs = block_rows(rows.shape[1], setting.resources, namespace(rows) is np)

    @staticmethod
    def row_bytes(rows: Array, plan: Plan) -> int:
        return 0

    def tiling(self, queries: int, k: int, like: Array) -> tuple[int, int]:
        return max(1, min(self._pairs // min(self._rows.shape[0], 64), self._cells() // (16 * k))), 1

    def arrange(self, queries: Array) -> None:
        return None

    def _cells(self) -> int:
        # Selecting from a tile in which every distance ties takes about a dozen numbers for each.
        return self._resources.for_tile // 192

    def nearest(
        self, queries: Array, k: int, radii: Array, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        place, count = place_of(queries), queries.shape[0]
        best = None
        for tile in slices(self._rows.shape[0], max(k, self._cells() // count)):
            pieces = [
                self._metric.distance(queries[:, None, :], self._rows[None, piece, :])
                for piece in slices(tile.stop, self._pairs // count, tile.start)
            ]
            found = renumber(best_of_matrix(place.xp.concat(pieces, axis=1), k), tile.start)
            best = found if best is None else merge(best, found, k=k)
        if best is None or best.indices.shape[1] < k:
            best = merge(best or no_neighbours(place, count, 0), no_neighbours(place, count, k), k=k)
        return best


class ProductScreen:
    """Screening by one matrix product for each tile, whose entries bound squared distances from below."""

    engine = "portable"

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None:
        require_finite(rows)
        self._rows, self._plan, self._setting = rows, plan, setting
        self._code = ProductCode(plan, setting, rows.shape[1])
        work, resources = setting.backend.work, setting.resources
        self._pairs = block_rows(rows.shape[1], resources, work.xp is np)
        self._leaves = leaves = (
            None if plan.guide is None else Leaves(rows, plan.guide, plan.leaf_rows, setting)
        )
        self._span = rows.shape[0] if leaves is None else leaves.spans[0].stop
        # Blank rows fill out the last group.
        codes = self._code.blank_rows(rows.shape[0] + self._group(1))

        def encode(block: slice) -> None:
            codes[block, :] = self._code.of_rows(
                take_rows(rows, block if leaves is None else leaves.order[block])
            )

        run(encode, slices(rows.shape[0], 2 * self._pairs), resources.threads)
        self._codes = move(codes, self._code.place)

    @staticmethod
    def row_bytes(rows: Array, plan: Plan) -> int:
        return ProductCode.size(plan) + (0 if plan.guide is None else 16 * plan.guide.width + 64)

    def _group(self, k: int) -> int:
        """Return how many rows share one minimum: fewer minima to rank, but more scores to look into."""
        return max(1, min(_LARGEST_GROUP, int(math.sqrt(self._span / k) / 3)))

    def _scores_at_once(self, k: int) -> int:
        return int(0.8 * self._setting.resources.for_tile / (self._code.item_size + 32 / self._group(k)))

    def tiling(self, queries: int, k: int, like: Array) -> tuple[int, int]:
        resources = self._setting.resources
        if self._leaves is not None:
            # Only some queries visit each leaf, so it takes a large block to keep the products efficient.
            memory = self._code.query_bytes + 8 * len(self._leaves.spans) + 256 * k
            size = min(resources.for_tile // (2 * memory), 8192)
            blocks = -(-queries // max(1, size * resources.threads)) * resources.threads
            return max(1, min(size, max(64, -(-queries // max(1, blocks))))), 1
        size = max(
            self._scores_at_once(k) // self._rows.shape[0], min(256, math.isqrt(self._scores_at_once(k)))
        )
        size = min(size, resources.for_tile // (8 * (self._code.query_bytes + 160 * k)))
        return max(1, min(size, max(64, -(-queries // resources.threads)))), 1

    def arrange(self, queries: Array) -> None:
        return None

    def nearest(
        self, queries: Array, k: int, radii: Array, part: tuple[int, int], threads: int = 1
    ) -> Neighbours:
        work, count, rows = self._setting.backend.work, queries.shape[0], self._rows.shape[0]
        xp, leaves = work.xp, self._leaves
        codes, limits_for = self._code.of_queries(queries)
        allowance = self._plan.allowed_pairs(rows, count, k)
        room = self._setting.resources.for_tile // (128 if leaves else 1024)
        found = Survivors(radii, k, limits_for, functools.partial(self._verify, queries), allowance, room)
        visit = functools.partial(self._visit, queries, codes, found)
        if leaves is None:
            group = self._group(k)
            for tile in slices(rows, max(1, self._scores_at_once(k) // count // group) * group):
                visit(tile, work.arange(count), first=tile.start == 0)
                found.settle()
            return found.best
        gaps = leaves.gaps(queries)
        homes = xp.argmin(gaps, axis=0)
        for at_home in (True, False):
            for leaf, span in enumerate(leaves.spans):
                wanted = (
                    homes == leaf
                    if at_home
                    else (homes != leaf) & (gaps[leaf, :] <= leaves.reach(found.radii))
                )
                (members,) = xp.nonzero(wanted)
                for some in slices(
                    members.shape[0], min(self._scores_at_once(k) // 4, 1 << 20) // self._span
                ):
                    visit(span, members[some], first=at_home)
            found.settle()
        return found.best

    def _visit(
        self, queries: Array, codes: Array, found: Survivors, tile: slice, members: Array, *, first: bool
    ) -> None:
        """Screen a tile of rows for the queries in ``members``. Their ``first`` tile also gives them a radius."""
        xp, k = self._setting.backend.work.xp, found.best.indices.shape[1]
        group = self._group(k)
        groups = -(-(tile.stop - tile.start) // group)
        codes = codes if members.shape[0] == codes.shape[0] else take_rows(codes, members)
        scores, minima = self._scan(move(codes, self._code.place), tile.start, group, groups)
        if first and groups >= k:
            # The k-th distance among the most promising rows is an upper bound on the final one.
            tried = min(groups, k + 8 if self._code.projects else k)
            owners = place_of(members).arange(members.shape[0] * tried) // tried
            columns = xp.reshape(smallest_columns(minima, tried), (-1,))
            slots = tile.start + columns + groups * xp.argmin(scores(owners, columns), axis=1)
            distances = self._verify(queries, xp.take(members, owners), self._rows_in(slots))
            radii = xp.full_like(found.radii, xp.inf)
            put_rows(radii, members, kth_smallest(xp.reshape(distances, (-1, tried)), k))
            # These rows are verified again, and must still be inside should a general power round differently.
            found.tighten(radii * (1 + 2.0**-32))
        limits = xp.take(found.limits, members)
        open_owners, open_groups = true_cells(minima <= limits[:, None])
        for some in slices(open_owners.shape[0], self._setting.resources.for_tile // (1024 * group)):
            owners, columns = open_owners[some], open_groups[some]
            looked_into = scores(owners, columns)
            slots = tile.start + columns[:, None] + groups * place_of(members).arange(group)
            cells, places = true_cells(
                (looked_into <= xp.take(limits, owners)[:, None]) & (slots < tile.stop)
            )
            slots, passed = (
                xp.take(xp.reshape(values, (-1,)), cells * group + places) for values in (slots, looked_into)
            )
            found.add(xp.take(members, xp.take(owners, cells)), self._rows_in(slots), passed)

    def _rows_in(self, slots: Array) -> Array:
        return slots if self._leaves is None else take_rows(self._leaves.order, slots)

    def _scan(self, codes: Array, first: int, group: int, groups: int) -> tuple[Scores, Array]:
        """Score ``group * groups`` rows from ``first`` on, and return each query's least score in each group.

        Group g holds rows g, g + groups, g + 2 * groups, ..., so its minimum is an elementwise one.
        """
        work = self._setting.backend.work
        scores = coarse_matmul(codes, self._codes[first : first + groups * group, :].T)
        scores = work.xp.reshape(move(scores, work), (codes.shape[0], group, groups))
        return functools.partial(_members, scores), work.xp.min(scores, axis=1)

    def _verify(self, queries: Array, owners: Array, rows: Array) -> Array:
        work = self._setting.backend.work
        distances = work.xp.empty(rows.shape, dtype=work.xp.float64, device=work.device)
        for some in slices(rows.shape[0], self._pairs):
            pair = take_rows(queries, owners[some]), take_rows(self._rows, rows[some])
            distances[some] = self._setting.metric.distance(*pair)
        return distances


_LARGEST_GROUP = 64


def _members(scores: Array, owners: Array, columns: Array) -> Array:
    """Return ``scores[owners, :, columns]``."""
    place, (_, group, groups) = place_of(scores), scores.shape
    xp = place.xp
    cells = (owners * (group * groups) + columns)[:, None] + groups * place.arange(group)
    return xp.reshape(xp.take(xp.reshape(scores, (-1,)), xp.reshape(cells, (-1,))), cells.shape)
