"""Deciding when to save, and which checkpoints to keep."""

import logging
import math
import re
from pathlib import Path
from typing import Any

from callbacks.monitor import Mode, sign_of
from engine import Event, Handler, State, on
from engine.files import safe_name
from engine.settings import duration

log = logging.getLogger(__name__)


class ModelCheckpoint(Handler):
    """Keeps `last.ckpt` to resume from, and `best.ckpt` to predict with.

    `last.ckpt` is written after every `every_n_epochs` epochs, every `every_n_train_steps` steps, every
    `train_time_interval`, and when the run ends or is stopped. `best.ckpt` follows `monitor`; with no validation, or
    `monitor=None`, it is the latest epoch's. With a `filename` template, or a `save_top_k` other than 1, that many of
    the best (-1: all) are also kept under names of their own.
    """

    same_on_all_ranks = True

    def __init__(
        self,
        dirpath: str | None = None,
        filename: str | None = None,
        monitor: str | None = "auto",
        mode: Mode = "auto",
        save_top_k: int = 1,
        save_last: bool = True,
        save_weights_only: bool = False,
        auto_insert_metric_name: bool = True,
        every_n_epochs: int = 1,
        every_n_train_steps: int | None = None,
        train_time_interval: Any = 300,
        verbose: bool = False,
    ) -> None:
        if save_top_k < -1:
            raise ValueError(f"save_top_k must be -1 (all), 0 or more, not {save_top_k}")
        self.dirpath, self.monitor, self.save_top_k, self.save_last = dirpath, monitor, save_top_k, save_last
        self.filename = filename or (None if save_top_k == 1 else "{epoch}-{step}")
        self.save_weights_only, self.auto_insert_metric_name = save_weights_only, auto_insert_metric_name
        self.every_n_epochs, self.every_n_train_steps, self.verbose = every_n_epochs, every_n_train_steps, verbose
        self.seconds = duration(train_time_interval).total_seconds() if train_time_interval else math.inf
        self._sign = sign_of(monitor if monitor and monitor != "auto" else "loss/val", mode)
        self._suffix = ""
        self._best: tuple[float, float | None] | None = None  # Its merit, and the monitored value.
        self._kept: dict[str, float] = {}  # By name alone, so that a copied run leaves the first folder alone.
        self._saved_at: tuple[int, int, bool] | None = None
        self._saved_time = 0.0
        self._fill(self.filename or "", {}, trial=True)

    def folder(self, output_dir: Path) -> Path:
        return Path(self.dirpath).expanduser() if self.dirpath else output_dir / "checkpoints"

    @property
    def best_name(self) -> str:
        return f"best{self._suffix}.ckpt"

    @property
    def best_model_path(self) -> Path | None:
        path = self._folder / self.best_name
        return path if self._best and path.exists() else None

    @property
    def best_model_score(self) -> float | None:
        return self._best[1] if self._best else None

    @on(Event.FIT_START)
    def _start(self, state: State) -> None:
        self._folder, self._saved_time = self.folder(state.output_dir), state.elapsed
        self._saved_at = _position(state) if state.resumed_from == self._folder / "last.ckpt" else None
        # Several of these may share a folder, each with its own metric.
        sharing = [h for h in state.trainer.handlers if isinstance(h, ModelCheckpoint) and h.dirpath == self.dirpath]
        if place := sharing.index(self):
            self._suffix = f"-{place + 1}"
        # Resumed from elsewhere, without the files that the old scores belong to.
        if not state.trainer.world.gather(self.best_model_path is not None)[0]:
            self._best, self._kept = None, {}

    @on(Event.CHECKPOINT)
    def _consider(self, state: State) -> None:
        state.when_settled(self._save_if_due)

    @on(Event.FIT_END)
    def _save_at_the_end(self, state: State) -> None:
        state.when_settled(lambda state: self._save(state, [], []))

    def _save_if_due(self, state: State) -> None:
        closed, steps = not state.validation_due, self.every_n_train_steps
        on_schedule = bool(
            (closed and self.every_n_epochs and state.epoch % self.every_n_epochs == 0)
            or (not closed and steps and state.step % steps == 0)
        )
        monitor = self.monitor
        if monitor == "auto":
            monitor = "loss/val" if state.validates else None
        value = state.monitored(monitor, "ModelCheckpoint") if monitor else None
        names: list[str] = []
        dropped: list[str] = []
        if self.save_top_k and (on_schedule if monitor is None else value is not None and math.isfinite(value)):
            names, dropped = self._rank(state, value)
        if names or on_schedule or state.stop_reason or state.elapsed - self._saved_time >= self.seconds:
            # Once more to the back of the queue, so that the files hold every other saver's new ranking too.
            state.when_settled(lambda state: self._save(state, names, dropped))

    def _rank(self, state: State, value: float | None) -> tuple[list[str], list[str]]:
        """Enter this moment in the ranking, and return the files to write and those to remove."""
        merit = state.step if value is None else self._sign * value
        names, dropped = [], []
        if self._best is None or merit > self._best[0] or value is None:
            self._best = merit, value
            names.append(self.best_name)
        full = len(self._kept) >= self.save_top_k > 0
        if self.filename and not (full and merit <= min(self._kept.values())):
            if full:
                dropped.append(min(self._kept, key=self._kept.__getitem__))
                del self._kept[dropped[0]]
            stem = safe_name(self._fill(self.filename, {**state.metrics, "epoch": state.epoch, "step": state.step}))
            stem += self._suffix
            name, version = f"{stem}.ckpt", 0
            while name in self._kept or name == "last.ckpt" or (name == self.best_name and name not in names):
                version += 1
                name = f"{stem}-v{version}.ckpt"
            self._kept[name] = merit
            names.append(name)
        return list(dict.fromkeys(names)), [name for name in dropped if name not in names]

    def _fill(self, template: str, values: dict[str, float], trial: bool = False) -> str:
        def field(match: re.Match[str]) -> str:
            name, form = match[1], match[2] or ""
            text = format(values.get(name, 0 if trial or name in ("epoch", "step") else math.nan), form)
            return f"{name}={text}" if self.auto_insert_metric_name else text

        return re.sub(r"\{([^{}:]+)(?::([^{}]*))?\}", field, template.removesuffix(".ckpt"))

    def _save(self, state: State, names: list[str], dropped: list[str]) -> None:
        paths = [self._folder / name for name in names]
        if paths and self.save_weights_only:
            state.trainer.save_checkpoint(*paths, weights_only=True)
            paths = []
        # last.ckpt goes last: once it says that a best one exists, that must be true.
        if self.save_last and self._saved_at != _position(state):
            paths.append(self._folder / "last.ckpt")
            self._saved_at, self._saved_time = _position(state), state.elapsed
        if paths:
            state.trainer.save_checkpoint(*paths)
        for name in dropped if state.rank == 0 else ():
            (self._folder / name).unlink(missing_ok=True)
        if self.verbose and names:
            log.info("Saved %s.", ", ".join(names))

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "best": self._best, "kept": self._kept}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["monitor"] == self.monitor:
            self._best, self._kept = saved["best"], saved["kept"]


def _position(state: State) -> tuple[int, int, bool]:
    return state.epoch, state.batch_index, state.validation_due
