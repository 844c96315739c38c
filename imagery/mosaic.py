"""Map sheets that adjoin, read as one scene."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from affine import Affine

from .errors import DataError
from .ground import UNZOOMED, Grid, Zoom, apply_affine, compose
from .raster_file import Window
from .rasters import Raster
from .resampling import read_smoothly

# Rasters that share more than this part of the smaller one show the same ground, not a margin.
LARGEST_MARGIN = 0.3
# In pixels: the gap that rounded corner coordinates may leave, and the misfit that isn't worth resampling for.
LARGEST_GAP, LARGEST_MISFIT = 1.5, 0.02


class Mosaic:
    """One or more sheets on a common grid, at `pixel_size` metres if that is given. Where they overlap, the first wins.

    A sheet that can't be read becomes nodata, and `failures` says why, so that it doesn't cost the others their result.
    """

    def __init__(self, sheets: Sequence[Raster], pixel_size: float | None = None, zoom: Zoom = UNZOOMED) -> None:
        self.sheets = [sheet.native for sheet in sheets]
        self.failures: dict[int, str] = {}
        lattice = _common_grid([sheet.grid for sheet in self.sheets])
        self.grid = (lattice if pixel_size is None else lattice.at_pixel_size(pixel_size)).zoomed(zoom)
        self.is_resampled = self.grid is not lattice
        # Sheets are joined before they are resampled, or their edges would show. A lone one is read as in training.
        self._lattice = lattice if len(sheets) > 1 else self.grid
        self._extents = np.array([extent(sheet.grid, self._lattice) for sheet in self.sheets])

    def read(self, row: int, col: int, height: int, width: int) -> np.ndarray:
        window = Window(row, col, height, width)
        if self._lattice is self.grid:
            return self._join(window)
        return read_smoothly(self._join, self.sheets[0].count, self.grid.pixels_to(self._lattice), window)

    def bytes_to_cache(self, rows: int) -> int:
        """The decoded pixels that a row of windows of that height shares. In a file of strips, each needs them all."""

        def strips(sheet: Raster) -> float:
            files = {band.file for band in sheet.bands if band.file.block_shape[1] >= band.file.grid.width}
            share = min(rows / placement(sheet.grid, self.grid).e / sheet.height, 1)
            return share * sum(f.grid.width * f.grid.height * f.count * np.dtype(f.dtypes[0]).itemsize for f in files)

        # A window may lie across four sheets.
        return round(sum(sorted(map(strips, self.sheets))[-4:]))

    def _join(self, window: Window) -> np.ndarray:
        image = np.full((self.sheets[0].count, window.height, window.width), np.nan, np.float32)
        for order, index in enumerate(np.flatnonzero(touches(self._extents, window)).tolist()):
            top, left, bottom, right = self._extents[index].tolist()
            (row, end_row), (col, end_col) = window.ranges
            row, col = max(row, top), max(col, left)
            part = Window(row, col, min(end_row, bottom) - row, min(end_col, right) - col)
            sheet, target = self.sheets[index], image[:, *part.slices_in(window)]
            try:
                if placement(sheet.grid, self._lattice) == Affine.translation(left, top):
                    values = sheet.read(row - top, col - left, part.height, part.width)
                else:
                    values = sheet.on(self._lattice).read(*part)
            except DataError as error:
                self.failures.setdefault(index, str(error))
            else:
                np.copyto(target, values, where=np.isnan(target[0]) if order else True)
        return image


def placement(grid: Grid, lattice: Grid) -> Affine:
    """From a grid's pixels to the lattice's: exactly a shift by whole pixels, wherever it nearly is one."""
    exact = grid.pixels_to(lattice)
    shift = Affine.translation(round(exact.c), round(exact.f))
    corners = [0, grid.width], [0, grid.height]
    misfit = np.abs(np.subtract(apply_affine(exact, *corners), apply_affine(shift, *corners))).max()
    return shift if misfit <= LARGEST_MISFIT else exact


def extent(grid: Grid, lattice: Grid) -> tuple[int, int, int, int]:
    """The top, left, bottom and right of the lattice's pixels that a grid touches."""
    cols, rows = apply_affine(placement(grid, lattice), [0, grid.width], [0, grid.height])
    top, left = np.floor(np.array([rows[0], cols[0]]) + LARGEST_MISFIT).astype(int).tolist()
    bottom, right = np.ceil(np.array([rows[1], cols[1]]) - LARGEST_MISFIT).astype(int).tolist()
    return top, left, bottom, right


