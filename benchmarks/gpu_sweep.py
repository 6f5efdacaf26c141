"""Race float32 PyTorch on a GPU over random workloads, with the arrays already on the device."""

import argparse
import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from benchmarks import backends, results
from benchmarks.checking import count_wrong
from benchmarks.synthetic import random_cell
from benchmarks.tables import duration, ratio
from benchmarks.timing import OURS
from benchmarks.workloads import Workload

_PEER = "matmul + topk"
# From jobs that are over in a launch or two, to those that take the peer a tenth of a second.
_WORK = 1e8, 2e12


def _race(workload: Workload) -> dict[str, Any]:
    # The peer cannot leave a row out, so here every row finds itself.
    workload = replace(workload, queries=workload.searched)
    devices = {device.name: device for device in backends.devices()}
    contestants = {
        OURS: (devices["cupy"], functools.partial(backends.ours, expected_queries=len(workload.searched))),
        _PEER: (devices["torch cuda"], functools.partial(backends.torch_topk, dtype="float32")),
    }
    measured = {name: backends.measure(*how, workload, 3) for name, how in contestants.items()}
    wrong, _ = count_wrong(workload, [answer for answer, _ in measured.values()], effort=1e8)
    entries = {
        name: entry | {"wrong": count}
        for (name, (_, entry)), count in zip(measured.items(), wrong, strict=True)
    }
    return {"workload": str(workload), "contestants": entries}


def _speed_up_with_build(cell: dict[str, Any]) -> float:
    ours, peer = (entry["build"] + entry["seconds"] for entry in cell["contestants"].values())
    return peer / ours


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=int, default=40)
    arguments = parser.parse_args()
    if not {"cupy", "torch cuda"} <= {device.name for device in backends.devices()}:
        raise SystemExit("This needs a GPU that both CuPy and PyTorch can use.")

    with ThreadPoolExecutor() as pool:
        drawn = list(
            pool.map(lambda number: random_cell(arguments.seed, number, *_WORK), range(arguments.cells))
        )
    cells = {}
    for name, workload in drawn:
        cell = cells[name] = _race(workload)
        ours, peer = cell["contestants"].values()
        print(
            f"{name}: {cell['workload']}\n  {duration(ours['build'])} + {duration(ours['seconds'])}, "
            f"{ratio(results.speed_up(cell))} the peer, {ratio(_speed_up_with_build(cell))} with the build; "
            f"{ours['wrong']} wrong against {peer['wrong']}",
            flush=True,
        )
    results.save(f"gpu-sweep-seed-{arguments.seed}", cells)
    print(f"\nOn {backends.card()}:")
    for label, speed_up in (("search alone", results.speed_up), ("with the build", _speed_up_with_build)):
        ratios = [speed_up(cell) for cell in cells.values()]
        mean, lost = statistics.geometric_mean(ratios), sum(each < 1 for each in ratios)
        print(
            f"{label}: geometric mean {ratio(mean)}, worst {ratio(min(ratios))}, {lost} of {len(ratios)} lost"
        )
    if any(cell["contestants"][OURS]["wrong"] for cell in cells.values()):
        raise SystemExit("knn_xp returned wrong neighbours.")


if __name__ == "__main__":
    main()
