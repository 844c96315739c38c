"""Telling the user, and the user's handlers, how prediction is going."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from engine.events import Dispatcher, Event
from engine.prediction.ranks import Ranks
from engine.state import State

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30


class Observers:
    """The predict events, without a Trainer: an export has no PyTorch model, so `state.model` and `task` are None."""

    def __init__(self, handlers: Sequence[Any], ranks: Ranks, output: Path) -> None:
        self._events = Dispatcher(handlers)
        self.want_batches = bool(self._events.listeners[Event.PREDICT_BATCH_END])
        absent: Any = None
        host: Any = SimpleNamespace(handlers=handlers)
        self.state = State(host, absent, absent, absent, absent, ranks.rank, ranks.size, output, {}, phase="predict")
        self._rank, self._done = ranks.rank, 0

    @contextmanager
    def watching(self, total: int) -> Iterator[None]:
        console = Console(stderr=True)
        columns = (
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns, console=console, transient=True, disable=self._rank > 0 or not console.is_terminal
        )
        self._line, self._total = self._bar.add_task("", total=total), total
        self._started = self._shown = time.monotonic()
        try:
            if not self._bar.disable:
                self._bar.start()
            self._events.emit(Event.PREDICT_START, self.state)
            yield
            self._events.emit(Event.PREDICT_END, self.state)
        except BaseException as error:
            self.state.exception = error
            self._events.emit(Event.EXCEPTION, self.state)
            raise
        finally:
            if not self._bar.disable:
                self._bar.stop()

    def advance(self, name: str, amount: int = 1) -> None:
        self._done, now = self._done + amount, time.monotonic()
        self._bar.update(self._line, completed=self._done, description=name)
        if self._bar.disable and now - self._shown >= SECONDS_BETWEEN_LINES:
            left = timedelta(seconds=round((now - self._started) * (self._total / self._done - 1)))
            log.info("%d%% done, %s left: %s", 100 * self._done / self._total, left, name)
            self._shown = now

    def batch_done(self, batch: Mapping[str, Any], outputs: Mapping[str, np.ndarray] | list[Any]) -> None:
        import torch

        state = self.state
        state.device = torch.device("cpu")
        state.batch, state.outputs = (
            {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in part.items()}
            if isinstance(part, Mapping)
            else part
            for part in (batch, outputs)
        )
        self._events.emit(Event.PREDICT_BATCH_END, state)
        state.eval_batch_index += 1
        if state.stop_request:
            state.stop_reason, state.interrupted = state.stop_request
