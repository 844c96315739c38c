"""Frame-field targets that were saved beside a tile's mask, in the formats of pytorch-segmentation-models-trainer."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .angle_masks import ROW, TANGENTS, axis_by, count_votes
from .class_rasters import NO_LABEL, ClassRaster, open_classes
from .classes import Classes
from .errors import DataError
from .labels import MaskReader, RasterLabels
from .pixel_loops import tangent_field
from .preprocessing import evenly_spaced
from .raster_file import Window, window_of
from .rasters import Raster, open_raster

BOUNDARY, VERTEX, ANGLE, DISTANCE, SIZE = COLUMNS = (
    "boundary_mask",
    "vertex_mask",
    "crossfield_mask",
    "distance_mask",
    "size_mask",
)
PIECES_ASKED = 64  # Of 256 px, until one tells the tile's angle convention.


@dataclass(frozen=True, eq=False)
class TileLabels(RasterLabels):
    """A mask and the files of its other targets, by column. What has no file is worked out from the mask."""

    image: Raster
    others: dict[str, str]
    # The axis of the angles. Unless that is sure, it holds only where the tile itself can't tell.
    angles_from: str = ROW
    axis_is_sure: bool = False
    held: dict[str, ClassRaster] | None = None

    @property
    def settings(self) -> object:
        return self.angles_from

    @property
    def bytes_per_pixel(self) -> int:
        return 1 + len(self.others.keys() & {BOUNDARY, VERTEX, ANGLE})

    def read_ahead(self) -> "TileLabels":
        held = {column: raster.read_ahead() for column, raster in self._byte_rasters.items()}
        return replace(self, raster=self.raster.read_ahead(), held=held, angles_from=self._axis, axis_is_sure=True)

    @cached_property
    def _axis(self) -> str:
        return (None if self.axis_is_sure else axis_by(self.angle_votes())) or self.angles_from

    @cached_property
    def _byte_rasters(self) -> dict[str, ClassRaster]:
        if self.held is not None:
            return self.held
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

    def _bytes(self, column: str, window: Window, raster: ClassRaster | None = None) -> np.ndarray:
        raster = raster or self._byte_rasters[column]
        if (values := raster.read_compactly(window)).dtype == np.uint8:
            return np.ascontiguousarray(values)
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
        if VERTEX in self.others:
            maps[2] = self._bytes(VERTEX, window) > 0
        if BOUNDARY in self.others:
            maps[1] = edge = self._bytes(BOUNDARY, window) > 0
            if ANGLE in self.others:
                made["gt_field"] = tangent_field(edge, self._bytes(ANGLE, window), TANGENTS[self._axis])
            else:
                made["gt_field"] = tangents_along(maps[1])
        elif ANGLE in self.others:  # Without a boundary mask, a byte of 0 can't be told from no angle.
            angles = self._bytes(ANGLE, window)
            saved = (angles > 0) & (maps[1] > 0)
            np.copyto(made["gt_field"], tangent_field(saved, angles, TANGENTS[self._axis]), where=saved)
        return made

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

    def angle_votes(self) -> np.ndarray:
        """The evidence for the row axis and for the column axis."""
        votes, grid = np.zeros(2, int), self.image.grid
        if ANGLE not in self.others:
            return votes
        # In the tile's own pixels, because resampling breaks thin lines.
        own = {
            column: each if each.grid == grid else replace(each, grid=grid)
            for column, each in self._byte_rasters.items()
        }
        lines = BOUNDARY if BOUNDARY in own else ANGLE
        for window in evenly_spaced(list(window_of(grid, 0, 0, None, None).pieces(256)), PIECES_ASKED):
            votes += count_votes(self._bytes(ANGLE, window, own[ANGLE]), self._bytes(lines, window, own[lines]) > 0)
            if axis_by(votes):
                break
        return votes


def tangents_along(edge: np.ndarray) -> np.ndarray:
    """The direction of an edge map's lines as (row, column), from its structure tensor."""
    from scipy import ndimage

    down, across = (ndimage.gaussian_filter(edge, 1, order=order) for order in ((1, 0), (0, 1)))
    cosine, sine = (ndimage.gaussian_filter(part, 2) for part in (down**2 - across**2, 2 * down * across))
    normal = np.arctan2(sine, cosine) / 2
    return np.stack([-np.sin(normal), np.cos(normal)]) * (edge > 0)
