"""The peer's `mode`: one config and one command stand for several jobs."""

import importlib
from typing import Any

from engine.config import interpolation
from engine.config.peer.blocks import Block
from engine.errors import ConfigError, suggestion

TRAIN, VALIDATE = "train", "validate-config"
# Each of these modules has `run(tree, notes)` and `convert(tree, notes)`.
_JOBS = {"predict": "predicting", "predict-from-batch": "predicting", "build-mask": "masks"}
_KEYS_OF_JOBS = {
    "checkpoint_path": "predict",
    "inference_image_reader": "predict",
    "inference_processor": "predict",
    "inference_threshold": "predict",
    "polygonizer": "predict",
    "export_strategy": "predict",
    "mask_builder": "build-mask",
}


def mode_of(tree: Block) -> str:
    mode, known = str(tree.get("mode") or TRAIN).replace("_", "-"), (TRAIN, *_JOBS, VALIDATE)
    if mode not in known:
        if any(keys[:1] == ("mode",) for keys in interpolation.references(tree)):
            return TRAIN  # It is a key of the user's own.
        hint = suggestion(mode, known) or f" The modes are {', '.join(known)}."
        raise ConfigError(f"mode: there is no {tree['mode']!r}.{hint}")
    return mode


def job_of(tree: Block) -> Any:
    """The module for what this config describes, or None if that is training."""
    mode = mode_of(tree)
    if mode == VALIDATE and "train_dataset" not in tree:
        mode = next((job for key, job in _KEYS_OF_JOBS.items() if key in tree), TRAIN)
    return importlib.import_module(f"{__package__}.{_JOBS[mode]}") if mode in _JOBS else None


def without_other_jobs(tree: Block) -> Block:
    """Training never reads their blocks, so a value that is still missing there, or a variable, must not stop it."""
    used = {keys[0] for keys in interpolation.references({k: v for k, v in tree.items() if k not in _KEYS_OF_JOBS})}
    return {key: "unread" if key in _KEYS_OF_JOBS and key not in used else value for key, value in tree.items()}
