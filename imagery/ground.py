"""Where pixels lie, and how large they are in metres on the ground."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from affine import Affine
from numpy.typing import ArrayLike
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

Zoom = tuple[float, float]
UNZOOMED = 1.0, 1.0
Bounds = tuple[float, float, float, float]

LONGITUDE_LATITUDE = CRS.from_epsg(4326)
EQUATOR_RADIUS = 6378137.0
ECCENTRICITY_SQUARED = 0.00669437999014
# Resampling blurs, so a smaller difference in pixel size than this is left alone.
SIZE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Grid:
    """A raster's pixels and their place. With no georeference, `crs` is None and `transform` is the identity."""

    width: int
    height: int
    crs: CRS | None
    transform: Affine

    @property
    def is_placed(self) -> bool:
        return self.crs is not None or not self.transform.is_identity

    @property
    def bounds(self) -> Bounds:
        return self.footprint().bounds

    def footprint(self, crs: CRS | None = None) -> shapely.Polygon:
        """The ground that the grid covers. It is empty if `crs` can't express that place."""
        corners = apply_affine(self.transform, [0, self.width, self.width, 0], [0, 0, self.height, self.height])
        return reproject_outline(shapely.Polygon(np.column_stack(corners)), self.crs, crs)

    def overlaps(self, other: "Grid") -> bool:
        # Both ways, because a world map's outline has no place in a UTM zone.
        return any(a.footprint().intersection(b.footprint(a.crs)).area for a, b in ((self, other), (other, self)))

    def ground_matrix(self, row: float | None = None, col: float | None = None) -> np.ndarray | None:
        """As the function `ground_matrix`, by default at the centre."""
        return ground_matrix(
            self.crs, self.transform, self.height / 2 if row is None else row, self.width / 2 if col is None else col
        )

    @cached_property
    def pixel_sides(self) -> tuple[float, float] | None:
        """The central pixel's width and height in metres."""
        matrix = self.ground_matrix()
        return None if matrix is None else tuple(np.hypot(*matrix).tolist())

    @property
    def pixel_size(self) -> float | None:
        return None if self.pixel_sides is None else (self.pixel_sides[0] * self.pixel_sides[1]) ** 0.5

    def at_pixel_size(self, metres: float) -> "Grid":
        """The same ground in square pixels of that size, or this grid if it is near enough or its size is unknown."""
        if self.pixel_sides is None or all(abs(side / metres - 1) <= SIZE_TOLERANCE for side in self.pixel_sides):
            return self
        across, down = self.pixel_sides
        return self.resized(max(1, round(self.width * across / metres)), max(1, round(self.height * down / metres)))

    def zoomed(self, zoom: Zoom) -> "Grid":
        """The same ground with that many times the rows and the columns."""
        if zoom == UNZOOMED:
            return self
        return self.resized(max(1, round(self.width * zoom[1])), max(1, round(self.height * zoom[0])))

    def resized(self, width: int, height: int) -> "Grid":
        stretch = Affine.scale(self.width / width, self.height / height)
        return Grid(width, height, self.crs, compose(self.transform, stretch))

    def pixels_to(self, other: "Grid") -> Affine:
        """The map from our (column, row) to that of a grid in the same CRS."""
        return compose(~other.transform, self.transform)

    def matches(self, other: "Grid") -> bool:
        """Whether both have the same pixels, to within a hundredth of one."""
        if self == other:
            return True
        if (self.width, self.height) != (other.width, other.height) or needs_reprojection(self.crs, other.crs):
            return False
        corners = [0, self.width, 0], [0, 0, self.height]
        return np.allclose(apply_affine(self.pixels_to(other), *corners), corners, rtol=0, atol=0.01)


def ground_matrix(crs: CRS | None, transform: Affine, row: float, col: float) -> np.ndarray | None:
    """The 2×2 matrix that turns a (column, row) step near a pixel into metres (east, north). None if unknown.

    It is measured on the ellipsoid, because map units mislead: at latitude 60°, a Web Mercator metre is half a metre.
    """
    if crs is None:
        return None
    xs, ys = apply_affine(transform, col + np.array([-0.5, 0.5, 0, 0, 0]), row + np.array([0, 0, -0.5, 0.5, 0]))
    longitude, latitude = np.radians(transform_points(crs, LONGITUDE_LATITUDE, xs, ys))
    if not (np.abs(latitude) <= np.pi / 2).all():
        # A site grid, or another planet: its own unit of length is all that we know.
        steps = np.array([[transform.a, transform.b], [transform.d, transform.e]])
        return None if crs.is_geographic else steps * crs.units_factor[1]
    # Earth-centred coordinates have no seam at the antimeridian or the poles.
    up = np.array([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)])
    points = up * EQUATOR_RADIUS / np.sqrt(1 - ECCENTRICITY_SQUARED * up[2] ** 2)
    points[2] *= 1 - ECCENTRICITY_SQUARED
    east = np.array([-np.sin(longitude[4]), np.cos(longitude[4]), 0])
    return np.array([east, np.cross(up[:, 4], east)]) @ (points[:, [1, 3]] - points[:, [0, 2]])


def bounds_by_crs(grounds: Iterable[tuple[CRS | None, shapely.Geometry]]) -> dict[CRS | None, Bounds]:
    """The part of a layer that this ground needs, in each of its CRSs."""
    groups = defaultdict(list)
    for crs, ground in grounds:
        groups[crs].append(ground)
    return {crs: tuple(shapely.total_bounds(group)) for crs, group in groups.items()}


def needs_reprojection(source: CRS | None, target: CRS | None) -> bool:
    return source is not None and target is not None and source is not target and source != target


def transform_points(source: CRS, target: CRS, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Points in another CRS, as a 2×N array, with NaN for those that have no place there."""
    try:
        points = np.array(warp.transform(source, target, xs, ys))
    except CPLE_BaseError as error:
        # One bad point fails the whole call, so halve until it stands alone. Other errors concern the CRSs.
        if len(xs) == 1 or "Cannot find coordinate operations" in str(error):
            return np.full((2, len(xs)), np.nan)
        half = len(xs) // 2
        return np.hstack([transform_points(source, target, xs[s], ys[s]) for s in (slice(half), slice(half, None))])
    return np.where(np.isfinite(points), points, np.nan)


def reproject(geometries: np.ndarray, source: CRS | None, target: CRS | None) -> np.ndarray:
    """Shapely geometries in another CRS. They stay as they are if either CRS is unknown."""
    if not needs_reprojection(source, target):
        return geometries
    return shapely.transform(geometries, lambda points: transform_points(source, target, *points.T).T)


def reproject_outline(outline: shapely.Polygon, source: CRS | None, target: CRS | None) -> shapely.Polygon:
    """A large polygon in another CRS, where its sides bend. What has no place there is cut off."""
    if not needs_reprojection(source, target):
        return outline
    points = shapely.get_coordinates(outline.segmentize(outline.length / 128 or 1))
    points = transform_points(source, target, *points.T).T
    points = points[~np.isnan(points).any(axis=1)]
    return shapely.Polygon(points if len(points) > 3 else None).buffer(0)


def apply_affine(transform: Affine, xs: ArrayLike, ys: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b, c, d, e, f = transform[:6]
    xs, ys = np.asarray(xs), np.asarray(ys)
    return a * xs + b * ys + c, d * xs + e * ys + f


def compose(second: Affine, first: Affine) -> Affine:
    """One map after the other. The operator for this differs between releases of `affine`."""
    return Affine(*(np.reshape(second[:9], (3, 3)) @ np.reshape(first[:9], (3, 3)))[:2].ravel().tolist())
