"""Check two arrays, and choose how to measure them."""

import contextlib
import functools
import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from knn_xp.compat import HOST, Array, item_size, move
from knn_xp.dispatch import choose_backend
from knn_xp.inputs import as_rows, check_finite
from knn_xp.metrics import LANES, Metric, get_metric
from knn_xp.pairwise.formula import Formula
from knn_xp.pairwise.tiles import DirectFiller, Filler, ProductFiller, require_finite_distances
from knn_xp.pairwise.walk import most_rows, walk
from knn_xp.resources import choose_resources, single_threaded_blas
from knn_xp.search.engines import PORTABLE, Cost, wants_kernels
from knn_xp.search.plan import NotFinite, Setting

if TYPE_CHECKING:
    from knn_xp.kernels.cpu.pairwise import DirectKernelFiller


class _Way(NamedTuple):
    """What a way to measure costs, in nanoseconds on one core. That matters only to speed."""

    setup: float
    row: Cost
    pair: Cost

    def cost(self, height: int, length: int, width: int) -> float:
        return self.setup + (height + length) * self.row(width) + height * length * self.pair(width)


_LIBRARY_PRODUCTS = _Way(4e4, Cost(10, 0.8), Cost(2, 0.03))
_KERNEL_PRODUCTS = _Way(5e4, Cost(10, 0.3), Cost(0.5, 0.008))
_KERNEL_DIFFERENCES = _Way(1.5e4, Cost(10, 0.3), Cost(0.4, 0.014))
_KERNEL_DIRECT, _KERNEL_QUICK, _KERNEL_COSINE = (
    _Way(0, Cost(10, 0), pair) for pair in (Cost(1.5, 0.08), Cost(1, 0.03), Cost(5, 0.11))
)
# What checking, planning and starting threads add to a job that is not done in one call of a kernel.
_OUTSIDE_A_KERNEL = 1e5
# Such a call may copy its arrays whole.
_MOST_VALUES = 1 << 22
_KERNELS = "knn_xp.kernels.cpu.pairwise"
_WORTH_THREADS = 2e5
_WORTH_A_TRIAL = 2e6
# Doing this share of pairs again costs about as much as the products did.
_MOST_DOUBT = 0.06
# From this many columns on, copying a tile across the diagonal is quicker than the kernels' sums.
_WORTH_MIRRORING = 64


def pairwise_distances(
    A: Any,
    B: Any = None,
    *,
    metric: str = "euclidean",
    p: float | None = None,
    engine: str = "auto",
    device: str | None = None,
    memory_limit: int | str | None = None,
    n_jobs: int | None = None,
) -> Array:
    """Return the distance from each row of ``A`` to each row of ``B``.

    >>> pairwise_distances([[0, 0], [3, 4]], [[3, 4], [6, 8], [0, 1]]).round(2)
    array([[ 5.  , 10.  ,  1.  ],
           [ 0.  ,  5.  ,  4.24]])

    Each entry is within 1e-10 of the distance that a search reports, relative to its own size, or within 1e-4
    if both arrays are float32. So equal rows are at exactly 0.

    Parameters
    ----------
    A : array of shape (m, columns) or (m, height, width)
        Its library and device decide where the work runs.
    B : array of shape (n, columns) or (n, height, width), optional
        Without it ``A`` is measured against itself, and the result is exactly symmetric.
    metric, p, engine, device, memory_limit, n_jobs
        As for `knn_xp.Index`. The result does not count towards ``memory_limit``.

    Returns
    -------
    array of shape (m, n), float64
        Where ``A`` is, in float32 if that device has no float64.
    """
    if p is device is memory_limit is n_jobs is None and engine in ("auto", "compiled"):
        small = _small_matrix(A, A if B is None else B, metric)
        if small is not None:
            return small
    left, item_shape = as_rows(A, "A")
    right = left if B is None or B is A else _matching_rows(B, item_shape)
    backend = choose_backend(left, engine, device, right.shape[0])
    backend.accept(right, "B")
    setting = Setting(get_metric(metric, p), backend, choose_resources(backend.work, n_jobs, memory_limit))
    if backend.work is HOST:
        on_host = move(left, HOST)
        left, right = on_host, on_host if right is left else move(right, HOST)
    stays = backend.work.xp is backend.home.xp or backend.home.gpu is not None
    gathered = backend.work if stays else HOST
    wide = backend.home is HOST or backend.home.has_float64
    with backend.current():
        matrix = gathered.xp.empty(
            (left.shape[0], right.shape[0]),
            dtype=gathered.xp.float64 if wide else gathered.xp.float32,
            device=gathered.device,
        )
    try:
        if 0 in matrix.shape:
            _check_values(left, right)
        else:
            with np.errstate(all="ignore"), backend.current():
                _measure(left, right, matrix, setting, engine)
            if not wide:
                require_finite_distances(matrix)
    except NotFinite:
        _check_values(left, right)
        raise ValueError(
            f"Some {setting.metric.name} distances exceed the largest {matrix.dtype} "
            f"({float(gathered.xp.finfo(matrix.dtype).max):.2g}). Scale the data down."
        ) from None
    return move(matrix, backend.home)


def _small_matrix(A: Any, B: Any, metric: Any) -> np.ndarray | None:
    """Measure plain NumPy rows pair by pair, or return None to leave the job, and any fault in it, to the rest."""
    if not (type(A) is type(B) is np.ndarray and type(metric) is str and _KERNELS in sys.modules):
        return None
    job = _small_job(metric, A.shape, B.shape, A.dtype, B.dtype)
    if job is None:
        return None
    matrix, finite = job[0].measure(A, B, job[1])
    return matrix if finite else None


