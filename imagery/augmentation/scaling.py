"""The steps of a torchvision or albumentations list that only scale values. They become the model's preprocessing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..preprocessing import Preprocessing

# By name, so that neither library is imported for this.
SCALERS = "Normalize", "ToFloat", "FromFloat"


def steps_in(transform: Any) -> Iterator[Any]:
    """A transform or a list, and all that it contains."""
    yield transform
    is_list = isinstance(transform, list | tuple) or type(transform).__name__ == "Sequential"
    for child in getattr(transform, "transforms", transform if is_list else ()):
        yield from steps_in(child)


@dataclass(frozen=True)
class Scaling:
    steps: tuple[Any, ...] = ()

    @classmethod
    def of(cls, transforms: Iterable[Any]) -> "Scaling":
        steps = tuple(step for step in steps_in(list(transforms)) if type(step).__name__ in SCALERS)
        if sum(type(step).__name__ == "Normalize" for step in steps) > 1:
            raise ValueError("There is more than one Normalize, but images are normalised once. Keep the last.")
        for step in steps:
            if getattr(step, "normalization", "standard") != "standard":
                raise ValueError(
                    f"Normalize(normalization={step.normalization!r}) scales each sample by its own values, which "
                    "prediction can't repeat on a scene. Give it a mean and a std, or remove it."
                )
        return cls(steps)

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def normalizes(self) -> bool:
        return any(type(step).__name__ == "Normalize" for step in self.steps)

    def mean_and_std(self, bands: int, dtype: str = "float32") -> tuple[np.ndarray, np.ndarray]:
        """Together, the steps give (value − mean) / std."""
        mean, std = np.zeros(bands), np.ones(bands)
        for step in self.steps:
            if type(step).__name__ == "Normalize":
                unit = getattr(step, "max_pixel_value", 1)
                mean = mean + std * unit * _for_each_band(step.mean, "mean", bands)
                std = std * unit * _for_each_band(step.std, "std", bands)
            elif type(step).__name__ == "ToFloat":
                std, dtype = std * (step.max_value or _largest(dtype)), "float32"
            else:
                std, dtype = std / (step.max_value or _largest(step.dtype)), step.dtype
        return mean, std

    def absorbed_by(self, preprocessing: Preprocessing, unit: float | None = None) -> Preprocessing:
        """The preprocessing that does the same. The steps see `unit` as 1: by default, a stored value of 1."""
        if not self:
            return preprocessing
        pair = self.mean_and_std(len(preprocessing.band_names), preprocessing.dtype)
        mean, std = (tuple(((unit or preprocessing.scale) * values).tolist()) for values in pair)
        return replace(preprocessing, mean=mean, std=std)


def _for_each_band(given: Any, name: str, bands: int) -> np.ndarray:
    values = np.asarray(given, float).ravel()
    if len(values) not in (1, bands):
        raise ValueError(
            f"Normalize has {len(values)} values for `{name}`, but the imagery has {bands} bands. Give one for each "
            "band, or remove it, and the training data's own statistics are used."
        )
    if name == "std" and not (values > 0).all():
        raise ValueError(f"Normalize's `std` must be above 0, not {values.tolist()}")
    return values


def _largest(dtype: str) -> float:
    return np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1
