"""Shows raw imagery of any range, with gaps, to an operation that expects values from 0 to 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .resampling import may_have_gaps


class UnitRange(nn.Module):
    """Shows `low..high` as 0..1. What lies beyond is set aside and added back, and so is NaN."""

    low: Tensor
    span: Tensor

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__()
        bottom, top = (torch.tensor(bound, dtype=torch.float32).view(-1, 1, 1) for bound in (low, high))
        self.register_buffer("low", bottom, persistent=False)
        self.register_buffer("span", torch.where(top > bottom, top - bottom, 1.0), persistent=False)
        self._from_zero = not any(low)

    def change(self, image: Tensor, change: Callable[[Tensor], Tensor], bounded: bool = True) -> None:
        """Changes N×C×H×W in place. An operation that isn't `bounded` is shown the values beyond the range too."""
        unit = (image if self._from_zero else image.sub_(self.low)).div_(self.span)
        shown = unit.clamp(0, 1) if bounded else unit.clone()
        if may_have_gaps(shown):
            shown = fill_gaps(shown)
        unit.sub_(shown).add_(change(shown)).mul_(self.span)
        if not self._from_zero:
            image.add_(self.low)


def fill_gaps(image: Tensor) -> Tensor:
    """Puts each band's mean in its gaps, so that they shift no mean and darken no blurred neighbour."""
    gaps = (image * 0).nan_to_num_(1)
    image = image.nan_to_num_(0)
    known = image[0, 0].numel() - gaps.sum((2, 3), keepdim=True)
    return image.addcmul_(gaps, image.sum((2, 3), keepdim=True) / known.clamp(min=1))