@functools.lru_cache(256)
def _small_job(
    name: str, ours: tuple[int, ...], theirs: tuple[int, ...], *dtypes: np.dtype
) -> "tuple[DirectKernelFiller, float] | None":
    """Return what measures a job pair by pair and the nanoseconds that takes, if nothing else would be faster."""
    from knn_xp.kernels.cpu.pairwise import DirectKernelFiller

    if not (len(ours) == len(theirs) == 2 and ours[1] == theirs[1] and 0 not in ours + theirs):
        return None
    metric, (height, width), length = get_metric(name), ours, theirs[0]
    # A Hamming distance does not show that a value was NaN.
    if not all(dtype.kind in ("biu" if metric.name == "hamming" else "biuf") for dtype in dtypes):
        return None
    costs = _kernel_costs(metric, height, length, width, dtypes)
    work = costs.pop(None)
    if work > _OUTSIDE_A_KERNEL + min(costs.values()) or max(height, length) * width > _MOST_VALUES:
        return None
    return DirectKernelFiller(metric, may_round=_may_round(height, length, dtypes)), work


def _may_round(height: int, length: int, dtypes: tuple[np.dtype, ...]) -> bool:
    """Tell whether pairs may be estimated in float32, which pays only with several rows on each side."""
    return min(height, length) >= 4 and all(dtype == np.float32 for dtype in dtypes)


def _kernel_costs(
    metric: Metric, height: int, length: int, width: int, dtypes: tuple[np.dtype, ...]
) -> dict[_Way | None, float]:
    """Return the cost of each way that takes panels and, under None, of measuring pair by pair."""
    ways = [_KERNEL_PRODUCTS] * (metric.p == 2) + [_KERNEL_DIFFERENCES] * (
        metric.name not in ("cosine", "minkowski")
    )
    costs: dict[_Way | None, float] = {
        way: way.cost(height, -(-length // LANES) * LANES, width) for way in ways
    }
    quick = _may_round(height, length, dtypes) or all(dtype == np.uint8 for dtype in dtypes)
    direct = _KERNEL_COSINE if metric.name == "cosine" else _KERNEL_QUICK if quick else _KERNEL_DIRECT
    return costs | {None: direct.cost(height, length, width)}


def _matching_rows(B: Any, item_shape: tuple[int, ...]) -> Array:
    rows, shape = as_rows(B, "B")
    if shape != item_shape and (
        rows.shape[1] != math.prod(item_shape) or min(len(shape), len(item_shape)) > 1
    ):
        raise ValueError(f"The rows of A have shape {item_shape}, but those of B have shape {shape}.")
    return rows


def _check_values(left: Array, right: Array) -> None:
    check_finite(left, "A")
    if right is not left:
        check_finite(right, "B")


def _measure(left: Array, right: Array, matrix: Array, setting: Setting, engine: str) -> None:
    metric, on_host = setting.metric, setting.backend.work is HOST
    filler: Filler
    (height, width), length = left.shape, right.shape[0]
    directly = height * PORTABLE.direct_work(metric, length, width, item_size(left), height, 1)
    cost = min(directly, _LIBRARY_PRODUCTS.cost(height, length, width) if metric.p == 2 else math.inf)
    loaded = engine == "auto" and _KERNELS in sys.modules
    compiled = on_host and not metric.needs_pow and (loaded or wants_kernels(engine, cost))
    # In the kernels a bad row gives itself away by its distances, except under Hamming.
    if not compiled or metric.name == "hamming":
        _check_values(left, right)
    if compiled:
        filler, cost = _choose_kernel(left, right, setting)
    elif cost < directly:
        formula = Formula(left, right, metric, setting.backend.work, expands=True, may_round=False)
        filler = ProductFiller(setting, width, formula)
    else:
        filler = DirectFiller(setting, width)
    # Only a library's matrix product may differ on the two sides of the diagonal.
    mirror = left is right and (not compiled or (width >= _WORTH_MIRRORING and cost > _WORTH_THREADS))
    threads = setting.resources.threads if cost > _WORTH_THREADS else 1
    uses_blas = on_host and isinstance(filler, ProductFiller) and cost > _WORTH_THREADS
    with single_threaded_blas() if uses_blas else contextlib.nullcontext():
        walk(left, right, matrix, filler, setting, threads, mirror)


def _choose_kernel(left: np.ndarray, right: np.ndarray, setting: Setting) -> tuple[Filler, float]:
    from knn_xp.kernels.cpu.pairwise import DirectKernelFiller, PanelFiller

    metric, (height, width), length = setting.metric, left.shape, len(right)
    costs = _kernel_costs(metric, height, length, width, (left.dtype, right.dtype))
    way = min(costs, key=costs.__getitem__) if most_rows(setting, width) >= LANES else None
    if way is None:
        return DirectKernelFiller(
            metric, may_round=_may_round(height, length, (left.dtype, right.dtype))
        ), costs[way]

    def panels(*, expands: bool, may_round: bool = True) -> PanelFiller:
        return PanelFiller(
            metric, width, Formula(left, right, metric, HOST, expands=expands, may_round=may_round)
        )

    filler = panels(expands=way is _KERNEL_PRODUCTS)
    if (
        way is _KERNEL_PRODUCTS
        and costs[way] > _WORTH_A_TRIAL
        and filler.share_in_doubt(left, right) > _MOST_DOUBT
    ):
        # Rows in tight clusters cancel. Differences do not, and float64 has digits to spare.
        filler = panels(expands=True, may_round=False) if metric.name == "cosine" else panels(expands=False)
    return filler, costs[way]
