"""A base for methods that move the nodes of all borders, and then thin them out."""

from abc import abstractmethod

import numpy as np

from .cracks import STEP_X, STEP_Y, Cracks, find_cracks
from .jit import jit
from .maps import Maps
from .method import Method, Outline, Rings


class ChainMethod(Method):
    """Borders are cut at junctions and corners into chains, which both neighbours simplify alike."""

    def __init__(self, threshold: float = 0.5, tolerance: float = 1.0) -> None:
        super().__init__(threshold)
        self.tolerance = tolerance

    @abstractmethod
    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return new places for the nodes of a window, and which of them are corners that must stay.

        `nodes` are n×2 float64 (x, y), at first the pixel corners along the borders of `regions`; the centre of
        pixel (0, 0) is (0.5, 0.5). `edges` are m×2 indices into them, each border once.
        """

    def measure(self, maps: Maps, labels: np.ndarray, cracks: Cracks) -> np.ndarray:
        values = np.zeros((len(cracks), 3), np.float32)
        borders = find_cracks(labels)  # With those in the margin, which pull on the others.
        borders = borders[borders.inside > borders.outside]
        if not len(borders):
            return values
        stride = labels.shape[1] + 1
        starts = borders.y * stride + borders.x
        ends = starts + (STEP_Y * stride + STEP_X)[borders.heading]
        places, edges, degree = np.unique(np.c_[starts, ends], return_inverse=True, return_counts=True)
        nodes = np.c_[places % stride, places // stride].astype(np.float64)
        moved, is_corner = self.move(maps, nodes.copy(), edges.reshape(-1, 2))
        wanted = cracks.y * stride + cracks.x
        node = np.searchsorted(places, wanted).clip(max=len(places) - 1)
        found = places[node] == wanted
        values[found] = np.c_[moved - nodes, is_corner | (degree > 2)][node[found]]
        return values

    def fit(self, rings: Rings) -> list[Outline]:
        cracks = rings.cracks
        points = np.c_[cracks.x, cracks.y] + cracks.values[:, :2].astype(np.float64)
        pinned = cracks.values[:, 2] > 0
        outlines = []
        for ring, start, end, bottom in zip(rings.ids, rings.starts, rings.starts[1:], rings.bottoms, strict=False):
            kept = _simplify(points[start:end], pinned[start:end], self.tolerance)
            outlines.append(Outline(ring, points[start:end][kept], bottom))
        return outlines


@jit
def _simplify(points: np.ndarray, pinned: np.ndarray, tolerance: float) -> np.ndarray:
    """Douglas and Peucker's rule between the pinned points of a ring, with one result for both directions."""
    count = len(points)
    kept = pinned.copy()
    if not kept.any():  # The point farthest from any other is a corner.
        kept[_farthest(points, 0, count)[0]] = True
    pins = np.flatnonzero(kept)
    spans = [(pins[i], pins[i + 1] if i + 1 < len(pins) else pins[0] + count) for i in range(len(pins))]
    while spans:
        first, last = spans.pop()
        middle, distance = _farthest(points, first, last)
        if distance > tolerance:
            kept[middle % count] = True
            spans.append((first, middle))
            spans.append((middle, last))
    return kept


@jit
def _farthest(points: np.ndarray, first: int, last: int) -> tuple[int, float]:
    count = len(points)
    a = points[first % count, 0], points[first % count, 1]
    b = points[last % count, 0], points[last % count, 1]
    (x0, y0), (x1, y1) = (a, b) if a < b else (b, a)
    dx, dy = x1 - x0, y1 - y0
    best, best_rank = first, (0.0, 0.0, 0.0)
    for i in range(first + 1, last):
        x, y = points[i % count, 0] - x0, points[i % count, 1] - y0
        along = min(max((x * dx + y * dy) / max(dx * dx + dy * dy, 1e-12), 0.0), 1.0)
        rank = np.hypot(x - along * dx, y - along * dy), x, y
        if rank > best_rank:
            best, best_rank = i, rank
    return best, best_rank[0]
