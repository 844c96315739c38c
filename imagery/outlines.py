"""Polygons packed so that any window of any grid can be drawn quickly."""

from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine

from . import drawing
from .raster_file import Window


def grown(window: Window, margin: int) -> Window:
    return Window(window.row - margin, window.col - margin, window.height + 2 * margin, window.width + 2 * margin)


class Shapes(NamedTuple):
    """Whole polygons in the pixels of a window, packed as `drawing` takes them."""

    points: np.ndarray
    rings: np.ndarray
    polygons: np.ndarray
    values: np.ndarray

    def fill(self, out: np.ndarray) -> np.ndarray:
        drawing.fill(out, *self)
        return out

    def where(self, wanted: np.ndarray) -> "Shapes":
        if wanted.all():
            return self
        chosen, unmoved = np.flatnonzero(wanted), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
        points, rings, polygons = drawing.gather(self.points, self.rings, self.polygons, chosen, unmoved)
        return Shapes(points, rings, polygons, self.values[chosen])

    def geometries(self) -> np.ndarray:
        if not len(self.values):
            return np.empty(0, object)
        return shapely.from_ragged_array(shapely.GeometryType.POLYGON, self.points, (self.rings, self.polygons))


class Outlines:
    """Polygons in map coordinates, each with a number. Where they overlap, later ones are drawn on top."""

    def __init__(self, geometries: np.ndarray | list[shapely.Geometry], values: np.ndarray | None = None) -> None:
        parts, owners = shapely.get_parts(np.asarray(geometries, object), return_index=True)
        solid = shapely.area(parts) > 0
        parts = shapely.orient_polygons(shapely.remove_repeated_points(parts[solid]))
        self.values = np.ones(len(parts), np.uint8) if values is None else values[owners[solid]]
        rings, ring_owners = shapely.get_rings(parts, return_index=True)
        self._points = shapely.get_coordinates(rings)
        self._rings = np.append(0, shapely.get_num_coordinates(rings).cumsum(dtype=np.int64))
        self._polygons = np.searchsorted(ring_owners, np.arange(len(parts) + 1))
        boxes = shapely.bounds(parts)
        order = np.argsort(boxes[:, 1])
        self._index = boxes[order], order, np.maximum.accumulate(boxes[order, 3])

    def within(self, transform: Affine, window: Window, margin: int = 0) -> Shapes:
        """The polygons that may come within `margin` pixels of a window of the grid that `transform` places."""
        a, b, c, d, e, f = transform.a, transform.b, transform.c, transform.d, transform.e, transform.f
        row, col, height, width = grown(window, margin)
        corners = [(x, y) for x in (col, col + width) for y in (row, row + height)]
        xs, ys = [a * x + b * y + c for x, y in corners], [d * x + e * y + f for x, y in corners]
        chosen = drawing.select(*self._index, (min(xs), min(ys), max(xs), max(ys)))
        chosen.sort()
        # The inverse, by hand: Affine takes longer for it than all the rest takes.
        scale = 1.0 / (a * e - b * d)
        a, b, d, e = e * scale, -b * scale, -d * scale, a * scale
        to_window = (a, b, -c * a - f * b - window.col, d, e, -c * d - f * e - window.row)
        points, rings, polygons = drawing.gather(self._points, self._rings, self._polygons, chosen, to_window)
        return Shapes(points, rings, polygons, self.values[chosen])
