"""Runs kornia's operations that change pixel values on the chosen samples of a raw batch."""

from collections.abc import Callable, Sequence
from functools import partial

import kornia.augmentation as K
import torch
from torch import Tensor, nn

from .ranges import UnitRange
from .warps import Params

# These move values between pixels or bands, and need no bounds, so a value beyond the range moves whole.
_UNBOUNDED = (
    K.RandomBoxBlur,
    K.RandomGaussianBlur,
    K.RandomMedianBlur,
    K.RandomChannelShuffle,
    K.RandomChannelDropout,
    K.RandomErasing,
)
_LUMA = 0.299, 0.587, 0.114


class Recolouring(UnitRange):
    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__(low, high)
        self._top = high[0] if not any(low) and len(set(high)) == 1 else None  # 255 for 8-bit imagery.

    def forward(self, image: Tensor, operation: nn.Module, chosen: list[int], params: Params | None) -> None:
        """Changes the chosen samples in place."""
        change: Callable[[Tensor], Tensor] = partial(operation, params=params) if params else operation
        if isinstance(operation, K.AugmentationBase2D) and not params:
            params = operation.forward_parameters((len(chosen), *image.shape[1:]))
            change = partial(operation.apply_transform, params=params, flags=operation.flags)
            if image.is_cpu and image.dtype == torch.float32 and (steps := _light_steps(operation, params)):
                # The usual case, and bound by memory: one sample at a time stays in the cache.
                for sample, factors in zip(chosen, steps, strict=True):
                    one = image[sample : sample + 1]
                    if self._top and _lies_within(one, self._top):  # Nothing to set aside, and no need to scale.
                        _adjust_light(one, factors, self._top)
                    else:
                        self._change(one, operation, partial(_adjust_light, steps=factors))
                return
        picked = torch.stack([image[sample] for sample in chosen]).float()
        self._change(picked, operation, change)
        for sample, changed in zip(chosen, picked, strict=True):
            image[sample] = changed

    def _change(self, image: Tensor, operation: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        def checked(shown: Tensor) -> Tensor:
            if (changed := change(shown)).shape != image.shape:
                raise ValueError(
                    f"{type(operation).__name__} turned a batch of shape {tuple(image.shape)} into "
                    f"{tuple(changed.shape)}. Only kornia's geometric augmentations may change the size, and none may "
                    "change the bands."
                )
            return changed

        self.change(image, checked, bounded=not isinstance(operation, _UNBOUNDED))


def _light_steps(operation: nn.Module, params: Params) -> list[dict[str, float]] | None:
    """Each sample's factors in their order, if this is a ColorJitter of brightness and contrast alone."""
    if type(operation) is not K.ColorJitter or operation.saturation or operation.hue:
        return None
    order = getattr(operation, "_fixed_order", None) or params["order"].tolist()
    names = [("brightness", "contrast")[step] for step in order if step < 2]
    factors = [params[f"{name}_factor"].tolist() for name in names]
    return [dict(zip(names, each, strict=True)) for each in zip(*factors, strict=True)]


def _lies_within(image: Tensor, top: float) -> bool:
    least, most = image.aminmax()
    return float(least) >= 0 and float(most) <= top  # False for NaN.


def _adjust_light(image: Tensor, steps: dict[str, float], top: float = 1) -> Tensor:
    """Kornia's formulas, in place, for one sample."""
    for name, factor in steps.items():
        if name == "brightness":
            image.mul_(factor)
        else:
            means = image.mean((0, 2, 3)).tolist()
            weights = _LUMA if len(means) == 3 else [1 / len(means)] * len(means)
            grey = sum(weight * mean for weight, mean in zip(weights, means, strict=True))
            torch.add(image.new_tensor(grey * (1 - factor)), image, alpha=factor, out=image)
        if factor > 1:
            image.clamp_(0, top)
    return image
