"""Print the stored results as Markdown, and chart the fixed workloads."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import FOLDER
from benchmarks.tables import Results, details_table, duration, growth_table, speed_table, sweep_summary
from benchmarks.timing import OURS
from benchmarks.workloads import WORKLOADS

_OUR_COLOUR, _PEER_COLOUR, _WRONG_COLOUR = "#1769aa", "#b4bcc4", "#c62828"
_PANELS_ACROSS = 3
# Longer bars are cut short, so that one very slow peer does not flatten the comparison that matters.
_LONGEST_BAR = 4


def chart(results: Results, machine: str, path: Path) -> None:
    """Draw one panel a workload, with a bar for each contestant's time and its wrong queries beside it."""
    down = -(-len(results) // _PANELS_ACROSS)
    figure = Figure(figsize=(12, 0.6 + 1.9 * down), layout="constrained")
    figure.suptitle(
        f"Time to build and search (shorter is better), and queries with wrong neighbours\n{machine}"
    )
    for number, (name, result) in enumerate(results.items(), 1):
        _panel(figure.add_subplot(down, _PANELS_ACROSS, number), name, result)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, name: str, result: dict[str, Any]) -> None:
    contestants = result["contestants"]
    times = sorted(entry["seconds"] for entry in contestants.values())
    longest = max(contestants[OURS]["seconds"], min(times[-1], _LONGEST_BAR * times[:2][-1]))
    for place, (contestant, entry) in enumerate(contestants.items()):
        length, wrong = min(entry["seconds"], longest), entry["wrong"]
        axes.barh(place, length, 0.72, color=_OUR_COLOUR if contestant == OURS else _PEER_COLOUR)
        if length < entry["seconds"]:
            axes.barh(place, 0.05 * longest, 0.8, left=0.85 * longest, color="white")
        beside: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": 9}
        label = axes.annotate(duration(entry["seconds"]), (length, place), (4, 0), **beside)
        if wrong:
            axes.annotate(f"{wrong:,} wrong", (1, 0.5), (5, 0), label, color=_WRONG_COLOUR, **beside)
    axes.set_title(name, fontsize=10.5, fontweight="bold", loc="left", x=-0.3, pad=16)
    axes.text(-0.3, 1.03, result["workload"], fontsize=8, transform=axes.transAxes)
    axes.set_yticks(range(len(contestants)), list(contestants), fontsize=9)
    axes.set(xlim=(0, 1.75 * longest), ylim=(max(5, len(contestants)) - 0.4, -0.6), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _describe(machine: dict[str, Any]) -> str:
    return f"{machine['processor']}, {machine['threads']} threads"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("docs/speed.png"), help="where to draw the chart")
    arguments = parser.parse_args()

    paths = [*FOLDER.glob("speed-*.json"), *FOLDER.glob("sweep-*.json"), *FOLDER.glob("growth.json")]
    stored = {path.stem: json.loads(path.read_text()) for path in sorted(paths)}
    if not stored:
        raise SystemExit(f"There are no results in {FOLDER}/. Run `python -m benchmarks` first.")
    machines = " and ".join(sorted({_describe(run["machine"]) for run in stored.values()}))
    versions = {" ".join(pair) for run in stored.values() for pair in run["machine"]["versions"].items()}
    print(f"{machines}; {', '.join(sorted(versions))}.")
    fixed = {
        name: stored[f"speed-{name}"]["results"][name] for name in WORKLOADS if f"speed-{name}" in stored
    }
    if fixed:
        print(f"\n## Fixed workloads\n\n{speed_table(fixed)}\n\n{details_table(fixed)}")
        chart(fixed, machines, arguments.chart)
    for name, run in stored.items():
        if name.startswith("sweep-"):
            print(f"\n## Sweep, seed {name.removeprefix('sweep-seed-')}\n\n{sweep_summary(run['results'])}")
    if "growth" in stored:
        print(f"\n## Growth\n\n{growth_table(stored['growth']['results'])}")


if __name__ == "__main__":
    main()
