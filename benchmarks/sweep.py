"""Race the peers on random workloads. Without options, also see what ten times the rows or the queries costs."""

import argparse
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import results
from benchmarks.synthetic import KINDS, LARGE_WORK, random_cell, with_unlike_queries
from benchmarks.tables import Results, duration, growth_table, mebibytes, ratio, sweep_summary
from benchmarks.timing import OURS, race
from benchmarks.workloads import Workload

_ORACLE_EFFORT = 3e8
_CALLS = 20
_GROWTH_COLUMNS = {"Gaussian": 64, "low-rank": 256, "clustered": 4, "duplicate-heavy": 32}
_GROWTH_SIZES = {"base": (30_000, 2_000), "10x rows": (300_000, 2_000), "10x queries": (30_000, 20_000)}


def _show(name: str, cell: dict[str, Any]) -> None:
    ours, flat = cell["contestants"][OURS], results.speed_up(cell, "faiss flat")
    print(f"{name}: {cell['workload']}\n  {cell['plan']}")
    print(
        f"  {duration(ours['seconds'])}, {ours['wrong']} wrong, {mebibytes(cell['working_bytes'])}; "
        f"{ratio(results.speed_up(cell))} the fastest peer ({results.fastest_peer(cell)})"
        + (f", {ratio(flat)} faiss flat" if flat else ""),
        flush=True,
    )


def _growth(seed: int, repeats: int) -> dict[str, Results]:
    most_rows, most_queries = map(max, zip(*_GROWTH_SIZES.values(), strict=True))
    measured: dict[str, Results] = {}
    for kind, columns in _GROWTH_COLUMNS.items():
        values = KINDS[kind](np.random.default_rng(seed), most_rows + most_queries, columns)
        measured[kind] = {
            size: race(Workload(values[:rows], values[-queries:], 10), repeats, peers=False, effort=0)
            for size, (rows, queries) in _GROWTH_SIZES.items()
        }
    return measured


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=int, default=60, help="how many; 0 runs only the growth check")
    parser.add_argument("--cell", type=int, nargs="+", help="run only these cells, and store nothing")
    parser.add_argument("--large", action="store_true", help="draw only large jobs")
    parser.add_argument("--unlike", action="store_true", help="make every cell's queries unlike its rows")
    parser.add_argument("--built", action="store_true", help="time one query a call on a built index")
    parser.add_argument("--metric", default="euclidean", choices=["euclidean", "cosine", "manhattan"])
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each contestant (default 3)")
    arguments = parser.parse_args()

    cells = {}
    for number in arguments.cell or range(arguments.cells):
        name, workload = random_cell(arguments.seed, number, arguments.large * LARGE_WORK)
        if arguments.unlike:
            way, workload = with_unlike_queries(workload, number)
            name += f", {way}"
        if arguments.built:
            workload = replace(workload, queries=workload.searched[:_CALLS], one_at_a_time=True)
        cells[name] = race(
            replace(workload, metric=arguments.metric), arguments.repeats, effort=_ORACLE_EFFORT
        )
        _show(name, cells[name])
    if cells:
        print(f"\n{sweep_summary(cells)}\n")
        print(
            "Each cell has a sample checked against an exact scan, and the rest against the other answers.\n"
        )
    runs = list(cells.values())
    kind = "".join(f"-{option}" for option in ("large", "unlike", "built") if getattr(arguments, option))
    kind += f"-{arguments.metric}" * (arguments.metric != "euclidean")
    if cells and not arguments.cell:
        results.save(f"sweep-seed-{arguments.seed}{kind}", cells)
    if not (arguments.cell or kind):
        growth = _growth(arguments.seed, arguments.repeats)
        results.save("growth", growth)
        print(growth_table(growth))
        runs += [run for sizes in growth.values() for run in sizes.values()]
    if any(run["contestants"][OURS]["wrong"] for run in runs):
        raise SystemExit("knn_xp returned wrong neighbours.")


if __name__ == "__main__":
    main()
