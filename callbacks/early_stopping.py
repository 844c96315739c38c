"""Ending a run that no longer improves."""

import math
from typing import Any

from callbacks.monitor import Mode, sign_of
from engine import Event, Handler, State, on


class EarlyStopping(Handler):
    """Stops once `patience` values of `monitor` in a row have failed to beat the best by more than `min_delta`.

    It also stops at a value better than `stopping_threshold` or worse than `divergence_threshold`, but never before
    `min_epochs` and `min_steps`.
    """

    same_on_all_ranks = True

    def __init__(
        self,
        monitor: str = "loss/val",
        min_delta: float = 0.0,
        patience: int = 3,
        mode: Mode = "auto",
        strict: bool = True,
        stopping_threshold: float | None = None,
        divergence_threshold: float | None = None,
        min_epochs: int = 0,
        min_steps: int = 0,
    ) -> None:
        self.monitor, self.min_delta, self.patience, self.strict = monitor, abs(min_delta), patience, strict
        self.stopping_threshold, self.divergence_threshold = stopping_threshold, divergence_threshold
        self.min_epochs, self.min_steps = min_epochs, min_steps
        self._sign = sign_of(monitor, mode)
        self.best = -self._sign * math.inf
        self.latest, self.waited = math.nan, 0

    @on(Event.CHECKPOINT)
    def _judge(self, state: State) -> None:
        value = state.monitored(self.monitor, "EarlyStopping") if self.strict else state.fresh.get(self.monitor)
        if value is not None:
            self.latest = value
            if self._sign * (value - self.best) > self.min_delta:
                self.best, self.waited = value, 0
            else:
                self.waited += 1
            self._stop_if_due(state)

    @on(Event.FIT_START)
    def _stop_if_due(self, state: State) -> None:
        if state.epoch < self.min_epochs or state.step < self.min_steps:
            return
        for threshold, side in (self.stopping_threshold, self._sign), (self.divergence_threshold, -self._sign):
            if threshold is not None and side * (self.latest - threshold) > 0:
                state.stop(f"{self.monitor} is {self.latest:.4g}, past {threshold:g}")
        if self.waited >= max(self.patience, 1):
            state.stop(f"{self.monitor} has not improved on {self.best:.4g} in {self.waited} checks")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best, "waited": self.waited, "latest": self.latest}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["monitor"] == self.monitor:
            self.best, self.waited, self.latest = saved["best"], saved["waited"], saved.get("latest", math.nan)
