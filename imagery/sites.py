"""An image with its labels, and the part of its ground that may be learnt from or scored."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely

from .class_rasters import IGNORE
from .classes import Classes
from .ground import Grid, apply_affine
from .labels import Labels
from .outlines import Outlines
from .pixel_loops import float_window
from .raster_file import Window
from .rasters import Raster

NOWHERE = shapely.Polygon()


class _Ground:
    def __init__(self, geometry: shapely.Geometry | None) -> None:
        self.outlines = Outlines([geometry])

    def hidden(self, grid: Grid, window: Window) -> np.ndarray:
        """The pixels whose centres it covers."""
        return self.outlines.within(grid.transform, window).fill(np.zeros(window[2:], np.uint8)).view(bool)


@dataclass(frozen=True, eq=False)
class Site:
    """Geometries are in the image's map coordinates, so they hold at any pixel size."""

    image: Raster
    labels: Labels
    # The ground that counts, unless it is all of the image.
    part: shapely.Geometry | None = None
    # Ground of which not even the imagery may be seen.
    hidden: shapely.Geometry | None = None
    # The whole image, if it has been read ahead.
    pixels: np.ndarray | None = None

    @cached_property
    def ground(self) -> shapely.Geometry:
        return self.image.grid.footprint() if self.part is None else self.part

    @cached_property
    def pixel_ground(self) -> shapely.Geometry:
        if self.part is None:
            return shapely.box(0, 0, self.image.width, self.image.height)
        ground = shapely.transform(self.part, lambda xy: np.column_stack(apply_affine(~self.image.transform, *xy.T)))
        shapely.prepare(ground)
        return ground

    def extent(self) -> tuple[int, int, int, int]:
        """The top, left, bottom and right of the pixels that count."""
        if self.part is None:
            return 0, 0, self.image.height, self.image.width
        left, top, right, bottom = (math.ceil(bound - 0.5) for bound in self.pixel_ground.bounds)
        return top, left, bottom, right

    def summary(self) -> tuple[int, ...]:
        """Whole numbers that tell its ground from other ground, and don't vary with a machine's rounding."""
        return *self.extent(), round(self.pixel_ground.area), *map(round, self.pixel_ground.centroid.coords[0])

    def within(self, place: shapely.Geometry) -> "Site | None":
        """This site on that place alone, if any of it is left."""
        return self if place.covers(self.ground) else self._on(self.ground & place)

    def without(self, place: shapely.Geometry, hide: bool = False) -> "Site | None":
        if place.is_empty:
            return self
        site = replace(self, hidden=place | (self.hidden or NOWHERE)) if hide else self
        return site._on(self.ground - place)

    def _on(self, ground: shapely.Geometry) -> "Site | None":
        # Reprojected borders never quite agree, and leave slivers that hold no pixel.
        parts = shapely.get_parts(shapely.get_parts(ground))
        pixel = abs(self.image.transform.determinant) ** 0.5
        parts = parts[shapely.area(parts) > 0.2 * pixel * shapely.length(parts)]
        return replace(self, part=shapely.multipolygons(parts)) if len(parts) else None

    @cached_property
    def _part(self) -> _Ground:
        return _Ground(self.part)

    @cached_property
    def _hidden(self) -> _Ground:
        return _Ground(self.hidden)

    def visible_image(self) -> Raster:
        """The image, with no data on the hidden ground."""
        if self.hidden is None:
            return self.image
        scene = self.image.scene
        return replace(self.image, scene=replace(scene, covers=(*scene.covers, self._hidden)))

    def outside(self, window: Window) -> np.ndarray | None:
        """The pixels that don't count, or None if all do."""
        if self.part is not None:
            return ~self._part.hidden(self.image.grid, window)
        if window.lies_in(self.image.grid):
            return None
        outside = np.ones(window[2:], bool)
        outside[window.clipped(self.image.grid).slices_in(window)] = False
        return outside

    @property
    def _held_type(self) -> np.dtype:
        image = self.image
        is_as_stored = image.grid == image.native.grid and not any(band.is_scaled for band in image.bands)
        return np.dtype(image.dtype if is_as_stored and np.dtype(image.dtype).itemsize < 4 else np.float32)

    @property
    def stored_bytes(self) -> int:
        """About the memory that it takes once it is read ahead."""
        image = self.image
        each = (self._held_type if self.pixels is None else self.pixels.dtype).itemsize
        return image.height * image.width * (image.count * each + self.labels.bytes_per_pixel)

    def read_ahead(self, room: int) -> "Site":
        """With the imagery in its stored type if nothing is lost, as that is fewer bytes to hold and to fetch."""
        image = self.image
        pixels = np.empty((image.count, image.height, image.width), self._held_type)
        for row in range(0, image.height, rows := max(2**22 // (image.count * image.width), 1)):
            values = image.read(row, 0, min(rows, image.height - row))
            with np.errstate(invalid="ignore"):
                if pixels.dtype != values.dtype and not np.array_equal(values.astype(pixels.dtype), values):
                    if 4 * pixels.size > room:
                        return self
                    pixels = pixels.astype(np.float32)
            pixels[:, row : row + rows] = values
        return replace(self, labels=self.labels.read_ahead(), pixels=pixels)

    def mask(self, window: Window, classes: Classes) -> np.ndarray:
        return self.labels.mask(window, classes, self.outside(window))

    def read(self, window: Window, mask: np.ndarray) -> np.ndarray:
        """The imagery. Where it has no data, `mask` is set to IGNORE."""
        if self.pixels is not None and window.lies_in(self.image.grid):
            image = float_window(self.pixels, *window)
            if self.hidden is None and self.pixels.dtype.kind != "f":
                return image
        else:
            image = self.image.read(*window)
        if self.hidden is not None:
            np.copyto(image, np.nan, where=self._hidden.hidden(self.image.grid, window))
        if (gaps := np.isnan(image[0])).any():
            mask[gaps] = IGNORE
        return image
