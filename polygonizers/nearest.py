"""The straight pieces of many outlines as plain arrays, and a search for the piece that is nearest to a point."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from .jit import jit

_LEAF = 8


@dataclass(frozen=True)
class Segments:
    """Every edge of some polygons, holes included, in order. Points are complex numbers."""

    start: np.ndarray
    end: np.ndarray
    polygon: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, polygons: np.ndarray) -> "Segments":
        rings, polygon_of_ring = shapely.get_rings(polygons, return_index=True)
        xy, ring = shapely.get_coordinates(rings, return_index=True)
        points = xy.view(np.complex128)[:, 0]
        first = np.flatnonzero((ring[:-1] == ring[1:]) & (points[:-1] != points[1:]))
        polygon = polygon_of_ring[ring[first]]
        return cls(points[first], points[first + 1], polygon, np.bincount(polygon, minlength=len(polygons)))

    @cached_property
    def vector(self) -> np.ndarray:
        return self.end - self.start

    def mean(self, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Average one value a segment over each polygon."""
        if weights is None:
            return np.bincount(self.polygon, values) / self.counts
        return np.bincount(self.polygon, values * weights) / np.bincount(self.polygon, weights)

    def nearest(self, points: np.ndarray, polygon: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Give each point's nearest segment (the first, in a tie) and the nearest place on it.

        Each point looks only at its own `polygon`, or at all. The latter is quick if neighbours lie close in the array.
        """
        if polygon is None:
            first, stop = np.zeros(len(points), np.int64), np.full(len(points), len(self.start))
        else:
            stop = self.counts.cumsum()[polygon]
            first = stop - self.counts[polygon]
        return _search(self.start, self.end, self._boxes, points, first, stop)

    @cached_property
    def _boxes(self) -> np.ndarray:
        """A binary tree over runs of segments: node n bounds nodes 2n and 2n + 1, as (xmin, ymin, −xmax, −ymax)."""
        ends = np.stack([self.start, self.end])
        boxes = np.stack([ends.real, ends.imag, -ends.real, -ends.imag], axis=-1).min(axis=0)
        runs = np.minimum.reduceat(boxes, np.arange(0, len(boxes), _LEAF))
        level = np.full((1 << (len(runs) - 1).bit_length(), 4), np.inf)
        level[: len(runs)] = runs
        levels = [level]
        while len(level) > 1:
            level = np.minimum(level[::2], level[1::2])
            levels.append(level)
        return np.concatenate([level, *reversed(levels)])


@jit
def _foot(point: complex, start: complex, end: complex) -> tuple[complex, float]:
    """Give the place on a segment that is nearest to a point, and the squared distance."""
    along, offset = end - start, point - start
    share = (offset.real * along.real + offset.imag * along.imag) / (along.real**2 + along.imag**2)
    # The ends are taken as they are, so that two segments that meet there tie exactly.
    foot = start if share <= 0 else end if share >= 1 else start + share * along
    return foot, (point.real - foot.real) ** 2 + (point.imag - foot.imag) ** 2


@jit
def _search(
    start: np.ndarray, end: np.ndarray, boxes: np.ndarray, points: np.ndarray, first: np.ndarray, stop: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    found, feet = np.empty(len(points), np.int64), np.empty(len(points), np.complex128)
    leaves = len(boxes) // 2
    stack = np.empty(128, np.int64)
    best = 0
    for i, point in enumerate(points):
        # Points follow an outline, so the last answer is a good first guess, and it rules out most of the tree.
        best = min(max(best, first[i]), stop[i] - 1)
        feet[i], least = _foot(point, start[best], end[best])
        node, last = leaves + first[i] // _LEAF, leaves + (stop[i] - 1) // _LEAF
        while node != last:
            node, last = node // 2, last // 2
        stack[0], depth = node, 1
        while depth:
            depth -= 1
            node = stack[depth]
            dx = max(boxes[node, 0] - point.real, boxes[node, 2] + point.real, 0.0)
            dy = max(boxes[node, 1] - point.imag, boxes[node, 3] + point.imag, 0.0)
            if dx * dx + dy * dy > least:
                continue
            if node < leaves:
                stack[depth], stack[depth + 1] = 2 * node + 1, 2 * node
                depth += 2
                continue
            run = (node - leaves) * _LEAF
            for k in range(max(run, first[i]), min(run + _LEAF, stop[i])):
                foot, distance = _foot(point, start[k], end[k])
                if distance < least or (distance == least and k < best):
                    best, least, feet[i] = k, distance, foot
        found[i] = best
    return found, feet
