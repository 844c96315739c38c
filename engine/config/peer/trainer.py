"""Lightning's Trainer."""

import re
from typing import Any

from engine.config.peer.blocks import Block, as_list, block_at, class_of, discard, move, section, target_of
from engine.config.peer.notes import Notes, unsupported

# These change what is shown or checked, or how fast a run is, but not what it learns.
_COSMETIC = """
    amp_backend amp_level auto_lr_find auto_scale_batch_size auto_select_gpus barebones detect_anomaly
    deterministic enable_autolog_hparams enable_model_summary flush_logs_every_n_steps inference_mode
    limit_predict_batches log_gpu_memory move_metrics_to_cpu multiple_trainloader_mode prepare_data_per_node
    reload_dataloaders_every_epoch reload_dataloaders_every_n_epochs replace_sampler_ddp terminate_on_nan
    track_grad_norm use_distributed_sampler weights_summary
""".split()  # noqa: SIM905
_MISSING = {
    "overfit_batches": "limit_train_batches",
    "stochastic_weight_avg": "callbacks.EMACallback",
    "plugins": "trainer.precision, or a handler of your own",
    "tpu_cores": "accelerator: cuda",
    "weights_save_path": "ModelCheckpoint's dirpath",
}
_DATA_PARALLEL = "ddp", "dp", "DDP"
_STOPPER = re.compile(r"(callbacks|(pytorch_)?lightning\..*)\.EarlyStopping")


def translate_trainer(tree: Block, notes: Notes) -> None:
    if not all(isinstance(tree.get(name), dict | None) for name in ("pl_trainer", "trainer")):
        return
    theirs, ours = tree.pop("pl_trainer", None) or {}, tree.get("trainer") or {}
    if theirs:
        notes.translated("pl_trainer")
    # Ours wins, so that `trainer.max_epochs=1` overrides a file that says pl_trainer.
    discard(theirs, [key for key in ours if theirs.get(key) != ours[key]], "pl_trainer", notes)
    tree["trainer"] = trainer = theirs | ours
    where = "pl_trainer" if theirs else "trainer"
    trainer.pop("_target_", None)
    discard(trainer, _COSMETIC, where, notes)
    for key, nearest in _MISSING.items():
        if trainer.pop(key, None):
            raise unsupported(where, key, nearest)
    _devices(trainer, where, notes)
    _move_out(trainer, tree)
    _timing(trainer, tree, where, notes)
    if (precision := trainer.get("precision")) in ("16-true", "bf16-true"):
        trainer["precision"] = precision.removesuffix("-true")
        notes.differs(f"precision {precision} is mixed, so the weights stay in float32.")


def _devices(trainer: Block, where: str, notes: Notes) -> None:
    if str(trainer.get("accelerator")).startswith(_DATA_PARALLEL):  # Before Lightning 1.5, it named the strategy.
        move(trainer, "accelerator", trainer, "strategy")
    move(trainer, "distributed_backend", trainer, "strategy")
    strategy = trainer.get("strategy")
    if (class_of(strategy) or str(strategy)).startswith(_DATA_PARALLEL):
        trainer["strategy"] = "ddp"
    elif strategy not in (None, "auto"):
        raise unsupported(f"{where}.strategy", target_of(strategy) or str(strategy), "ddp")
    if (gpus := _as_devices(trainer.pop("gpus", None))) is not None:
        trainer.setdefault("accelerator", "cuda" if gpus else "cpu")
    if gpus and trainer["accelerator"] != "cpu":
        trainer.setdefault("devices", gpus)
    move(trainer, "num_processes", trainer, "devices")
    if "devices" in trainer:
        trainer["devices"] = _as_devices(trainer["devices"])
    if trainer.pop("num_nodes", None) not in (None, 1):
        notes.differs("num_nodes starts no other machine: give torchrun its --nnodes.")


def _as_devices(value: Any) -> Any:
    """As text, "2" is a count, and "0,2" or "2," are the devices' numbers."""
    parts = [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else []
    if not parts or not all(part.removeprefix("-").isdecimal() for part in parts):
        return value
    return [int(part) for part in parts] if "," in value else int(value)


def _move_out(trainer: Block, tree: Block) -> None:
    """What Lightning's Trainer is told, and ours finds elsewhere."""
    if (folder := trainer.pop("default_root_dir", None)) and not tree.get("output_dir"):
        tree["output_dir"] = folder
    if checkpoint := trainer.pop("resume_from_checkpoint", None):
        section(tree, "hyperparameters").setdefault("resume_from_checkpoint", checkpoint)
    if trainer.pop("progress_bar_refresh_rate", None) == 0:
        trainer.setdefault("enable_progress_bar", False)
    added = {key: as_list(trainer.pop(key, None)) for key in ("callbacks", "logger")}
    if trainer.pop("profiler", None):
        added["callbacks"].append({"_target_": "callbacks.Profiler"})
    if False in [trainer.pop(key, None) for key in ("enable_checkpointing", "checkpoint_callback")]:
        added["callbacks"].append({"_target_": "callbacks.ModelCheckpoint", "save_top_k": 0, "save_last": False})
    for key, blocks in added.items():
        if blocks:
            listed = as_list(tree.get(key))
            tree[key] = listed + [block for block in blocks if block not in listed]


def _timing(trainer: Block, tree: Block, where: str, notes: Notes) -> None:
    interval = trainer.pop("val_check_interval", None)
    if interval is not None and not (isinstance(interval, float) and interval == 1):
        notes.differs("val_check_interval is not used: validation follows whole epochs, and `patience` counts those.")
    stoppers = [each for each in as_list(tree.get("callbacks")) if _STOPPER.fullmatch(target_of(each))]
    for key in "min_epochs", "min_steps":
        if stoppers and (least := trainer.pop(key, None)):
            for stopper in stoppers:
                stopper.setdefault(key, least)
        discard(trainer, [key], where, notes)
    if target_of(trainer.get("max_time")) == "datetime.timedelta":
        del block_at(trainer, "max_time")["_target_"]
