"""Datasets that aren't ours, such as torchvision's: what a run needs to know about them, found by looking."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from engine.errors import ConfigError
from engine.randomness import private_draws
from engine.task import has_targets, inputs_of, targets_of
from imagery import IGNORE, Preprocessing
from imagery.augmentation.scaling import Scaling

_COUNTED_SAMPLES = 2000
_TO_TENSOR = "ToTensor", "PILToTensor", "ToImage", "ToDtype", "ConvertImageDtype", "ToPureTensor", "RGB"


def first_sample(dataset: Any) -> Any:
    with private_draws():
        return next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]


def with_tensors(dataset: Any) -> Any:
    """A torchvision dataset with no transform gives PIL images, which can't be batched."""
    if type(dataset).__module__.startswith("torchvision.") and getattr(dataset, "transform", True) is None:
        from torchvision.transforms import ToTensor

        dataset.transform = ToTensor()
    return dataset


def _whole(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, Subset) else dataset


def class_names(dataset: Any) -> list[str] | None:
    dataset = _whole(dataset)
    names = getattr(dataset, "class_names", None) or getattr(dataset, "classes", None)
    if names is None and isinstance(getattr(dataset, "num_classes", None), int):
        names = range(dataset.num_classes)
    return None if names is None else [str(name) for name in (names.values() if isinstance(names, Mapping) else names)]


def check_classes(dataset: Any, train: Any) -> None:
    if class_names(dataset) != class_names(train):
        raise ValueError(f"its classes are {class_names(dataset)}, but the training data's are {class_names(train)}")


def target_dimensions(dataset: Any) -> int | None:
    """0 where a sample has one label, and 2 or 3 where it has a mask."""
    sample = first_sample(dataset)
    return np.ndim(targets_of(sample)) if has_targets(sample) else None


def band_count(dataset: Any) -> int | None:
    shape: Any = getattr(inputs_of(first_sample(dataset)), "shape", ())
    return shape[0] if len(shape) == 3 else None


def class_counts(dataset: Any, classes: int) -> np.ndarray:
    counts = np.zeros(IGNORE + 1 + classes, dtype=np.int64)
    with private_draws():
        torch.manual_seed(0)
        for index in torch.randperm(len(dataset))[:_COUNTED_SAMPLES].tolist():
            labels = np.ravel(targets_of(dataset[index])).astype(np.int64)
            counts += np.bincount(labels[(labels >= 0) & (labels < len(counts))], minlength=len(counts))
    return counts[:classes]


def split(dataset: Any, share: float, seed: int) -> tuple[Subset[Any], Subset[Any]]:
    """A random split. The validation part loses the random steps of a torchvision transform."""
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed)).tolist()
    held = round(share * len(order))
    if not 0 < held < len(order):
        raise ConfigError(f"A validation_split of {share} of {len(order)} samples leaves one side empty.")
    plain = copy.copy(dataset)
    if steps := _steps(dataset):
        from torchvision.transforms import Compose

        plain.transform = Compose([kept for step in steps for kept in _without_chance(step)])
    return Subset(dataset, sorted(order[held:])), Subset(plain, sorted(order[:held]))


def _steps(dataset: Any) -> list[Any]:
    transform = getattr(_whole(dataset), "transform", None)
    return list(getattr(transform, "transforms", [transform] if transform else []))


def _without_chance(step: Any) -> list[Any]:
    from torchvision.transforms import CenterCrop, Resize

    name = type(step).__name__
    if name in ("RandomResizedCrop", "RandomCrop"):
        return [(Resize if name == "RandomResizedCrop" else CenterCrop)(tuple(step.size))]
    random = name.startswith("Rand") or "Aug" in name or name in ("ColorJitter", "GaussianBlur", "ElasticTransform")
    return [] if random else [step]


def as_is(dataset: Any) -> Preprocessing:
    """For batch augmentation of images that the dataset has already scaled: what range they are in."""
    bands = band_count(dataset) or 3
    mean, std = Scaling.of(_steps(dataset)).mean_and_std(bands)
    names = ("red", "green", "blue") if bands == 3 else tuple(f"band {n + 1}" for n in range(bands))
    low, high = tuple((-mean / std).tolist()), tuple(((1 - mean) / std).tolist())
    return Preprocessing(names, "float32", (0.0,) * bands, (1.0,) * bands, low, high)


def equivalent_preprocessing(dataset: Any) -> Preprocessing | None:
    """How prediction gets a torchvision dataset's tensors, if its transform only resizes, scales and normalises."""
    steps = [kept for step in _steps(dataset) for kept in _without_chance(step)]
    names = [type(step).__name__ for step in steps]
    scaled = any(name in ("ToTensor", "ConvertImageDtype") for name in names) or any(
        getattr(step, "scale", False) is True for step in steps
    )
    if not scaled or set(names) - {*_TO_TENSOR, "Resize", "Normalize"} or names.count("Normalize") > 1:
        return None
    bands, height, width = inputs_of(first_sample(dataset)).shape
    plain = replace(as_is(dataset), dtype="uint8", low=(0.0,) * bands, high=(255.0,) * bands, size=(height, width))
    return Scaling.of(steps).absorbed_by(replace(plain, std=plain.high), unit=255)
