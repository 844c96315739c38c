"""Ending a run that no longer improves."""

import math
from typing import Any

from callbacks.monitor import Mode, sign_of
from engine import Event, Handler, State, on


class EarlyStopping(Handler):
    """Stops once `patience` values of `monitor` in a row have failed to beat the best by more than `min_delta`."""

    same_on_all_ranks = True

    def __init__(
        self,
        monitor: str = "loss/val",
        min_delta: float = 0.0,
        patience: int = 3,
        mode: Mode = "auto",
        strict: bool = True,
    ) -> None:
        self.monitor, self.min_delta, self.patience, self.strict = monitor, abs(min_delta), patience, strict
        self._sign = sign_of(monitor, mode)
        self.best = -self._sign * math.inf
        self.waited = 0

    @on(Event.CHECKPOINT)
    def _judge(self, state: State) -> None:
        value = state.monitored(self.monitor, "EarlyStopping") if self.strict else state.fresh.get(self.monitor)
        if value is not None:
            if self._sign * (value - self.best) > self.min_delta:
                self.best, self.waited = value, 0
            else:
                self.waited += 1
            self._stop_if_out_of_patience(state)

    @on(Event.FIT_START)
    def _stop_if_out_of_patience(self, state: State) -> None:
        if self.waited >= max(self.patience, 1):
            state.stop(f"{self.monitor} has not improved on {self.best:.4g} in {self.waited} checks")

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self.best, "waited": self.waited}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["monitor"] == self.monitor:
            self.best, self.waited = saved["best"], saved["waited"]
