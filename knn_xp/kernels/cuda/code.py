"""Codes for the scan: float16, bytes or bits, with the terms that turn their sums into lower bounds.

``docs/gpu.md`` derives the terms.
"""

from typing import NamedTuple

import numpy as np

from knn_xp.compat import Array, move
from knn_xp.kernels.cuda.launch import c_type, empty, launch
from knn_xp.metrics import LANES
from knn_xp.search.embedding import UNDERFLOW, Embedding
from knn_xp.search.plan import Plan, Setting

# Rows in a strip, bytes of each in a step, and steps in the slab that a scan takes at once.
STRIP, STEP_BYTES, DEPTH = 64, 32, 2
# Squared distances between bytes stay below 2**30 up to this many columns.
MOST_BYTE_COLUMNS = 1 << 14

# (radius + slack)**2 <= (1 + t) * radius**2 + (1 + 1/t) * slack**2 separates the query's part from the row's.
_SHARE = 2.0**-9
_BITS_A_COLUMN = {"float16": 16, "uint8": 8, "bits": 1}
_FLOATS, _INTS = 1, 2
_THREADS = 256


class Bound(NamedTuple):
    """How ``settle.cu`` turns a radius into the highest score of any row within it.

    That is ``gain * reach + floor``, or with the square of ``reach = scale * Reach(radius) + slack``. The default
    is for keys that are made from the distances themselves.
    """

    scores: int = 0
    factor: float = 1.0
    offset: float = 0.0
    root: int = 0
    scale: float = 1.0
    squared: int = 0
    gain: float = 1.0
    floor: float = 0.0


class Coded(NamedTuple):
    """Codes in whole strips, each one's 32-bit term, and for queries their slack."""

    codes: Array
    terms: Array
    slacks: Array | None


def code_bytes(code: str, width: int) -> int:
    slab = STEP_BYTES * DEPTH
    return -(-width * _BITS_A_COLUMN[code] // (8 * slab)) * slab


class Coder:
    """Codes rows and queries for one plan. A pair's score is ``weight * sum`` plus the two terms."""

    def __init__(self, plan: Plan, setting: Setting, width: int) -> None:
        if plan.embedding is None or plan.code is None:
            raise ValueError("A code needs an embedding.")
        embedding, halves = plan.embedding, plan.code == "float16"
        norm = 2 if halves else int(setting.metric.p)
        self._scale = float(embedding.scale)
        self._centre = move(embedding.centre, setting.backend.work)
        self._exact_bytes = _exact_bytes(embedding, plan.code)
        self.steps = code_bytes(plan.code, width) // STEP_BYTES
        name = {"float16": "HALVES", "uint8": "BYTES" if norm == 2 else "BYTE_GAPS", "bits": "BITS"}[
            plan.code
        ]
        self.macros, self._unit_rows = (("CODE", name), ("NORM", norm)), int(embedding.unit)
        # Int scores are scaled to just under 2**30, so that a key's member number costs them little or nothing.
        highest = width * (255**norm if plan.code == "uint8" else 1)
        unit = 1 if halves else 1 << 30 - highest.bit_length()
        self.weight = unit if name == "BYTE_GAPS" else -2 * unit
        # Tensor cores truncate their sums, which errs by under two units in the last place for each term.
        summation = 2 * (width + 16) * 2.0**-23 if halves else 0.0
        kept = 0.0 if name == "BYTE_GAPS" else 1 - 2 * summation
        spread = (1 + 1 / _SHARE if norm == 2 else 1) * (1 + 2 * summation + 2.0**-40)
        self._term_factors = kept, spread, float(unit), UNDERFLOW
        factor, offset, root = setting.metric.reach(width, float(norm))
        self.bound = Bound(
            _FLOATS if halves else _INTS,
            *(float(factor), float(offset), int(root)),
            scale=self._scale if norm else 1.0,
            squared=int(norm == 2),
            gain=unit * (1 + _SHARE * (norm == 2)) * (1 + 2.0**-40),
            floor=UNDERFLOW**2,
        )

    def encode(self, rows: Array, stride: int | None = None) -> Coded:
        """Code training rows, with row ``slot * stride % count`` in each slot, or without a stride queries."""
        (count, width), are_queries = rows.shape, stride is None
        slots = -(-count // STRIP) * STRIP
        codes = empty(slots * self.steps * STEP_BYTES // 4, np.uint32)
        coded = Coded(codes, empty(slots, np.int32), empty(slots, np.float64) if are_queries else None)
        launch(
            "encode",
            (
                *self.macros,
                ("UNIT", self._unit_rows),
                ("Row", c_type(rows)),
                ("ARE_QUERIES", int(are_queries)),
            ),
            *(slots * LANES // _THREADS, _THREADS),
            *(rows, count, width, stride or 1, self._centre, self._scale, *self._exact_bytes),
            *(self.steps, *self._term_factors, *coded),
        )
        return coded


def _exact_bytes(embedding: Embedding, code: str) -> tuple[int, int]:
    """Return the bytes that become 0 and 1 in every column, if bytes can be coded without arithmetic."""
    zero, span = float(embedding.centre[0]), round(1 / embedding.scale)
    whole = zero % 1 == 0 and 0 <= zero < zero + span <= 255 and embedding.scale == 1 / span
    if whole and (code == "bits" or (zero, span) == (0, 1)) and (embedding.centre == zero).all():
        return int(zero), int(zero) + span
    return 0, 0
