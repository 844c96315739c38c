"""Puts fitted rings together as polygons that are valid, lie within the scene and don't overlap."""

from collections.abc import Sequence

import numpy as np
import shapely

from .mending import clip, cut_away, repair
from .method import Method, Outline, Rings
from .tracer import Region

NEGLIGIBLE = 1e-6
"""In pixels and square pixels: what rounding leaves where a corner stands on a neighbour's wall."""
HAIR = 0.01
"""A polygon that comes so close to itself is trimmed."""
MANY_POINTS = 200


class Assembler:
    def __init__(self, method: Method, height: int, width: int, transform: Sequence[float]) -> None:
        self.method = method
        self._scene, self._transform = shapely.box(0, 0, width, height), tuple(transform)[:6]
        self._pixel_area = abs(np.linalg.det(method.ground))
        self._outlines: dict[int, Outline] = {}
        self._tops: dict[int, int] = {}  # The first row of each ring that is not part of a polygon yet.
        self._waiting: list[Region] = []
        self._placed = np.empty(0, object)  # Earlier polygons that later ones may still run into.

    def add(self, rings: Rings, regions: list[Region], next_top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the geometries, scores and classes now settled. No later ring reaches above the row `next_top`."""
        if len(rings.ids):
            self._tops.update(zip(rings.ids.tolist(), rings.cracks[rings.starts[:-1]].y.tolist(), strict=True))
            self._outlines.update((outline.ring_id, outline) for outline in self.method.fit(rings))
        ready = self._take_ready(regions)
        pixels, sums, peaks = np.reshape([(r.pixels, r.interior, r.peak) for r, _ in ready], (-1, 3)).T
        classes = np.array([region.kind for region, _ in ready], np.int64)
        has_shell = np.array([len(outlines[0].corners) > 2 for _, outlines in ready], bool)
        kept = np.flatnonzero(has_shell & self.method.keeps(pixels * self._pixel_area, sums / pixels, peaks))
        polygons = self._build([ready[i][1] for i in kept])
        if self.method.finds_objects:
            self._clip(polygons)
            self._separate(polygons)
            top = min(self._tops.values(), default=next_top)
            self._placed = self._placed[shapely.bounds(self._placed)[:, 3] > min(top, next_top) - self.method.reach]
        large = ~shapely.is_empty(polygons) & self._is_large(polygons)
        return self._to_map(polygons[large]), (sums / pixels)[kept[large]], classes[kept[large]]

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
        return sorted(
            ready, key=lambda item: (max(o.row for o in item[1]), item[0].pixels, item[1][0].corners[:1].tolist())
        )

    def _build(self, shapes: list[list[Outline]]) -> np.ndarray:
        outlines = [(i, o.corners) for i, shape in enumerate(shapes) for o in shape if len(o.corners) > 2]
        if not outlines:
            return np.empty(0, object)
        owner, corners = np.array([i for i, _ in outlines]), [points for _, points in outlines]
        ring_of_point = np.repeat(np.arange(len(corners)), [len(points) for points in corners])
        rings = shapely.linearrings(np.concatenate(corners), indices=ring_of_point)
        kept = (np.diff(owner, prepend=-1) > 0) | self._is_large(shapely.polygons(rings))
        polygons = shapely.polygons(rings[kept], indices=owner[kept])
        for i in np.flatnonzero(~shapely.is_valid(polygons)):
            polygons[i] = repair(polygons[i])
        return polygons

    def _is_large(self, polygons: np.ndarray) -> np.ndarray:
        return shapely.area(polygons) * self._pixel_area >= self.method.min_area

    def _clip(self, polygons: np.ndarray) -> None:
        """Cut polygons to the scene, in place. Those that all but touch themselves wouldn't survive reprojection."""
        for i in np.flatnonzero(~shapely.covers(self._scene, polygons) | (shapely.minimum_clearance(polygons) < HAIR)):
            polygons[i] = clip(polygons[i], self._scene)

    def _separate(self, polygons: np.ndarray) -> None:
        """Cut from each polygon, in place, the ground that an earlier one has."""
        count = len(self._placed)
        placed = np.concatenate([self._placed, polygons])
        later, earlier = shapely.STRtree(placed).query(polygons)
        later, earlier = later[later + count > earlier] + count, earlier[later + count > earlier]
        # A huge polygon has many neighbours, and is gone through once for them all.
        huge = shapely.get_num_coordinates(placed)[later] > MANY_POINTS
        shapely.prepare(placed[later[huge]])
        clash = shapely.intersects(placed[later], placed[earlier])
        pairs = np.flatnonzero(clash & ~huge)
        clash[pairs] = shapely.area(shapely.intersection(placed[later[pairs]], placed[earlier[pairs]])) > NEGLIGIBLE
        losers, firsts = np.unique(later[clash], return_index=True)
        for i, winners in zip(losers, np.split(earlier[clash], firsts[1:]), strict=False):
            placed[i] = cut_away(placed[i], placed[np.sort(winners)])
        polygons[:], self._placed = placed[count:], placed

    def _to_map(self, polygons: np.ndarray) -> np.ndarray:
        a, b, c, d, e, f = self._transform
        polygons = shapely.transform(polygons, lambda x, y: (a * x + b * y + c, d * x + e * y + f), interleaved=False)
        for i in np.flatnonzero(~shapely.is_valid(polygons)):  # Rounding can push a corner across a wall it touched.
            polygons[i] = repair(polygons[i])
        return shapely.orient_polygons(polygons)
