"""Tiles with boxes, whose outlines are listed in a second index."""

import os
from collections import defaultdict
from itertools import takewhile
from typing import Any

import numpy as np
import shapely

from .annotations import Annotation, with_area
from .errors import DataError
from .object_datasets import File, ObjectDetectionDataset, annotated_site
from .objects import repaired
from .sites import Site
from .tile_index import read_index

_IMAGE, _OUTLINE = "original_image_path", "original_polygon_wkt"
_LEAST_IOU = 0.3


class OutlinedBoxesDataset(ObjectDetectionDataset):
    """An `ObjectDetectionDataset` in which a row that has only boxes gets its objects' outlines from elsewhere.

    Args:
        outlines_csv_path: a row for each object, with `original_image_path` and `original_polygon_wkt` in its pixels.
        outlines_root_dir: where that index's paths start.

    An outline takes the class of its box. A box with no outline is ground to ignore, as it would teach rectangles.
    """

    def __init__(
        self,
        input_csv_path: File,
        root_dir: File | None = None,
        *,
        outlines_csv_path: File,
        outlines_root_dir: File | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_csv_path, root_dir, **options)
        self._outlines_path = os.path.expanduser(outlines_csv_path)
        self._outlines: dict[str, list[str]] = {}
        if images := [row["image"] for row in self.rows if "polygon_lists" not in row]:
            self._outlines = _outlines_of(images, self._outlines_path, outlines_root_dir)

    @property
    def _files(self) -> list[str]:
        return [*super()._files, *[self._outlines_path] * bool(self._outlines)]

    def _open_site(self, number: int) -> Site:
        row = self.rows[number]
        if "polygon_lists" in row:
            return super()._open_site(number)
        image = self._open_image(row["image"])
        boxes, size = self._read_list(row, image)
        shapes = shapely.from_wkt(np.array(self._outlines[row["image"]], object), on_invalid="ignore")
        if shapely.is_missing(shapes).any():
            raise DataError(f"{self._outlines_path}: an `{_OUTLINE}` of {row['image']} is not WKT.")
        objects = with_area(_classed(repaired(shapes), boxes), self._outlines_path)
        return annotated_site(image, self._outlines_path, objects, size)


def _outlines_of(images: list[str], path: str, root: File | None) -> dict[str, list[str]]:
    """The two indices may reach an image by different roots, or have copies of it, so the path's end decides."""
    listed: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in read_index(path, {_IMAGE: [_IMAGE], _OUTLINE: [_OUTLINE]}, root=root, texts=[_OUTLINE]):
        listed[os.path.basename(row[_IMAGE])][row[_IMAGE]].append(row[_OUTLINE])
    namesakes: dict[str, set[str]] = defaultdict(set)
    for image in images:
        namesakes[os.path.basename(image)].add(image)
    outlines: dict[str, list[str]] = {image: [] for image in images}
    for name in namesakes.keys() & listed.keys():
        for original, texts in listed[name].items():
            if os.path.exists(original) and original not in namesakes[name] and listed[name].keys() & namesakes[name]:
                continue  # Another image of this name, which the first index leaves out.
            shared = {image: _shared_end(image, original) for image in namesakes[name]}
            best = [image for image, length in shared.items() if length == max(shared.values())]
            if len(best) > 1:
                raise DataError(f"{path}: {original} could be {' or '.join(sorted(best)[:2])}.")
            outlines[best[0]] += texts
    if not any(outlines.values()):
        raise DataError(f"No `{_IMAGE}` of {path} names a tile, such as {images[0]}.")
    return outlines


def _shared_end(one: str, other: str) -> int:
    pairs = zip(reversed(one.split("/")), reversed(other.split("/")), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _classed(shapes: np.ndarray, boxes: list[Annotation]) -> list[Annotation]:
    frames = np.array([box.shape for box in boxes], object)
    bounds = shapely.envelope(shapes)
    shape_numbers, box_numbers = shapely.STRtree(frames).query(bounds)
    pairs = bounds[shape_numbers], frames[box_numbers]
    ious = shapely.area(shapely.intersection(*pairs)) / shapely.area(shapely.union(*pairs))
    # The best box of each outline comes last, and so stays.
    box_of = {shape_numbers[n]: box_numbers[n] for n in ious.argsort() if ious[n] >= _LEAST_IOU}
    outlined = [Annotation(shapes[n], boxes[box].value) for n, box in sorted(box_of.items())]
    taken = set(box_of.values())
    bare = [box._replace(is_crowd=True) for n, box in enumerate(boxes) if n not in taken]
    return outlined + bare
