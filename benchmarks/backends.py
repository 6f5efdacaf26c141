"""Time the same searches on every array library and device that is here, beside the GPU peers.

The arrays are already on the device and the index is built; each time ends with a synchronisation.
"""

import contextlib
import functools
import importlib.util
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import knn_xp as kx
from benchmarks import datasets, results
from benchmarks.checking import count_wrong
from benchmarks.tables import duration, mebibytes, table
from benchmarks.timing import OURS
from benchmarks.workloads import WORKLOADS, Workload
from knn_xp.compat import to_host
from knn_xp.dispatch import gpu_count

# Build takes the training rows and returns a search, which maps queries and k to row numbers.
Search = Callable[[Any, int], Any]
Build = Callable[[Any], Search]

# The peers' tiles: as large as a GPU likes, and as a CPU's cache and memory allow.
_GPU_TILE, _CPU_TILE = 1 << 29, 1 << 24


class Device(NamedTuple):
    """A library on one device. ``peak`` runs a function and returns the most bytes that it held there."""

    name: str
    put: Callable[[np.ndarray], Any]
    wait: Callable[[Any], object]
    peak: Callable[[Callable[[], object]], int | None]
    is_gpu: bool = False


def _traced_peak(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _cupy_peak(run: Callable[[], object]) -> int:
    """Return how far the pool grew, which includes its fragments."""
    pool = importlib.import_module("cupy").get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.used_bytes()
    run()
    return pool.used_bytes() + pool.free_bytes() - before


def _torch_peak(run: Callable[[], object]) -> int:
    """Include CuPy's pool, from which the kernels take their memory."""
    cuda = importlib.import_module("torch").cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    run()
    return cuda.max_memory_allocated() - before + (_cupy_peak(run) if gpu_count() else 0)


def _unmeasured(run: Callable[[], object]) -> None:
    """PyTorch on the CPU, and JAX, have no peak that can be reset."""


def devices() -> Iterator[Device]:
    yield Device("numpy", np.asarray, id, _traced_peak)
    if gpu_count():
        import cupy

        yield Device(
            "cupy", cupy.asarray, lambda _: cupy.cuda.get_current_stream().synchronize(), _cupy_peak, True
        )
    with contextlib.suppress(ImportError):
        import torch

        yield Device("torch cpu", torch.tensor, id, _unmeasured)
        if torch.cuda.is_available():
            put = functools.partial(torch.tensor, device="cuda")
            yield Device("torch cuda", put, lambda _: torch.cuda.synchronize(), _torch_peak, True)
    with contextlib.suppress(ImportError):
        import jax

        for platform in dict.fromkeys(["cpu", jax.default_backend()]):
            put = functools.partial(jax.device_put, device=jax.devices(platform)[0])
            yield Device(f"jax {platform}", put, jax.block_until_ready, _unmeasured, platform == "gpu")


def ours(X: Any, **options: Any) -> Search:
    index = kx.Index(X, **options)
    return lambda queries, k: index.search(queries, k).indices


def torch_topk(X: Any, dtype: str) -> Search:
    import torch

    # Half precision overflows on the squares of pixels, so whole numbers are brought near 1.
    scale = 1 / 256 if dtype == "float16" and not X.is_floating_point() and X.max() > 1 else 1

    def convert(values: Any) -> Any:
        values = values.to(getattr(torch, dtype))
        return values if scale == 1 else values * scale

    rows = convert(X)
    squares, tile = (rows * rows).sum(dim=1), max(1, (_GPU_TILE if X.is_cuda else _CPU_TILE) // len(X))

    def search(queries: Any, k: int) -> Any:
        scores = (torch.addmm(squares, convert(block), rows.T, alpha=-2) for block in queries.split(tile))
        return torch.cat([block.topk(k, largest=False).indices for block in scores])

    return search


def _cupy_argpartition(X: Any) -> Search:
    import cupy

    rows = X.astype(cupy.float32)
    # argpartition makes int64 temporaries of the tile's full size.
    halves, tile = (rows * rows).sum(axis=1) / 2, max(1, _GPU_TILE // 4 // len(X))

    def search(queries: Any, k: int) -> Any:
        blocks = (
            queries[at : at + tile].astype(cupy.float32, copy=False) for at in range(0, len(queries), tile)
        )
        return cupy.concatenate(
            [(halves - block @ rows.T).argpartition(k - 1)[:, :k].copy() for block in blocks]
        )

    return search


def _flashlib(X: Any, dtype: str) -> Search:
    import torch
    from flashlib import flash_knn

    rows = X.to(getattr(torch, dtype))
    return lambda queries, k: flash_knn(queries.to(rows.dtype), rows, k, return_distances=False)


def _contestants(device: Device, workload: Workload, only_gpu: bool) -> Iterator[tuple[str, Build]]:
    indexed = functools.partial(ours, expected_queries=len(workload.searched))
    if device.name == "numpy" and gpu_count():
        yield f"{OURS}, device='cuda'", functools.partial(indexed, device="cuda")
    if device.is_gpu or device.name == "numpy" or not only_gpu:
        yield f"{OURS}, compiled", functools.partial(indexed, engine="compiled")
    if only_gpu and not device.is_gpu:
        return
    # JAX's portable engine does all but its products on one thread of the host.
    if not (only_gpu and device.name.startswith("jax")):
        yield f"{OURS}, portable", functools.partial(indexed, engine="portable")
    if device.name == "cupy":
        yield "matmul + argpartition", _cupy_argpartition
    if device.name.startswith("torch"):
        for dtype in ("float32", "float16") if device.is_gpu else ("float32",):
            yield f"matmul + topk, {dtype}", functools.partial(torch_topk, dtype=dtype)
    if device.name == "torch cuda" and importlib.util.find_spec("flashlib"):
        for dtype in ("float32", "bfloat16"):
            yield f"FlashLib, {dtype}", functools.partial(_flashlib, dtype=dtype)


def _times(function: Callable[[], Any], device: Device, repeats: int) -> list[float]:
    """Time ``repeats`` calls, or five times as many if they are quick."""
    times: list[float] = []
    while len(times) < repeats or (len(times) < 5 * repeats and sum(times) < 0.2):
        start = time.perf_counter()
        device.wait(function())
        times.append(time.perf_counter() - start)
    return times


def measure(
    device: Device, build: Build, workload: Workload, repeats: int
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a contestant's answer, and its times and peak memory."""
    X, queries = device.put(workload.X), device.put(workload.searched)
    # The first build and search compile whatever they need.
    answer = to_host(build(X)(queries, workload.k))
    builds = _times(functools.partial(build, X), device, repeats)
    run = functools.partial(build(X), queries, workload.k)
    peak, runs = device.peak(run), _times(run, device, repeats)
    times = {"seconds": statistics.median(runs), "runs": runs, "build": statistics.median(builds)}
    return answer, times | {"peak_bytes": peak}


def _labels_out(workload: Workload, repeats: int) -> dict[str, Any]:
    """Time a fitted classifier on CuPy, and count the labels that differ from those found on the CPU."""
    device = next(device for device in devices() if device.name == "cupy")
    y = np.arange(len(workload.X)) * 10 // len(workload.X)

    def build(X: Any) -> Search:
        model = kx.KNeighborsClassifier(workload.k).fit(X, device.put(y))
        return lambda queries, k: model.predict(queries)

    labels, entry = measure(device, build, workload, repeats)
    return entry | {"wrong": int((labels != kx.classify(workload.X, y, workload.searched, workload.k)).sum())}


def compare(workload: Workload, repeats: int, only_gpu: bool) -> dict[str, Any]:
    """Return every contestant's times, peak memory and wrong queries."""
    measured = {}
    for device in devices():
        for name, build in _contestants(device, workload, only_gpu):
            try:
                measured[f"{device.name}: {name}"] = measure(device, build, workload, repeats)
            except Exception as error:
                if OURS in name:
                    raise
                print(f"{name} failed on {workload}: {error!r:.200}")
    wrong, checked = count_wrong(workload, [answer for answer, _ in measured.values()], effort=4e9)
    entries = {
        name: entry | {"wrong": count}
        for (name, (_, entry)), count in zip(measured.items(), wrong, strict=True)
    }
    if gpu_count():
        entries[f"cupy: {OURS}, labels from predict"] = _labels_out(workload, repeats)
    return {"workload": str(workload), "checked": checked, "contestants": entries}


def _digit_batch() -> Workload:
    """A million queries where there is a GPU, as the batches of the other benchmarks would not fill one."""
    batch = WORKLOADS["digit-batch"]()
    return replace(batch, queries=np.tile(batch.searched, (10, 1))) if gpu_count() else batch


def _gaussian() -> Workload:
    rows = np.random.default_rng(0).standard_normal((116_384, 128), np.float32)
    return Workload(rows[:100_000], rows[100_000:], 10)


_WORKLOADS = {name: WORKLOADS[name] for name in ("fashion", "fashion-float32", "digits")}
_WORKLOADS |= {"digit-batch": _digit_batch, "gaussian": _gaussian}


def card() -> str | None:
    if not gpu_count():
        return None
    cuda = importlib.import_module("cupy").cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def main(only: list[str] | None, repeats: int, only_gpu: bool) -> None:
    if unknown := set(only or ()) - _WORKLOADS.keys():
        raise SystemExit(f"--backends has no workload {unknown.pop()}; it has {', '.join(_WORKLOADS)}.")
    gpu, ours_wrong = card(), 0
    if only_gpu and gpu is None:
        raise SystemExit("CuPy finds no GPU.")
    print(f"GPU: {gpu or 'none'}\n")
    for name in only or _WORKLOADS:
        try:
            result = compare(_WORKLOADS[name](), repeats, only_gpu) | {"gpu": gpu}
        except datasets.MissingData:
            print(f"Skipped {name}, which needs the data sets in KNN_XP_DATA.\n")
            continue
        results.save(f"backends-{name}", {name: result})
        rows = []
        for contestant, entry in result["contestants"].items():
            peak = "" if entry["peak_bytes"] is None else mebibytes(entry["peak_bytes"])
            rows.append(
                [
                    contestant,
                    duration(entry["build"]),
                    duration(entry["seconds"]),
                    peak,
                    f"{entry['wrong']:,}",
                ]
            )
            ours_wrong += entry["wrong"] * (OURS in contestant)
        print(f"{name}: {result['workload']}; {result['checked']}\n")
        print(table(["Contestant", "Build", "Search", "Peak memory", "Wrong"], rows), end="\n\n", flush=True)
    if ours_wrong:
        raise SystemExit("knn_xp returned wrong neighbours.")
