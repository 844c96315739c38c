"""Turning losses, scores and logged values into `state.metrics`, the same on every rank."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from engine.batches import sample_count
from engine.means import Means, average
from engine.state import State
from engine.task import TOTAL, Losses
from engine.world import World


class Tally:
    """The mean losses and the scores of one pass over some data."""

    def __init__(self, state: State, world: World, phase: str, region: str = "") -> None:
        self._task, self._world, self._phase = state.task, world, phase
        self._suffix = f"/{region}" if region else ""
        self.losses = Means()
        self.scores = state.task.new_scores(phase, state.device)

    def add(self, losses: Losses, outputs: Any, batch: Any) -> None:
        self.losses.add(losses, sample_count(batch))
        self._task.score(self.scores, outputs, batch)

    def results(self) -> dict[str, float]:
        named = self.name_losses(average(self._world.gather(self.losses.state_dict())))
        for name, value in self.scores.compute().items():
            named[f"{name}/{self._phase}{self._suffix}"] = value
        return named

    def name_losses(self, losses: Mapping[str, float]) -> dict[str, float]:
        return {
            (f"loss/{self._phase}" if term == TOTAL else f"losses/{self._phase}_{term}") + self._suffix: value
            for term, value in losses.items()
        }


class Recorder:
    """Keeps the losses and scores of training, and publishes all values."""

    def __init__(self, state: State, world: World) -> None:
        self._state, self._world = state, world
        self.on_publish: Callable[[Mapping[str, float]], None] = lambda values: None
        self._recent = Means()
        self._update: list[tuple[Losses, int]] = []  # Each batch's losses, and its number of samples.
        self._unread: list[tuple[bool | Tensor, list[tuple[Losses, int]]]] = []  # Updates, with their verdicts.
        self._published = False  # An interrupted validation is run again, but the epoch is reported once.
        self.start_epoch()

    def start_epoch(self) -> None:
        self._epoch = Tally(self._state, self._world, "train")

    def add_batch(self, losses: Losses, outputs: Any, batch: Any) -> None:
        self._state.task.score(self._epoch.scores, outputs, batch)
        self._update.append((losses, sample_count(batch)))

    def end_update(self, spoiled: bool | Tensor) -> None:
        self._unread.append((spoiled, self._update))
        self._update, self._published = [], False
        if isinstance(spoiled, bool):  # A verdict on the GPU waits until the losses are wanted.
            self._read_updates()

    def _read_updates(self) -> None:
        """A skipped update's losses are left out, or one overflow would spoil the epoch's mean."""
        for spoiled, batches in self._unread:
            for losses, samples in () if spoiled else batches:
                self._recent.add(losses, samples)
        self._unread.clear()

    def publish_steps(self) -> None:
        """The mean losses since the last time, and what handlers have logged."""
        self._read_updates()
        totals = self._recent.pop()
        self._epoch.losses.merge(totals)
        losses = average(self._world.gather(totals))
        values = {f"step_{name}": value for name, value in self._epoch.name_losses(losses).items()}
        if values and self._state.skipped_steps:
            values["skipped_steps"] = self._state.skipped_steps
        self.publish(values)

    def publish_epoch(self) -> None:
        if not self._published:
            self.publish_steps()
            self.publish(self._epoch.results())
            self._published = True

    def publish(self, values: Mapping[str, float] = {}) -> dict[str, float]:
        """Make these values, and those that handlers have logged, the latest. All ranks must call it."""
        new = {**values, **average(self._world.gather(self._state.logged.pop()))}
        self._state.metrics.update(new)
        self._state.fresh.update(new)
        self.on_publish(new)
        return new

    def _parts(self) -> dict[str, Any]:
        epoch = self._epoch
        return {"logged": self._state.logged, "recent": self._recent, "losses": epoch.losses, "scores": epoch.scores}

    def state_dict(self) -> dict[str, Any]:
        self._read_updates()
        return {"published": self._published, **{name: part.state_dict() for name, part in self._parts().items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._published = saved["published"]
        for name, part in self._parts().items():
            part.load_state_dict(saved[name])
