"""Logging the optimizer's settings as schedules change them."""

from typing import Any, Literal

from engine import Event, Handler, State, on


class LearningRateMonitor(Handler):
    """Logs the rate that the latest update used: `lr`, or `lr/<group>` for each of several parameter groups.

    It does so at each epoch's end and, unless `logging_interval` is "epoch", on each logging step.
    """

    same_on_all_ranks = True

    def __init__(
        self,
        logging_interval: Literal["step", "epoch"] | None = None,
        log_momentum: bool = False,
        log_weight_decay: bool = False,
    ) -> None:
        if logging_interval not in ("step", "epoch", None):
            raise ValueError(f"logging_interval must be step or epoch, not {logging_interval!r}")
        self.logging_interval = logging_interval
        self._settings = ["lr"] + ["momentum"] * log_momentum + ["weight_decay"] * log_weight_decay
        self._unlogged: dict[str, float] = {}

    @on(Event.OPTIMIZER_STEP)
    def _read(self, state: State) -> None:
        groups = state.optimizer.param_groups
        for index, group in enumerate(groups):
            suffix = f"/{group.get('name', f'group_{index}')}" if len(groups) > 1 else ""
            values = {"momentum": group["betas"][0], **group} if "betas" in group else group
            self._unlogged |= {
                name + suffix: float(values[name]) for name in self._settings if values.get(name) is not None
            }
        if self.logging_interval != "epoch" and state.step % state.trainer.settings.log_every_n_steps == 0:
            self._log(state)

    @on(Event.TRAIN_EPOCH_END)
    def _log(self, state: State) -> None:
        for name, value in self._unlogged.items():
            state.log(name, value)
        self._unlogged = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._unlogged)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._unlogged = saved