def cropped(grid: Grid, window: Window) -> Grid:
    transform = compose(grid.transform, Affine.translation(window.col, window.row))
    return Grid(window.width, window.height, grid.crs, transform)


def touches(extents: np.ndarray, window: Window) -> np.ndarray:
    (row, end_row), (col, end_col) = window.ranges
    top, left, bottom, right = extents.reshape(-1, 4).T
    return (top < end_row) & (bottom > row) & (left < end_col) & (right > col)


def _common_grid(grids: list[Grid]) -> Grid:
    if len(grids) == 1:
        return grids[0]
    finest = min(abs(grid.transform.determinant) for grid in grids)
    lattice = next(grid for grid in grids if abs(grid.transform.determinant) < 1.01 * finest)
    extents = np.array([extent(grid, lattice) for grid in grids])
    (top, left), (bottom, right) = extents[:, :2].min(axis=0).tolist(), extents[:, 2:].max(axis=0).tolist()
    return cropped(lattice, Window(top, left, bottom - top, right - left))


def group_sheets(rasters: Sequence[Raster]) -> list[list[int]]:
    """Sort rasters into scenes: those that adjoin go together, but never two that show the same ground."""
    grids = [raster.native.grid for raster in rasters]
    neighbours, rivals = _relations(grids)
    # With two dates, a sheet adjoins both versions of its neighbour. The one whose path is more alike is its own.
    paths = [Path(raster.name) for raster in rasters]
    words = [set(enumerate(re.findall(r"\d+|[^\W\d_]+", str(path)))) for path in paths]
    neighbours.sort(key=lambda ij: (paths[ij[0]].parent != paths[ij[1]].parent, len(words[ij[0]] ^ words[ij[1]]), ij))

    group_of = list(range(len(rasters)))
    members = {index: {index} for index in group_of}
    for pair in neighbours:
        small, large = sorted((group_of[index] for index in pair), key=lambda group: len(members[group]))
        if small != large and rivals[small].isdisjoint(members[large]):
            for index in members[small]:
                group_of[index] = large
            members[large] |= members.pop(small)
            rivals[large] |= rivals[small]
    return sorted(map(sorted, members.values()))


def _relations(grids: list[Grid]) -> tuple[list[tuple[int, int]], list[set[int]]]:
    """The pairs that could be joined, and for each grid those that cover its ground."""
    footprints = np.array([grid.footprint() if grid.is_placed else None for grid in grids], object)
    gaps = LARGEST_GAP * np.sqrt([abs(grid.transform.determinant) for grid in grids])
    grown = shapely.buffer(footprints, gaps, join_style="mitre")
    pairs = shapely.STRtree(footprints).query(grown, "intersects")
    first, second = pairs[:, pairs[0] < pairs[1]]
    smaller = np.minimum(shapely.area(footprints[first]), shapely.area(footprints[second]))
    same_ground = shapely.area(shapely.intersection(footprints[first], footprints[second])) > LARGEST_MARGIN * smaller
    # More than a corner.
    in_touch = shapely.area(shapely.intersection(grown[first], footprints[second])) > 2 * gaps[first] ** 2

    neighbours, rivals = [], [set[int]() for _ in grids]
    for i, j, same, touching in zip(first.tolist(), second.tolist(), same_ground, in_touch, strict=True):
        if same:
            rivals[i].add(j)
            rivals[j].add(i)
        elif touching and _have_same_axes(grids[i], grids[j]):
            neighbours.append((i, j))
    return neighbours, rivals


def _have_same_axes(grid: Grid, other: Grid) -> bool:
    step = grid.pixels_to(other)
    turn = max(abs(step.b) * grid.height, abs(step.d) * grid.width)
    return grid.crs == other.crs and step.a > 0 and step.e > 0 and turn < 1e-4
