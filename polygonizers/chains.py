"""The base of `simple`, `acm` and `asm`: move the nodes of all borders, and then thin them out."""

from abc import abstractmethod

import numpy as np

from .cracks import STEP_X, STEP_Y, Cracks, find_cracks
from .maps import Maps
from .method import Method, Outline, Rings, make_outlines
from .simplify import simplify_ring

MIN_PIXELS = 10


class ChainMethod(Method):
    """The borders of `regions` are a graph. It is cut at junctions and corners into chains, which are simplified."""

    def __init__(
        self,
        threshold: float = 0.5,
        tolerance: float = 1.0,
        min_pixels: float = MIN_PIXELS,
        min_score: float | None = None,
    ) -> None:
        super().__init__(threshold)
        self.tolerance, self.min_pixels = float(tolerance), min_pixels
        self.min_score = threshold if min_score is None else min_score

    @abstractmethod
    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return new places for the nodes of a window that are `free`, and which nodes are corners.

        `nodes` are n×2 (x, y), on the interior's contour where the border follows it; the centre of pixel (0, 0) is
        (0.5, 0.5). `edges` are m×2 indices into them, each border once.
        """

    def measure(self, maps: Maps, labels: np.ndarray, cracks: Cracks) -> np.ndarray:
        """For each crack: its node's move, whether that is a corner, whether it is fixed, and the contour's place."""
        values = np.zeros((len(cracks), 6), np.float32)
        borders = find_cracks(labels)  # With those in the margin, which pull on the others.
        borders = borders[borders.inside > borders.outside]
        if not len(borders):
            return values
        stride = labels.shape[1] + 1
        starts = borders.y * stride + borders.x
        ends = starts + (STEP_Y * stride + STEP_X)[borders.heading]
        places, edges, degree = np.unique(np.c_[starts, ends], return_inverse=True, return_counts=True)
        y, x = np.divmod(places, stride)
        nodes, edges = np.c_[x, y], edges.reshape(-1, 2)
        # Where the data ends, so does the building.
        free = maps.valid[y, x] & maps.valid[y - 1, x] & maps.valid[y, x - 1] & maps.valid[y - 1, x - 1]

        # A node starts halfway between the places where the contour crosses its edges.
        half, aside = _steps(borders) / 2, np.nan_to_num(self._contour(maps, borders))
        total = np.column_stack([np.bincount(edges.T.ravel(), move) for move in np.r_[aside + half, aside - half].T])
        moved, is_corner = self.move(maps, nodes + _snap(total * (free / degree)[:, None]), edges, free)

        wanted = cracks.y * stride + cracks.x
        node = np.searchsorted(places, wanted).clip(max=len(places) - 1)
        found = places[node] == wanted
        flags = (is_corner & free) | (degree > 2), ~free | (degree > 2)
        values[found, :4] = np.column_stack([_snap(moved - nodes), *flags])[node[found]]
        values[:, 4:] = _steps(cracks) / 2 + self._contour(maps, cracks)
        values[cracks.outside != 0, 4:] = np.nan
        return values

    def fit(self, rings: Rings) -> list[Outline]:
        if not len(rings.ids):
            return []
        values, places = rings.cracks.values, rings.cracks.x + 1j * rings.cracks.y
        points, contour = (places + (values[:, k] + 1j * values[:, k + 1]) for k in (0, 4))
        # The length term pulls walls inward, so the outer ones are put back on the contour.
        anchors = np.where(np.isnan(contour), points, contour)
        pinned, fixed = values[:, 2] > 0, values[:, 3] > 0
        spans = map(slice, rings.starts[:-1].tolist(), rings.starts[1:].tolist())
        corners = [simplify_ring(points[s], anchors[s], pinned[s], fixed[s], self.tolerance) for s in spans]
        xy = _snap(np.concatenate(corners).view(np.float64).reshape(-1, 2))
        return make_outlines(rings.ids, xy, np.cumsum([0, *map(len, corners)]), rings.bottoms)

    def keeps(self, area: np.ndarray, score: np.ndarray, peak: np.ndarray) -> np.ndarray:
        large = area > self.min_pixels * abs(np.linalg.det(self.ground))
        return super().keeps(area, score, peak) & large & (score > self.min_score)

    def _contour(self, maps: Maps, cracks: Cracks) -> np.ndarray:
        """Return where the contour passes between the two pixels beside each crack, from its middle, or else NaN."""
        x, y = cracks.x + np.minimum(STEP_X, 0)[cracks.heading], cracks.y + np.minimum(STEP_Y, 0)[cracks.heading]
        across = np.abs(_steps(cracks)[:, ::-1])
        before, after = (y - across[:, 1], x - across[:, 0]), (y, x)
        low, high = maps.interior[before], maps.interior[after]
        crossed = ((low > self.threshold) != (high > self.threshold)) & maps.valid[before] & maps.valid[after]
        share = np.divide(self.threshold - low, high - low, out=np.full(len(cracks), np.nan), where=crossed)
        return (share - 0.5)[:, None] * across


def _steps(cracks: Cracks) -> np.ndarray:
    return np.c_[STEP_X, STEP_Y][cracks.heading]


def _snap(values: np.ndarray) -> np.ndarray:
    """Round to 1/1024 px, so that moving an outline by whole pixels is exact."""
    return np.round(values * 1024) / 1024
