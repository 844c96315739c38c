"""Frame-field targets as they were drawn, with antialiased outlines, which masks of 0 and 255 can't hold.

A file has four bands of bytes: interior, edge and vertex as 255ths, and the edge's angle from the row axis.
Its tags hold the fingerprints of the masks that were drawn with it, and it stands in only for those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from .angle_masks import ROW, TANGENTS
from .class_rasters import ClassRaster
from .classes import Classes
from .errors import DataError
from .fingerprints import fingerprint
from .labels import MaskReader
from .pixel_loops import tangent_field
from .raster_file import RasterFile, Window, window_of
from .rasters import Raster
from .resampling import read_nearest
from .tile_labels import ANGLE, BOUNDARY, VERTEX, TileLabels

SOFT = "soft_targets"
# The columns that it stands in for.
HARD = frozenset({BOUNDARY, VERTEX, ANGLE})


def seals(mask: str, others: Mapping[str, str]) -> dict[str, str]:
    """The tags of the soft targets that go with a tile's mask and its other files, which are given by column."""
    files = {"mask": mask} | {column: file for column, file in others.items() if column in HARD}
    return {column: fingerprint([file]) for column, file in files.items()}


def labels_of_tile(raster: ClassRaster, image: Raster, others: dict[str, str]) -> TileLabels:
    """If someone has edited or replaced a mask, the masks are the truth."""
    if SOFT in others and seals(raster.file.path, others).items() <= RasterFile(others[SOFT]).tags().items():
        return SoftLabels(raster, image, {column: file for column, file in others.items() if column not in HARD})
    return TileLabels(raster, image, others)


def soft_bytes(targets: dict[str, np.ndarray]) -> np.ndarray:
    maps, field = targets["gt_polygons_image"], targets["gt_field"]
    stored = np.zeros((4, *maps.shape[1:]), np.uint8)
    for plane, out in zip(maps, stored, strict=False):
        out[:] = np.rint(plane * np.float32(255))
    edge = np.flatnonzero(stored[1] > 0)
    down, across = field.reshape(2, -1).take(edge, axis=1)
    # A wall has no front or back, so π is 0.
    stored[3].put(edge, np.rint(np.arctan2(across, down) * (255 / np.pi)).astype(np.int16) % 255)
    return stored


@dataclass(frozen=True, eq=False)
class SoftLabels(TileLabels):
    stored: np.ndarray | None = None  # The whole file, if it has been read ahead.

    @cached_property
    def _file(self) -> RasterFile:
        file = RasterFile(self.others[SOFT])
        if (file.dtypes, file.grid.height, file.grid.width) != (("uint8",) * 4, self.image.height, self.image.width):
            raise DataError(f"{file.name} must have four bands of bytes, of the size of {self.image.name}")
        return file

    @property
    def bytes_per_pixel(self) -> int:
        return 5

    def read_ahead(self) -> "SoftLabels":
        whole = window_of(self.raster.grid, 0, 0, None, None)
        return replace(self, raster=self.raster.read_ahead(), stored=self._read_inside(whole))

    def _read_inside(self, window: Window) -> np.ndarray:
        if self.stored is not None:
            return self.stored[:, *window.slices_in(Window(0, 0, 0, 0))]
        if self.raster.grid == self.image.grid:
            return self._file.read(range(1, 5), window)
        bands = (partial(self._read_band, index) for index in range(1, 5))
        return np.stack([read_nearest(read, self.image.grid, self.raster.grid, window, 0) for read in bands])

    def _read_band(self, index: int, window: Window) -> np.ndarray:
        return self._file.read([index], window)[0]

    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        stored, inside = np.zeros((4, *window[2:]), np.uint8), window.clipped(self.raster.grid)
        if inside.height and inside.width:
            stored[:, *inside.slices_in(window)] = self._read_inside(inside)
        field = tangent_field(stored[1] > 0, stored[3], TANGENTS[ROW])
        return {"gt_polygons_image": stored[:3] / np.float32(255), "gt_field": field}

    def check(self, window: Window) -> None:
        super().check(window)
        self._read_inside(window.clipped(self.raster.grid))
