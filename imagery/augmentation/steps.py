"""What one albumentations transform does to a canvas. The transform draws the parameters, and we move the targets."""

import logging
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.augmentations.crops.transforms import BaseCrop, BaseCropAndPad
from torch import Tensor

from ..classes import IGNORE
from ..errors import DataError
from ..preprocessing import Preprocessing
from .canvas import Canvas, Size, shift
from .ranges import UnitRange, fill_gaps
from .resampling import Resampling, may_have_gaps, pixel_grid
from .scaling import Scaling

log = logging.getLogger(__name__)

_SYMMETRIES = A.HorizontalFlip, A.VerticalFlip, A.Transpose, A.RandomRotate90, A.D4, A.SquareSymmetry
_PLAIN_CROPS = BaseCrop.apply, BaseCropAndPad.apply
_MODES = {cv2.INTER_NEAREST: "nearest", cv2.INTER_NEAREST_EXACT: "nearest", cv2.INTER_CUBIC: "bicubic"}
_PROBES = 24  # For each side: the pixels that decide whether a matrix describes a warp.
_MISFIT = 0.05  # In pixels. OpenCV itself rounds positions to 1/32.


def is_dropout(transform: Any) -> bool:
    return any(".augmentations.dropout." in base.__module__ for base in type(transform).__mro__)


def is_warp(transform: Any) -> bool:
    stays = isinstance(transform, A.NoOp | A.Morphological) or is_dropout(transform)
    return isinstance(transform, A.DualTransform) and not stays


class Step:
    """Stands for a transform inside albumentations' containers, which decide whether it runs."""

    def __init__(self, transform: Any) -> None:
        self.transform, self.name = transform, type(transform).__name__

    def __call__(self, force_apply: bool = False, **data: Any) -> dict[str, Any]:
        if force_apply or self.transform.p >= 1 or self.transform.py_random.random() < self.transform.p:
            canvas, preprocessing = data["canvas"], data["preprocessing"]
            try:
                self.apply(canvas, preprocessing)
            except DataError:
                raise
            except Exception as error:  # Libraries refuse a size or a band count with errors of many types.
                bands = f" and {len(preprocessing.band_names)} bands" if preprocessing else ""
                size = "{}×{} px".format(*canvas.size)
                raise ValueError(f"{self.name} fails on a sample of {size}{bands}: {error}") from error
        return data

    def apply(self, canvas: Canvas, preprocessing: Preprocessing | None) -> None:
        """Does nothing. Without `preprocessing`, only the geometry matters."""


class Warp(Step):
    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self.mode = _MODES.get(getattr(transform, "interpolation", -1), "bilinear")
        # From here on it only ever moves a picture of coordinates.
        for setting, value in ("fill", 0.0), ("interpolation", cv2.INTER_LINEAR), ("area_for_downscale", None):
            if hasattr(transform, setting):
                setattr(transform, setting, value)

    def apply(self, canvas: Canvas, preprocessing: Preprocessing | None) -> None:
        transform, size = self.transform, canvas.size
        data = _Inputs(canvas, needs_pixels=not type(transform).__module__.startswith("albumentations."))
        params = transform.update_transform_params(transform.get_params(), data)
        params |= transform.get_params_dependent_on_data(params, data)
        if type(transform) in _SYMMETRIES:
            canvas.warp_within(*_symmetry(transform.apply(_CORNERS, **params).tobytes(), size))
        elif type(transform).apply in _PLAIN_CROPS and not params.get("pad_params"):
            left, top, right, bottom = map(int, params["crop_coords"])
            transform.apply(data["image"], **params)  # Refuses a crop that doesn't fit.
            canvas.warp_within(shift(-left, -top), (bottom - top, right - left))
        else:
            traced = transform.apply(_coordinates(size), **params)
            if (matrix := _matrix_of(traced, size)) is not None:
                canvas.warp(matrix, traced.shape[:2], self.mode)
            else:
                canvas.bend(Resampling.of_trace(torch.tensor(traced.transpose(2, 0, 1))[None], size, self.mode))


