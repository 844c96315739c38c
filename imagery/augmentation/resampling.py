"""Reads every layer of a batch at the same source positions, each in the way that keeps its meaning."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from ..classes import IGNORE

Layers = dict[str, Tensor]

# The batch keys that move with the ground, and what each holds where a warp leaves no ground.
EMPTY: dict[str, float] = {
    "image": torch.nan,
    "mask": IGNORE,
    "valid": False,
    "gt_polygons_image": 0,
    "gt_field": 0,
    "distances": 0,
    "sizes": 1,
}
NOWHERE = -2.0  # A source position beyond the edge.
_SEAM = 8  # Neighbours that come from further apart than this were cut and pasted, not stretched.


def size_of(layer: Tensor) -> tuple[int, int]:
    return layer.shape[-2], layer.shape[-1]


def may_have_gaps(image: Tensor) -> bool:
    """Whether NaN needs care. Looking is far cheaper than the care on the CPU, but would stall any other device."""
    return not image.is_cpu or bool(image.sum().isnan())


def pixel_grid(size: tuple[int, int], device: torch.device) -> Tensor:
    """The (x, y, 1) of every pixel centre, 3×H×W."""
    y, x = torch.meshgrid(*(torch.arange(side, device=device, dtype=torch.float32) for side in size), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)])


def rescale_shares(shares: Tensor, growth: Tensor | float) -> Tensor:
    """Objects' shares of the tile after a zoom or crop. The background stays 1."""
    return torch.where(shares < 1, (shares * growth).clamp_(max=1), shares)


@dataclass
class Resampling:
    source: Tensor  # N×2×H×W: the (x, y) that each output pixel shows. Beyond the input's edge, it shows nothing.
    jacobian: Tensor  # N×2×2×H×W, or N×2×2×1×1 where it is constant: d source[i] / d output[j].
    input_size: tuple[int, int]
    mode: str = "bilinear"

    @classmethod
    def of_trace(cls, traced: Tensor, input_size: tuple[int, int], mode: str) -> "Resampling":
        """From what a warp made of a `pixel_grid`, with zeros where it left no ground."""
        source = torch.where(traced[:, 2:] > 0.999, traced[:, :2] / traced[:, 2:], torch.nan)
        jacobian = torch.stack([_slope(source, 3), _slope(source, 2)], 2)
        shows_ground = determinant(jacobian).abs() > 1e-3  # Not where border padding smears one pixel into a streak.
        return cls(source.where(shows_ground[:, None], NOWHERE), jacobian, input_size, mode)

    def __call__(self, layers: Layers) -> Layers:
        return {key: self._read(key, layer).masked_fill_(self._empty, EMPTY[key]) for key, layer in layers.items()}

    def _read(self, key: str, layer: Tensor) -> Tensor:
        match key:
            case "image":
                moved = self._interpolate(layer, self.mode)
                if may_have_gaps(layer):  # Interpolation would widen every gap by a pixel that the mask calls valid.
                    moved = torch.where(moved.isnan(), self._nearest(layer), moved)
            case "gt_polygons_image":
                moved = self._interpolate(layer)
            case "gt_field":
                moved = self._tangents(layer)
            case "distances":
                moved = self._interpolate(layer) * self._magnification.sqrt()
            case "sizes":
                shares = self._nearest(layer)
                moved = rescale_shares(shares, self._magnification * (layer[0].numel() / shares[0].numel()))
            case _:
                moved = self._nearest(layer)
        return moved.to(layer.dtype)

    def _interpolate(self, layer: Tensor, mode: str = "bilinear") -> Tensor:
        return F.grid_sample(layer.float(), self._grid, mode, padding_mode="border", align_corners=False)

    def _nearest(self, layer: Tensor) -> Tensor:
        """By index, so that labels never pass through a float."""
        index = self._index.expand(-1, layer.shape[1], -1)
        return layer.flatten(2).gather(2, index).unflatten(2, self.source.shape[2:])

    def _tangents(self, field: Tensor) -> Tensor:
        # A tangent's sign is free, so neighbours could cancel. Its square, as a complex number, has no sign.
        y, x = field.float().unbind(1)
        real, imaginary = self._interpolate(torch.stack([x * x - y * y, 2 * x * y], 1)).unbind(1)
        angle = torch.atan2(imaginary, real).mul_(0.5)
        x, y = angle.cos(), angle.sin()
        (xx, xy), (yx, yy) = self.jacobian.movedim(0, 2)
        x, y = yy * x - xy * y, xx * y - yx * x  # The adjugate is the inverse, up to a length that we drop anyway.
        on_edge = real.abs_().add_(imaginary.abs_()).sign_()
        return torch.stack([y, x], 1).mul_(on_edge.div_(torch.hypot(x, y).clamp_(min=1e-12))[:, None])

    @cached_property
    def _grid(self) -> Tensor:
        height, width = self.input_size
        x, y = self.source.unbind(1)
        return torch.stack([(x + 0.5) * (2 / width) - 1, (y + 0.5) * (2 / height) - 1], 1).permute(0, 2, 3, 1)

    @cached_property
    def _pixel(self) -> tuple[Tensor, Tensor]:
        """The nearest source pixel, and the nearest one inside the input."""
        height, width = self.input_size
        nearest = (self.source + 0.5).floor_()
        return nearest, torch.stack([nearest[:, 0].clamp(0, width - 1), nearest[:, 1].clamp(0, height - 1)], 1)

    @cached_property
    def _index(self) -> Tensor:
        x, y = self._pixel[1].long().unbind(1)
        return torch.add(x, y, alpha=self.input_size[1]).flatten(1)[:, None]

    @cached_property
    def _empty(self) -> Tensor:
        outside = torch.ne(*self._pixel)
        return outside[:, :1] | outside[:, 1:]

    @cached_property
    def _magnification(self) -> Tensor:
        """Output area per unit of input area."""
        return determinant(self.jacobian).abs_().reciprocal_()[:, None]


def _slope(source: Tensor, axis: int) -> Tensor:
    """Central differences; but the longer one-sided one beside a mirror's fold, a seam or the edge of the ground."""
    rim = torch.zeros_like(source.narrow(axis, 0, 1))
    steps = torch.cat([rim, source.diff(dim=axis).nan_to_num_(0), rim], axis)
    steps *= steps.square().sum(1, True) < _SEAM**2
    before, after = (steps.narrow(axis, start, source.shape[axis]) for start in (0, 1))
    before_length, after_length = before.square().sum(1, True), after.square().sum(1, True)
    smooth = (before * after).sum(1, True) > 0.5 * torch.maximum(before_length, after_length)
    return torch.where(smooth, (before + after) / 2, torch.where(before_length > after_length, before, after))


def determinant(jacobian: Tensor) -> Tensor:
    return jacobian[:, 0, 0] * jacobian[:, 1, 1] - jacobian[:, 0, 1] * jacobian[:, 1, 0]
