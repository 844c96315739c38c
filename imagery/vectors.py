"""Polygons from any vector file that GDAL reads, valid and in the CRS that is asked for."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from .errors import DataError
from .ground import Bounds, reproject
from .sources import is_remote, missing_file

log = logging.getLogger(__name__)

VECTOR_SUFFIXES = (".gpkg", ".geojson", ".json", ".geojsonl", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", ".zip")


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

    def __len__(self) -> int:
        return len(self.polygons)


def is_vector_file(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in VECTOR_SUFFIXES


def read_vectors(
    path: str | os.PathLike[str],
    crs: CRS | str | None = None,
    layer: str | None = None,
    where: str | None = None,
    field: str | None = None,
    bounds: Bounds | None = None,
) -> Vectors:
    """Read a layer's polygons in `crs`: those that the SQL condition `where` selects and that touch `bounds`."""
    path = os.path.expanduser(path)
    if not os.path.exists(path) and not is_remote(path):
        raise missing_file(path)
    try:
        layer = _choose_layer(path, layer)
        info = pyogrio.read_info(path, layer=layer, force_total_bounds=True)
        extent = info["total_bounds"]
        target = CRS.from_user_input(crs) if crs else None
        own = CRS.from_user_input(info["crs"]) if info["crs"] else None
        _, _, wkb, columns = pyogrio.raw.read(path, layer=layer, where=where, force_2d=True)
    except (DataSourceError, DataLayerError) as error:
        raise DataError(f"{path} can't be read as vectors: {error}") from None
    values = columns[list(info["fields"]).index(field)] if field else None
    shapes = reproject(shapely.from_wkb(wkb, on_invalid="fix"), own, target)
    invalid = ~shapely.is_valid(shapes) & ~shapely.is_missing(shapes)
    shapes[invalid] = shapely.make_valid(shapes[invalid], method="structure", keep_collapsed=False)
    polygons, features = shapely.get_parts(shapes, return_index=True)
    keep = (shapely.get_type_id(polygons) == 3) & ~shapely.is_empty(polygons)
    skipped = len(shapes) - len(np.unique(features[keep]))
    if bounds:
        keep &= shapely.intersects(polygons, shapely.box(*bounds))
    if extent:
        extent = reproject(shapely.box(*extent), own, target).bounds
    polygons, features = polygons[keep], features[keep]
    return Vectors(
        polygons,
        None if values is None else values[features],
        features,
        target or own,
        int(invalid.sum()),
        skipped,
        extent,
    )


def _choose_layer(path: str, layer: str | None) -> str:
    names = [name for name, geometry in pyogrio.list_layers(path) if geometry]
    if layer in names or (layer is None and len(names) == 1):
        return layer or names[0]
    raise DataError(f"{path} has the layers {', '.join(names)}. Choose one with `layer`.")
