"""Runs a list of albumentations transforms on a dataset's samples."""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.core.bbox_utils import BboxProcessor
from torch.utils.data import get_worker_info

from ..objects import Objects
from ..preprocessing import Preprocessing
from ..raster_file import Window
from .canvas import Canvas, Reader, Sample, Size
from .scaling import SCALERS, Scaling, steps_in
from .steps import Recolour, Step, Warp, is_warp

TRIALS = 32
_REFUSED = {
    (A.Mosaic, A.OverlayElements, A.HistogramMatching, A.FDA, A.PixelDistributionAdaptation): "it needs other images",
    A.RandomCropNearBBox: "it needs a box to be named with each sample. Use BBoxSafeRandomCrop",
    A.Transform3D: "it is for volumes",
    A.ReplayCompose: "the seed already repeats a run. Use Compose",
}


class Geometry(NamedTuple):
    """What a list makes of samples of one size."""

    size: Size
    zooms: np.ndarray  # TRIALS×2: how much the rows and the columns of the input are enlarged.


class SampleAugmentation:
    """Augments a raw sample and moves its targets with it. Draws follow from torch's global generator.

    Steps that only scale values don't run: they are `scaling`, for the model's preprocessing to absorb.
    """

    def __init__(self, transforms: Sequence[Any], bbox_params: Any = None) -> None:
        # A copy, because the steps change their transforms, and take their places in the containers.
        listed = list(_in_a_row(copy.deepcopy(transforms)))
        self.scaling = Scaling.of(listed)
        self._boxes = _box_processor(bbox_params)
        self._compose = A.Compose([], is_check_shapes=False)
        self._compose.transforms = listed[:]
        self._drawers = list(steps_in(self._compose))
        self._compose.transforms = [
            _with_steps(transform, Scaling.of(listed[:number]))
            for number, transform in enumerate(listed)
            if type(transform).__name__ not in SCALERS or transform.p < 1
        ]
        self._steps = [step for step in steps_in(self._compose) if isinstance(step, Step)]
        self._geometries: dict[Size, Geometry] = {}

    @property
    def warps(self) -> list[str]:
        return [step.name for step in self._steps if isinstance(step, Warp)]

    @property
    def recolours(self) -> list[str]:
        return [step.name for step in self._steps if isinstance(step, Recolour)]

    def without_warps(self) -> "SampleAugmentation":
        twin = copy.deepcopy(self)
        for container in list(steps_in(twin._compose)):
            if isinstance(container, A.BaseCompose):
                members: list[Any] = container.transforms
                members[:] = [Step(each.transform) if isinstance(each, Warp) else each for each in members]
        twin._steps, twin._geometries = [step for step in twin._steps if not isinstance(step, Warp)], {}
        return twin

    def __call__(self, read: Reader, size: Size, preprocessing: Preprocessing) -> Sample:
        """The sample of that size that `read` gives parts of, augmented."""
        if get_worker_info():
            cv2.setNumThreads(0)  # The other workers have the other cores.
        canvas = Canvas(read, size, self._sift if self._boxes else None)
        self._run(canvas, preprocessing, int(torch.randint(2**62, ())))
        if canvas.size != (usual := self.geometry(size).size):  # A batch needs one size.
            canvas.warp(np.eye(3), usual)
        return canvas.sample()

    def geometry(self, size: Size) -> Geometry:
        if size not in self._geometries:
            sizes, zooms = [], []
            for seed in range(TRIALS if self.warps else 1):
                self._run(canvas := Canvas(_blank, size), None, seed)
                sizes.append(canvas.size)
                zooms.append(canvas.zoom)
            height, width = np.max(sizes, axis=0).tolist()
            self._geometries[size] = Geometry((height, width), np.array(zooms))
        return self._geometries[size]

    def check(self, size: Size, preprocessing: Preprocessing) -> None:
        """Try every step now, so that a rare one doesn't fail hours into a run."""
        size = self.geometry(size).size
        low, high = (torch.tensor(bound).view(-1, 1, 1) for bound in (preprocessing.low, preprocessing.high))
        noise = low + (high - low) * torch.rand(len(low), *size, generator=torch.Generator().manual_seed(0))
        for step in self._steps:
            if isinstance(step, Recolour):
                canvas = Canvas(lambda part: _blank(part) | {"image": noise.float().clone()}, size)
                step(force_apply=True, canvas=canvas, preprocessing=preprocessing)

    def _run(self, canvas: Canvas, preprocessing: Preprocessing | None, seed: int) -> None:
        generators = np.random.default_rng(seed), random.Random(seed)
        for drawer in self._drawers:
            drawer.random_generator, drawer.py_random = generators
        self._compose(canvas=canvas, preprocessing=preprocessing)

    def _sift(self, objects: Objects, size: Size) -> Objects:
        """Those whose boxes pass `bbox_params`."""
        if self._boxes is None or not len(objects):
            return objects
        numbered = np.column_stack([objects.boxes / (size[::-1] * 2), np.arange(len(objects))])
        kept = self._boxes.filter(numbered, {"height": size[0], "width": size[1]})
        return objects[kept[:, -1].astype(int)]


def _in_a_row(transforms: Any) -> Iterator[Any]:
    """Opens the containers that always run all their members."""
    if isinstance(transforms, list | tuple) or (type(transforms) in (A.Compose, A.Sequential) and transforms.p == 1):
        for transform in transforms:
            yield from _in_a_row(transform)
    elif type(transforms).__name__ != "ToTensorV2":  # Samples are tensors anyway.
        yield transforms


def _with_steps(transform: Any, before: Scaling) -> Any:
    name = type(transform).__name__
    if not isinstance(transform, A.BasicTransform | A.BaseCompose):
        raise ValueError(f"{transform!r:.60} is no albumentations transform. Kornia's go under gpu_augmentation_list.")
    if name in (*SCALERS, "ToTensorV2"):
        raise ValueError(f"{name} must run on every sample, as it will in prediction. Put it last, with p: 1.")
    for kind, reason in _REFUSED.items():
        if isinstance(transform, kind):
            raise ValueError(f"{name} can't be used: {reason}.")
    if isinstance(transform, A.SelectiveChannelTransform):
        if any(is_warp(each) or type(each).__name__ in SCALERS for each in steps_in(transform)):
            raise ValueError(f"{name} may only hold colour operations, because all bands share their targets.")
    elif isinstance(transform, A.BaseCompose):
        transform.transforms = [_with_steps(member, before) for member in transform.transforms]
        if isinstance(transform, A.Compose):
            transform.disable_check_args_private()
        return transform
    return Warp(transform) if is_warp(transform) else Recolour(transform, before)


def _box_processor(params: Any) -> BboxProcessor | None:
    """Only the limits matter: `box_formats` reads the files."""
    if isinstance(params, Mapping):
        params = A.BboxParams(**{"format": "coco", **params})
    return params and BboxProcessor(params)


def _blank(part: Window) -> Sample:
    valid = torch.ones(part[2:], dtype=torch.bool)
    return {"image": valid[None].float(), "mask": (~valid).byte(), "valid": valid}
