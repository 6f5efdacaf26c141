"""Time the fixed workloads beside the peers: build plus search, kernels warm, the median of several runs."""

import argparse
from typing import Any

from benchmarks import backends, results
from benchmarks.datasets import HOW_TO_GET, MissingData
from benchmarks.tables import duration, mebibytes, speed_table
from benchmarks.timing import OURS, race
from benchmarks.workloads import WORKLOADS


def _show(name: str, result: dict[str, Any]) -> None:
    print(f"{name}: {result['workload']}")
    print(f"  {result['plan']}; {mebibytes(result['working_bytes'])} of working memory")
    for contestant, entry in result["contestants"].items():
        label = f"{contestant} ({entry['way']})"
        print(f"  {label:32}{duration(entry['seconds']):>10}{entry['wrong']:>8,} wrong")
    if result["not_installed"]:
        print(f"  not installed: {', '.join(result['not_installed'])}")
    print(f"  {result['checked']}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each contestant (default 3)")
    parser.add_argument("--no-peers", action="store_true", help="time knn_xp alone, and store nothing")
    parser.add_argument(
        "--backends", nargs="?", const="all", choices=["all", "gpu"], help="compare array libraries instead"
    )
    arguments = parser.parse_args()
    if arguments.backends:
        return backends.main(arguments.only, arguments.repeats, arguments.backends == "gpu")

    finished, skipped = {}, []
    for name in arguments.only or WORKLOADS:
        try:
            workload = WORKLOADS[name]()
        except MissingData:
            skipped.append(name)
            continue
        finished[name] = race(workload, arguments.repeats, peers=not arguments.no_peers)
        _show(name, finished[name])
        if not arguments.no_peers:
            results.save(f"speed-{name}", {name: finished[name]})
    if finished:
        print(speed_table(finished))
    if skipped:
        print(f"\nSkipped {', '.join(skipped)}.\n{HOW_TO_GET}")
    if any(result["contestants"][OURS]["wrong"] for result in finished.values()):
        raise SystemExit("knn_xp returned wrong neighbours.")


if __name__ == "__main__":
    main()
