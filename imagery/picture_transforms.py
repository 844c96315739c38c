"""A torchvision transform inside a dataset whose samples must hold raw values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .augmentation.scaling import Scaling
from .preprocessing import Preprocessing


class PictureTransform:
    """Runs a transform, then undoes its scaling to 0..1 and its `Normalize`.

    Those two move into the model's preprocessing. The network sees just what the transform gave, and prediction
    can do the same without it.
    """

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform
        self.scaling = Scaling.of([transform])

    def __call__(self, image: np.ndarray, preprocessing: Preprocessing) -> Tensor:
        if not _is_8_bit_picture(preprocessing):
            return self._denormalized(self.transform(torch.from_numpy(image)))
        result = self.transform(Image.fromarray(np.dstack(np.nan_to_num(image).astype(np.uint8)).squeeze()))
        if isinstance(result, Image.Image):
            result = torch.from_numpy(np.atleast_3d(np.array(result))).permute(2, 0, 1)
        return self._denormalized(result) * 255 if result.is_floating_point() else self._denormalized(result)

    def absorbed_by(self, preprocessing: Preprocessing, example: np.ndarray) -> Preprocessing:
        """The preprocessing with this transform's output size, and its mean and deviation if it has any."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            count, height, width = self(example, preprocessing).shape
        if count != len(example):
            raise ValueError(f"`transform` makes {count} bands of {len(example)}. Choose bands with `bands` instead.")
        unit = 255 if _is_8_bit_picture(preprocessing) else 1
        return self.scaling.absorbed_by(replace(preprocessing, size=(height, width)), unit)

    def _denormalized(self, image: Tensor) -> Tensor:
        image = image.as_subclass(Tensor).float()
        if not self.scaling:
            return image
        mean, std = (torch.from_numpy(v).float().view(-1, 1, 1) for v in self.scaling.mean_and_std(len(image)))
        return image * std + mean


def _is_8_bit_picture(preprocessing: Preprocessing) -> bool:
    return set(preprocessing.high) == {255} and preprocessing.dtype == "uint8" and len(preprocessing.high) in (1, 3)
