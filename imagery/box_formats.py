"""Box files hold x, y, width and height in pixels, unless their numbers show that they follow `bbox_params`."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import shapely

from .annotations import Annotation

log = logging.getLogger(__name__)

USUAL = "coco"
Size = tuple[int, int]  # An image's width and height.


def format_of(files: Iterable[tuple[Sequence[Annotation], Size]], declared: str, index: str) -> str:
    """The declared format, if some files make sense in it and don't in the usual one."""
    fit = {USUAL: True, declared: True}
    for annotations, size in files if declared != USUAL else ():
        for name in fit:
            corners = _corners(annotations, name, size)
            is_on_image = (corners >= -1).all() and (corners <= np.add(size * 2, 1)).all()
            fit[name] &= bool(is_on_image and (corners[:, 2:] > corners[:, :2]).all())
            if name == USUAL and len(corners) and corners.max() <= 2:  # Shares of the image, taken for pixels.
                fit[name] = False
    if fit[USUAL] or not fit[declared]:
        return USUAL
    log.info("%s: the boxes are read in the format %s.", index, declared)
    return declared


def in_format(annotations: list[Annotation], name: str, size: Size) -> list[Annotation]:
    """Boxes that were read in the usual format, as that one means them."""
    if name == USUAL:
        return annotations
    boxes = shapely.box(*_corners(annotations, name, size).T)
    return [each._replace(shape=box) for each, box in zip(annotations, boxes, strict=True)]


def _corners(annotations: Sequence[Annotation], name: str, size: Size) -> np.ndarray:
    bounds = np.reshape([each.shape.bounds for each in annotations], (-1, 4))
    first, second = bounds[:, :2], bounds[:, 2:] - bounds[:, :2]  # The two pairs of numbers in the file.
    if name == "yolo":
        first, second = first - second / 2, first + second / 2
    corners = bounds if name == USUAL else np.hstack([first, second])
    return corners * (size * 2) if name in ("yolo", "albumentations") else corners
