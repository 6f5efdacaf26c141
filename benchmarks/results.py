"""Stored results: one JSON file a benchmark, with the machine that it ran on."""

import contextlib
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

from benchmarks.timing import OURS
from knn_xp.resources import thread_count

FOLDER = Path("benchmark-results")
_PACKAGES = [
    "knn-xp",
    "numpy",
    "numba",
    "scikit-learn",
    "faiss-cpu",
    "scikit-learn-intelex",
    "pykdtree",
    "scipy",
]


def machine() -> dict[str, Any]:
    processor, versions = platform.processor() or platform.machine(), {}
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"processor": processor, "threads": thread_count(), "versions": versions}


def save(name: str, results: dict[str, Any]) -> Path:
    FOLDER.mkdir(exist_ok=True)
    path = FOLDER / f"{name}.json"
    path.write_text(json.dumps({"machine": machine(), "results": results}, indent=1) + "\n")
    return path


def fastest_peer(result: dict[str, Any]) -> str | None:
    peers = {name: entry["seconds"] for name, entry in result["contestants"].items() if name != OURS}
    return min(peers, key=peers.__getitem__, default=None)


def speed_up(result: dict[str, Any], peer: str | None = None) -> float | None:
    """Return the time of ``peer``, or of the fastest peer, over ours; None if there was no such peer."""
    contestants = result["contestants"]
    entry = contestants.get(peer or fastest_peer(result))
    return entry and entry["seconds"] / contestants[OURS]["seconds"]
