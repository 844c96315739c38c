"""Where a dataset's windows lie: on a grid that counts each pixel once, or at random on the labelled ground."""

from collections.abc import Sequence

import numpy as np
import shapely

from .raster_file import Window
from .sites import Site


def _steps(start: int, stop: int, size: int, limit: int) -> list[tuple[int, int, int]]:
    """Windows along one axis: each one's start, and the range within it that no other window counts.

    The last one moves back into the scene, so that it shows the network imagery and not padding.
    """
    firsts = range(start, stop, size)
    origins = [max(min(first, limit - size), 0) for first in firsts]
    return [(at, first - at, min(first + size, stop) - at) for at, first in zip(origins, firsts, strict=True)]


class GridWindows:
    """Windows that cover the scenes' ground."""

    def __init__(self, sites: Sequence[Site], shape: tuple[int, int]) -> None:
        self.shape = height, width = shape
        tables = []
        for number, site in enumerate(sites):
            top, left, bottom, right = site.extent()
            rows, cols = _steps(top, bottom, height, site.image.height), _steps(left, right, width, site.image.width)
            table = np.array([(number, *row, *col) for row in rows for col in cols], np.int32).reshape(-1, 7)
            if site.part is not None:
                _, row, y0, y1, col, x0, x1 = table.T
                centres = shapely.box(col + x0 + 0.4, row + y0 + 0.4, col + x1 - 0.4, row + y1 - 0.4)
                table = table[shapely.intersects(site.pixel_ground, centres)]
            tables.append(table)
        self._table = np.concatenate(tables)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> tuple[int, Window, tuple[slice, slice]]:
        """A site's number, a window of it, and the part of the window that counts."""
        number, row, y0, y1, col, x0, x1 = self._table[index].tolist()
        return number, Window(row, col, *self.shape), (slice(y0, y1), slice(x0, x1))

    def spread(self, most: int | None = None) -> list[tuple[int, Window]]:
        """The parts that count, of all windows or of a sample that is always the same."""
        table = self._table
        if most is not None and len(table) > most:
            table = table[np.sort(np.random.default_rng(0).choice(len(table), most, replace=False))]
        return [(n, Window(row + y0, col + x0, y1 - y0, x1 - x0)) for n, row, y0, y1, col, x0, x1 in table.tolist()]


def _start(centre: float, size: int, low: float, high: float, limit: int) -> int:
    """Centre a window, then slide it into the labelled range (or around it, if that is smaller) and into the scene.

    Sliding, where others draw only from the windows that fit, shows a border pixel half as often as a middle one and
    not hundreds of times less often.
    """
    least, most = sorted((round(low), round(high) - size))
    return max(min(max(round(centre - size / 2), least), most, limit - size), 0)


class RandomWindows:
    """Random windows whose centres are spread evenly over the scenes' ground."""

    def __init__(self, sites: Sequence[Site], shape: tuple[int, int]) -> None:
        self.shape = shape
        self._sizes = [(site.image.height, site.image.width) for site in sites]
        self._parts, self._owners = shapely.get_parts([site.pixel_ground for site in sites], return_index=True)
        shapely.prepare(self._parts)
        self._boxes = shapely.bounds(self._parts)
        self._odds = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(axis=1).cumsum()

    def draw(self, rng: np.random.Generator) -> tuple[int, Window, float]:
        """A site's number, a window of it, and how many of its pixels could be labelled at best."""
        while True:
            pick, down, across = rng.random(3).tolist()
            part = self._odds.searchsorted(pick * self._odds[-1])
            left, top, right, bottom = box = self._boxes[part].tolist()
            row, col = top + down * (bottom - top), left + across * (right - left)
            if shapely.intersects_xy(self._parts[part], col, row):
                number, (height, width) = int(self._owners[part]), self.shape
                room = min(height, bottom - top) * min(width, right - left)
                return number, self._window(number, row, col, box), room

    def around(self, number: int, row: int, col: int, rng: np.random.Generator) -> Window:
        """A window that holds this pixel, anywhere in its middle half."""
        down, across = (rng.random(2) - 0.5) * self.shape / 2
        height, width = self._sizes[number]
        return self._window(number, row + 0.5 + down, col + 0.5 + across, [0, 0, width, height])

    def _window(self, number: int, row: float, col: float, box: list[float]) -> Window:
        (left, top, right, bottom), (height, width), (rows, cols) = box, self.shape, self._sizes[number]
        return Window(_start(row, height, top, bottom, rows), _start(col, width, left, right, cols), height, width)
