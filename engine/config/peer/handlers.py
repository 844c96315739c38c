"""The callbacks of the peer and of Lightning, and Lightning's loggers."""

import os
import re
from pathlib import PurePath
from typing import Any

import callbacks
from engine.config.peer.blocks import Block, as_list, block_at, class_of, discard, rename, retarget, target_of
from engine.config.peer.metrics import our_monitor
from engine.config.peer.notes import Notes, peer_class
from engine.config.peer.objective import NORMS_HANDLER, asks_for_norms

LIGHTNING = "pytorch_lightning.", "lightning."
_DISPLAYS = "ProgressBar", "ModelSummary", "StatsMonitor"
# For each class of Lightning's that we have, the arguments that change nothing here.
_NEEDLESS = {
    "ModelCheckpoint": ("save_on_train_epoch_end", "enable_version_counter", "save_on_exception", "prefix"),
    "EarlyStopping": ("verbose", "check_finite", "check_on_train_epoch_end", "log_rank_zero_only"),
    "LearningRateMonitor": (),
    "TensorBoardLogger": ("log_graph", "default_hp_metric", "prefix", "flush_secs", "max_queue", "filename_suffix"),
    "CSVLogger": ("prefix", "flush_logs_every_n_steps"),
    "MLFlowLogger": ("prefix", "artifact_location", "synchronous", "checkpoint_path_prefix"),
}


def translate_handlers(tree: Block, run_name: str, notes: Notes) -> None:
    for key in "callbacks", "logger":
        if tree.get(key) is not None:
            listed = as_list(tree[key])
            translated = [new for block in listed for new in _translate(block, key, tree, run_name, notes)]
            if translated != [tree[key]]:  # One block alone stays as it is written.
                tree[key] = translated


def translate_monitors(tree: Block, notes: Notes) -> None:
    handlers = [each for each in as_list(tree.get("callbacks")) if target_of(each).startswith("callbacks.")]
    for block in map(block_at, (*handlers, *as_list(tree.get("scheduler_list")))):
        if block.get("monitor"):
            block["monitor"] = our_monitor(block["monitor"], tree, notes)
        if isinstance(block.get("filename"), str):
            fields = r"(?<=\{)[^{}:]+(?=[:}])"
            block["filename"] = re.sub(fields, lambda name: our_monitor(name[0], tree, notes), block["filename"])


def _translate(block: Any, where: str, tree: Block, run_name: str, notes: Notes) -> list[Any]:
    name = class_of(block)
    if isinstance(block, bool):  # Lightning's switch for its default logger. Our files are always written.
        notes.ignored(where)
        return []
    if peer_class(block) in dir(callbacks):
        if f"callbacks.{name}" == NORMS_HANDLER and not asks_for_norms(tree):
            notes.ignored(f"{name} (the loss asks for no norms)")
            return []
        retarget(block, f"callbacks.{name}", notes)
    if not target_of(block).startswith(LIGHTNING):
        return [block]
    if name.endswith(_DISPLAYS):
        notes.ignored(name)
        return []
    if name not in _NEEDLESS:
        return [block]
    block = {key: value for key, value in block.items() if value is not None}
    retarget(block, f"callbacks.{name}", notes)
    discard(block, _NEEDLESS[name], name, notes)
    if name == "ModelCheckpoint":
        _checkpoint(block)
    elif name == "MLFlowLogger":
        _mlflow(block)
    elif name.endswith("Logger"):
        block["save_dir"] = _log_folder(block, run_name)
    # Every run has its own metrics.csv as well.
    return [{"_target_": "callbacks.CSVLogger"}, block] if name == "CSVLogger" else [block]


def _checkpoint(block: Block) -> None:
    rename(block, {"period": "every_n_epochs", "every_n_val_epochs": "every_n_epochs"})
    if block.get("save_last") == "link":
        block["save_last"] = True
    if target_of(block.get("train_time_interval")) == "datetime.timedelta":
        del block["train_time_interval"]["_target_"]
    if block.setdefault("monitor", None) is None and block.get("every_n_train_steps"):
        block.setdefault("every_n_epochs", 0)


def _mlflow(block: Block) -> None:
    if (folder := block.pop("save_dir", None)) and not os.environ.get("MLFLOW_TRACKING_URI"):
        block.setdefault("tracking_uri", folder)
    if block.get("log_model") == "all":
        block["log_model"] = True


def _log_folder(block: Block, run_name: str) -> str:
    """Lightning takes the next free version. A resumed run must find its folder again, so ours is named for the run."""
    version = block.pop("version", run_name)
    version = f"version_{version}" if isinstance(version, int) else version
    parts = block.get("save_dir", "."), block.pop("name", "lightning_logs"), version, block.pop("sub_dir", "")
    return PurePath(*map(str, parts)).as_posix()
