"""Warps: those that a matrix describes are composed and applied once; the others are traced."""

from typing import Any

import kornia.augmentation as K
import numpy as np
import torch
from kornia.constants import Resample
from torch import Tensor

from .resampling import EMPTY, Layers, Resampling, determinant, pixel_grid, rescale_shares

Params = dict[str, Any]
FLIP_AXES: dict[type, int] = {K.RandomHorizontalFlip: 0, K.RandomVerticalFlip: 1}

# How far a matrix may be from whole numbers and still only rearrange pixels: kornia's π is a float32.
_ROUNDING = np.array([[1e-6, 1e-6, 1e-3], [1e-6, 1e-6, 1e-3], [1e-9, 1e-9, 1e-6]])
_NOWHERE = -2.0  # A source position beyond the edge.


def is_warp(operation: object) -> bool:
    # Elastic and similar warps share no base class with the matrix ones, only kornia's `geometric` package.
    return any(base.__module__.startswith("kornia.augmentation._2d.geometric") for base in type(operation).__mro__)


def has_matrix(operation: K.AugmentationBase2D) -> bool:
    padding = operation.flags.get("padding_mode", operation.flags.get("pad_mode"))
    mirrors = getattr(padding, "name", str(padding)).lower().startswith("reflect")
    return isinstance(operation, K.GeometricAugmentationBase2D) and not mirrors


class MatrixWarp:
    """The product of successive warps, one 3×3 matrix for each sample. It stays on the CPU, so no device waits."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.matrices = np.tile(np.eye(3), (shape[0], 1, 1))  # From input (x, y, 1) to output, at pixel centres.
        self.mode = "bilinear"

    def add(self, operation: K.GeometricAugmentationBase2D, params: Params) -> None:
        if not params["batch_prob"].any():
            return
        blank = torch.empty((), dtype=torch.float64).expand(self.shape)
        operation.validate_tensor(blank)
        self.matrices = operation.generate_transformation_matrix(blank, params, operation.flags).numpy() @ self.matrices
        size = params["output_size"][0].tolist() if "output_size" in params else operation.flags.get("size")
        if size is not None:
            if not operation.flags.get("crop_if_exceeds", True):
                size = map(max, size, self.shape[2:])
            self.shape = torch.Size([*self.shape[:2], *size])
        if (mode := _mode(operation)) != "bilinear":
            self.mode = mode

    def flip(self, axis: int, chosen: list[int]) -> None:
        """As `add` would, but kornia takes as long to build this matrix as we do to flip the pixels."""
        self.matrices[chosen, axis] = (self.shape[3 - axis] - 1) * self.matrices[chosen, 2] - self.matrices[
            chosen, axis
        ]

    def __call__(self, layers: Layers, inplace: bool) -> Layers:
        image = layers["image"]
        still = (self.matrices == np.eye(3)).all((1, 2)) & (same_size := image.shape == self.shape)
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
            _resample(layers, moved, chosen, self._resampling(inverses[chosen], image))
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
            source = (source[:, :2] / depth).nan_to_num_(_NOWHERE, _NOWHERE, _NOWHERE)
            jacobian = (jacobian - source[:, :, None] * matrices[:, 2:, :2]) / depth[:, None]
        return Resampling(source, jacobian, _size(image), self.mode)


def trace_warp(layers: Layers, operation: K.AugmentationBase2D, chosen: list[int]) -> Layers:
    """Applies any warp, by letting it move a picture of pixel coordinates and reading where each pixel came from."""
    image = layers["image"]
    grid = pixel_grid(_size(image), image.device).expand(len(chosen), -1, -1, -1)
    params = operation.forward_parameters(grid.shape) | {"batch_prob": torch.ones(len(chosen))}
    smooth = {"resample": Resample.BILINEAR} if "resample" in operation.flags else {}
    traced = operation(grid, params, **smooth)
    source = torch.where(traced[:, 2:] > 0.999, traced[:, :2] / traced[:, 2:], torch.nan)
    jacobian = torch.stack([_slope(source, 3), _slope(source, 2)], 2)
    shows_ground = determinant(jacobian).abs() > 1e-3  # Not where border padding smears one pixel into a streak.
    resampling = Resampling(source.where(shows_ground[:, None], _NOWHERE), jacobian, _size(image), _mode(operation))
    if len(chosen) == len(image):
        return resampling(layers)
    moved = {key: layer.clone() for key, layer in layers.items()}
    _resample(layers, moved, chosen, resampling)
    return moved


def _slope(source: Tensor, axis: int) -> Tensor:
    """Central differences; but the longer one-sided one beside a mirror's fold or the edge of the ground."""
    rim = torch.zeros_like(source.narrow(axis, 0, 1))
    steps = torch.cat([rim, source.diff(dim=axis).nan_to_num_(0), rim], axis)
    before, after = (steps.narrow(axis, start, source.shape[axis]) for start in (0, 1))
    before_length, after_length = before.square().sum(1, True), after.square().sum(1, True)
    smooth = (before * after).sum(1, True) > 0.5 * torch.maximum(before_length, after_length)
    return torch.where(smooth, (before + after) / 2, torch.where(before_length > after_length, before, after))


def _resample(layers: Layers, moved: Layers, chosen: list[int], resampling: Resampling) -> None:
    picked = {key: torch.stack([layer[sample] for sample in chosen]) for key, layer in layers.items()}
    for key, results in resampling(picked).items():
        for sample, result in zip(chosen, results, strict=True):
            moved[key][sample] = result


def _rearrange(layers: Layers, moved: Layers, sample: int, inverse: list[list[int]]) -> None:
    """Flips, quarter turns, crops and whole-pixel shifts: plain copies, exact to the bit."""
    (xx, xy, x0), (yx, yy, y0), _ = inverse
    transposed = xx == 0
    (row_step, top), (column_step, left) = ((xy, x0), (yx, y0)) if transposed else ((yy, y0), (xx, x0))
    height, width = _size(layers["image"])[:: -1 if transposed else 1]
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


def _mode(operation: K.AugmentationBase2D) -> str:
    return operation.flags.get("resample", Resample.BILINEAR).name.lower()


def _size(layer: Tensor) -> tuple[int, int]:
    return layer.shape[-2], layer.shape[-1]
