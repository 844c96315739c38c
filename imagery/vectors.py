"""Polygons from a PostGIS table or any vector file that GDAL reads, valid and in the CRS that is asked for."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import shapely
from rasterio.crs import CRS

from .errors import DataError
from .ground import Bounds, needs_reprojection, reproject_outline, transform_points
from .postgis import is_table
from .vector_file import Features, VectorFile

if TYPE_CHECKING:
    from .postgis.reading import Table

log = logging.getLogger(__name__)

# Past this many features, only those near the bounds are read, and the layer's extent comes from its header.
FEATURES_READ_WHOLE = 250_000


@dataclass(frozen=True)
class Vectors:
    """Valid 2D polygons. A feature of several parts gives several, and `features` tells which belong together."""

    polygons: np.ndarray
    values: np.ndarray | None
    features: np.ndarray
    crs: CRS | None
    repaired: int
    skipped: int
    # Of the whole layer, whatever `where` and `bounds` left out.
    extent: Bounds | None
    # Each polygon's value in those of the `optional_fields` that the layer has, and in `field`.
    columns: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.polygons)


def open_layer(path: str | os.PathLike[str], layer: str | None) -> "VectorFile | Table":
    if not is_table(path):
        return VectorFile(path, layer)
    from .postgis.reading import Table

    return Table(path, layer)


def read_features(
    path: str | os.PathLike[str],
    layer: str | None = None,
    where: str | None = None,
    fields: Sequence[str] = (),
    optional_fields: Sequence[str] = (),
) -> Features:
    """A layer's features, neither repaired nor reprojected."""
    return open_layer(path, layer).read(where, fields, optional_fields)


def read_vectors(
    path: str | os.PathLike[str],
    crs: CRS | str | None = None,
    layer: str | None = None,
    where: str | None = None,
    field: str | None = None,
    bounds: Bounds | None = None,
    optional_fields: Sequence[str] = (),
) -> Vectors:
    """Read a layer's polygons in `crs`: those that the SQL condition `where` selects and that touch `bounds`."""
    file = open_layer(path, layer)
    target = CRS.from_user_input(crs) if crs else None
    if (bounds or where) and is_read_in_part(file):
        own, extent, box = locate(file, target, bounds)
        features = file.read(where, [field] if field else [], optional_fields, box)
        shapes = _reprojected(file.name, _shapes(features.wkb), own, target)
    else:
        features = file.read(where, [field] if field else [], optional_fields)
        everything = _shapes(file.read().wkb if where else features.wkb)
        own = trusted_crs(file.name, features.crs, target, _extent_of(everything))
        everything = _reprojected(file.name, everything, own, target)
        extent = _extent_of(everything)
        shapes = _reprojected(file.name, _shapes(features.wkb), own, target) if where else everything

    polygons, owners, repaired = _valid_polygons(shapes)
    skipped = len(shapes) - len(np.unique(owners))
    if not len(polygons):
        kinds = sorted({shape.geom_type for shape in shapes if shape and "Polygon" not in shape.geom_type})
        if kinds:
            raise DataError(f"{file.name} holds no polygons, only {', '.join(kinds)}. Buffer or close them first.")
    if repaired or skipped:
        log.warning("%s: repaired %d invalid features, and skipped %d with no polygon", file.name, repaired, skipped)
    if bounds:
        wanted = shapely.intersects(polygons, shapely.box(*bounds))
        polygons, owners = polygons[wanted], owners[wanted]
    columns = {name: column[owners] for name, column in features.columns.items()}
    values = columns[field] if field else None
    return Vectors(polygons, values, owners, target or own, repaired, skipped, extent, columns)


def is_read_in_part(file: "VectorFile | Table") -> bool:
    return not isinstance(file, VectorFile) or (not file.is_geojson and file.info["features"] > FEATURES_READ_WHOLE)


def locate(
    file: "VectorFile | Table", target: CRS | None, bounds: Bounds | None
) -> tuple[CRS | None, Bounds | None, Bounds | None]:
    """Without reading a layer: its CRS, its extent in `target`, and the box of its own that holds `bounds`."""
    whole = file.info["total_bounds"]
    own = trusted_crs(file.name, file.info["crs"], target, whole)
    extent = whole and _extent_of(reproject_outline(shapely.box(*whole), own, target))
    near = reproject_outline(shapely.box(*bounds), target, own) if bounds else shapely.Polygon()
    return own, extent, _extent_of(near.buffer(near.length / 100))


def trusted_crs(name: str, own: CRS | None, target: CRS | None, extent: Bounds | None) -> CRS | None:
    """The layer's CRS, or None where its coordinates must be taken as they are."""
    if extent is None:
        return own
    could_be_degrees = (np.abs(extent) <= (360, 90.001, 360, 90.001)).all()
    # GDAL calls any GeoJSON without a `crs` member longitude and latitude.
    if own is not None and (could_be_degrees or not own.is_geographic):
        return own
    if target is not None and could_be_degrees != target.is_geographic:
        looks = "look like degrees" if could_be_degrees else "are not longitude and latitude"
        raise DataError(
            f"{name} names no CRS that fits its coordinates, which {looks}, so they can't be brought into {target}. "
            "Restore its .prj file, or assign its CRS (ogr2ogr -a_srs)."
        )
    if target is not None:
        log.warning("%s names no CRS that fits its coordinates. They are taken to be in %s.", name, target)
    return None


def _shapes(wkb: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return shapely.from_wkb(wkb, on_invalid="fix")


def _reprojected(name: str, shapes: np.ndarray, own: CRS | None, target: CRS | None) -> np.ndarray:
    """The shapes in the target CRS, with None for those that have no place there."""
    if not needs_reprojection(own, target):
        return shapes
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    points = transform_points(own, target, *points.T).T
    lost = np.isnan(points).any(axis=1)
    if len(points) and lost.all():
        raise DataError(f"{name} is in {own}, and none of it can be brought into {target}. Check both CRSs.")
    shapes = shapely.set_coordinates(shapes, np.nan_to_num(points))
    shapes[owners[lost]] = None
    return shapes


def _extent_of(shapes: np.ndarray | shapely.Geometry) -> Bounds | None:
    boxes = shapely.bounds(shapes).reshape(-1, 4)
    boxes = boxes[np.isfinite(boxes).all(axis=1)]
    return (*boxes[:, :2].min(axis=0).tolist(), *boxes[:, 2:].max(axis=0).tolist()) if len(boxes) else None


def _valid_polygons(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Every polygon in the shapes, the index of the shape that each comes from, and how many shapes were repaired."""
    parts, owners = _polygon_parts(shapes, np.arange(len(shapes)))
    invalid = ~shapely.is_valid(parts)
    # Part by part, so that two houses of one feature stay two even if they share a wall.
    parts[invalid] = shapely.make_valid(parts[invalid], method="structure", keep_collapsed=False)
    repaired = np.unique(owners[invalid & ~shapely.is_empty(parts)])
    return *_polygon_parts(parts, owners), len(repaired)


def _polygon_parts(shapes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    while (shapely.get_type_id(shapes) > shapely.GeometryType.POLYGON).any():
        shapes, index = shapely.get_parts(shapes, return_index=True)
        owners = owners[index]
    keep = (shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(shapes)
    return shapes[keep], owners[keep]
