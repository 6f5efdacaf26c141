"""What the CPU kernels offer the planner, at costs measured on AVX-512 and scaled to narrower vectors."""

from knn_xp.kernels.cpu.copies import first_copies
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.formats import INT8_LEVELS
from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS, HAS_POPCOUNT, HAS_VNNI, VECTOR_BITS
from knn_xp.kernels.cpu.screen import CodeScreen
from knn_xp.metrics import Metric
from knn_xp.search.engines import Code, Cost, Engine, Trees

_NARROWER = 512 / VECTOR_BITS
# One instruction on one 32-bit word of one pair.
_STEP = 0.011 * _NARROWER
_INTEGER_STEP = _STEP * (1 if HAS_VNNI else 2)


def _codes(metric: Metric, width: int) -> list[Code]:
    differences = Code("float32", Cost(3 * _STEP, 1.5 * _STEP), 2.0**22)
    if metric.p != 2:
        as_bytes = Code("uint8", Cost(6 * _STEP, _INTEGER_STEP / 2), 50, 1)
        return [as_bytes] if metric.p == 0 else [differences] if width <= 16 else [as_bytes, differences]
    if width <= 4:
        return [differences]
    if not HAS_INTEGER_PRODUCTS:
        return [Code("float32 products", Cost(5 * _STEP, _STEP), 2.0**10), differences]
    int8 = Code("int8", Cost(5 * _STEP, _INTEGER_STEP / 4), INT8_LEVELS, 1)
    return [int8, Code("int16", Cost(5 * _STEP, _INTEGER_STEP / 2), 2.0**13, 2), differences]


COMPILED = Engine(
    DirectKernel,
    CodeScreen,
    _codes,
    setup=2.5e5,
    encode_row=Cost(16, 0.3 * _NARROWER),
    direct_cost=Cost(0.8, 0.07 * _NARROWER),
    verify_cost=Cost(25, 0.08 + 0.04 * _NARROWER),
    most_axes=128,
    first_copies=first_copies,
    thin_row=Cost(12, 0.3),
    eagerness=2.5,
    bit_code=Code("bits", Cost(3 * _STEP, _STEP * (1.5 if HAS_POPCOUNT else 4) / 32), 1, 1 / 8),
    trees=Trees(Cost(35, 3), 0.6, lambda guide: 32 if guide.width <= 4 else 64 if guide.axes is None else 96),
)
