"""The loss and the metrics of a run."""

import logging
from typing import Any

import torch
from torch import nn

import losses
from engine.config import targets
from engine.config.data import Datasets
from engine.config.schema import CompoundLoss, Config, Norms
from engine.errors import ConfigError

log = logging.getLogger(__name__)
_CLASS_WEIGHTS = "weight", "pos_weight", "class_weights"


def build_loss(config: Config, model: nn.Module, data: Datasets) -> nn.Module | None:
    """From `compound_loss`, `multiloss` or `loss`, the first that is given. None leaves it to the task."""
    params = config.loss_params
    given = {"loss_params.compound_loss": params.compound_loss, "loss_params.multiloss": params.multiloss}
    names = [name for name, block in {**given, "loss": config.loss}.items() if block]
    if len(names) > 1:
        log.warning("%s is used, and %s is not.", names[0], " and ".join(names[1:]))
    if params.seg_loss_params and not params.multiloss:
        log.warning("loss_params.seg_loss_params is not used: it belongs to the multiloss form.")
    if params.compound_loss:
        return _compound(params.compound_loss, data)
    if params.multiloss:
        outputs = getattr(model, "seg_channels", 1), getattr(model, "compute_crossfield", False)
        with targets.blaming("loss_params"):
            return losses.weighted_frame_field_loss(params.multiloss.coefs, params.seg_loss_params, *outputs)
    return _term(config.loss, "loss", data) if config.loss else None


def norms_wanted(config: Config) -> Norms | None:
    compound, multiloss = config.loss_params.compound_loss, config.loss_params.multiloss
    if compound is None:
        return multiloss.normalization_params if multiloss else None
    if compound.normalize_losses is False:
        return None
    return compound.normalization_params or (Norms() if compound.normalize_losses else None)


def _compound(block: CompoundLoss, data: Datasets) -> nn.Module:
    where = "loss_params.compound_loss"
    terms = [_term(item.loss, f"{where}.losses.{index}.loss", data) for index, item in enumerate(block.losses)]
    pre_processes = targets.build(block.pre_processes, f"{where}.pre_processes")
    with targets.blaming(where):
        terms = [
            losses.LossWrapper(t, item.name) if item.name else t for t, item in zip(terms, block.losses, strict=True)
        ]
        return losses.MultiLoss(terms, [item.weight for item in block.losses], block.epoch_thresholds, pre_processes)


def _term(block: dict[str, Any], where: str, data: Datasets) -> nn.Module:
    block, name, classes = dict(block), block["_target_"], len(data.class_names or ())
    known = targets.parameters_of(targets.locate(name, where))
    if block.get("weight") == "auto" and "weight" not in known:  # One spelling serves every loss.
        block[next((key for key in _CLASS_WEIGHTS if key in known), "weight")] = block.pop("weight")
    for key in _CLASS_WEIGHTS:
        if block.get(key) == "auto":
            binary = "BCE" in name or (key == "pos_weight" and classes == 2)
            with targets.blaming(f"{where}.{key}"):
                weights = losses.class_weights(data.class_counts)
            pairs = zip(data.class_names or (), weights.tolist(), strict=False)
            log.info("Class weights: %s.", ", ".join(f"{class_name} {weight:.3g}" for class_name, weight in pairs))
            if binary and "pos_weight" not in known:
                raise ConfigError(f"{where}.{key}: {name} can't weigh classes. Use torch.nn.BCEWithLogitsLoss.")
            del block[key]
            block["pos_weight" if binary else key] = (weights[1:] / weights[0] if binary else weights).tolist()
    for key in _CLASS_WEIGHTS:
        if isinstance(block.get(key), list | float | int) and name.startswith(("torch.", "segmentation_models")):
            values = torch.tensor(block[key], dtype=torch.float32)
            if "BCE" not in name and classes and values.numel() != classes:
                raise ConfigError(f"{where}.{key} has {values.numel()} values, but there are {classes} classes.")
            block[key] = values.view(-1, 1, 1) if "BCE" in name and values.numel() > 1 else values
    defaults = {"n_classes": classes} if classes else {}
    return targets.build(block, where, **defaults)


def build_metrics(config: Config, classes: int, binary: bool) -> list[Any]:
    """torchmetrics' `task` and `num_classes` come from the data, and classes count equally unless told otherwise."""
    metrics = []
    for index, block in enumerate(config.metrics):
        name = block["_target_"].rpartition(".")[2]
        defaults: dict[str, Any] = {"task": "binary" if binary else "multiclass", "input_format": "index"}
        defaults |= {"num_classes": classes, "validate_args": False}
        if "Accuracy" not in name:
            defaults["average"] = "macro"
        metrics.append(targets.build(block, f"metrics.{index}", **defaults))
    return metrics
