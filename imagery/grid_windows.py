"""Windows on a grid that counts each pixel of the labelled ground once."""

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
    """Windows that cover the sites' ground."""

    def __init__(self, sites: Sequence[Site], shape: tuple[int, int]) -> None:
        self.sites = sites
        self.shape = height, width = shape
        tables = [np.empty((0, 7), np.int32)]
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

    def __getitem__(self, index: int) -> tuple[Site, Window, tuple[slice, slice]]:
        """A site, a window of it, and the part of the window that counts."""
        number, row, y0, y1, col, x0, x1 = self._table[index].tolist()
        return self.sites[number], Window(row, col, *self.shape), (slice(y0, y1), slice(x0, x1))

    def counted(self, most: int | None = None) -> list[tuple[Site, Window]]:
        """The parts that count, of all windows or of a sample that is always the same."""
        table = self._table[np.sort(np.random.default_rng(0).permutation(len(self))[:most])].tolist()
        return [(self.sites[n], Window(row + y0, col + x0, y1 - y0, x1 - x0)) for n, row, y0, y1, col, x0, x1 in table]
