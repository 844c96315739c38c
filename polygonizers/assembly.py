"""Puts fitted rings together as polygons that are valid and don't overlap."""

import numpy as np
import shapely

from .cracks import Cracks
from .method import Method, Outline, Rings
from .tracer import Region

NEGLIGIBLE = 1e-6
"""In pixels and square pixels: what rounding leaves where a corner stands on a neighbour's wall."""


class Assembler:
    def __init__(self, method: Method) -> None:
        self.method = method
        self._pixel_area = abs(np.linalg.det(method.ground))
        self._outlines: dict[int, Outline] = {}
        self._tops: dict[int, int] = {}  # The first row of each ring that is not part of a polygon yet.
        self._waiting: list[Region] = []
        self._placed = np.empty(0, object)  # Earlier polygons that later ones may still run into.

    def add(
        self, rings: Rings, regions: list[Region], unfinished: Cracks, row: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the geometries, scores and classes that are settled, now that the scene is traced down to `row`."""
        self._tops.update(zip(rings.ids.tolist(), rings.cracks[rings.starts[:-1]].y.tolist(), strict=True))
        self._outlines.update((outline.ring_id, outline) for outline in self.method.fit(rings))
        ready = self._take_ready(regions)
        pixels = np.array([region.pixels for region, _ in ready])
        scores = np.array([region.interior for region, _ in ready]) / pixels
        classes = np.array([region.kind for region, _ in ready], np.int64)
        kept = self.method.keeps(pixels * self._pixel_area, scores)
        kept = np.flatnonzero(kept & np.array([len(outlines[0].corners) > 2 for _, outlines in ready], bool))
        polygons = self._build([ready[i][1] for i in kept])
        if self.method.finds_objects:
            self._separate(polygons)
            top = min(row, unfinished.y.min(initial=row), *self._tops.values())
            self._placed = self._placed[shapely.bounds(self._placed)[:, 3] > top - self.method.reach]
        large = ~shapely.is_empty(polygons) & (shapely.area(polygons) * self._pixel_area >= self.method.min_area)
        return polygons[large], scores[kept[large]], classes[kept[large]]

    def _take_ready(self, regions: list[Region]) -> list[tuple[Region, list[Outline]]]:
        """Return the regions whose rings are all fitted, in an order that doesn't depend on the bands."""
        ready, waiting = [], []
        for region in self._waiting + regions:
            ids = [region.shell, *region.holes]
            if all(ring in self._outlines for ring in ids):
                ready.append((region, [self._outlines.pop(ring) for ring in ids]))
                for ring in ids:
                    del self._tops[ring]
            else:
                waiting.append(region)
        self._waiting = waiting
        return sorted(ready, key=lambda item: (max(o.row for o in item[1]), item[1][0].corners[:1].tolist()))

    def _build(self, shapes: list[list[Outline]]) -> np.ndarray:
        outlines = [(i, o.corners) for i, shape in enumerate(shapes) for o in shape if len(o.corners) > 2]
        if not outlines:
            return np.empty(0, object)
        owner, corners = np.array([i for i, _ in outlines]), [points for _, points in outlines]
        ring_of_point = np.repeat(np.arange(len(corners)), [len(points) for points in corners])
        rings = shapely.linearrings(np.concatenate(corners), indices=ring_of_point)
        is_shell = np.diff(owner, prepend=-1) > 0
        kept = is_shell | (shapely.area(shapely.polygons(rings)) * self._pixel_area >= self.method.min_area)
        polygons = shapely.polygons(rings[kept], indices=owner[kept])
        for i in np.flatnonzero(~shapely.is_valid(polygons)):
            polygons[i] = _largest(shapely.make_valid(polygons[i], method="structure", keep_collapsed=False))
        return polygons

    def _separate(self, polygons: np.ndarray) -> None:
        """Cut from each polygon, in place, the ground that an earlier one has."""
        count = len(self._placed)
        everything = np.concatenate([self._placed, polygons])
        later, earlier = shapely.STRtree(everything).query(polygons)
        later, earlier = later[later + count > earlier] + count, earlier[later + count > earlier]
        clash = shapely.area(shapely.intersection(everything[later], everything[earlier])) > NEGLIGIBLE
        for i, j in sorted(zip(later[clash], earlier[clash], strict=True)):
            everything[i] = _largest(shapely.difference(everything[i], everything[j]))
        polygons[:], self._placed = everything[count:], everything


def _largest(geometry: shapely.Geometry) -> shapely.Polygon:
    return max(shapely.get_parts(geometry), key=shapely.area, default=shapely.Polygon())
