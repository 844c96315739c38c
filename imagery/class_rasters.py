"""Rasters of class values, read as whole numbers and never blended."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .bands import bands_of
from .errors import DataError
from .ground import Grid
from .raster_file import RasterFile, Window, window_of
from .rasters import LARGEST_VALUE, Raster
from .resampling import read_nearest
from .sources import SourceLike, one_source

# In a sample's mask: a pixel that enters no loss or metric.
IGNORE = 255
# In a window of a class raster, whose own values may include 255 and -1: no data.
NO_LABEL = -(2**31)


def storage_for(values: Collection[int]) -> tuple[str, int]:
    """The smallest type for a raster of these class values that has a value to spare for nodata, and that value."""
    low, high = min(values), max(values)
    dtype = "int32" if low < 0 or high >= 2**16 - 1 else "uint16" if high >= 255 else "uint8"
    return dtype, int(np.iinfo(dtype).max)


def open_classes(source: SourceLike, like: Raster | Grid | None = None, *, keep_nodata: bool = False) -> "ClassRaster":
    """Open a class raster, to be read on the grid of `like`.

    `keep_nodata` reads the declared nodata value as a value, for the masks that declare their background so.
    """
    file = RasterFile(one_source(source).path)
    grid = like.grid if isinstance(like, Raster) else like or file.grid
    image = like.native.grid if isinstance(like, Raster) else grid
    image_name = like.name if isinstance(like, Raster) else "the image"
    own = file.grid
    if not (own.is_placed and image.is_placed):
        if (own.width, own.height) != (image.width, image.height):
            raise DataError(
                f"{file.name} is {own.width}×{own.height} px and {image_name} is {image.width}×{image.height} px. "
                "Without a georeference on both, they must have the same size."
            )
        own = image
    elif not own.matches(image) and not own.overlaps(image):
        raise DataError(f"{file.name} doesn't overlap {image_name}. Check that each has the right CRS.")
    bands = [band for band in bands_of(file) if file.count == 1 or not band.is_alpha]
    if len(bands) not in (1, 3):
        raise DataError(f"{file.name} has {len(bands)} bands, but a class raster has one")
    return ClassRaster(file, tuple(band.index for band in bands), own, grid, bands[0].nodata, keep_nodata)


@dataclass(frozen=True, eq=False)
class ClassRaster:
    file: RasterFile
    indexes: tuple[int, ...]
    file_grid: Grid
    grid: Grid
    nodata: float | None
    keep_nodata: bool
    # All of it, if it has been read ahead.
    held: np.ndarray | None = None

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def tags(self) -> dict[str, str]:
        return self.file.tags()

    def read(self, row: int = 0, col: int = 0, height: int | None = None, width: int | None = None) -> np.ndarray:
        """The file's own values as int64 (a palette's indices), with NO_LABEL for no data and beyond the edge."""
        window = window_of(self.grid, row, col, height, width)
        if not self._is_aligned:
            return read_nearest(self._read_inside, self.file_grid, self.grid, window, NO_LABEL)
        inside = window.clipped(self.grid)
        if inside == window:
            return self._read_inside(window)
        labels = np.full((window.height, window.width), NO_LABEL)
        if inside.height and inside.width:
            labels[inside.slices_in(window)] = self._read_inside(inside)
        return labels

    def read_compactly(self, window: Window) -> np.ndarray:
        """As `read`, but as bytes where the file holds nothing else, which is many times quicker. Don't change them."""
        if not self._is_plain_bytes or not window.lies_in(self.grid):
            return self.read(*window)
        if self.held is None:
            return self.file.read([1], window)[0]
        return self.held[window.row : window.row + window.height, window.col : window.col + window.width]

    def read_ahead(self) -> "ClassRaster":
        whole = window_of(self.grid, 0, 0, None, None)
        return replace(self, held=self.read_compactly(whole)) if self._is_plain_bytes else self

    @cached_property
    def _is_plain_bytes(self) -> bool:
        has_gaps = self.file.has_mask_band or (self.nodata is not None and not self.keep_nodata)
        return self.file.dtypes == ("uint8",) and not has_gaps and self._is_aligned

    @cached_property
    def _is_aligned(self) -> bool:
        return self.grid.matches(self.file_grid)

    def _read_inside(self, window: Window) -> np.ndarray:
        stored = self.file.read(range(1, self.file.count + 1), window)
        values, *others = (stored[index - 1] for index in self.indexes)
        # Paint programs save a grey mask as three equal bands.
        if any((other != values).any() for other in others):
            raise DataError(f"{self.name} is a colour picture, but a class raster has one band of class values")
        gaps = [stored[i] == 0 for i in range(self.file.count) if i + 1 not in self.indexes]
        if self.nodata is not None and not self.keep_nodata:
            gaps.append(values == self.nodata)
        if self.file.has_mask_band:
            gaps.append(self.file.read_mask_band(window) == 0)
        if values.dtype.kind == "f":
            gaps.append(~(np.abs(values) < LARGEST_VALUE))
            values = np.where(np.any(gaps, axis=0), 0, values)
            if (fractions := values[values != np.rint(values)]).size:
                raise DataError(f"{self.name} holds {fractions[0]:g}, but class values are whole numbers")
        labels = values.astype(np.int64)
        for gap in gaps:
            labels[gap] = NO_LABEL
        return labels
