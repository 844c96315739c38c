"""Runs operations that change pixel values on raw imagery of any range, with gaps."""

from collections.abc import Callable, Sequence

import kornia.augmentation as K
import torch
from torch import Tensor, nn

from .resampling import may_have_gaps

# These move values between pixels or bands, and need no bounds, so a value beyond the range moves whole.
_UNBOUNDED = (
    K.RandomBoxBlur,
    K.RandomGaussianBlur,
    K.RandomMedianBlur,
    K.RandomChannelShuffle,
    K.RandomChannelDropout,
    K.RandomErasing,
)


class Recolouring(nn.Module):
    """Shows an operation `low..high` as 0..1. What lies beyond is set aside and added back, and so is NaN."""

    low: Tensor
    span: Tensor

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        bottom, top = (torch.tensor(bound, dtype=torch.float32).view(-1, 1, 1) for bound in (low, high))
        self.register_buffer("low", bottom, persistent=False)
        self.register_buffer("span", torch.where(top > bottom, top - bottom, 1.0), persistent=False)

    def forward(self, image: Tensor, operation: nn.Module, change: Callable[[Tensor], Tensor]) -> Tensor:
        unit = (image.float() - self.low).div_(self.span)
        shown = unit.clone() if isinstance(operation, _UNBOUNDED) else unit.clamp(0, 1)
        if may_have_gaps(shown):
            shown = _fill_gaps(shown)
        aside = unit.sub_(shown)
        changed = change(shown)
        if changed.shape != image.shape:
            raise ValueError(
                f"{type(operation).__name__} turned a batch of shape {tuple(image.shape)} into {tuple(changed.shape)}. "
                "Only kornia's geometric augmentations may change the size, and none may change the bands."
            )
        return aside.add_(changed).mul_(self.span).add_(self.low)


def _fill_gaps(image: Tensor) -> Tensor:
    """Puts each band's mean in its gaps, so that they shift no mean and darken no blurred neighbour."""
    gaps = (image * 0).nan_to_num_(1)
    image = image.nan_to_num_(0)
    known = image[0, 0].numel() - gaps.sum((2, 3), keepdim=True)
    return image.addcmul_(gaps, image.sum((2, 3), keepdim=True) / known.clamp(min=1))
