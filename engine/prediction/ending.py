"""The end of a command that predicts."""

import logging
import os
from pathlib import Path

from engine.prediction.plan import Report

log = logging.getLogger(__name__)


def conclude(report: Report, output: Path, seconds: float) -> None:
    """Say what was done, and raise if any input failed."""
    if "WORLD_SIZE" in os.environ:
        from engine.world import leave

        leave()
    if os.environ.get("RANK", "0") != "0":
        return  # The first rank speaks for all, and torchrun would cut it short if another failed first.
    if report.skipped:
        log.info("Skipped %d files that are up to date; --overwrite makes them anew.", len(report.skipped))
    if report.written:
        names = [path.name for path in report.written]
        listed = ", ".join(names) if len(names) <= 8 else f"{len(names)} files"
        log.info("Wrote %s to %s in %.1f s.", listed, output, seconds)
    if report.stopped:
        log.info("Stopped early: %s.", report.stopped)
    if report.failed:
        lines = [reason if name in reason else f"{name}: {reason}" for name, reason in report.failed.items()]
        raise ValueError("\n  ".join([f"{len(lines)} of the inputs failed:", *lines]))
