"""The product screen on tensor cores, and what it offers the planner."""

import functools
from dataclasses import replace
from typing import Any

from knn_xp.compat import Array
from knn_xp.kernels.cuda.code import MOST_BYTE_COLUMNS, TensorCode
from knn_xp.kernels.cuda.gemm import ALIGNMENT, dot_products
from knn_xp.kernels.cuda.launch import launch, readable, readable_size
from knn_xp.metrics import LANES, SAFE_SUMS, Metric
from knn_xp.search.engines import PORTABLE_ON_GPU, Code, Cost, Engine
from knn_xp.search.plan import Plan, Setting
from knn_xp.search.portable import ProductScreen, Scores
from knn_xp.search.prepare import Training
from knn_xp.search.product import ProductCode

# Turing brought int8 to tensor cores.
_LEAST_CAPABILITY = 75


class TensorScreen(ProductScreen):
    """`ProductScreen` with kernels to encode, scan and verify, under the same tiles, thresholds and merge."""

    engine = "compiled"

    def __init__(self, rows: Array, plan: Plan, setting: Setting) -> None:
        super().__init__(readable(rows), plan, setting)

    @staticmethod
    def _code_type(plan: Plan) -> type[Any]:
        return ProductCode if plan.code == "float64" else TensorCode

    @classmethod
    def row_bytes(cls, rows: Array, plan: Plan) -> int:
        # A copy is allowed for, as rows of another dtype or order need one.
        return super().row_bytes(rows, plan) + int(rows.shape[1]) * readable_size(rows)

    def _scan(self, codes: Array, first: int, group: int, groups: int) -> tuple[Scores, Array]:
        code, xp = self._code, self._setting.backend.work.xp
        if not isinstance(code, TensorCode):
            return super()._scan(codes, first, group, groups)
        tile = self._codes[first : first + -(-group * groups // ALIGNMENT) * ALIGNMENT]
        products = dot_products(code.coordinates(codes), code.coordinates(tile))
        terms, (count, stride) = xp.ascontiguousarray(code.terms(tile)), products.shape
        minima = xp.empty((count, groups), dtype=terms.dtype)
        launch(f"scan_{terms.dtype.name}", minima.size, products, count, stride, terms, group, groups, minima)

        def scores(owners: Array, columns: Array) -> Array:
            rows = columns[:, None] + groups * xp.arange(group)
            return terms.take(rows) - 2 * products.take(rows + stride * owners[:, None])

        return scores, minima

    def _verify(self, queries: Array, owners: Array, rows: Array) -> Array:
        metric, xp = self._setting.metric.name, self._setting.backend.work.xp
        if metric == "cosine":
            return super()._verify(queries, owners, rows)
        queries, held, pairs = readable(queries), self._rows, rows.shape[0]
        distances = xp.empty(pairs, dtype=xp.float64)
        launch(
            "verify",
            LANES * pairs,
            *(queries, queries.dtype.itemsize, held, held.dtype.itemsize, held.shape[1]),
            *(xp.ascontiguousarray(numbers, xp.int64) for numbers in (owners, rows)),
            *(pairs, int(metric == "euclidean"), *SAFE_SUMS, distances),
        )
        return distances


def _codes(metric: Metric, width: int, of_bytes: bool) -> list[Code]:
    # Bytes lose nothing to their code, which the planner is told by giving it as many steps as float64.
    exact = [Code("uint8", Cost(0.003, 2e-6), 2.0**24, 1)] if of_bytes else []
    return [*exact, Code("float16", Cost(0.003, 4e-6), 2.0**11, 2), PORTABLE_ON_GPU.codes(metric, width)[-1]]


_FOR_FLOATS, _FOR_BYTES = (
    replace(
        PORTABLE_ON_GPU,
        screened=TensorScreen,
        codes=functools.partial(_codes, of_bytes=of_bytes),
        setup=0.0,
        encode_row=Cost(0.1, 0.003),
        verify_cost=Cost(2, 0.003),
    )
    for of_bytes in (False, True)
)


def engine_for(training: Training) -> Engine:
    """Return the kernels that suit ``training``, or the portable steps if its metric or card has none."""
    rows, (metric, backend, _) = training.rows, training.setting
    xp, card = backend.work
    if metric.p != 2 or xp.cuda.runtime.is_hip or int(card.compute_capability) < _LEAST_CAPABILITY:
        return PORTABLE_ON_GPU
    exact = readable_size(rows) == 1 and metric.name != "cosine" and rows.shape[1] <= MOST_BYTE_COLUMNS
    return _FOR_BYTES if exact else _FOR_FLOATS
