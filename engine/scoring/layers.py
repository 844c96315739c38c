"""Vector layers on a grid's pixels. They are held as WKB, which takes a fraction of the memory of geometries."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import shapely
from rasterio.crs import CRS

from imagery import DataError, Grid, is_table, open_raster, read_vectors, redact, reproject
from imagery.ground import LONGITUDE_LATITUDE, Bounds, apply_affine, transform_points
from imagery.vectors import locate, open_layer, trusted_crs

from .options import Options

_CHUNK = 4096
Near = tuple[CRS | None, Bounds]


@dataclass
class Layer:
    name: str
    wkb: np.ndarray
    fids: np.ndarray
    crs: CRS | None
    values: np.ndarray | None
    is_elsewhere: bool = False  # It has features, all of them too far away to have been read.
    bounds: np.ndarray = field(init=False)

    @classmethod
    def read(
        cls,
        path: str,
        layer: str | None,
        where: str | None,
        column: str | None,
        optional: bool = False,
        near: Near | None = None,
    ) -> "Layer":
        """Of a table, only the rows `near` some ground are read."""
        file, wanted = open_layer(path, layer), [column] if column else []
        _, extent, box = locate(file, *near) if near and is_table(path) else (None, None, None)
        features = file.read(where, [] if optional else wanted, wanted, box)
        is_elsewhere = bool(near and extent and not shapely.box(*extent).intersects(shapely.box(*near[1])))
        values = features.columns.get(column or "")
        return cls(file.name, features.wkb, features.fids, features.crs, values, is_elsewhere)

    def __post_init__(self) -> None:
        self.bounds = np.empty((len(self.wkb), 4))
        dimension = -1
        for chunk, shapes in self._chunks():
            self.bounds[chunk] = shapely.bounds(shapes)
            dimension = max(dimension, shapely.get_dimensions(shapes[~shapely.is_empty(shapes)]).max(initial=-1))
        if dimension in (0, 1):
            raise DataError(f"{self.name} holds {('points', 'lines')[dimension]}, but only polygons can be scored")

    @property
    def extent(self) -> tuple[float, float, float, float] | None:
        bounds = self.bounds[np.isfinite(self.bounds).all(axis=1)]
        return (*bounds[:, :2].min(axis=0), *bounds[:, 2:].max(axis=0)) if len(bounds) else None

    def move_to(self, grid: Grid) -> None:
        """Turn the coordinates into the grid's (column, row). What has no place in its CRS is dropped."""
        extent = self.extent
        self.crs = trusted_crs(self.name, self.crs, grid.crs, extent)
        for chunk, shapes in self._chunks():
            shapes = to_pixels(reproject(shapes, self.crs, grid.crs), grid)
            points, owners = shapely.get_coordinates(shapes, return_index=True)
            shapes[owners[~np.isfinite(points).all(axis=1)]] = None
            self.wkb[chunk], self.bounds[chunk] = shapely.to_wkb(shapes), shapely.bounds(shapes)
        if extent and not self.extent:
            raise DataError(f"{self.name} is in {self.crs}, and none of it can be brought into {grid.crs}")

    def check_meets(self, ground: shapely.Geometry, name: str) -> None:
        if self.is_elsewhere or (self.extent and not shapely.box(*self.extent).intersects(ground)):
            raise DataError(f"{self.name} doesn't overlap {name}. Check that each has the right CRS.")

    def _chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(self.wkb), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            yield chunk, shapely.from_wkb(self.wkb[chunk], on_invalid="fix")


def to_pixels(shapes: np.ndarray, grid: Grid) -> np.ndarray:
    return shapely.transform(shapes, lambda x, y: apply_affine(~grid.transform, x, y), interleaved=False)


def from_pixels(shapes: np.ndarray, grid: Grid, crs: CRS | None) -> np.ndarray:
    on_map = shapely.transform(shapes, lambda x, y: apply_affine(grid.transform, x, y), interleaved=False)
    return reproject(on_map, grid.crs, crs)


def scored_ground(grid: Grid, options: Options, whole: shapely.Geometry | None = None) -> shapely.Geometry | None:
    """Return what `--grid` and `--area` leave of the `whole` ground, in the grid's pixels. None is everywhere."""
    ground = whole
    limits = {}
    if options.grid and not (other := open_raster(options.grid).grid).matches(grid):
        limits[options.grid] = other.footprint(grid.crs)
    if options.area:
        limits[options.area] = shapely.union_all(read_vectors(options.area, grid.crs, options.area_layer).polygons)
    else:
        options.refuse("area_layer", reason="needs --area")
    for path, limit in limits.items():
        ground = to_pixels(limit, grid) if ground is None else ground & to_pixels(limit, grid)
        if not shapely.area(ground):
            raise DataError(f"{redact(str(path))} leaves no ground to score. Check its place and its CRS.")
    return ground


def scored_bounds(options: Options) -> Near | None:
    if options.grid:
        grid = open_raster(options.grid).grid
        return grid.crs, grid.bounds
    if options.area and len(area := read_vectors(options.area, None, options.area_layer)):
        return area.crs, tuple(shapely.total_bounds(area.polygons))
    return None


def local_crs(*layers: Layer) -> CRS | None:
    """Return a projection in true metres around the first layer that lies on Earth. One with no CRS gets that one's."""
    for layer in layers:
        if layer.extent and (crs := trusted_crs(layer.name, layer.crs, None, layer.extent)):
            # A mean would land on the other side of the world for a layer across the antimeridian.
            middle = np.nanquantile(layer.bounds[:, :2], [0.5], axis=0, method="lower")
            longitude, latitude = transform_points(crs, LONGITUDE_LATITUDE, *middle.T)[:, 0]
            if np.isfinite(latitude):
                for each in layers:
                    each.crs = trusted_crs(each.name, each.crs, crs, each.extent) or crs
                return CRS.from_dict(proj="stere", lon_0=float(longitude), lat_0=float(latitude), datum="WGS84")
    return None
