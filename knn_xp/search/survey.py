"""Measure a sample of the training rows for the planner. Nothing here can affect an answer."""

import math
from dataclasses import replace

import numpy as np

from knn_xp.caching import cached_property
from knn_xp.compat import Array, move, place_of, take_rows, to_host
from knn_xp.metrics import unit_rows
from knn_xp.search.embedding import Embedding, contracted
from knn_xp.search.plan import FindCopies
from knn_xp.search.prepare import Training, are_bytes, require_finite

_FEW_ROWS = 32
_PROBES = 32
SAMPLE_ROWS = 2048


class Survey:
    """Properties of the training rows, each measured when first asked for.

    ``size`` rows are sampled for the costlier ones. Distances are measured from some of the ``queries``, if there
    are enough, and otherwise from some of the rows.
    """

    def __init__(
        self, training: Training, size: int, find_copies: FindCopies, queries: Array | None = None
    ) -> None:
        self._training, self._find_copies = training, find_copies
        self._queries = queries if queries is not None and queries.shape[0] >= _PROBES else None
        self._count, self._width = training.rows.shape
        self._size = min(size, self._count)
        self._most = max(1, training.setting.resources.for_batch // (32 * self._width))
        self._unit = training.setting.metric.name == "cosine"

    def _sample(self, size: int) -> np.ndarray:
        sample = _spread_sample(self._training.rows, size)
        require_finite(sample)
        return sample

    @cached_property
    def _few(self) -> np.ndarray:
        return self._sample(min(self._most, max(_FEW_ROWS, 256 // self._width)))

    @cached_property
    def _extremes(self) -> tuple[float, float]:
        return float(self._few.min()), float(self._few.max())

    @cached_property
    def holds_bytes(self) -> bool:
        return are_bytes(self._few)

    @cached_property
    def as_bits(self) -> Embedding | None:
        """The map to 0 and 1, if the rows seem to hold only two values."""
        low, high = self._extremes
        few = self._few
        if not 2.0**-900 < high - low < 2.0**900 or not ((few == few.min()) | (few == few.max())).all():
            return None
        return Embedding(np.full(self._width, low), 1 / (high - low), low=0.0, high=1.0)

    @cached_property
    def as_bytes(self) -> Embedding:
        """The map to 0..255 that suits most values."""
        if self.holds_bytes:
            return Embedding(np.zeros(self._width), 1.0, low=0.0, high=255.0)
        # A row that is clipped has no upper bound, so the range reaches well past the sample's.
        points = np.abs(self.embedding.centred(self._few))
        half_range = 1.5 * min(points.max(), 16.0) or 1.0
        scale = _within_limits(self.embedding.scale * 127.5 / half_range)
        centre = np.clip(self.embedding.centre - 127.5 / scale, -1e308, 1e308)
        return Embedding(centre, scale, low=0.0, high=255.0)

    @cached_property
    def embedding(self) -> Embedding:
        """The map that centres the rows and brings them near 1, unmoved by a few outliers."""
        if not self._unit and (bits := self.as_bits) is not None:
            return Embedding(bits.centre + (self._few > bits.centre[0]).mean(axis=0) / bits.scale, bits.scale)
        rows = self._few.astype(np.float64)
        rows = unit_rows(rows) if self._unit else rows
        trim = len(rows) // 16
        middle = np.sort(rows.T, axis=1)[:, trim : len(rows) - trim]
        # The clip keeps the centre of a constant column exact.
        centre = np.clip((middle / middle.shape[1]).sum(axis=1), middle[:, 0], middle[:, -1])
        sizes = np.sort(np.abs(rows - centre).max(axis=1))
        typical = float(sizes[len(sizes) * 3 // 4] or sizes[-1] or 1.0)
        return Embedding(centre, _within_limits(1 / typical), self._unit)

    def _first_copies(self, rows: np.ndarray, copies: int) -> np.ndarray:
        return np.asarray(
            self._find_copies(
                rows, copies, self.embedding, self._training.setting.resources._replace(threads=1)
            )
        )

    @property
    def distinct_rows(self) -> float:
        """Roughly how many distinct rows there are. Those seen only once in a sample stand for the unseen."""
        return self._repeats[0]

    @property
    def copies(self) -> float:
        """Roughly how many other copies a typical row has."""
        return self._repeats[1]

    @cached_property
    def _repeats(self) -> tuple[float, float]:
        # By the birthday effect, a sample this small shows rows that have more than a few copies.
        rows = self._sample(min(self._most, 2 * math.isqrt(self._count)))
        size, distinct = len(rows), len(self._first_copies(rows, 1))
        if distinct == size:
            return self._count, 0.0
        once = 2 * distinct - len(self._first_copies(rows, 2))
        pairs = (size - once) * ((size - once) / (distinct - once) - 1)
        return distinct + once * (self._count / size - 1), pairs * self._count / size**2

    @cached_property
    def _points(self) -> np.ndarray:
        """The points of the probes, then those of a sample's distinct rows."""
        rows = self._sample(self._size)
        if self._queries is not None:
            rows = np.concatenate([_spread_sample(self._queries, _PROBES), rows])
        # The queries may themselves be training rows.
        distinct = self._first_copies(rows, 1) if self._queries is not None or self.copies else slice(None)
        points = self.embedding.centred(rows[distinct])
        return points.astype(np.float32) if self._width > 16 else points

    @cached_property
    def _distances(self) -> np.ndarray:
        """Distances from a few sampled rows to the other sampled rows, nearest first."""
        return np.sort(_probe_distances(self._points), axis=1)

    @property
    def measurable(self) -> bool:
        return len(self._points) >= 2 * _PROBES

    @cached_property
    def contrast(self) -> float:
        """How much farther a typical row is than a near one. Near 1, nothing can be skipped."""
        return _median(self._distances[:, self._distances.shape[1] // 2] / self._distances[:, 0])

    @cached_property
    def dimension(self) -> float:
        """The power of the radius by which the number of rows within it grows."""
        # The logarithms of the first and fifth distances differ by (1 + 1/2 + 1/3 + 1/4) / dimension on average.
        growth = _median(np.log(self._distances[:, 4] / self._distances[:, 0]))
        return min(max(1.9 / max(growth, 1e-9), 1.0), self._width)

    def _rank(self, k: int) -> tuple[int, float]:
        """Return the place among sampled neighbours nearest to the k-th of all, and the rank that it stands for."""
        stride = self.distinct_rows / self._distances.shape[1]
        place = min(max(1, round(k / stride)), self._distances.shape[1])
        return place - 1, place * stride

    def survivors_of_rounding(self, k: int, levels: float) -> float:
        """Estimate the rows that a query must verify when each point is rounded to +-``levels`` steps."""
        place, rank = self._rank(k)
        step = _median(np.abs(self._points[:_PROBES]).max(axis=1)) / levels
        error = 2 * step * math.sqrt(self._width / 12)
        radii = self._distances[:, place]
        radius = _median(radii) * min(1.0, k / rank) ** (1 / self.dimension)
        seen = (self._distances <= radii[:, None] + error).mean() * self.distinct_rows
        # The sample shows the k-th distance itself if k is large, but is too roughly measured for fine steps.
        if place >= 2 and levels < 500:
            return float(seen)
        return float(min(seen, k * math.exp(min(50.0, self.dimension * math.log1p(error / radius)))))

    def survivors_of_projection(self, k: int, embedding: Embedding) -> float:
        """Estimate the rows that a query must verify when only the projected points are compared."""
        share = self.share_within(k, embedding)
        # The true radius is shorter than the sample's, which helps only where the projection prunes at all.
        return float(share * self.distinct_rows * min(1.0, k / self._rank(k)[1]) ** (0.6 * (1 - share) ** 8))

    def share_within(self, k: int, embedding: Embedding) -> float:
        """Return the share of rows whose projections are within the sample's estimate of the k-th distance."""
        points, place = self._points, self._rank(k)[0]
        if embedding.axes is not None:
            count = embedding.axes.shape[1]
            points = self._projected[:, :count]
            if embedding.remainder:
                points = np.column_stack([points, self._remainders(count)])
        return float((_probe_distances(points) <= self._distances[:, place, None] * 1.001).mean())

    def share_in_reach(self, k: int, leaf_rows: int) -> float:
        """Return the share of rows in leaves that come within a query's k-th distance, were leaves round."""
        reach = self._distances[:, self._rank(k)[0]] + self._distances[:, self._rank(leaf_rows)[0]]
        return float((self._distances <= reach[:, None]).mean())

    def affordable_axes(self, nanoseconds: float) -> int:
        """Return how many principal axes can be found in about this time."""
        linear, square = 0.1 * self._size * self._width, 300 + 0.2 * self._width
        return int((math.sqrt(linear**2 + 4 * square * max(0.0, nanoseconds - 5e5)) - linear) / (2 * square))

    def find_axes(self, count: int) -> int:
        """Find up to ``count`` principal axes by subspace iteration, and return how many there are."""
        points = self._points[_PROBES:].astype(np.float32)
        lengths = np.sqrt(np.vecdot(points, points))
        # Outliers would each claim an axis.
        points /= np.maximum(lengths, 3 * _median(lengths) + 1e-30)[:, None]
        axes = _orthonormal(points.T @ (points @ points[: count + 8].T))
        axes = _orthonormal(points.T @ (points @ axes))
        self._axes = contracted(axes[:, :count]) if axes.size else axes
        self._projected = self._points.astype(np.float32, copy=False) @ self._axes
        return int(self._axes.shape[1])

    def _remainders(self, count: int) -> np.ndarray:
        points, projected = self._points, self._projected[:, :count]
        return np.sqrt(np.maximum(np.vecdot(points, points) - np.vecdot(projected, projected), 0))

    def projection(self, width: int, *, remainder: bool = True) -> Embedding:
        """Return the projection to ``width`` coordinates, the last being the remainder if that is worth having."""
        if remainder:
            # A short remainder is mostly rounding error.
            lengths = np.linalg.vector_norm(self._points[: 4 * _PROBES], axis=1)
            remainder = _median(self._remainders(width - 1)[: len(lengths)]) > 0.12 * _median(lengths)
        axes = np.ascontiguousarray(self._axes[:, : width - remainder])
        return replace(self.embedding, axes=axes, remainder=remainder)


def golden_step(count: int) -> int:
    """Return a step that visits each of ``count`` rows once, spreads out evenly, and matches no period of theirs."""
    return next(step for step in range(int(0.618 * count), 2 * count + 2) if math.gcd(step, count) == 1)


def _spread_sample(rows: Array, size: int) -> np.ndarray:
    count = rows.shape[0]
    numbers = np.arange(min(size, count)) * golden_step(count) % count
    return to_host(take_rows(rows, move(numbers, place_of(rows))))


def _probe_distances(points: np.ndarray) -> np.ndarray:
    squares = np.vecdot(points, points)
    distances = (-2 * points[:_PROBES]) @ points[_PROBES:].T
    distances += squares[:_PROBES, None]
    distances += squares[_PROBES:]
    # Below this floor the expansion shows only its own rounding.
    np.maximum(distances, np.finfo(points.dtype).eps * squares[:_PROBES, None] + 1e-30, out=distances)
    return np.sqrt(distances, out=distances)


def _orthonormal(vectors: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the columns, strongest direction first, without negligible ones."""
    wide = vectors.astype(np.float64)
    strengths, directions = np.linalg.eigh(wide.T @ wide)
    kept = np.flatnonzero(strengths > 1e-12 * strengths.max(initial=0))[::-1]
    return (wide @ (directions[:, kept] / np.sqrt(strengths[kept]))).astype(np.float32)


def _median(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 2])


def _within_limits(scale: float) -> float:
    return min(max(scale, 2.0**-900), 2.0**900)
