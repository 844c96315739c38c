"""COCO's JSON format."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from .annotations import Annotation, box_of, polygon_entry, polygon_of, read_json, reading, text_of, with_area
from .classes import Value, as_value
from .errors import DataError
from .objects import Objects, traced


@dataclass
class CocoImage:
    """Its entries become shapes only when asked for, because a file may hold a million."""

    path: str
    file_name: str
    size: tuple[int, int] | None  # Width and height.
    entries: list[dict[str, Any]] = field(default_factory=list)

    def annotations(self) -> list[Annotation]:
        found = []
        for entry in self.entries:
            with reading(f"{self.path}, annotation {entry.get('id')} of {self.file_name}"):
                is_crowd = as_value(entry.get("iscrowd") or 0) != 0
                found.append(Annotation(_shape(entry), as_value(entry["category_id"]), is_crowd))
        return with_area(found, f"{self.path}, {self.file_name}")


def read_coco(path: str) -> tuple[dict[Value, str], list[CocoImage]]:
    """The names of the categories, and the images."""
    content = read_json(path)
    with reading(path):
        categories = {as_value(each["id"]): text_of(each, "name") for each in content["categories"]}
        images = {
            as_value(each["id"]): CocoImage(path, text_of(each, "file_name"), _size(each)) for each in content["images"]
        }
        if not images or not categories:
            raise DataError(f"{path} lists no {'categories' if images else 'images'}.")
        for name, distinct in ("images", images), ("categories", categories):
            if len(distinct) < len(content[name]):
                raise DataError(f"{path}: two {name} have the same id.")
        for entry in content["annotations"]:
            if (number := as_value(entry["image_id"])) not in images:
                raise DataError(f"{path}: annotation {entry.get('id')} is of the image {number}, which is not listed.")
            images[number].entries.append(entry)
    return categories, list(images.values())


def coco_entry(shape: shapely.Geometry, height: int, width: int) -> dict[str, Any]:
    """The shape's part of an annotation. COCO's polygons have no holes, so a shape with any becomes a mask."""
    rings, (left, top, right, bottom) = polygon_entry(shape), shape.bounds
    outline: object = [np.ravel(ring).tolist() for ring in (rings["polygon"], *rings.get("pieces", ()))]
    if "holes" in rings:
        pixels = Objects.of([shape]).masks(height, width)[0].ravel("F")
        changes = np.flatnonzero(np.diff(pixels, prepend=0))
        outline = {"size": [height, width], "counts": np.diff([0, *changes, pixels.size]).tolist()}
    box = [round(value, 3) for value in (left, top, right - left, bottom - top)]
    return {"segmentation": outline, "area": round(shape.area, 3), "bbox": box, "iscrowd": 0}


def _size(image: dict[str, Any]) -> tuple[int, int] | None:
    return (int(image["width"]), int(image["height"])) if image.get("width") and image.get("height") else None


def _shape(entry: dict[str, Any]) -> shapely.Geometry:
    outline = entry.get("segmentation")
    if isinstance(outline, dict):
        return _run_length_shape(outline["counts"], *map(int, outline["size"]))
    parts = [outline] if outline and not isinstance(outline[0], list) else outline or []
    shape = shapely.union_all([polygon_of(part) for part in parts])
    return shape if shape.area or (parts and "bbox" not in entry) else box_of(entry["bbox"])


def _run_length_shape(counts: str | list[int], height: int, width: int) -> shapely.Geometry:
    """COCO's masks: the lengths of runs of 0 and 1 in turn, down each column."""
    runs = _unpacked(counts) if isinstance(counts, str) else counts
    if sum(runs) != height * width:
        raise ValueError(f"its runs cover {sum(runs)} pixels, not {height}×{width}")
    return traced(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T)


def _unpacked(text: str) -> list[int]:
    """Signed numbers of five bits a character, low bits first. From the fourth, each adds to the last but one."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            runs.append(value - ((code & 16) >> 4 << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
