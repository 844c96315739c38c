"""Frame-field targets that were saved beside a tile's mask, in the formats of pytorch-segmentation-models-trainer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .class_rasters import NO_LABEL, ClassRaster, open_classes
from .classes import Classes
from .errors import DataError
from .labels import MaskReader, RasterLabels
from .raster_file import Window, window_of
from .rasters import Raster, open_raster

BOUNDARY, VERTEX, ANGLE, DISTANCE, SIZE = COLUMNS = (
    "boundary_mask",
    "vertex_mask",
    "crossfield_mask",
    "distance_mask",
    "size_mask",
)
_ANGLES = np.arange(256) * np.pi / 255
TANGENTS = {
    "row": np.array([np.cos(_ANGLES), np.sin(_ANGLES)], np.float32),
    "column": np.array([np.sin(_ANGLES), np.cos(_ANGLES)], np.float32),
}


@dataclass(frozen=True, eq=False)
class TileLabels(RasterLabels):
    """A mask and the files of its other targets, by column. What has no file is worked out from the mask."""

    image: Raster
    others: dict[str, str]
    angles_from: str

    @property
    def settings(self) -> object:
        return self.angles_from

    @cached_property
    def _byte_rasters(self) -> dict[str, ClassRaster]:
        image = self.image.on(self.raster.grid)
        files = {column: file for column, file in self.others.items() if column in (BOUNDARY, VERTEX, ANGLE)}
        return {column: open_classes(file, image, keep_nodata=True) for column, file in files.items()}

    @cached_property
    def _float_rasters(self) -> dict[str, Raster]:
        """They are measured in the tile's own pixels, so they don't hold for a resampled tile."""
        if self.raster.grid != self.image.grid:
            return {}
        rasters = {column: open_raster(self.others[column]) for column in (DISTANCE, SIZE) if column in self.others}
        for raster in rasters.values():
            if (raster.count, raster.height, raster.width) != (1, self.image.height, self.image.width):
                raise DataError(f"{raster.name} must have one band of the size of {self.image.name}")
        return rasters

    def _bytes(self, column: str, window: Window) -> np.ndarray:
        raster = self._byte_rasters[column]
        values = raster.read(*window)
        np.copyto(values, 0, where=values == NO_LABEL)
        small = values.astype(np.uint8)
        if (small != values).any():
            raise DataError(f"{raster.name} holds {values[small != values][0]}, but `{column}` takes 0 to 255")
        return small

    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        if BOUNDARY in self.others and VERTEX in self.others:
            made = {"gt_polygons_image": np.empty((3, *window[2:]), np.float32)}
        else:
            made = super().frame_field(window, classes, read_mask)
        maps = made["gt_polygons_image"]
        maps[0] = read_mask(window) == 1
        for channel, column in ((1, BOUNDARY), (2, VERTEX)):
            if column in self.others:
                maps[channel] = self._bytes(column, window) > 0
        if ANGLE in self.others and BOUNDARY in self.others:
            made["gt_field"] = self._saved_tangents(window, maps[1] > 0)
        elif BOUNDARY in self.others:
            made["gt_field"] = tangents_along(maps[1])
        return made

    def _saved_tangents(self, window: Window, edge: np.ndarray) -> np.ndarray:
        field, pixels = np.zeros((2, edge.size), np.float32), np.flatnonzero(edge)
        field[:, pixels] = TANGENTS[self.angles_from][:, self._bytes(ANGLE, window).ravel()[pixels]]
        return field.reshape(2, *edge.shape)

    def weighting(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        rasters, (height, width) = self._float_rasters, (self.image.height, self.image.width)
        made = {} if len(rasters) == 2 else super().weighting(window, classes, read_mask)
        if DISTANCE in rasters:
            made["distances"] = np.nan_to_num(rasters[DISTANCE].read(*window), nan=0) * np.float32(height + width)
        if SIZE in rasters:
            sizes = rasters[SIZE].read(*window)
            shares = np.minimum(sizes * np.float32(height * width / (window.height * window.width)), 1)
            made["sizes"] = np.where((sizes > 0) & (sizes < 1), shares, np.float32(1))
        return made

    def check(self, window: Window) -> None:
        for column in self._byte_rasters:
            self._bytes(column, window)
        for raster in self._float_rasters.values():
            raster.read(*window)

    def angle_agreement(self) -> np.ndarray:
        """How well the saved angles follow the edges, summed over the edge pixels: as they are read, and mirrored."""
        if ANGLE not in self.others or BOUNDARY not in self.others:
            return np.zeros(2)
        window = window_of(self.raster.grid, 0, 0, 512, 512).clipped(self.raster.grid)
        edge = self._bytes(BOUNDARY, window) > 0
        seen, saved = tangents_along(edge.astype(np.float32)), self._saved_tangents(window, edge)
        return np.array([np.square((seen * each).sum(axis=0)).sum() for each in (saved, saved[::-1])])


def tangents_along(edge: np.ndarray) -> np.ndarray:
    """The direction of an edge map's lines as (row, column), from its structure tensor."""
    from scipy import ndimage

    down, across = (ndimage.gaussian_filter(edge, 1, order=order) for order in ((1, 0), (0, 1)))
    cosine, sine = (ndimage.gaussian_filter(part, 2) for part in (down**2 - across**2, 2 * down * across))
    normal = np.arctan2(sine, cosine) / 2
    return np.stack([-np.sin(normal), np.cos(normal)]) * (edge > 0)
