"""Where a training step's time goes."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from engine import Event, Handler, State, on
from engine.files import atomic_path, write_text

log = logging.getLogger(__name__)


class Profiler(Handler):
    """Times each part of a step, and writes the table to `output_dir/profile.txt`.

    The first `skip_steps`, which compile and fill caches, are left out. The next `trace_steps` are also recorded
    operation by operation, in `output_dir/trace-rank<n>.json`.
    """

    def __init__(self, skip_steps: int = 2, trace_steps: int = 0) -> None:
        if min(skip_steps, trace_steps) < 0:
            raise ValueError(f"skip_steps and trace_steps must be 0 or more, not {skip_steps} and {trace_steps}")
        self.skip_steps, self.trace_steps = skip_steps, trace_steps
        self.seconds: dict[str, float] = defaultdict(float)
        self.steps = 0
        self._parts = ["data"]  # The stage of the loop, then what has been entered within it. The last is charged.
        self._watching: ExitStack | None = None
        self._tracing = ExitStack()

    @on(Event.FIT_START)
    def _start(self, state: State) -> None:
        self._state, self._first_step = state, state.step + self.skip_steps
        if not state.resumed_from:
            self.seconds, self.steps = defaultdict(float), 0

    @on(Event.TRAIN_EPOCH_START, Event.CHECKPOINT)
    def _between_steps(self, state: State) -> None:
        if self._watching is None and state.step >= self._first_step:
            self._watch(state)
        if state.step >= self._first_step + self.trace_steps:
            self._tracing.close()

    @on(Event.TRAIN_BATCH_START)
    def _batch_started(self, state: State) -> None:
        self._parts[0] = "backward"  # All that the forward pass, the loss and the metrics leave of the batch.

    @on(Event.GRADIENTS_READY)
    def _gradients_ready(self, state: State) -> None:
        self._parts[0] = "optimizer"
        self.steps += self._watching is not None

    @on(Event.TRAIN_BATCH_END, Event.CHECKPOINT)
    def _waiting_for_data(self, state: State) -> None:
        self._parts[0] = "data"

    @on(Event.FIT_END, Event.EXCEPTION)
    def _unwatch(self, state: State) -> None:
        if self._watching is not None:
            self._watching.close()
            self._watching = None

    @on(Event.FIT_END)
    def _report(self, state: State) -> None:
        ranks = state.trainer.world.gather(dict(self.seconds))
        if state.rank == 0 and self.steps:
            table = _table(ranks, self.steps)
            write_text(state.output_dir / "profile.txt", table)
            log.info("%s", table)
        elif state.rank == 0:
            log.warning("Profiler timed nothing: the run ended within skip_steps (%d).", self.skip_steps)

    def _watch(self, state: State) -> None:
        """Wraps what the loop calls. That is after FIT_START, so EMA's copy of the model stays as it is."""
        self._watching = undo = ExitStack()
        task = state.task
        for owner, method, part in [
            (task, "prepare", "augmentation"),
            (task, "step", "loss"),  # What is left of it beside the forward pass.
            (state.model, "forward", "forward"),
            (task, "score", "metrics"),
        ]:
            undo.enter_context(patch.object(owner, method, self._section(part)(getattr(owner, method))))
        undo.enter_context(patch.object(state.trainer.events, "around", lambda name: self._section(name.split(".")[0])))
        if self.trace_steps:
            self._tracing.enter_context(_trace(state))
            undo.enter_context(self._tracing)
        self._since = perf_counter()

    @contextmanager
    def _section(self, part: str) -> Iterator[None]:
        self._charge()
        self._parts.append(part)
        try:
            with torch.profiler.record_function(part):
                yield
        finally:
            self._charge()
            self._parts.pop()

    def _charge(self) -> None:
        if self._state.device.type == "cuda":
            torch.cuda.synchronize(self._state.device)
        now = perf_counter()
        self.seconds[self._parts[-1] if self._state.phase == "train" else "validation"] += now - self._since
        self._since = now

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": dict(self.seconds), "steps": self.steps}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.seconds, self.steps = defaultdict(float, saved["seconds"]), saved["steps"]


@contextmanager
def _trace(state: State) -> Iterator[None]:
    with torch.profiler.profile(acc_events=True) as profile:
        yield
    with atomic_path(state.output_dir / f"trace-rank{state.rank}.json") as draft:
        profile.export_chrome_trace(str(draft))


def _table(ranks: list[dict[str, float]], steps: int) -> str:
    parts = {part for seconds in ranks for part in seconds}
    means = {part: sum(seconds.get(part, 0) for seconds in ranks) / len(ranks) for part in parts}
    total, width = sum(means.values()), max(map(len, [*parts, "total"]))
    rows = [*sorted(means.items(), key=lambda row: -row[1]), ("total", total)]
    lines = [f"{part:<{width}} {1000 * seconds / steps:10.2f} ms {seconds / total:7.1%}" for part, seconds in rows]
    return "\n".join([f"Time for a step, averaged over {steps}:", *lines, ""])
