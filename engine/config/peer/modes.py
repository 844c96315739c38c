"""The peer's `mode`: one config and one command stand for several jobs."""

import importlib
from typing import Any

from engine.config import interpolation, schema
from engine.config.interpolation import KeyPath
from engine.config.peer.blocks import Block
from engine.errors import ConfigError, suggestion

TRAIN, VALIDATE = "train", "validate-config"
PEER_KEYS = "pl_model", "pl_trainer"
FRAME_FIELD_KEYS = "compute_seg", "compute_crossfield", "seg_params"
# Each of these modules has `run(tree, notes)`, `convert(tree, notes)`, and the `KEYS` that it reads.
_JOBS = {"predict": "predicting", "predict-from-batch": "predicting", "build-mask": "masks"}
_KEYS_OF_JOBS = {"checkpoint_path": "predict", "inference_image_reader": "predict", "mask_builder": "build-mask"}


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


def is_read(job: Any, path: KeyPath) -> bool:
    """Configs hold the blocks of other modes, and scratch keys. A gap in those must not stop a job."""
    key, *below = path
    if job is not None:
        return key in job.KEYS
    if key == "hyperparameters" and below:
        return below[0] in schema.Hyperparameters.model_fields or below[0].endswith("_batch_size")
    return key in (*schema.Config.model_fields, *PEER_KEYS, *FRAME_FIELD_KEYS, "compound_loss", "hydra")
