"""Learning-rate schedules, and the warm-up before them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from engine.errors import ConfigError
from engine.state import State

log = logging.getLogger(__name__)
WARMUP_START = 0.01
_LENGTHS = "total_steps", "_schedule_phases", "T_max", "total_iters"


@dataclass
class Schedule:
    """A scheduler still to be given its optimizer, such as `partial(StepLR, step_size=5)`, and when it steps."""

    scheduler: Callable[..., LRScheduler]
    interval: Literal["step", "epoch"] | None = None  # By default, "step" for OneCycle and "epoch" for the others.
    frequency: int = 1
    monitor: str = "loss/val"  # For ReduceLROnPlateau.
    name: str | None = None

    @property
    def is_one_cycle(self) -> bool:
        kind = getattr(self.scheduler, "func", self.scheduler)
        return isinstance(kind, type) and issubclass(kind, OneCycleLR)

    @property
    def unit(self) -> str:
        return self.interval or ("step" if self.is_one_cycle else "epoch")


class Schedules:
    """Ramps the rates up step by step, and then hands over to the schedulers."""

    def __init__(
        self, schedules: Sequence[Schedule], state: State, warmup_epochs: float, steps_per_epoch: int | None
    ) -> None:
        self._state, self._optimizer, self._steps_per_epoch = state, state.optimizer, steps_per_epoch
        if warmup_epochs and any(schedule.is_one_cycle for schedule in schedules):
            log.info("warmup_epochs is not used: OneCycleLR has its own warm-up (pct_start).")
            warmup_epochs = 0
        if warmup_epochs and steps_per_epoch is None:
            raise ConfigError("Warm-up needs the length of an epoch: set limit_train_batches for a stream.")
        self._warmup = {"epoch": math.ceil(warmup_epochs), "step": round(warmup_epochs * (steps_per_epoch or 0))}
        self._running = [(schedule, self._build(schedule)) for schedule in schedules]
        self._full_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._unused: list[dict[str, float]] = [{} for _ in schedules]
        if self._warmup["step"]:
            self._ramp(0)

    def _build(self, schedule: Schedule) -> LRScheduler:
        given = getattr(schedule.scheduler, "keywords", {})
        rates = {key: given[key] for key in ("max_lr", "base_lr") if isinstance(given.get(key), int | float)}
        settings: dict[str, Any] = {key: _in_ratio(rate, self._optimizer) for key, rate in rates.items()}
        if schedule.is_one_cycle:
            settings |= self._one_cycle_settings(schedule, given)
        elif warmup := self._warmup[schedule.unit] // schedule.frequency:
            for period in {"T_max", "total_iters"} & given.keys():
                settings[period] = max(given[period] - warmup, 1)
                log.info("%s is %s after the warm-up (%s given).", period, settings[period], given[period])
        try:
            return partial(schedule.scheduler, **settings)(self._optimizer)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"The scheduler can't be built: {error}") from error

    def _one_cycle_settings(self, schedule: Schedule, given: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if not {"betas", "momentum"} & self._optimizer.defaults.keys():
            settings["cycle_momentum"] = False
        if given.get("total_steps") or (given.get("epochs") and given.get("steps_per_epoch")):
            return settings
        per_epoch, total = self._steps_per_epoch, self._state.total_steps
        if per_epoch is None or not (total or given.get("epochs")):
            raise ConfigError("OneCycleLR needs the run's length: give it total_steps, or set max_epochs or max_steps.")
        epochs = given.get("epochs") or (total or 0) / per_epoch
        per_epoch = given.get("steps_per_epoch") or (per_epoch if schedule.unit == "step" else 1)
        steps = max(math.ceil(round(epochs * per_epoch, 6) / schedule.frequency), 1)
        log.info("OneCycleLR: %d steps (%.4g epochs of %d).", steps, epochs, per_epoch)
        rise = given.get("pct_start", 0.3)
        if rise * steps == 1:  # Torch would divide by zero.
            settings["pct_start"] = rise * (1 + 1e-9)
        return {**settings, "total_steps": steps, "epochs": None, "steps_per_epoch": None}

    def _ramp(self, step: int) -> None:
        share = WARMUP_START + (1 - WARMUP_START) * step / self._warmup["step"]
        for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=False):
            group["lr"] = rate * share

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Keep new values of monitored metrics, so that each is judged once."""
        for (schedule, _), unused in zip(self._running, self._unused, strict=True):
            if schedule.monitor in metrics:
                unused[schedule.monitor] = metrics[schedule.monitor]

    def advance(self, unit: Literal["step", "epoch"], completed: int) -> None:
        if self._state.step <= self._warmup["step"] > 0:
            self._ramp(self._state.step)
            for unused in self._unused:
                unused.clear()
            return
        for index, (schedule, scheduler) in enumerate(self._running):
            if schedule.unit != unit or (completed - self._warmup[unit]) % schedule.frequency:
                continue
            if isinstance(scheduler, ReduceLROnPlateau):
                self._state.monitored(schedule.monitor, "ReduceLROnPlateau")
                if self._unused[index]:
                    scheduler.step(self._unused[index].pop(schedule.monitor))
            elif not isinstance(scheduler, OneCycleLR) or scheduler.last_epoch < scheduler.total_steps - 1:
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        schedulers = [(type(scheduler).__name__, scheduler.state_dict()) for _, scheduler in self._running]
        return {"schedulers": schedulers, "full_rates": self._full_rates, "unused": self._unused}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        before, now = [kind for kind, _ in saved["schedulers"]], [type(each).__name__ for _, each in self._running]
        if before != now:
            raise ConfigError(f"Can't resume: the schedulers were {before}, and are now {now}.")
        for (_, scheduler), (_, values) in zip(self._running, saved["schedulers"], strict=True):
            # The length is this run's, which may have been extended.
            length = {key: vars(scheduler)[key] for key in _LENGTHS if key in values}
            scheduler.load_state_dict({**values, **length})
            # Torch works each rate out from the last one, which in a finished cosine is 0 for good.
            closed_form = getattr(scheduler, "_get_closed_form_lr", None)
            if closed_form and scheduler.last_epoch and any(values[key] != length[key] for key in length):
                for group, rate in zip(self._optimizer.param_groups, closed_form(), strict=True):
                    group["lr"] = rate
        self._full_rates, self._unused = saved["full_rates"], saved["unused"]


def _in_ratio(peak: float, optimizer: Optimizer) -> list[float]:
    """A scheduler's one rate for each group, keeping their ratios to the optimizer's own rate."""
    base = optimizer.defaults["lr"]
    rates = [group["lr"] for group in optimizer.param_groups]
    base = base if base in rates else max(rates)
    return [peak * rate / base if base else peak for rate in rates]
