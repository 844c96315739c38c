"""Print Mansard's times beside the peer's, measured one after the other: `python -m benchmarks.compare [JOB ...]`.

The peer runs through the script at MANSARD_PEER. Without that script, the table has no peer column.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from benchmarks.workloads import DATA

PEER = Path(os.environ.get("MANSARD_PEER", DATA.parent / "tools" / "peer.py"))
SCRATCH = "{scratch}"


class Job(NamedTuple):
    title: str
    ours: Callable[[], float]  # Seconds.
    peer: tuple[str, ...]  # The peer script's arguments.
    threads: str | None = None


def workload(name: str):
    return import_module(f"benchmarks.workloads.{name}")


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """After one run to warm up, as the peer's script does it."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


_SCENE, _MAPS = str(DATA / "banepa/train.tif"), str(DATA / "banepa/maps-network.tif")
_PEER_ASM = "polygonize", _MAPS, "asm", f"{SCRATCH}/asm.gpkg"
JOBS = {
    "loss": Job(
        "Seven loss terms, 8×256×256", lambda: median_seconds(workload("losses").frame_field_loss(), 11), ("loss",)
    ),
    "data": Job(
        "48 frame-field samples", lambda: median_seconds(workload("data").frame_field_samples(), 21), ("data",), "1"
    ),
    "step": Job("A training step, 8×256×256", lambda: workload("training").step_seconds(DATA), ("step",)),
    "predict": Job(
        "Predicting 2048×1024 px",
        lambda: median_seconds(workload("prediction").predict(_SCENE), 3),
        ("predict", _SCENE),
    ),
    "walls": Job(
        "Polygons, walls against ASM", lambda: median_seconds(workload("polygons").polygonize("walls"), 5), _PEER_ASM
    ),
    "asm": Job(
        "Polygons, ASM against ASM", lambda: median_seconds(workload("polygons").polygonize("asm"), 5), _PEER_ASM
    ),
    "prepare": Job(
        "Tiles and six masks, with start-up",
        lambda: median_seconds(workload("preparation").command(), 3),
        ("masks", f"{SCRATCH}/masks"),
    ),
}


def last_json(*arguments: str, threads: str | None = None):
    """Each measurement gets a process of its own, so that none inherits another's threads or heap."""
    environment = os.environ | ({"OMP_NUM_THREADS": threads} if threads else {})
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


@cache
def peer_seconds(arguments: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        result = last_json(str(PEER), *(argument.replace(SCRATCH, scratch) for argument in arguments))
    if "samples_per_second" in result:
        return 48 / result["samples_per_second"]
    return result["ms"] / 1000 if "ms" in result else result.get("seconds", time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)} and loop; the default is all")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        from engine import machine

        machine.keep_freed_memory()  # As every command does.
        measure = workload("training").loop_costs if arguments.measure == "loop" else JOBS[arguments.measure].ours
        print(json.dumps(measure()))
        return

    table = Table("Work", "Mansard", *(("Peer", "Ratio") if PEER.exists() else ()))
    names = arguments.jobs or [*JOBS, "loop"]
    for name in names:
        if name not in (*JOBS, "loop"):
            parser.error(f"there is no job {name!r}")
    for name in (name for name in names if name != "loop"):
        job = JOBS[name]
        if name != "loss" and not DATA.is_dir():
            print(f"Skipping {name}: no real data at {DATA}. Set MANSARD_DATA.", file=sys.stderr)
            continue
        print(f"Measuring {name}.", file=sys.stderr)
        ours = last_json("-m", "benchmarks.compare", "--measure", name, threads=job.threads)
        theirs = peer_seconds(job.peer) if PEER.exists() else None
        table.add_row(
            job.title,
            f"{ours * 1000:,.1f} ms",
            *((f"{theirs * 1000:,.0f} ms", f"{theirs / ours:.1f}×") if theirs else ()),
        )
    Console(width=120).print(table)
    if "loop" in names:
        costs = last_json("-m", "benchmarks.compare", "--measure", "loop")
        print(f"The loop adds {costs['mansard']:.0f} µs to a step; Ignite's adds {costs['ignite']:.0f} µs.")


if __name__ == "__main__":
    main()
