"""The checkpoint format: reading, writing, and finding the one to resume from."""

import logging
import pickle
import shutil
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from engine.errors import ConfigError
from engine.files import atomic_path

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device}


def require_loadable(value: Any, owner: str, where: str = "") -> None:
    """Refuse now what `torch.load(weights_only=True)` would refuse on the day that it is needed."""
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        for key, item in value.items():
            require_loadable(key, owner, where)
            require_loadable(item, owner, f"{where}[{key!r}]")
    elif kind in (list, tuple, set):
        for item in value:
            require_loadable(item, owner, where)
    elif kind not in _PLAIN and kind not in (torch.Tensor, torch.nn.Parameter):
        raise ConfigError(
            f"{owner}.state_dict(){where} holds a {kind.__module__}.{kind.__name__}, which a checkpoint can't load "
            "safely. Use tensors, Python numbers, strings, lists and dicts."
        )


def write(checkpoint: dict[str, Any], paths: Sequence[Path]) -> None:
    for index, path in enumerate(paths):
        try:
            with atomic_path(path) as draft:
                if index:
                    shutil.copyfile(paths[0], draft)
                else:
                    with draft.open("wb") as file:
                        torch.save({"format_version": FORMAT_VERSION, **checkpoint}, file)
        except (OSError, RuntimeError) as error:
            # Torch's writer hides the system's error behind one of its own.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"Could not write {path}: {cause}. Earlier checkpoints are intact.") from error


def read_weights_file(path: str | Path, mmap: bool = False) -> Any:
    """Load any torch file without running code from it."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"{path} is no checkpoint of plain data. It wasn't loaded, as that could run code."
        ) from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise ConfigError(f"{path} is damaged, or is no checkpoint ({str(error).partition('.')[0]}).") from error


def read(path: str | Path, mmap: bool = False) -> dict[str, Any]:
    checkpoint = read_weights_file(path, mmap)
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        raise ConfigError(f"{path} is not a Mansard checkpoint: it has no format_version.")
    if version > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade.")
    return checkpoint


def find_all(folders: Iterable[Path]) -> list[Path]:
    return sorted({path for folder in folders for path in folder.glob("*.ckpt")})


def find_latest(folders: Sequence[Path]) -> Path | None:
    """The checkpoint that got furthest, of those that load."""
    paths, progress, faults = find_all(folders), {}, []
    for path in paths:
        try:
            checkpoint = read(path, mmap=True)
        except ConfigError as error:
            faults.append(str(error))
            continue
        if "training" in checkpoint:
            at = checkpoint["training"]["shared"]["state"]
            progress[path] = at["epoch"], at["batch_index"], not at["validation_due"], path.name == "last.ckpt"
    if paths and not progress:
        raise ConfigError(" ".join(["None of the checkpoints can be resumed from.", *faults]))
    faults += [f"{path} was cut short while being saved." for f in folders for path in f.glob(".*.ckpt.partial")]
    latest = max(progress, key=progress.__getitem__, default=None)
    for fault in faults:
        log.warning("%s Falling back to %s.", fault, latest or "the start")
    return latest
