"""What the CPU kernels offer the planner, at costs measured on AVX-512 and scaled to narrower vectors."""

from knn_xp.kernels.cpu.copies import THIN_ROW, first_copies, worth_thinning
from knn_xp.kernels.cpu.costs import ENCODE_ROW, direct_work, selection_work
from knn_xp.kernels.cpu.direct import DirectKernel
from knn_xp.kernels.cpu.distinct import DistinctScreen
from knn_xp.kernels.cpu.formats import INT8_LEVELS
from knn_xp.kernels.cpu.jit import HAS_INTEGER_PRODUCTS, HAS_POPCOUNT, HAS_VNNI, NARROWER
from knn_xp.kernels.cpu.matrix import copied_bytes
from knn_xp.kernels.cpu.screen import CodeScreen
from knn_xp.metrics import LANES, Metric
from knn_xp.search.engines import Code, Cost, Engine, Trees

# One instruction on one 32-bit word of one pair.
_STEP = 0.01 * NARROWER
_INTEGER_STEP = _STEP * (1 if HAS_VNNI else 2)


def _codes(metric: Metric, width: int) -> list[Code]:
    differences = Code("float32", Cost(8 * _STEP, 1.1 * _STEP), 2.0**22)
    if metric.norm != 2:
        as_bytes = Code("uint8", Cost(6 * _STEP, _INTEGER_STEP / 2), 50, 1)
        return [as_bytes] if metric.p == 0 else [differences] if width <= 16 else [as_bytes, differences]
    if width <= 4:
        return [differences]
    if not HAS_INTEGER_PRODUCTS:
        return [Code("float32 products", Cost(5 * _STEP, _STEP), 2.0**10), differences]
    int8 = Code("int8", Cost(8 * _STEP, _INTEGER_STEP / 4), INT8_LEVELS, 1)
    return [int8, Code("int16", Cost(8 * _STEP, _INTEGER_STEP / 2), 2.0**13, 2), differences]


COMPILED = Engine(
    DirectKernel,
    CodeScreen,
    _codes,
    setup=5e5,
    encode_row=ENCODE_ROW,
    direct_work=direct_work,
    verify_cost=Cost(5, 0.06 * NARROWER),
    selection_work=lambda rows, k: 60 + 1.4 * selection_work(rows, k),
    scattered_byte=0.06,
    projecting=0.028,
    store_column=0.3,
    copied_bytes=copied_bytes,
    spare_survivor=14,
    most_axes=128,
    first_copies=first_copies,
    thin_row=THIN_ROW,
    worth_thinning=worth_thinning,
    distinct=DistinctScreen,
    panel_rows=LANES,
    eagerness=2,
    bit_code=Code("bits", Cost(3 * _STEP, _STEP * (1.5 if HAS_POPCOUNT else 4) / 32), 1, 1 / 8),
    trees=Trees(
        Cost(45, 3),
        0.7,
        lambda guide: 32 if guide.width <= 4 else 64 if guide.axes is None else 96,
        Cost(170, 20),
        550,
    ),
)
