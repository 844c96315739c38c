"""Kornia's warps: those that a matrix describes join a product, and the others are traced."""

from typing import Any

import kornia.augmentation as K
import torch
from kornia.constants import Resample

from .matrices import MatrixWarp, resample_into
from .resampling import Layers, Resampling, pixel_grid, size_of

Params = dict[str, Any]
FLIP_AXES: dict[type, int] = {K.RandomHorizontalFlip: 0, K.RandomVerticalFlip: 1}


def is_warp(operation: object) -> bool:
    # Elastic and similar warps share no base class with the matrix ones, only kornia's `geometric` package.
    return any(base.__module__.startswith("kornia.augmentation._2d.geometric") for base in type(operation).__mro__)


def has_matrix(operation: K.AugmentationBase2D) -> bool:
    padding = operation.flags.get("padding_mode", operation.flags.get("pad_mode"))
    mirrors = getattr(padding, "name", str(padding)).lower().startswith("reflect")
    return isinstance(operation, K.GeometricAugmentationBase2D) and not mirrors


def add_matrix(warp: MatrixWarp, operation: K.GeometricAugmentationBase2D, params: Params) -> None:
    if not params["batch_prob"].any():
        return
    blank = torch.empty((), dtype=torch.float64).expand(warp.shape)
    operation.validate_tensor(blank)
    size = params["output_size"][0].tolist() if "output_size" in params else operation.flags.get("size")
    if size is not None and not operation.flags.get("crop_if_exceeds", True):
        size = map(max, size, warp.shape[2:])
    matrices = operation.generate_transformation_matrix(blank, params, operation.flags).numpy()
    warp.add(matrices, warp.shape[2:] if size is None else size, _mode(operation))


def trace_warp(layers: Layers, operation: K.AugmentationBase2D, chosen: list[int]) -> Layers:
    """Applies any warp, by letting it move a picture of pixel coordinates and reading where each pixel came from."""
    image = layers["image"]
    grid = pixel_grid(size_of(image), image.device).expand(len(chosen), -1, -1, -1)
    params = operation.forward_parameters(grid.shape) | {"batch_prob": torch.ones(len(chosen))}
    smooth = {"resample": Resample.BILINEAR} if "resample" in operation.flags else {}
    resampling = Resampling.of_trace(operation(grid, params, **smooth), size_of(image), _mode(operation))
    if len(chosen) == len(image):
        return resampling(layers)
    moved = {key: layer.clone() for key, layer in layers.items()}
    resample_into(layers, moved, chosen, resampling)
    return moved


def _mode(operation: K.AugmentationBase2D) -> str:
    return operation.flags.get("resample", Resample.BILINEAR).name.lower()
