"""What the CUDA kernels offer the planner, at costs estimated for an H100."""

import functools
from dataclasses import replace

from knn_xp.kernels.cuda.code import MOST_BYTE_COLUMNS
from knn_xp.kernels.cuda.launch import readable_size
from knn_xp.kernels.cuda.screen import MeasuringScreen, TensorScreen
from knn_xp.metrics import Metric
from knn_xp.search.engines import PORTABLE_ON_GPU, Code, Cost, Engine
from knn_xp.search.portable import ProductScreen
from knn_xp.search.prepare import Training

# Ampere brought asynchronous copies, and these shapes of matrix instruction.
_LEAST_CAPABILITY = 80
# Up to this many columns, a ball of the Euclidean norm is not much larger than those of the others.
_FEW_COLUMNS = 6
# The steps that tell the planner of a code that loses nothing.
_LOSSLESS = 2.0**24


def _codes(metric: Metric, width: int, of_bytes: bool) -> list[Code]:
    halves = Code("float16", Cost(6e-4, 4.5e-6), 2.0**11, 2)
    if metric.p == 2:
        exact = of_bytes and metric.name != "cosine" and width <= MOST_BYTE_COLUMNS
        doubles = PORTABLE_ON_GPU.codes(metric, width)[-1]._replace(screen=ProductScreen)
        return [*[Code("uint8", Cost(6e-4, 2.3e-6), _LOSSLESS, 1)] * exact, halves, doubles]
    if metric.p == 0 or (metric.p == 1 and (of_bytes or width > _FEW_COLUMNS)):
        return [Code("uint8", Cost(1.5e-3, 2e-5 if metric.p else 8e-5), _LOSSLESS if of_bytes else 50, 1)]
    return [halves] * (width <= _FEW_COLUMNS)


def _direct_work(metric: Metric, rows: int, width: int, item_bytes: int, batch: int, k: int) -> float:
    return rows * (0.03 + width * (2e-4 if item_bytes == 1 else 7e-4) * (3 if metric.name == "cosine" else 1))


_FOR_FLOATS, _FOR_BYTES = (
    replace(
        PORTABLE_ON_GPU,
        direct=MeasuringScreen,
        screened=TensorScreen,
        codes=functools.partial(_codes, of_bytes=of_bytes),
        setup=3e5,
        encode_row=Cost(0.3, 0.003),
        direct_work=_direct_work,
        verify_cost=Cost(0.2, 1e-3),
        bit_code=Code("bits", Cost(6e-4, 3e-7), 1, 1 / 8),
    )
    for of_bytes in (False, True)
)


def engine_for(training: Training) -> Engine:
    """Return the kernels that suit ``training``, or the portable steps if its metric or card has none."""
    metric, backend, _ = training.setting
    xp, card = backend.work
    if (
        metric.name == "minkowski"
        or xp.cuda.runtime.is_hip
        or int(card.compute_capability) < _LEAST_CAPABILITY
    ):
        return PORTABLE_ON_GPU
    return _FOR_BYTES if readable_size(training.rows) == 1 else _FOR_FLOATS
