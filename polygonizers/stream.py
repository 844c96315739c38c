"""From the maps of a scene of any size to polygons, a band of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .assembly import Assembler
from .maps import FRAME_FIELD_BANDS, find_full_scale
from .method import Method, Rings, make_method
from .tracer import Region, Tracer

Reader = Callable[[int, int, int, int], np.ndarray]
"""(row, col, height, width) -> C×height×width values, NaN where there is no data."""

TILE_ROWS, TILE_COLS = 512, 2048
BAND_PIXELS = 2**24
"""Bands of very wide scenes get fewer rows, to stay near this size."""
ASSUMED_PIXEL_SIZE = 0.3


@dataclass(frozen=True)
class Polygons:
    geometries: np.ndarray
    """Valid shapely Polygons in map coordinates, of which no two overlap."""
    scores: np.ndarray
    """The mean probability inside each."""
    classes: np.ndarray
    """1 for objects; for class maps, the value of the one band or the index of the most probable of several."""

    def __len__(self) -> int:
        return len(self.geometries)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        empty = cls(np.empty(0, object), np.empty(0), np.empty(0, np.int64))
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in (empty, *parts)), strict=True)))


class Polygonizer:
    """Polygonizes one scene: either `push` all its rows in, or let it `pull` the windows that it needs.

    `transform` is the grid's affine transform. `ground` gives a pixel's size in metres: one number, (width, height),
    or the 2×2 matrix that turns a step of (columns, rows) into metres. Without it, pixels count as 0.3 m.
    `full_scale` is the value that means a probability of 1, such as 255.
    """

    def __init__(
        self,
        height: int,
        width: int,
        band_names: Sequence[str | None] = ("interior",),
        transform: Sequence[float] = (1, 0, 0, 0, 1, 0),
        ground: ArrayLike | None = None,
        method: str | Method = "walls",
        full_scale: float = 1.0,
    ) -> None:
        self.full_scale = full_scale
        self.height, self.width, self.band_names = height, width, tuple(band_names)
        self.method = make_method(method) if isinstance(method, str) else method
        size = np.asarray(ASSUMED_PIXEL_SIZE if ground is None else ground, np.float64)
        self.method.ground = size if size.ndim == 2 else size * np.eye(2)
        if self.method.ground.shape != (2, 2) or not abs(np.linalg.det(self.method.ground)) > 0:
            raise ValueError(f"a pixel can't have the size {size.tolist()} on the ground")
        self.method.read(np.zeros((len(band_names), 1, 1), np.float32), band_names)  # Fail now on wrong bands.
        self.rows_done = 0
        self._band_rows = min(TILE_ROWS, max(BAND_PIXELS // width, 64))
        self._tracer, self._assembler = Tracer(self.method, width), Assembler(self.method, height, width, transform)
        self._strips: list[tuple[int, np.ndarray]] = []
        self._rows_pushed = 0

    def push(self, rows: np.ndarray) -> Polygons:
        """Take the next C×h×width values, and return the polygons that they finish. The last rows finish all."""
        if rows.ndim != 3 or rows.shape[::2] != (len(self.band_names), self.width):
            raise ValueError(f"expected rows of shape ({len(self.band_names)}, h, {self.width}), not {rows.shape}")
        if self._rows_pushed + rows.shape[1] > self.height:
            raise ValueError(f"got {self._rows_pushed + rows.shape[1]} rows for a scene of {self.height}")
        self._strips.append((self._rows_pushed, rows.astype(np.float32)))
        self._rows_pushed += rows.shape[1]
        found = []
        while self.rows_done < self.height and self._rows_pushed >= self._window(self._next_rows(), self.height).stop:
            found.append(self._assemble(*self._trace(self._read_strips, self._next_rows())))
        needed = self.rows_done - self.method.reach
        self._strips = [(top, strip) for top, strip in self._strips if top + strip.shape[1] > needed]
        return Polygons.join(found)

    def pull(self, read: Reader) -> Iterator[Polygons]:
        """Read the scene from top to bottom, and yield polygons as they are finished. Memory suits any width.

        A second thread reads and traces each band of rows while the one before is fitted.
        """
        if self.rows_done >= self.height:
            return
        band = self._trace(read, self._next_rows())
        with ThreadPoolExecutor(1, "trace") as tracer:
            while (bottom := band[0]) < self.height:
                following = tracer.submit(self._trace, read, _span(bottom, self._band_rows, self.height))
                yield self._assemble(*band)
                band = following.result()
        yield self._assemble(*band)

    def _read_strips(self, row: int, col: int, height: int, width: int) -> np.ndarray:
        parts = [
            strip[:, max(row - top, 0) : max(row + height - top, 0), col : col + width] for top, strip in self._strips
        ]
        return np.concatenate(parts, axis=1)

    def _next_rows(self) -> range:
        return _span(self.rows_done, self._band_rows, self.height)

    def _window(self, core: range, size: int) -> range:
        return range(max(core.start - self.method.reach, 0), min(core.stop + self.method.reach, size))

    def _trace(self, read: Reader, rows: range) -> tuple[int, Rings, list[Region], int]:
        """Return the band's bottom, the rings and regions that it completes, and the top of those that it doesn't."""
        # Tiles lie on a lattice of our own, so the way in which the rows arrive can't change the result.
        for col in range(0, self.width, TILE_COLS):
            self._trace_tile(read, rows, _span(col, TILE_COLS, self.width))
        rings, regions = self._tracer.close_band()
        return min(rows.stop, self.height), rings, regions, self._tracer.unfinished.y.min(initial=rows.stop)

    def _trace_tile(self, read: Reader, rows: range, cols: range) -> None:
        down, across = self._window(rows, self.height), self._window(cols, self.width)
        window = read(down.start, across.start, len(down), len(across))
        if np.isnan(window[0]).all():
            self._tracer.skip_tile(rows, cols)
            return
        # A rim of nodata closes the outlines at the scene's edge, and spares the methods their bounds checks.
        values = np.pad(window.astype(np.float32, copy=False), [(0, 0), (2, 2), (2, 2)], constant_values=np.nan)
        if self.full_scale != 1:
            values /= self.full_scale
        maps = self.method.read(values, self.band_names)
        self._tracer.add_tile(maps, (down.start - 2, across.start - 2), rows, cols)

    def _assemble(self, bottom: int, rings: Rings, regions: list[Region], next_top: int) -> Polygons:
        self.rows_done = bottom
        return Polygons(*self._assembler.add(rings, regions, next_top))


def _span(start: int, length: int, size: int) -> range:
    """The last span takes in one pixel beyond the scene, for the corners on the scene's edge."""
    return range(start, start + length if start + length < size else size + 1)


def polygonize(
    values: np.ndarray,
    band_names: Sequence[str | None] | None = None,
    transform: Sequence[float] = (1, 0, 0, 0, 1, 0),
    ground: ArrayLike | None = None,
    method: str | Method = "walls",
) -> Polygons:
    """Polygonize H×W or C×H×W values in memory. Unnamed bands are interior, edge, vertex, then the frame field."""
    values = values[None] if values.ndim == 2 else values
    count, height, width = values.shape
    names = band_names or (*FRAME_FIELD_BANDS, *[None] * count)[:count]
    polygonizer = Polygonizer(height, width, names, transform, ground, method)
    if count == 1 and polygonizer.method.finds_objects:
        polygonizer.full_scale, _ = find_full_scale([values.astype(np.float32, copy=False)])
    return Polygons.join(list(polygonizer.pull(lambda row, col, h, w: values[:, row : row + h, col : col + w])))
