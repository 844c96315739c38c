"""Objects that a file lists in an image's own pixels: COCO's JSON, and the files of boxes or polygons of one image."""

import json
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine

from .class_rasters import IGNORE
from .classes import FOREGROUND, Classes, Value, as_value
from .errors import DataError
from .ground import Grid, apply_affine
from .labels import Labels, MaskReader
from .objects import Objects, repaired
from .outlines import Outlines
from .raster_file import Window

log = logging.getLogger(__name__)


class Annotation(NamedTuple):
    shape: shapely.Geometry
    value: Value
    is_crowd: bool = False  # Many objects that nobody told apart.


@dataclass(frozen=True, eq=False)
class AnnotationLabels(Labels):
    """`annotations` are in the pixels of `file_grid`, and are asked for in those of `grid`."""

    path: str
    annotations: Sequence[Annotation]
    file_grid: Grid
    grid: Grid

    @property
    def name(self) -> str:
        return self.path

    def on(self, grid: Grid) -> "AnnotationLabels":
        return replace(self, grid=grid)

    def values(self, window: Window, outside: np.ndarray | None) -> set[Value]:
        return {each.value for each in self.annotations}

    @cached_property
    def _shapes(self) -> np.ndarray:
        shapes = np.array([each.shape for each in self.annotations], object)
        if self.grid == self.file_grid:
            return shapes
        to_grid = ~self.grid.transform * self.file_grid.transform
        return shapely.transform(shapes, lambda xy: np.column_stack(apply_affine(to_grid, *xy.T)))

    def _indices(self, classes: Classes) -> np.ndarray:
        indices = classes.look_up([each.value for each in self.annotations], self.name)
        return np.where([each.is_crowd for each in self.annotations], IGNORE, indices).astype(np.uint8)

    def objects(self, window: Window, classes: Classes) -> Objects:
        indices, (row, col, height, width) = self._indices(classes), window
        near = shapely.intersects(shapely.envelope(self._shapes), shapely.box(col, row, col + width, row + height))
        wanted = near & (indices != 0) & (indices != IGNORE)
        return Objects.of(shapely.transform(self._shapes[wanted], lambda xy: xy - (col, row)), indices[wanted])

    def mask(self, window: Window, classes: Classes, outside: np.ndarray | None) -> np.ndarray:
        indices = self._indices(classes)
        # A crowd lies under the objects in it that have an annotation of their own, and small ones lie on top.
        order = np.lexsort((-shapely.area(self._shapes), indices != IGNORE))
        shapes = Outlines(self._shapes[order], indices[order]).within(Affine.identity(), window)
        mask = shapes.fill(np.zeros(window[2:], np.uint8))
        if outside is not None:
            mask[outside] = IGNORE
        return mask

    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        raise DataError(f"{self.name} gives objects and masks, but not the targets of a frame field or of weights.")

    weighting = frame_field


def read_json(path: str) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except ValueError as error:
        raise DataError(f"{path} is not JSON: {error}") from error


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Report JSON of the wrong form, and where it is."""
    try:
        yield
    except DataError:
        raise
    except KeyError as error:
        raise DataError(f"{place} has no {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise DataError(f"{place} is not of the expected form: {error}") from error


def read_annotations(path: str) -> tuple[list[Annotation], tuple[int, int] | None]:
    """A list of boxes, a list of polygons under `objects`, or one `polygon`; and any width and height."""
    content = read_json(path)
    with reading(path):
        entries = content if isinstance(content, list) else [content] if "polygon" in content else content["objects"]
        size = (int(content["imgWidth"]), int(content["imgHeight"])) if "imgWidth" in content else None
        entries = list(entries)
    annotations = []
    for number, entry in enumerate(entries, 1):
        with reading(f"{path}, object {number}"):
            shape = _listed_shape(entry) if "polygon" in entry else box_of(entry["bbox"])
            value = text_of(entry, "class") if "class" in entry else FOREGROUND
            annotations.append(Annotation(shape, as_value(value)))
    return with_area(annotations, path), size


def polygon_entry(shape: shapely.Geometry) -> dict[str, Any]:
    """A shape as a polygon list holds it. The format has one ring an object, so `pieces` and `holes` are ours."""
    parts = [shape] if isinstance(shape, shapely.Polygon) else sorted(shape.geoms, key=lambda part: -part.area)
    largest, *pieces = (_corners(part.exterior) for part in parts)
    more = {"pieces": pieces, "holes": [_corners(ring) for part in parts for ring in part.interiors]}
    return {"polygon": largest, **{key: rings for key, rings in more.items() if rings}}


def _corners(ring: shapely.LinearRing) -> list[list[float]]:
    return shapely.get_coordinates(ring)[:-1].tolist()


def _listed_shape(entry: dict[str, Any]) -> shapely.Geometry:
    shape = polygon_of(entry["polygon"])
    for ring in (*entry.get("pieces", ()), *entry.get("holes", ())):
        shape ^= polygon_of(ring)
    return shape


def text_of(entry: dict[str, Any], key: str) -> str:
    """A name or a number, with accents spelt one way, so that files from macOS don't double a class."""
    if not isinstance(entry[key], str | int | float) or not (text := str(entry[key]).strip()):
        raise ValueError(f"a `{key}` is {json.dumps(entry[key])}")
    return unicodedata.normalize("NFC", text)


def with_area(annotations: list[Annotation], place: str) -> list[Annotation]:
    kept = [each for each in annotations if each.shape.area > 0]
    if len(kept) < len(annotations):
        log.warning("%s: %d objects have no area, and are skipped", place, len(annotations) - len(kept))
    return kept


def box_of(bbox: Any) -> shapely.Geometry:
    x, y, width, height = _numbers(bbox).tolist()
    if width < 0 or height < 0:
        raise ValueError(f"a box is [x, y, width, height], not {bbox}")
    return shapely.box(x, y, x + width, y + height)


def polygon_of(points: Any) -> shapely.Geometry:
    """From [[x, y], ...] or [x, y, x, y, ...]."""
    corners = _numbers(points)
    corners = corners[:, :2] if corners.ndim == 2 and corners.shape[1] == 3 else corners.reshape(-1, 2)
    return repaired(shapely.Polygon(corners)) if len(corners) >= 3 else shapely.Polygon()


def _numbers(values: Any) -> np.ndarray:
    numbers = np.array(values, np.float64)
    if not np.isfinite(numbers).all():
        raise ValueError(f"{values} holds a coordinate that is no number")
    return numbers
