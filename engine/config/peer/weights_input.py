"""What the peer did to an image before its network saw it, worked out from a config without building any of it."""

from typing import Any

import numpy as np

from engine.config import targets
from imagery import Preprocessing

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "max_pixel_value": 255}
_PROCESSOR_KEYS = {"normalize_mean": "mean", "normalize_std": "std", "normalize_max_value": "max_pixel_value"}
Step = tuple[Any, Any]  # What is subtracted, and what the rest is divided by.


def processor_steps(processor: Any) -> list[Step]:
    """The normalisation that an `inference_processor` spells out, if it does."""
    block = processor if isinstance(processor, dict) else {}
    given = {name: block[key] for key, name in _PROCESSOR_KEYS.items() if block.get(key) is not None}
    return normalizing(given) if given else []


def training_steps(dataset: dict[str, Any]) -> list[Step]:
    # With no list the dataset divides by 255 itself. With one, it leaves all scaling to the list.
    steps: list[Step] = [] if dataset.get("augmentation_list") else [(0, 255)]
    for block in _operations(dataset):
        target = str(block["_target_"])
        if target.endswith(".Normalize"):
            steps += [(block.get("mean"), block.get("std"))] if target.startswith("kornia.") else normalizing(block)
        elif target.endswith(".ToFloat"):
            steps.append((0, block.get("max_value") or 255))
    return steps


def normalizing(arguments: dict[str, Any]) -> list[Step]:
    """As albumentations' Normalize does."""
    if (kind := arguments.get("normalization", "standard")) != "standard":
        raise ValueError(f"`normalization: {kind}` scales each image by its own values, which scenes can't repeat.")
    values = IMAGENET | {key: value for key, value in arguments.items() if value is not None}
    return [(0, values["max_pixel_value"]), (values["mean"], values["std"])]


def crop_size(dataset: dict[str, Any]) -> int | None:
    sizes = [block["height"] for block in _operations(dataset) if isinstance(block.get("height"), int)]
    return sizes[-1] if sizes else None


def resizes(dataset: dict[str, Any]) -> bool:
    return any(str(block["_target_"]).endswith((".Resize", "MaxSize")) for block in _operations(dataset))


def preprocessing(steps: list[Step], bands: int, numbers: list[int] | None) -> Preprocessing:
    """The peer takes bands by their place, whatever they are called, and doesn't record a pixel size."""
    mean, std = np.zeros(bands), np.ones(bands)
    for shift, scale in steps:
        mean, std = mean + std * _per_band(shift, bands), std * _per_band(scale, bands)
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise ValueError(f"its normalisation has the mean {mean.tolist()} and the std {std.tolist()}.")
    if numbers and len(numbers) != bands:
        raise ValueError(f"selected_bands is {numbers}, but the network takes {bands} bands.")
    # The type isn't recorded either, but the normalisation shows what range it was made for.
    largest = max(mean.max(), std.max())
    dtype, top = ("float32", 1.0) if largest < 1 else ("uint8", 255.0) if largest <= 255 else ("uint16", 65535.0)
    return Preprocessing(
        tuple(f"band {number}" for number in numbers or range(1, bands + 1)),
        dtype,
        tuple(mean.tolist()),
        tuple(std.tolist()),
        (0.0,) * bands,
        (top,) * bands,
        cloud_mask=False,
        band_numbers=tuple(numbers) if numbers else None,
    )


def _operations(dataset: dict[str, Any]) -> list[dict[str, Any]]:
    lists = [dataset.get("augmentation_list"), dataset.get("gpu_augmentation_list")]
    return [block for block, _ in targets.blocks_in(lists, "")]


def _per_band(values: Any, bands: int) -> np.ndarray:
    try:
        return np.broadcast_to(np.array(values, float), bands)
    except (TypeError, ValueError):
        raise ValueError(f"its normalisation has {values!r} where the network's {bands} bands need numbers.") from None
