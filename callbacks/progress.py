"""Telling the user how a run is going."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from engine import Event, Handler, State, on

HEADLINES = "loss", "iou", "accuracy", "quality", "ap_50", "f1_50"


class Progress(Handler):
    """A bar with the rate and the time left, and a line for each epoch. Without a terminal, plain lines."""

    def __init__(self, seconds_between_lines: float = 30) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._interval = 0.2 if self._console.is_terminal else seconds_between_lines
        self._bar: Bar | None = None

    @on(Event.FIT_START, rank_zero=True)
    def _start(self, state: State) -> None:
        self._shown = time.monotonic()
        self._origin: tuple[float, int] | None = None
        if self._console.is_terminal:
            columns = BarColumn(bar_width=24), TextColumn("{task.description}", markup=False)
            # No refresh thread: it could be holding a lock at the moment that a loader forks.
            self._bar = Bar(*columns, console=self._console, transient=True, auto_refresh=False)
            self._line = self._bar.add_task("starting", total=state.total_steps)
            self._bar.start()

    @on(Event.OPTIMIZER_STEP, rank_zero=True)
    def _step(self, state: State) -> None:
        now = time.monotonic()
        self._origin = self._origin or (now, state.step)  # The first step's compiling says nothing of the rate.
        if now - self._shown >= self._interval:
            loss = state.metrics.get("step_loss/train")
            self._show(state, self._where(state) + ("" if loss is None else f"  loss {loss:.4f}"))

    @on(Event.EVAL_BATCH_END, phase="val", rank_zero=True)
    def _validating(self, state: State) -> None:
        if state.fitting and time.monotonic() - self._shown >= self._interval:
            self._show(state, f"validating, batch {state.eval_batch_index + 1}")

    @on(Event.CHECKPOINT, rank_zero=True)
    def _epoch(self, state: State) -> None:
        if not state.validation_due:
            self._console.print(f"{self._where(state)}  {_headlines(state.fresh)}")
            self._shown = time.monotonic()

    @on(Event.EVAL_END, phase="test", rank_zero=True)
    def _tested(self, state: State) -> None:
        state.when_settled(lambda state: self._console.print(_headlines(state.fresh)))

    @on(Event.FIT_END, Event.EXCEPTION, rank_zero=True)
    def _close(self, state: State) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self, state: State, text: str) -> None:
        self._shown = time.monotonic()
        if self._bar:
            self._bar.update(self._line, completed=state.step, description=text, refresh=True)
        else:
            self._console.print(text)

    def _where(self, state: State) -> str:
        limits = state.trainer.settings
        epoch = state.epoch + bool(state.batch_index)
        text = f"epoch {_of(epoch, limits.max_epochs)}  step {_of(state.step, state.total_steps)}"
        if self._origin is None or state.step == self._origin[1]:
            return text
        rate = (state.step - self._origin[1]) / (time.monotonic() - self._origin[0])
        left = [(state.total_steps - state.step) / rate] if state.total_steps else []
        if limits.max_time:
            left.append(limits.max_time.total_seconds() - state.elapsed)
        text += f"  {rate:.3g} steps/s"
        return f"{text}  {timedelta(seconds=round(max(min(left), 0)))} left" if left else text


def _of(count: int, total: int | None) -> str:
    return f"{count}/{total}" if total else str(count)


def _headlines(metrics: dict[str, float]) -> str:
    # Pixel accuracy says little beside IoU.
    shown = set(HEADLINES) - ({"accuracy"} if any(name.startswith("iou/") for name in metrics) else set())
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name.partition("/")[0] in shown)
