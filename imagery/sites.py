"""An image with its labels, and the part of its ground that may be learnt from or scored."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from rasterio.crs import CRS

from .class_rasters import IGNORE
from .classes import Classes
from .ground import apply_affine, reproject
from .labels import Labels
from .outlines import Outlines
from .raster_file import Window
from .rasters import Raster

# What coordinates are relative to: a CRS, an unknown one, or the path of a picture that has no georeference.
Frame = CRS | str | None
NOWHERE = shapely.Polygon()
SPLIT_BLOCKS = 20


@dataclass(frozen=True, eq=False)
class Site:
    """Geometries are in the image's map coordinates, so they hold at any pixel size."""

    image: Raster
    labels: Labels
    # The ground that counts, unless it is all of the image.
    part: shapely.Geometry | None = None
    # Ground of which not even the imagery may be seen.
    hidden: shapely.Geometry | None = None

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

    @property
    def frame(self) -> Frame:
        return self.image.crs if self.image.grid.is_placed else os.path.realpath(self.image.source)

    def extent(self) -> tuple[int, int, int, int]:
        """The top, left, bottom and right of the pixels that count."""
        if self.part is None:
            return 0, 0, self.image.height, self.image.width
        left, top, right, bottom = (math.ceil(bound - 0.5) for bound in self.pixel_ground.bounds)
        return top, left, bottom, right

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
    def _outlines(self) -> tuple[Outlines, Outlines]:
        return Outlines([self.part]), Outlines([self.hidden])

    def _pixels(self, outlines: Outlines, window: Window) -> np.ndarray:
        return outlines.within(self.image.transform, window).fill(np.zeros(window[2:], np.uint8)).view(bool)

    def outside(self, window: Window) -> np.ndarray | None:
        """The pixels that don't count, or None if all do."""
        if self.part is not None:
            return ~self._pixels(self._outlines[0], window)
        inside = window.clipped(self.image.grid)
        if inside == window:
            return None
        outside = np.ones(window[2:], bool)
        outside[inside.slices_in(window)] = False
        return outside

    def mask(self, window: Window, classes: Classes) -> np.ndarray:
        return self.labels.mask(window, classes, self.outside(window))

    def read(self, window: Window, mask: np.ndarray) -> np.ndarray:
        """The imagery. Where it has no data, `mask` is set to IGNORE."""
        image = self.image.read(*window)
        if self.hidden is not None:
            np.copyto(image, np.nan, where=self._pixels(self._outlines[1], window))
        np.copyto(mask, IGNORE, where=np.isnan(image[0]))
        return image


def by_frame(sites: Sequence[Site]) -> dict[Frame, list[int]]:
    groups = defaultdict(list)
    for number, site in enumerate(sites):
        groups[site.frame].append(number)
    return groups


def crs_of(frame: Frame) -> CRS | None:
    return None if isinstance(frame, str) else frame


def overlay(sites: Sequence[Site], polygons_in: Callable[[Frame], np.ndarray]) -> list[shapely.Geometry]:
    """For each site, the union of those polygons that reach into its image."""
    places = [NOWHERE] * len(sites)
    for frame, numbers in by_frame(sites).items():
        if not len(polygons := polygons_in(frame)):
            continue
        tree = shapely.STRtree(polygons)
        for number in numbers:
            footprint = sites[number].image.grid.footprint()
            near = polygons[tree.query(footprint, predicate="intersects")]
            near = near[~shapely.touches(near, footprint)]
            if len(near):
                places[number] = near[0] if len(near) == 1 else shapely.union_all(near)
    return places


def ground_of(sites: Sequence[Site]) -> Callable[[Frame], np.ndarray]:
    """The sites' ground, as `overlay` takes it."""
    grounds = {frame: np.array([sites[n].ground for n in numbers]) for frame, numbers in by_frame(sites).items()}
    placed = {frame: polygons for frame, polygons in grounds.items() if not isinstance(frame, str)}

    def polygons_in(frame: Frame) -> np.ndarray:
        if isinstance(frame, str):
            return grounds.get(frame, np.empty(0, object))
        return np.concatenate([np.empty(0, object), *(_moved(each, own, frame) for own, each in placed.items())])

    return polygons_in


def _moved(polygons: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
    if source == target:
        return polygons
    # Straight sides bend in another CRS, and far ground may have no place in it.
    dense = shapely.segmentize(polygons, shapely.length(polygons) / 128)
    points, owners = shapely.get_coordinates(dense, return_index=True)
    lost = np.isnan(shapely.get_x(reproject(shapely.points(points), source, target)))
    moved = reproject(np.delete(dense, owners[lost]), source, target)
    return shapely.make_valid(moved, method="structure", keep_collapsed=False)


def choose_blocks(sites: Sequence[Site], fraction: float, seed: int) -> list[Site]:
    """Random pieces of the sites that hold about that share of their ground. Small scenes stay whole."""
    distinct = [sites[number] for numbers in by_frame(sites).values() for number in _first_visits(sites, numbers)]
    side = math.sqrt(sum(site.pixel_ground.area for site in distinct) / SPLIT_BLOCKS)
    blocks = [block for site in distinct for block in _blocks(site, side)]
    order = np.random.default_rng(seed).permutation(len(blocks))
    areas = np.cumsum([blocks[number].pixel_ground.area for number in order])
    count = np.abs(areas[: max(len(areas) - 1, 1)] - fraction * areas[-1]).argmin() + 1
    return [blocks[number] for number in order[:count]]


def _first_visits(sites: Sequence[Site], numbers: list[int]) -> list[int]:
    """Leave out the sites that show an earlier one's place again, as on another date."""
    grounds = [sites[number].ground for number in numbers]
    inner, outer = shapely.STRtree(grounds).query(shapely.point_on_surface(grounds), predicate="within")
    again = set(inner[outer < inner].tolist())
    return [number for place, number in enumerate(numbers) if place not in again]


def _blocks(site: Site, side: float) -> list[Site]:
    top, left, bottom, right = site.extent()
    rows, cols = (
        np.linspace(low, high, max(round((high - low) / side), 1) + 1).round()
        for low, high in [(top, bottom), (left, right)]
    )
    if len(rows) == len(cols) == 2:
        return [site]
    corners = np.dstack(apply_affine(site.image.transform, *np.meshgrid(cols, rows)))
    cells = shapely.polygons(np.stack([corners[:-1, :-1], corners[:-1, 1:], corners[1:, 1:], corners[1:, :-1]], axis=2))
    return [block for cell in cells.ravel() if (block := site.within(cell))]
