"""Choosing the task of a run, and building it with its model."""

from typing import Any

import torch
from torch import nn

import models
from engine.card import Card
from engine.config import foreign, network, objective, targets
from engine.config.data import Datasets
from engine.config.schema import Config
from engine.errors import ConfigError, suggestion
from engine.task import Task, inputs_of
from engine.tasks import OBJECT_TASKS, ClassificationTask, FrameFieldTask, ImageTask, ObjectTask, SegmentationTask
from engine.tasks.maps import padded_maps, size_multiple

TASKS: dict[str, type[Task]] = {task.kind: task for task in (SegmentationTask, FrameFieldTask, ClassificationTask)}
TASKS |= {**OBJECT_TASKS, "supervised": Task}


def build_task(config: Config, data: Datasets, download: bool) -> Task:
    block = config.task if isinstance(config.task, dict) else None
    kind = targets.locate(block["_target_"], "task") if block else _choose(config, data)
    name = getattr(kind, "kind", None)
    finds_objects = wants_objects(config)
    if finds_objects:
        data.request({"objects"})  # First, because it may add a class for the background.
    names = data.class_names or []
    if finds_objects and not names:
        raise ConfigError("train_dataset: an object model needs a dataset with `class_names`, the background first.")
    bands = len(data.preprocessing.band_names) if data.preprocessing else name and foreign.band_count(data.train)

    model_block = network.fitted_to_data(config.model, bands or None, len(names))
    if finds_objects:
        model_block = network.fitted_to_objects(model_block, names)
    model = network.build_model(
        model_block if download else network.without_downloads(model_block), name if names else None, len(names)
    )
    if data.preprocessing:
        network.check_bands(model, model_block, data.preprocessing.band_names)
    if name and not names:
        data.class_names = names = _classes_of(model, data, name)

    binary = name != "classification" and len(names) == 2 and names[0] == "background"
    parts: dict[str, Any] = {
        "model": model,
        "loss": objective.build_loss(config, model, data),
        "metrics": objective.build_metrics(config, len(names), binary),
    }
    if isinstance(kind, type) and issubclass(kind, ImageTask):
        parts |= {"class_names": names, "preprocessing": data.preprocessing, "augmentation": data.augmentation()}
    elif data.augmentation():
        raise ConfigError("gpu_augmentation_list needs a task that derives from engine.tasks.ImageTask.")
    known = targets.parameters_of(kind)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    make = targets.prepare(block, "task") if block else kind
    with targets.blaming("task" if block else "model and loss"):
        task = make(**{key: value for key, value in parts.items() if takes_any or key in known})
    if not isinstance(task, Task):
        raise ConfigError("task: it must derive from engine.Task.")
    data.request(getattr(task.loss, "targets", set()))
    task.description |= _describe(name, model_block, model, data)
    return task


def wants_objects(config: Config) -> bool:
    """Known without the data, whose classes depend on it."""
    if isinstance(config.task, dict):
        kind = targets.locate(config.task["_target_"], "task")
        return isinstance(kind, type) and issubclass(kind, ObjectTask)
    if config.task is not None:
        return config.task in list(OBJECT_TASKS)
    return _object_task(config.model, targets.locate(config.model["_target_"], "model")) is not None


def _choose(config: Config, data: Datasets) -> type[Task]:
    if config.task is not None:
        if config.task not in list(TASKS):
            hint = suggestion(config.task, TASKS) or f" The tasks are {', '.join(TASKS)}, or a block with a _target_."
            raise ConfigError(f"task: there is no {config.task!r}.{hint}")
        return TASKS[config.task]
    model = targets.locate(config.model["_target_"], "model")
    if isinstance(model, type) and issubclass(model, models.FrameFieldModel):
        return FrameFieldTask
    if chosen := _object_task(config.model, model):
        return chosen
    if hasattr(data.train, "request"):
        return SegmentationTask
    with targets.blaming("train_dataset"):
        dimensions, bands = foreign.target_dimensions(data.train), foreign.band_count(data.train)
    return Task if not bands or dimensions in (None, 1) else SegmentationTask if dimensions else ClassificationTask


def _object_task(block: dict[str, Any], model: Any) -> type[Task] | None:
    theirs = getattr(model, "__module__", "").startswith(network.DETECTORS)
    if not theirs and not (isinstance(model, type) and issubclass(model, models.ObjectModel)):
        return None
    names = [inner["_target_"].lower() for inner, _ in targets.blocks_in(block, "model")]
    return TASKS["instances" if any("maskrcnn" in name for name in names) else getattr(model, "kind", "detection")]


def _classes_of(model: nn.Module, data: Datasets, kind: str) -> list[str]:
    """Where the dataset doesn't name its classes, there are as many as the model has outputs."""
    image = torch.as_tensor(inputs_of(foreign.first_sample(data.train)))[None].float()
    with torch.no_grad(), targets.blaming("model"):
        if kind == "classification":
            count = model.eval()(image).shape[1]
        else:
            count = padded_maps(model.eval(), image, size_multiple(model), activated=True)["seg"].shape[1]
    return ["background", "foreground"] if count == 1 or kind == "frame_field" else list(map(str, range(count)))


def _describe(kind: str | None, block: dict[str, Any], model: nn.Module, data: Datasets) -> dict[str, Any]:
    """What checkpoints carry: the card to predict with, and the data's fingerprint to resume with."""
    train, names = data.train, data.class_names or []
    description: dict[str, Any] = {"fingerprint": train.fingerprint() if hasattr(train, "fingerprint") else None}
    if kind is None:
        return description | {"no_card": "its task is a user's own"}
    preprocessing = data.preprocessing or foreign.equivalent_preprocessing(train if data.val is None else data.val)
    if preprocessing is None:
        return description | {"no_card": "its dataset prepares images in a way that prediction can't repeat"}
    values = [int(value) for value in getattr(train, "label_values", range(len(names)))]
    crop_size = getattr(train, "crop_size", None)
    card = Card(kind, network.recipe(block, model), preprocessing.to_dict(), list(names), values, crop_size)
    return description | {"card": card.to_dict()}
