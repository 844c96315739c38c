"""What the peer did to an image before its network saw it, worked out from a config without building any of it."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from engine.config import targets
from engine.config.peer.blocks import Block, block_at, class_of, target_of
from imagery import Preprocessing
from imagery.augmentation.scaling import Scaling

_PROCESSOR_KEYS = {"normalize_mean": "mean", "normalize_std": "std", "normalize_max_value": "max_pixel_value"}


@dataclass(frozen=True)
class Normalize:
    """For `Scaling`, this and `ToFloat` stand in for albumentations' classes, and have their defaults."""

    mean: Any = (0.485, 0.456, 0.406)
    std: Any = (0.229, 0.224, 0.225)
    max_pixel_value: Any = 255
    normalization: str = "standard"


@dataclass(frozen=True)
class ToFloat:
    max_value: Any = None


Step = Normalize | ToFloat


def processor_steps(processor: Any) -> list[Step]:
    """The normalisation that an `inference_processor` spells out, if it does."""
    block = block_at(processor)
    given = {name: block[key] for key, name in _PROCESSOR_KEYS.items() if block.get(key) is not None}
    return [Normalize(**given)] if given else []


def training_steps(dataset: Block) -> list[Step]:
    # With no list the dataset scales whole numbers itself. With one, it leaves all scaling to the list.
    steps: list[Step] = [] if dataset.get("augmentation_list") else [ToFloat()]
    for block in _operations(dataset):
        if kind := {"Normalize": Normalize, "ToFloat": ToFloat}.get(class_of(block)):
            given = {each.name: block[each.name] for each in fields(kind) if block.get(each.name) is not None}
            steps.append(kind(**given | ({"max_pixel_value": 1} if target_of(block).startswith("kornia.") else {})))
    return steps


def crop_size(dataset: Block) -> int | None:
    sizes = [block["height"] for block in _operations(dataset) if isinstance(block.get("height"), int)]
    return sizes[-1] if sizes else None


def resizes(dataset: Block) -> bool:
    return any(target_of(block).endswith((".Resize", "MaxSize")) for block in _operations(dataset))


def preprocessing(steps: list[Step], bands: int, dataset: Block) -> Preprocessing:
    """The peer takes bands by their place, whatever they are called, and doesn't record a pixel size."""
    numbers, read_as = dataset.get("selected_bands"), dataset.get("image_dtype") or "uint8"
    if numbers and len(numbers) != bands:
        raise ValueError(f"selected_bands is {numbers}, but the network takes {bands} bands.")
    mean, std = Scaling.of(steps).mean_and_std(bands, read_as if read_as in ("uint8", "uint16") else "float32")
    if not (np.isfinite([mean, std]).all() and (std > 0).all()):
        raise ValueError(f"its normalisation has the mean {mean.tolist()} and the std {std.tolist()}.")
    # The files' type isn't recorded, but the normalisation shows what range it was made for.
    largest = max(mean.max(), std.max())
    is_fraction = largest < 1 or (largest == 1 and read_as != "uint8")
    dtype = "uint16" if largest > 255 or read_as == "uint16" else "float32" if is_fraction else "uint8"
    return Preprocessing(
        tuple(f"band {number}" for number in numbers or range(1, bands + 1)),
        dtype,
        tuple(mean.tolist()),
        tuple(std.tolist()),
        (0.0,) * bands,
        (1.0 if dtype == "float32" else float(np.iinfo(dtype).max),) * bands,
        cloud_mask=False,
        band_numbers=tuple(numbers) if numbers else None,
    )


def _operations(dataset: Block) -> list[Block]:
    lists = [dataset.get("augmentation_list"), dataset.get("gpu_augmentation_list")]
    return [block for block, _ in targets.blocks_in(lists, "")]
