"""Results as Markdown, which reads well in a terminal too."""

import statistics
from typing import Any

from benchmarks.peers import PEERS
from benchmarks.results import fastest_peer, speed_up
from benchmarks.timing import OURS

Results = dict[str, dict[str, Any]]


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x" if value < 2 else f"{value:.1f}x"


def mebibytes(count: int) -> str:
    return f"{count / 2**20:.1f} MiB"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def time_and_wrong(entry: dict[str, Any] | None) -> str:
    return "" if entry is None else f"{duration(entry['seconds'])} ({entry['wrong']:,})"


def speed_table(results: Results) -> str:
    """Tabulate every contestant's time, with its count of wrong queries in brackets."""
    names = [name for name in (OURS, *PEERS) if any(name in row["contestants"] for row in results.values())]
    rows = []
    for name, result in results.items():
        gain, target = speed_up(result, result["against"]), result["target"]
        rows.append(
            [
                name,
                *(time_and_wrong(result["contestants"].get(contestant)) for contestant in names),
                f"{ratio(gain)} {result['against'] or fastest_peer(result)}" if gain else "",
                f"{target}x{', missed' if gain and gain < target else ''}",
            ]
        )
    return table(["Workload", *names, "Speed-up over", "Target"], rows) + "\n\nWrong queries are in brackets."


def details_table(results: Results) -> str:
    rows = [
        [name, result["workload"], mebibytes(result["working_bytes"]), result["plan"], result["checked"]]
        for name, result in results.items()
    ]
    return table(["Workload", "Shape", "Working memory", "Plan", "Check"], rows)


def sweep_summary(cells: Results) -> str:
    """Tabulate the geometric mean and the worst cell, against the fastest peer and against faiss flat."""
    rows = []
    for peer in (None, "faiss flat"):
        if gains := {name: gain for name, cell in cells.items() if (gain := speed_up(cell, peer))}:
            worst = min(gains, key=gains.__getitem__)
            rows.append(
                [
                    peer or "fastest peer",
                    ratio(statistics.geometric_mean(gains.values())),
                    f"{sum(gain < 1 for gain in gains.values())} of {len(gains)}",
                    f"{ratio(gains[worst])}: {worst}, {cells[worst]['workload']}",
                ]
            )
    wrong = []
    for name in (OURS, *PEERS):
        if counts := [
            cell["contestants"][name]["wrong"] for cell in cells.values() if name in cell["contestants"]
        ]:
            wrong.append([name, f"{sum(map(bool, counts))} of {len(counts)}", f"{sum(counts):,}"])
    return (
        table(["Speed-up over", "Geometric mean", "Cells lost", "Worst cell"], rows)
        + "\n\n"
        + table(["Library", "Cells with wrong neighbours", "Wrong queries"], wrong)
    )


def growth_table(results: dict[str, Results]) -> str:
    """Tabulate what ten times the rows, or the queries, does to time and working memory."""
    rows = []
    for name, sizes in results.items():
        base = sizes["base"]["contestants"][OURS]["seconds"]
        for size, result in sizes.items():
            seconds = result["contestants"][OURS]["seconds"]
            memory = mebibytes(result["working_bytes"])
            rows.append([name, result["workload"], size, duration(seconds), ratio(seconds / base), memory])
    return table(["Data", "Shape", "Size", "Time", "Over base", "Working memory"], rows)
