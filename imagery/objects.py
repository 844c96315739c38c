"""The objects in one image, true or predicted. Boxes, masks and vertex lists all follow from their polygons."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from affine import Affine
from rasterio import features

from .raster_file import Window

# A piece with less area than this for each pixel of its outline, such as a strip of 2 px, shows nothing to recognise.
_THINNEST_PIECE = 1.0


@dataclass(frozen=True, eq=False)
class Objects:
    """Coordinates are the image's pixels: x is the column, and the first pixel covers 0..1."""

    boxes: np.ndarray  # K×4: x0, y0, x1, y1.
    polygons: np.ndarray  # Valid polygons or multipolygons.
    labels: np.ndarray  # Class indices. 0 is the background, so they start at 1.
    scores: np.ndarray

    @classmethod
    def of(cls, polygons: Any, labels: Any = None, scores: Any = None) -> "Objects":
        polygons, ones = np.array(polygons, object), np.ones(len(polygons))
        return cls(
            shapely.bounds(polygons).reshape(-1, 4),
            polygons,
            np.array(ones if labels is None else labels, np.int64),
            np.array(ones if scores is None else scores, np.float64),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: Any) -> "Objects":
        """Those that a mask, a slice or indices pick."""
        return Objects(*(np.asarray(part)[which] for part in (self.boxes, self.polygons, self.labels, self.scores)))

    def cut_to(self, ground: shapely.Geometry) -> "Objects":
        """What lies on that ground, without the slivers that the cut leaves."""
        shapely.prepare(ground)
        polygons = self.polygons.copy()
        for index in np.flatnonzero(~shapely.covers(ground, polygons)):
            pieces = shapely.get_parts(repaired(polygons[index]) & ground)
            pieces = pieces[shapely.area(pieces) > _THINNEST_PIECE * shapely.length(pieces)]
            polygons[index] = pieces[0] if len(pieces) == 1 else shapely.MultiPolygon(list(pieces))
        kept = ~shapely.is_empty(polygons)
        return Objects.of(polygons[kept], self.labels[kept], self.scores[kept])

    def moved(self, matrix: np.ndarray) -> "Objects":
        """After a 3×3 warp that counts from the first pixel's centre, as kornia's do."""

        def move(points: np.ndarray) -> np.ndarray:
            moved = (points - 0.5) @ matrix[:, :2].T + matrix[:, 2]
            return moved[:, :2] / moved[:, 2:] + 0.5

        return Objects.of(shapely.transform(self.polygons, move), self.labels, self.scores)

    def warped(self, matrix: np.ndarray, height: int, width: int) -> "Objects":
        """What is left in an image of that size after that warp."""
        return self.moved(matrix).cut_to(shapely.box(0, 0, width, height))

    def masks(self, height: int, width: int, shift: float = 0.0) -> np.ndarray:
        """K×H×W bytes: the pixels whose centres each object covers, once it is moved by `shift` along both axes."""
        from .outlines import Outlines  # It imports numba, which predicting does without.

        masks = np.zeros((len(self), height, width), np.uint8)
        outlines = Outlines(self.polygons, np.arange(len(self)))
        shapes = outlines.within(Affine.translation(-shift, -shift), Window(0, 0, height, width))
        for index, mask in enumerate(masks):
            own = shapes.where(shapes.values == index)
            own._replace(values=np.ones(len(own.values), np.uint8)).fill(mask)
        return masks

    def rings(self, max_vertices: int) -> tuple[np.ndarray, np.ndarray]:
        """K×max_vertices×2 corners of each object's largest part, all of one winding, and how many of each count."""
        rings, counts = np.zeros((len(self), max_vertices, 2), np.float32), np.zeros(len(self), np.int64)
        for index, polygon in enumerate(self.polygons):
            corners = _corners(shapely.Polygon(largest_part(polygon).exterior), max_vertices)
            rings[index, : len(corners)], counts[index] = corners, len(corners)
        return rings, counts


def _corners(outline: shapely.Polygon, most: int) -> np.ndarray:
    """Drop the flattest vertices: those over the limit, and those amid a wall, which no network could place."""
    tolerance = outline.length / 400
    corners = shapely.get_coordinates(shapely.orient_polygons(outline.simplify(tolerance)))[:-1] @ (1, 1j)
    while len(corners) > 3:
        before, after = np.roll(corners, 1), np.roll(corners, -1)
        bulges = np.abs(((corners - before) * np.exp(-1j * np.angle(after - before))).imag)
        if len(corners) <= most and bulges.min() > tolerance:
            break
        corners = np.delete(corners, bulges.argmin())
    return np.column_stack([corners.real, corners.imag])


def largest_part(shape: shapely.Geometry) -> shapely.Geometry:
    return max(shapely.get_parts(shape), key=shapely.area, default=shapely.Polygon())


def repaired(polygons: Any) -> Any:
    return shapely.make_valid(polygons, method="structure", keep_collapsed=False)


def traced(mask: np.ndarray) -> shapely.Geometry:
    """The outline of a mask's true pixels, along their borders."""
    shapes = features.shapes(mask.astype(np.uint8), mask.astype(bool))
    return shapely.MultiPolygon([shapely.geometry.shape(shape) for shape, _ in shapes])
