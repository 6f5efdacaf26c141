"""The pairs that pass a product screen, held until verifying them is cheapest."""

from collections.abc import Callable

from knn_xp.compat import Array, namespace, place_of, where_true
from knn_xp.search.plan import NotPruning
from knn_xp.search.select import best_of_pairs, merge, no_neighbours


class Survivors:
    """One block of queries' best rows so far, their radii, and their unverified pairs.

    Parameters
    ----------
    limits_for : callable
        Maps radii to the highest score of any row within them.
    verify : callable
        Maps queries and rows, in pairs, to their deciding distances.
    allowance : float
        The most pairs to verify before giving up.
    room : int
        The most pairs to hold.
    """

    def __init__(
        self,
        radii: Array,
        k: int,
        limits_for: Callable[[Array], Array],
        verify: Callable[[Array, Array], Array],
        allowance: float,
        room: int,
    ) -> None:
        self.best, self.radii = no_neighbours(place_of(radii), radii.shape[0], k), radii
        self._limits: Array | None = None
        self._merged = False
        self._limits_for, self._verify, self._allowance, self._room = limits_for, verify, allowance, room
        self._pairs: list[tuple[Array, Array, Array]] = []
        self._held = 0

    @property
    def limits(self) -> Array:
        if self._limits is None:
            self._limits = self._limits_for(self.radii)
        return self._limits

    def tighten(self, radii: Array) -> None:
        self.radii, self._limits = namespace(radii).minimum(self.radii, radii), None

    def add(self, owners: Array, rows: Array, scores: Array) -> None:
        self._pairs.append((owners, rows, scores))
        self._held += rows.shape[0]
        if self._held > self._room:
            self.settle()

    def settle(self) -> None:
        """Verify the pairs. Where there are many, the nearest go first and may rule out the rest."""
        if not self._pairs:
            return
        xp, (count, k) = namespace(self.radii), self.best.indices.shape
        owners, rows, scores = (xp.concat(parts) for parts in zip(*self._pairs, strict=True))
        shares = (0.75, 0.88, 1.0) if self._held > (4 * k + 24) * count else (1.0,)
        self._pairs, self._held = [], 0
        for share in shares:
            due = scores <= xp.take(
                self._limits_for(share * self.radii) if share < 1 else self.limits, owners
            )
            self._merge(*where_true(due, owners, rows))
            if share < 1:
                owners, rows, scores = where_true(~due, owners, rows, scores)

    def _merge(self, owners: Array, rows: Array) -> None:
        self._allowance -= rows.shape[0]
        if self._allowance < 0:
            raise NotPruning
        count, k = self.best.indices.shape
        distances = self._verify(owners, rows)
        close = distances <= namespace(rows).take(self.radii, owners)
        owners, rows, distances = where_true(close, owners, rows, distances)
        found = best_of_pairs(owners, rows, distances, count, k)
        self.best, self._merged = merge(self.best, found, k=k) if self._merged else found, True
        self.tighten(self.best.distances[:, -1])
