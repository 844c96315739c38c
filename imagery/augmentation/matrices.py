"""Warps that a matrix describes. They are composed, and applied once."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .resampling import EMPTY, NOWHERE, Layers, Resampling, rescale_shares, size_of

# How far a matrix may be from whole numbers and still only rearrange pixels: kornia's π is a float32.
_ROUNDING = np.array([[1e-6, 1e-6, 1e-3], [1e-6, 1e-6, 1e-3], [1e-9, 1e-9, 1e-6]])
_UNMOVED = np.eye(3)


class MatrixWarp:
    """The product of successive warps, one 3×3 matrix for each sample. It stays on the CPU, so no device waits."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.matrices = _UNMOVED[None].repeat(shape[0], axis=0)  # From input (x, y, 1) to output, at pixel centres.
        self.mode = "bilinear"

    def add(self, matrices: np.ndarray, size: Iterable[int], mode: str) -> None:
        self.matrices = matrices @ self.matrices
        self.shape = torch.Size([*self.shape[:2], *size])
        if mode != "bilinear":
            self.mode = mode

    def flip(self, axis: int, chosen: list[int]) -> None:
        """As `add` would, but kornia takes as long to build this matrix as we do to flip the pixels."""
        self.matrices[chosen, axis] = (self.shape[3 - axis] - 1) * self.matrices[chosen, 2] - self.matrices[
            chosen, axis
        ]

    def __call__(self, layers: Layers, inplace: bool) -> Layers:
        image = layers["image"]
        still = (self.matrices == _UNMOVED).all((1, 2)) & (same_size := image.shape == self.shape)
        if still.all():
            return layers
        inverses = np.linalg.inv(self.matrices)
        whole = inverses.round()
        exact = (abs(inverses - whole) <= _ROUNDING).all((1, 2)) & (abs(whole[:, :, :2]).sum(1) == 1).all(1)
        if inplace and same_size:
            moved, to_copy = layers, exact & ~still
        else:
            moved = {key: layer.new_empty(*layer.shape[:2], *self.shape[2:]) for key, layer in layers.items()}
            to_copy = exact
        for sample in np.flatnonzero(to_copy):
            _rearrange(layers, moved, int(sample), whole[sample].astype(int).tolist())
        if chosen := np.flatnonzero(~exact).tolist():
            resample_into(layers, moved, chosen, self._resampling(inverses[chosen], image))
        return moved

    def _resampling(self, inverses: np.ndarray, image: Tensor) -> Resampling:
        matrices = torch.from_numpy(inverses).float().to(image.device, non_blocking=True)[..., None, None]
        x, y = (torch.arange(side, device=image.device) for side in (self.shape[3], self.shape[2]))
        affine = bool((abs(inverses[:, 2] - (0, 0, 1)) <= _ROUNDING[2]).all())
        rows = matrices[:, : 2 if affine else 3]
        source = rows[:, :, 0] * x + (rows[:, :, 1] * y[:, None] + rows[:, :, 2])
        jacobian = matrices[:, :2, :2]
        if not affine:
            depth = source[:, 2:]
            source = (source[:, :2] / depth).nan_to_num_(NOWHERE, NOWHERE, NOWHERE)
            jacobian = (jacobian - source[:, :, None] * matrices[:, 2:, :2]) / depth[:, None]
        return Resampling(source, jacobian, size_of(image), self.mode)


def resample_into(layers: Layers, moved: Layers, chosen: list[int], resampling: Resampling) -> None:
    picked = {key: torch.stack([layer[sample] for sample in chosen]) for key, layer in layers.items()}
    for key, results in resampling(picked).items():
        for sample, result in zip(chosen, results, strict=True):
            moved[key][sample] = result


def _rearrange(layers: Layers, moved: Layers, sample: int, inverse: list[list[int]]) -> None:
    """Flips, quarter turns, crops and whole-pixel shifts: plain copies, exact to the bit."""
    (xx, xy, x0), (yx, yy, y0), _ = inverse
    transposed = xx == 0
    (row_step, top), (column_step, left) = ((xy, x0), (yx, y0)) if transposed else ((yy, y0), (xx, x0))
    height, width = size_of(layers["image"])[:: -1 if transposed else 1]
    rows, to_rows = _overlap(top, row_step, height, moved["image"].shape[2])
    columns, to_columns = _overlap(left, column_step, width, moved["image"].shape[3])
    flips = [axis for axis, step in ((1, row_step), (2, column_step)) if step < 0]
    only_flips = moved is layers and not transposed and (rows, columns) == (slice(0, height), slice(0, width))
    for key, layer in layers.items():
        if only_flips and _suits_numba(layer):
            from .flips import flip_in_place

            flip_in_place(planes := layer.numpy()[sample], 1 in flips, 2 in flips)
            if key == "gt_field" and len(flips) == 1:
                np.negative(planes[0], out=planes[0])
            continue
        part = (layer[sample].mT if transposed else layer[sample])[:, rows, columns]
        if key == "gt_field" and transposed:
            part = part.flip([0, *flips])
        elif flips:
            part = part.flip(flips)
        elif moved is layers:
            part = part.clone()
        out = moved[key][sample]
        if part.shape != out.shape:
            out = out.fill_(EMPTY[key])[:, to_rows, to_columns]
        out.copy_(part)
        if key == "gt_field" and len(flips) == 1:  # Two flips negate both components, which is the same tangent.
            out[0].neg_()
        elif key == "sizes" and (growth := layer[0].numel() / moved[key][0].numel()) != 1:
            out.copy_(rescale_shares(part, growth))


def _suits_numba(layer: Tensor) -> bool:
    """Small maps stay in the cache, and gain less than importing numba costs."""
    plain = (
        layer.is_cpu and layer.is_contiguous() and layer.dtype in (torch.float32, torch.int64, torch.uint8, torch.bool)
    )
    return plain and layer.shape[2] * layer.shape[3] >= 128**2


def _overlap(start: int, step: int, source_length: int, length: int) -> tuple[slice, slice]:
    """The source and output ranges over which `start + step * output` lies inside the source."""
    first = -start if step > 0 else start - source_length + 1
    low = max(first, 0)
    high = max(min(first + source_length, length), low)
    begin = start + low if step > 0 else start - high + 1
    return slice(begin, begin + high - low), slice(low, high)
