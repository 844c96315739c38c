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
        inside = window.clipped(self.image.grid)
        if inside == window:
            return None
        outside = np.ones(window[2:], bool)
        outside[inside.slices_in(window)] = False
        return outside

    def read_ahead(self) -> "Site":
        pixels = self.image.read()
        with np.errstate(invalid="ignore"):
            stored = pixels.astype(self.image.dtype)  # Fewer bytes to fetch, where nothing is lost.
        return replace(self, pixels=stored if np.array_equal(stored, pixels) else pixels)

    def mask(self, window: Window, classes: Classes) -> np.ndarray:
        return self.labels.mask(window, classes, self.outside(window))

    def read(self, window: Window, mask: np.ndarray) -> np.ndarray:
        """The imagery. Where it has no data, `mask` is set to IGNORE."""
        if self.pixels is not None and window.clipped(self.image.grid) == window:
            image = self.pixels[:, window.row :, window.col :][:, : window.height, : window.width]
            image = image.astype(np.float32, order="C")
        else:
            image = self.image.read(*window)
        if self.hidden is not None:
            np.copyto(image, np.nan, where=self._hidden.hidden(self.image.grid, window))
        if (gaps := np.isnan(image[0])).any():
            mask[gaps] = IGNORE
        return image
