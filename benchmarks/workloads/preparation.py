"""Cutting Banepa into tiles of 512 px with all six masks, as the peer's script does."""

import subprocess
import sys
import tempfile
from collections.abc import Callable

from benchmarks.workloads import DATA

INPUTS = str(DATA / "banepa" / "train.tif"), str(DATA / "banepa" / "buildings.geojson")


def command() -> Callable[[], None]:
    """In a process of its own, because the peer's time includes its start-up too."""

    def work() -> None:
        with tempfile.TemporaryDirectory() as output:
            line = [sys.executable, "-m", "engine.prepare", *INPUTS, "--output", output]
            subprocess.run(line, check=True, capture_output=True)

    return work
