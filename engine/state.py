"""What handlers see of a run, and how they act on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import ConfigError, suggestion
from engine.means import Means

if TYPE_CHECKING:
    import numpy as np
    import torch

    from engine.scores import Scores
    from engine.task import Task
    from engine.trainer import Trainer

_SAVED = ("epoch", "step", "batch_index", "skipped_steps", "validation_due", "elapsed", "metrics")


@dataclass(eq=False, repr=False)
class State:
    trainer: Trainer
    task: Task
    model: torch.nn.Module  # Never wrapped in DDP.
    eval_model: torch.nn.Module  # Validates, tests, predicts and is saved for prediction. EMA points it at its copy.
    device: torch.device
    rank: int
    world_size: int
    output_dir: Path
    config: dict[str, Any]  # The run's config without its secrets; empty when there is no YAML.
    optimizer: torch.optim.Optimizer = None  # type: ignore[assignment]  # Set by `fit`.
    train_loader: Any = None
    eval_loader: Any = None  # The one being evaluated.

    phase: str = "train"
    fitting: bool = False  # Inside `fit`, and not a `validate`, `test` or `predict` of its own.
    validates: bool = False  # This `fit` has validation data.
    epoch: int = 0  # Completed epochs.
    step: int = 0  # Completed optimizer steps.
    skipped_steps: int = 0  # Updates left out because of inf or NaN.
    batch_index: int = 0  # Batches that this rank has trained on in the current epoch.
    eval_batch_index: int = 0
    validation_due: bool = False  # There has been training since the last epoch was closed.
    elapsed: float = 0.0  # Seconds of `fit`, resumed parts included. The same on all ranks.
    batches_per_epoch: int | None = None
    total_steps: int | None = None
    resumed_from: Path | None = None

    batch: Any = None  # On the device, augmented and normalised. A handler may replace it.
    outputs: Any = None
    loss: torch.Tensor = None  # type: ignore[assignment]  # Set by each batch.
    scores: Scores = None  # type: ignore[assignment]  # The task's metrics of the evaluation in progress.
    metrics: dict[str, float] = field(default_factory=dict)  # The last value of each, the same on all ranks.
    fresh: dict[str, float] = field(default_factory=dict)  # Those that are new since the last CHECKPOINT.

    stop_reason: str | None = None  # Set once all ranks have agreed to stop.
    interrupted: bool = False  # The stop came from outside, and the run isn't over.
    exception: BaseException | None = None

    # What handlers have asked for, until the Trainer acts on it.
    logged: Means = field(default_factory=Means)
    stop_request: tuple[str, bool] | None = None
    mistake: ConfigError | None = None
    deferred: list[Callable[[State], Any]] = field(default_factory=list)

    def log(self, name: str, value: Any) -> None:
        """Record a number. Values are averaged, over ranks too, until the next logging step or the epoch's end."""
        self.logged.add({name: value})

    def log_image(self, name: str, image: np.ndarray, step: int | None = None) -> None:
        """Hand an H×W×3 uint8 picture to every logger. Other threads may call this, giving the `step`."""
        self._tell_loggers("log_image", name, image, self.step if step is None else step)

    def log_artifact(self, path: Path) -> None:
        """Hand a finished file to every logger that keeps files."""
        self._tell_loggers("log_artifact", Path(path))

    def _tell_loggers(self, method: str, *arguments: Any) -> None:
        if self.rank == 0:
            for handler in self.trainer.handlers:
                if hasattr(handler, method):
                    getattr(handler, method)(*arguments)

    def stop(self, reason: str = "a handler asked for it", *, interrupt: bool = False) -> None:
        """End the run on all ranks at the next CHECKPOINT. An `interrupt` also cuts an evaluation short."""
        if self.stop_request is None or interrupt:
            self.stop_request = reason, interrupt

    def when_settled(self, action: Callable[[State], Any]) -> None:
        """Call `action(state)` once every handler has seen this event, and the ranks have agreed on any stop.

        That is the time to save, whatever the handlers' order. It serves CHECKPOINT, EVAL_END and FIT_END.
        """
        self.deferred.append(action)

    def monitored(self, name: str, owner: str) -> float | None:
        """The value of a metric if it is new at this CHECKPOINT.

        A name that nothing logs is an error, raised once the checkpoint has been saved.
        """
        if name not in self.metrics and self.epoch >= self.trainer.epochs_to_log_everything:
            hint = f"{suggestion(name, self.metrics)} The metrics are: {', '.join(sorted(self.metrics))}"
            self.mistake = ConfigError(f"{owner} monitors {name!r}, which nothing logs.{hint}")
        return self.fresh.get(name)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, saved[name])
