"""The number formats that the compiled screen compares, and the rounding that each comparison adds."""

import functools
from typing import NamedTuple

from knn_xp.kernels.cpu.distance import MAX_NORM
from knn_xp.kernels.cpu.jit import HAS_VNNI, inline, shared
from knn_xp.metrics import LANES

# Codes are packed into 32-bit words.
BITS, UINT8, INT8, INT16, FLOAT32 = range(5)
VALUES_IN_A_WORD = (32, 4, 4, 2, 1)

# Without VNNI, neighbouring byte products are added in 16 bits, and 2 * (90 + 90) * 90 is the most that fits.
INT8_LEVELS = 127 if HAS_VNNI else 90

# How two words are compared. The first four make a score from a product and the two rows' own terms.
(DOT_INT8, DOT_INT16, DOT_FLOAT32, SUM_UINT8, SQUARES_FLOAT32, SQUARES_BITS, SUM_FLOAT32, SUM_BITS) = range(8)
MAX_FLOAT32, MAX_UINT8, COUNT_UINT8 = range(8, 11)
# The exact squared distance of two rows of bytes, from their product and own terms that are held as int32.
SQUARES_UINT8 = 11

# What is kept beside each code. The point is within BELOW of the decoded code, so the distance between codes
# less both slacks is a lower bound. ABOVE is the slack for upper bounds, and infinite where there is none.
# One unit of an integer code is STEP. OWN is the code's own term in a score made from a product. A query's
# TOTAL, the sum of its int8 code, cancels the offset that makes the rows' int8 codes unsigned.
BELOW, ABOVE, STEP, OWN, TOTAL = range(5)
ROW_TERMS, QUERY_TERMS = TOTAL, TOTAL + 1


@inline
def term_place(row: int, term: int) -> int:
    """Return where a row's term lies in flat panels of shape (panels, ROW_TERMS, 32)."""
    return (row & -LANES) * ROW_TERMS + term * LANES + (row & (LANES - 1))


class Format(NamedTuple):
    """A number format and its comparison.

    ``cancellation`` bounds the rounding in a score made from a product, as a share of the two own terms.
    ``stretch`` exceeds 1 by more than any other rounding in the distance between two codes, relative to its size.
    ``spread`` is the metric's, and widens upper bounds.
    """

    code: int
    comparison: int
    norm: int
    words: int
    cancellation: float
    stretch: float
    spread: float


_FORMATS = {
    ("bits", 0): (BITS, SUM_BITS),
    ("bits", 1): (BITS, SUM_BITS),
    ("bits", 2): (BITS, SQUARES_BITS),
    ("uint8", 0): (UINT8, COUNT_UINT8),
    ("uint8", 1): (UINT8, SUM_UINT8),
    ("uint8", MAX_NORM): (UINT8, MAX_UINT8),
    ("int8", 2): (INT8, DOT_INT8),
    ("int16", 2): (INT16, DOT_INT16),
    ("float32 products", 2): (FLOAT32, DOT_FLOAT32),
    ("float32", 1): (FLOAT32, SUM_FLOAT32),
    ("float32", 2): (FLOAT32, SQUARES_FLOAT32),
    ("float32", MAX_NORM): (FLOAT32, MAX_FLOAT32),
}


def code_bytes(name: str | None, width: int) -> int:
    """Return the memory that a row's code and terms take."""
    code = next(code for (known, _), (code, _) in _FORMATS.items() if known == name)
    return 4 * (-(-width // VALUES_IN_A_WORD[code]) + ROW_TERMS)


@shared
def summation(width: int) -> float:
    """Bound the relative error of any float32 sum of so many terms of one sign."""
    return (width + 32) * 2.0**-23


@functools.lru_cache(64)
def format_of(name: str | None, norm: int, width: int, spread: float = 1.0) -> Format:
    code, comparison = _FORMATS[name or "", norm]
    # Integer products are exact, and leave a dozen float32 roundings in a score.
    cancellation = (
        summation(width) if comparison == DOT_FLOAT32 else 2.0**-20 if comparison <= SUM_UINT8 else 0.0
    )
    # Only sums of float32 differences err by the width, and a root halves the error.
    additions = {SUM_FLOAT32: width, SQUARES_FLOAT32: width / 2}.get(comparison, 0)
    stretch = 1 + (1.01 * additions + 64) * 2.0**-24
    return Format(code, comparison, norm, -(-width // VALUES_IN_A_WORD[code]), cancellation, stretch, spread)
