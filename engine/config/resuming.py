"""Who may write to an output folder, and whether a checkpoint belongs to this run."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine import checkpoint
from engine.config.interpolation import walk
from engine.config.schema import Config
from engine.errors import ConfigError

log = logging.getLogger(__name__)
_KEPT = "optimizer", "hyperparameters.encoder_lr", "hyperparameters.no_decay_on_norms_and_biases"
_INEXACT = (
    "callbacks",
    "train_dataset.gpu_augmentation_list",
    "trainer.gradient_clip_val",
    "hyperparameters.warmup_epochs",
    "hyperparameters.centralize_gradients",
    "hyperparameters.freeze_encoder",
)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold the folder against other runs. The system drops the lock when this process dies, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock's, loader workers don't inherit it.
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise ConfigError(f"Another run is writing to {folder}. Choose another output_dir.") from None
            log.warning("%s can't be locked (%s), so make sure that no other run uses it.", folder, error.strerror)
        yield


def find_start(config: Config, folders: list[Path], resume: bool) -> Path | None:
    """The checkpoint to go on from. With `resume`, the run's own come before the one that the config names."""
    named = config.hyperparameters.resume_from_checkpoint
    if resume:
        return checkpoint.find_latest(folders) or named
    present = checkpoint.find_all(folders)
    if present and not (named and named.resolve() in map(Path.resolve, present)):
        folder = present[0].parent
        key = "output_dir" if config.output_dir in folder.parents else "dirpath for ModelCheckpoint"
        raise ConfigError(
            f"{folder} already holds checkpoints. Add --resume to go on from them, or choose another {key}."
        )
    return named


def check_same_config(before: dict[str, Any], now: dict[str, Any]) -> None:
    if not before:  # Trained from Python.
        return
    if changes := _changes(before, now, "task", "model", "loss", "loss_params"):
        raise ConfigError(f"Can't resume, because {changes}. To train on from these weights, use init_from.")
    if changes := _changes(before, now, *_KEPT, "scheduler_list"):
        log.warning("The checkpoint's rates are kept, and only lengths change, though %s. See init_from.", changes)
    if changes := _changes(before, now, "val_dataset", "hyperparameters.validation_split"):
        log.warning("New scores will compete with the old best one, though %s.", changes)
    if changes := _changes(before, now, *_INEXACT):
        log.warning("The resumed run is not exact: %s.", changes)


def _changes(before: dict[str, Any], now: dict[str, Any], *keys: str) -> str:
    old, new = (
        {".".join(path): value for path, value in walk(tree) if not isinstance(value, dict | list)}
        for tree in (before, now)
    )
    names = [name for name in old | new if any(f"{name}.".startswith(f"{key}.") for key in keys)]
    changed = [name for name in names if repr(old.get(name)) != repr(new.get(name)) and old.get(name) != new.get(name)]
    told = [f"{name} was {old.get(name, 'not set')} and is {new.get(name, 'not set')}" for name in changed]
    return "; ".join(told[:5]) + (f"; and {len(told) - 5} more" if len(told) > 5 else "")