class Recolour(Step):
    """Shows a transform bytes as they are, and other imagery as 0..1. `before` are the scalers that precede it."""

    def __init__(self, transform: Any, before: Scaling) -> None:
        super().__init__(transform)
        if before.normalizes and not is_dropout(transform):
            log.warning("%s comes after Normalize, but runs before it, on the values that it expects.", self.name)
            before = Scaling()
        self.before = before

    def apply(self, canvas: Canvas, preprocessing: Preprocessing | None) -> None:
        if preprocessing is None:
            return
        image, low, high = canvas.layers()["image"], preprocessing.low, preprocessing.high
        if self.before.normalizes:
            scaled = self.before.absorbed_by(preprocessing)
            low, high = scaled.mean, tuple(np.add(scaled.mean, scaled.std).tolist())
        if preprocessing.dtype == "uint8" and not self.before and not any(low) and set(high) == {255}:
            self._on_bytes(canvas, image)
        else:
            _unit_range(low, high).change(image, partial(self._on_floats, canvas), not is_dropout(self.transform))

    def _on_bytes(self, canvas: Canvas, image: Tensor) -> None:
        gaps = image.isnan() if may_have_gaps(image) else None
        planes = (image if gaps is None else fill_gaps(image))[0].numpy()
        changed = self._run(canvas, cv2.merge([cv2.convertScaleAbs(plane) for plane in planes]))
        for plane, values in zip(planes, cv2.split(changed), strict=True):
            plane[:] = values
        if gaps is not None:
            image.masked_fill_(gaps, torch.nan)

    def _on_floats(self, canvas: Canvas, image: Tensor) -> Tensor:
        changed = self._run(canvas, image[0].permute(1, 2, 0).contiguous().numpy())
        return torch.tensor(changed.transpose(2, 0, 1))[None]

    def _run(self, canvas: Canvas, picture: np.ndarray) -> np.ndarray:
        picture = np.atleast_3d(picture)
        if isinstance(self.transform, A.DualTransform):
            mask = _Inputs(canvas)["mask"]
            result = self.transform(force_apply=True, image=picture, mask=mask.copy())
            if (overwritten := result["mask"] != mask).any():  # Nothing is known of the ground that it hides.
                canvas.ignore(overwritten)
        else:
            result = self.transform(force_apply=True, image=picture)
        if (changed := np.atleast_3d(result["image"])).shape != picture.shape:
            raise ValueError(f"it turns an image of shape {picture.shape} into one of {changed.shape}")
        return changed


class _Inputs(Mapping[str, Any]):
    """What a transform may look at in order to draw its parameters. Most only ask for the image's size."""

    KEYS = "image", "mask", "bboxes"

    def __init__(self, canvas: Canvas, needs_pixels: bool = False) -> None:
        self.canvas, self.needs_pixels = canvas, needs_pixels

    def __iter__(self) -> Iterator[str]:
        return iter(self.KEYS)

    def __len__(self) -> int:
        return len(self.KEYS)

    def __contains__(self, key: object) -> bool:
        return key in self.KEYS

    def __getitem__(self, key: str) -> np.ndarray:
        canvas = self.canvas
        if key == "image" and not self.needs_pixels:
            return np.empty((*canvas.size, 0))
        if key == "image":
            return np.nan_to_num(canvas.layers()["image"][0].permute(1, 2, 0).numpy())
        if key == "mask":
            mask = canvas.layers()["mask"][0, 0].numpy().astype(np.uint8)
            return mask * (mask != IGNORE)
        if key == "bboxes":
            canvas.layers()
            return np.empty((0, 4)) if canvas.objects is None else canvas.objects.boxes / (canvas.size[::-1] * 2)
        raise KeyError(key)


_unit_range = lru_cache(maxsize=8)(UnitRange)


@lru_cache(maxsize=4)
def _coordinates(size: Size) -> np.ndarray:
    return pixel_grid(size, torch.device("cpu")).permute(1, 2, 0).contiguous().numpy()


_CORNERS = _coordinates((2, 2))


@lru_cache(maxsize=64)
def _symmetry(moved: bytes, size: Size) -> tuple[np.ndarray, Size]:
    """The matrix and output size of a flip or quarter turn, from what it does to the coordinates of 2×2 pixels."""
    corners = np.frombuffer(moved, np.float32).reshape(_CORNERS.shape).astype(float)
    first = corners[0, 0]
    across, down = corners[0, 1] - first, corners[1, 0] - first
    inverse = np.array([across, down, first * (size[1] - 1, size[0] - 1, 1)]).T
    return np.linalg.inv(inverse).round(), size if across[0] else (size[1], size[0])


def _matrix_of(traced: np.ndarray, size: Size) -> np.ndarray | None:
    """The matrix that moves a picture of coordinates in that way, if there is one."""
    rows, cols = np.meshgrid(*(np.linspace(0, side - 1, _PROBES).round().astype(int) for side in traced.shape[:2]))
    points = np.column_stack([cols.ravel(), rows.ravel(), np.ones(rows.size)])
    sources, last = traced[rows.ravel(), cols.ravel()].astype(np.float64), np.array(size[::-1]) - 1
    shown = sources[:, 2] > 0.9999
    inner = shown & ((sources[:, :2] > 0) & (sources[:, :2] < last)).all(axis=1)  # A resize repeats the rim.
    if inner.sum() <= _PROBES:
        return None

    def fits(inverse: np.ndarray | None) -> bool:
        if inverse is None or abs(np.linalg.det(inverse)) < 1e-9:
            return False
        expected = points @ inverse[:2].T / (points @ inverse[2:].T)
        has_holes = ((expected[~shown] > 1) & (expected[~shown] < last - 1)).all(axis=1).any()
        return not has_holes and bool(abs(expected.clip(0, last) - sources[:, :2])[shown].max() < _MISFIT)

    inverse = np.vstack([np.linalg.lstsq(points[inner], sources[inner, :2])[0].T, (0, 0, 1)])
    if fits(inverse) or fits(inverse := cv2.findHomography(points[inner, :2], sources[inner, :2])[0]):
        return np.linalg.inv(inverse).round(12)
    return None
