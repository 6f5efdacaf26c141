"""Beyond one process's memory and beyond one worker: ``python -m benchmarks.scaling``."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

import knn_xp as kx
from benchmarks import results
from benchmarks.tables import duration, mebibytes, table

COLUMNS, K = 128, 10
WORKERS_TARGET, MAP_TARGET = 1.6, 0.7
# Room for Python, NumPy, Numba and the default `memory_limit`.
CAP = 768 << 20
_BLOCK_ROWS = 1 << 16


def _gaussian(seed: int, rows: int) -> np.ndarray:
    """Return rows in which no tree or projection can prune, so that time is in proportion to size."""
    return np.random.default_rng(seed).standard_normal((rows, COLUMNS), np.float32)


def _timed(job: Callable[[], kx.Neighbours], repeats: int) -> tuple[float, kx.Neighbours]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        found = job()
        times.append(time.perf_counter() - start)
    return statistics.median(times), found


def _warm_up() -> None:
    kx.kneighbors(_gaussian(0, 50_000), _gaussian(1, 2000), K, engine="compiled")


def _on_cluster(workers: int, X: Any, queries: Any, repeats: int) -> tuple[float, kx.Neighbours]:
    """Time making the data, building the shards, searching and fetching the answers."""
    from distributed import Client, LocalCluster

    # Even without a dashboard the scheduler serves health pages.
    pages = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=pages,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(_warm_up)

        def job() -> kx.Neighbours:
            lazy = kx.distributed.kneighbors(X, queries, K, client=client)
            return kx.Neighbours(*client.compute(list(lazy), sync=True))

        return _timed(job, repeats)


def two_workers_against_one(size: float, repeats: int) -> dict[str, Any]:
    import dask.array as da

    rows, count = int(1_000_000 * size), int(120_000 * size)
    random = da.random.default_rng(0)

    def gaussian(length: int, blocks: int) -> Any:
        return random.standard_normal((length, COLUMNS), chunks=(-(-length // blocks), -1), dtype=np.float32)

    X, queries = gaussian(rows, 2), gaussian(count, 12)
    (one, expected), (two, found) = (_on_cluster(workers, X, queries, repeats) for workers in (1, 2))
    sample = slice(0, count, -(-count // 200))
    alone = kx.kneighbors(X.compute(), queries.compute()[sample], K)
    return {
        "job": f"{rows:,} x {COLUMNS} float32, {count:,} queries, k={K}",
        "baseline": ("one worker", one),
        "contender": ("two workers", two),
        "target": WORKERS_TARGET,
        "equal": np.array_equal(found, expected) and np.array_equal(alone, [part[sample] for part in found]),
    }


def _search_file(path: Path, count: int, repeats: int, *, capped: bool) -> tuple[float, kx.Neighbours]:
    """Time a search of the file mapped under the cap, or loaded beforehand with memory to spare."""
    import resource

    _warm_up()
    if capped:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    X, queries = np.load(path, mmap_mode="r" if capped else None), _gaussian(1, count)
    if capped:
        return _timed(lambda: kx.kneighbors(X, queries, K), repeats)
    # In memory the rows can be searched by chunks or prepared whole, and the faster way counts.
    ways = [
        lambda: kx.kneighbors(X, queries, K),
        lambda: kx.kneighbors(X, queries, K, memory_limit=4 * X.nbytes),
    ]
    return min((_timed(way, repeats) for way in ways), key=lambda timing: timing[0])


def map_against_memory(size: float, repeats: int) -> dict[str, Any]:
    blocks, count = max(1, int(4 * CAP * size) // (_BLOCK_ROWS * COLUMNS * 4)), max(1, int(10_000 * size))
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "X.npy"
        X = np.lib.format.open_memmap(path, "w+", np.float32, (blocks * _BLOCK_ROWS, COLUMNS))
        for block in range(blocks):
            X[block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS] = _gaussian(2 + block, _BLOCK_ROWS)
        X.flush()
        job = f"{len(X):,} x {COLUMNS} float32 ({mebibytes(X.nbytes)}), {count:,} queries, k={K}"
        del X
        for capped in (False, True):
            # Each thread of BLAS reserves a buffer that the cap would count, so both runs get one.
            with (
                mock.patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"),
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                timings.append(process.submit(_search_file, path, count, repeats, capped=capped).result())
    (in_memory, expected), (mapped, found) = timings
    return {
        "job": job,
        "baseline": ("in memory", in_memory),
        "contender": (f"mapped, process capped at {mebibytes(CAP)}", mapped),
        "target": MAP_TARGET,
        "equal": np.array_equal(found, expected),
    }


PARTS = {"workers": two_workers_against_one, "map": map_against_memory}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--size", default=1.0, type=click.FloatRange(0.001), help="Scale the rows and the queries.")
@click.option("--repeats", default=3, type=click.IntRange(1), help="Runs of which the median is taken.")
def main(parts: tuple[str, ...], size: float, repeats: int) -> None:
    """Time two single-thread Dask workers against one, and a memory map under a cap against memory.

    The first needs Dask, and the second Linux, 3 GiB of temporary disk and 8 GiB of memory.
    """
    measured = {name: PARTS[name](size, repeats) for name in parts or PARTS}
    rows = []
    for result in measured.values():
        gain = result["baseline"][1] / result["contender"][1]
        rows.append(
            [
                result["job"],
                *(
                    f"{name}: {duration(seconds)}"
                    for name, seconds in (result["baseline"], result["contender"])
                ),
                f"{gain:.2f}x",
                f"{result['target']}x{', missed' if gain < result['target'] else ''}",
                "equal" if result["equal"] else "DIFFERENT",
            ]
        )
    click.echo(table(["Job", "Baseline", "Contender", "Speed", "Target", "Answers"], rows))
    click.echo(f"\nSaved {results.save('scaling', measured)}.")
    if not all(result["equal"] for result in measured.values()):
        raise click.ClickException("The answers differ.")


if __name__ == "__main__":
    main()
