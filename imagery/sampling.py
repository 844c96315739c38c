"""Where a dataset's random crops lie on the labelled ground."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import shapely
import torch

from .catalogue import Catalogue
from .class_rasters import IGNORE
from .classes import Classes
from .errors import DataError
from .raster_file import Window
from .sites import Site

# A site, a window of it, and how many of the window's pixels could be labelled at best.
Crop = tuple[Site, Window, float]


def uniform(count: int) -> list[float]:
    """Draws from torch's global generator, which the Trainer seeds for each sample."""
    return torch.rand(count, dtype=torch.float64).tolist()


def _start(centre: float, size: int, low: float, high: float, limit: int) -> int:
    """Centre a window, then slide it into the labelled range (or around it, if that is smaller) and into the scene.

    Sliding, where others draw only from the windows that fit, shows a border pixel half as often as a middle one and
    not hundreds of times less often.
    """
    least, most = sorted((round(low), round(high) - size))
    return max(min(max(round(centre - size / 2), least), most, limit - size), 0)


def _around(site: Site, row: float, col: float, shape: tuple[int, int], box: Sequence[float]) -> Window:
    (left, top, right, bottom), (height, width), image = box, shape, site.image
    return Window(_start(row, height, top, bottom, image.height), _start(col, width, left, right, image.width), *shape)


class RandomWindows:
    """Windows whose centres are spread evenly over the sites' ground."""

    def __init__(self, sites: Sequence[Site], shape: tuple[int, int]) -> None:
        self.sites, self.shape = sites, shape
        self._parts, self._owners = shapely.get_parts([site.pixel_ground for site in sites], return_index=True)
        shapely.prepare(self._parts)
        self._boxes = shapely.bounds(self._parts)
        areas = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(axis=1)
        self._odds, self._fills_box = areas.cumsum(), shapely.area(self._parts) == areas

    def draw(self) -> Crop:
        while True:
            pick, down, across = uniform(3)
            part = self._odds.searchsorted(pick * self._odds[-1])
            left, top, right, bottom = box = self._boxes[part].tolist()
            row, col = top + down * (bottom - top), left + across * (right - left)
            if self._fills_box[part] or shapely.intersects_xy(self._parts[part], col, row):
                site, (height, width) = self.sites[self._owners[part]], self.shape
                room = min(height, bottom - top) * min(width, right - left)
                return site, _around(site, row, col, self.shape, box), room


class RandomTiles:
    """The same among tiles that are mostly not open: one is drawn, and kept with odds that follow its area."""

    def __init__(self, catalogue: Catalogue, shape: tuple[int, int]) -> None:
        self.catalogue, self.shape = catalogue, shape
        self._largest = max(site.pixel_ground.area for site in catalogue.sites)

    def draw(self) -> Crop:
        while True:
            pick, keep = uniform(2)
            site = self.catalogue[int(pick * self.catalogue.count)]
            if site and keep * self._largest < site.pixel_ground.area:
                return RandomWindows([site], self.shape).draw()


class WeightedTiles:
    """A window in a tile that is drawn with odds that follow its weight."""

    def __init__(self, catalogue: Catalogue, weights: np.ndarray, shape: tuple[int, int]) -> None:
        self.catalogue, self.shape = catalogue, shape
        is_left = np.array([catalogue.opened.get(number, True) is not None for number in range(catalogue.count)])
        self._odds = np.cumsum(weights * is_left)
        if not self._odds[-1]:
            raise DataError("Every tile that is left to train on has a `sampler_weight` of 0.")

    def draw(self) -> Crop:
        while True:
            if site := self.catalogue[int(self._odds.searchsorted(uniform(1)[0] * self._odds[-1], "right"))]:
                return RandomWindows([site], self.shape).draw()


class BalancedWindows:
    """Windows around a pixel of a class drawn at random, from among the surveyed windows' pixels."""

    PIXELS_PER_WINDOW = 8

    def __init__(self, surveyed: Iterable[tuple[Site, Window]], classes: Classes, shape: tuple[int, int]) -> None:
        self.shape = shape
        rng, anchors, counts = np.random.default_rng(0), defaultdict(list), defaultdict(list)
        for site, window in surveyed:
            mask = site.mask(window, classes).ravel()
            for index in np.flatnonzero(np.bincount(mask)[:IGNORE]):
                pixels = np.flatnonzero(mask == index)
                rows, cols = np.divmod(rng.choice(pixels, self.PIXELS_PER_WINDOW), window.width)
                anchors[index].append((site, window.row + rows + 0.5, window.col + cols + 0.5))
                counts[index].append(len(pixels))
        self._classes = [(anchors[index], np.cumsum(counts[index])) for index in sorted(anchors)]

    def __bool__(self) -> bool:
        return bool(self._classes)

    def draw(self) -> Crop:
        kind, pick, which, down, across = uniform(5)
        anchors, odds = self._classes[int(kind * len(self._classes))]
        (site, rows, cols), pixel = anchors[odds.searchsorted(pick * odds[-1])], int(which * self.PIXELS_PER_WINDOW)
        # Anywhere in the middle half, so that its place in the window gives nothing away.
        row, col = rows[pixel] + (down - 0.5) * self.shape[0] / 2, cols[pixel] + (across - 0.5) * self.shape[1] / 2
        return site, _around(site, row, col, self.shape, (0, 0, site.image.width, site.image.height)), 0
