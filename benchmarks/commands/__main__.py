"""Time every command as users call it, at a usual size and at ten times that: `python -m benchmarks.commands`.

The inputs are generated once, which takes a few minutes and 3 GB of disk. It runs on Linux and macOS.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands.cases import CASES, WARM_UP, Case

OUTPUTS = "outputs"  # Removed only after the table: that takes a while, and would disturb the next command.
MAXRSS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
HEADER = "Command", "Input", "Wall, s", "CPU, s", "Peak, MB", "10×: wall", "CPU", "Peak", "Growth: CPU", "Peak"


class Cost(NamedTuple):
    wall: float
    cpu: float  # With that of the workers.
    megabytes: float  # Of the largest process.

    def cells(self) -> list[str]:
        return [f"{self.wall:.1f}", f"{self.cpu:.1f}", f"{self.megabytes:,.0f}"]


def measure(case: Case, inputs: Path, scale: int) -> Cost:
    """Run the command among the inputs of that scale."""
    scratch = tempfile.mkdtemp(dir=inputs / OUTPUTS)
    with tempfile.TemporaryFile("w+") as output:
        arguments = [word.format(out=scratch, scale=scale) for word in shlex.split(case.command)]
        environment = os.environ | dict.fromkeys(case.empty_caches, scratch)
        started = time.perf_counter()
        process = subprocess.Popen(
            [Path(sys.executable).with_name("mansard"), *arguments],
            cwd=inputs / f"x{scale}",
            env=environment,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        if process.returncode != case.status:
            output.seek(0)
            raise ChildProcessError(f"mansard {shlex.join(arguments)} gave {process.returncode}:\n{output.read()}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / MAXRSS_PER_MEGABYTE)


def cells(case: Case, inputs: Path, grow: bool) -> list[str]:
    usual = measure(case, inputs, 1)
    if not (grow and case.grows):
        return usual.cells()
    large = measure(case, inputs, 10)
    growth = large.cpu / usual.cpu, large.megabytes / usual.megabytes
    return [*usual.cells(), *large.cells(), *(f"{ratio:.1f}×" for ratio in growth)]


def print_row(*texts: str) -> None:
    print("|", " | ".join([*texts, *[""] * (len(HEADER) - len(texts))]), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.commands", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}, or a start of some")
    parser.add_argument("--inputs", type=Path, default=Path(tempfile.gettempdir(), "mansard-benchmarks"))
    parser.add_argument("--usual-only", action="store_true", help="leave out the runs at ten times the size")
    arguments = parser.parse_args()
    if unknown := [start for start in arguments.names if not any(name.startswith(start) for name in CASES)]:
        parser.error(f"there is no case {unknown[0]!r}")

    # In a process of its own: a child's peak memory starts from its parent's.
    inputs = arguments.inputs.resolve()
    subprocess.run([sys.executable, "-m", "benchmarks.commands.inputs", inputs], stdout=sys.stderr, check=True)
    (inputs / OUTPUTS).mkdir(exist_ok=True)
    for case in WARM_UP:
        measure(case, inputs, 1)

    print_row(*HEADER)
    print_row("---", "---", *["---:"] * (len(HEADER) - 2))
    status = 0
    for name, case in CASES.items():
        if name.startswith(tuple(arguments.names) or ""):
            try:
                print_row(case.title, case.input, *cells(case, inputs, not arguments.usual_only))
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                status = 1
    shutil.rmtree(inputs / OUTPUTS)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
