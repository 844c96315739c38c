"""Polygons from any vector file that GDAL reads, valid and in the CRS that is asked for."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from .archives import members
from .errors import DataError, redact
from .ground import Bounds, needs_reprojection, reproject_outline, transform_points
from .paths import check_for_pyogrio, existing_path, is_hidden, suffix_of

log = logging.getLogger(__name__)

GEOJSON_SUFFIXES = (".geojson", ".json")
VECTOR_SUFFIXES = (*GEOJSON_SUFFIXES, ".gpkg", ".geojsonl", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", ".zip")


@dataclass(frozen=True)
class Features:
    """A layer as it is stored: WKB (None where there is no geometry), feature ids and attribute columns."""

    wkb: np.ndarray
    fids: np.ndarray
    crs: CRS | None
    columns: dict[str, np.ndarray]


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
    return isinstance(path, str | os.PathLike) and suffix_of(path) in VECTOR_SUFFIXES


def read_features(
    path: str | os.PathLike[str], layer: str | None = None, where: str | None = None, fields: Sequence[str] = ()
) -> Features:
    """A layer's features, neither repaired nor reprojected."""
    return _Layer(path, layer).read(where, fields)


def read_vectors(
    path: str | os.PathLike[str],
    crs: CRS | str | None = None,
    layer: str | None = None,
    where: str | None = None,
    field: str | None = None,
    bounds: Bounds | None = None,
) -> Vectors:
    """Read a layer's polygons in `crs`: those that the SQL condition `where` selects and that touch `bounds`."""
    source = _Layer(path, layer)
    target = CRS.from_user_input(crs) if crs else None
    extent, box = source.survey(bounds, target) if where or bounds else (None, None)
    features = source.read(where, [field] if field else [], box)
    with np.errstate(invalid="ignore"):
        shapes = shapely.from_wkb(features.wkb, on_invalid="fix")
    own = _trusted_crs(source.name, features.crs, target, extent or _extent_of(shapes))
    shapes = _reprojected(source.name, shapes, own, target)
    extent = _extent_of(reproject_outline(shapely.box(*extent), own, target) if extent else shapes)

    polygons, owners, repaired = _valid_polygons(shapes)
    skipped = len(shapes) - len(np.unique(owners))
    if not len(polygons):
        kinds = sorted({shape.geom_type for shape in shapes if shape and "Polygon" not in shape.geom_type})
        if kinds:
            raise DataError(f"{source.name} holds no polygons, only {', '.join(kinds)}. Buffer or close them first.")
    if repaired or skipped:
        log.warning("%s: repaired %d invalid features, and skipped %d with no polygon", source.name, repaired, skipped)
    if bounds:
        near = shapely.intersects(polygons, shapely.box(*bounds))
        polygons, owners = polygons[near], owners[near]
    values = features.columns[field][owners] if field else None
    return Vectors(polygons, values, owners, target or own, repaired, skipped, extent)


class _Layer:
    def __init__(self, path: str | os.PathLike[str], layer: str | None) -> None:
        self.path = existing_path(path)
        check_for_pyogrio(self.path)
        self.name = redact(self.path)
        self.layer = layer
        # GeoJSON has one layer, and GDAL parses the whole file each time it is opened.
        if layer is not None or suffix_of(self.path) not in GEOJSON_SUFFIXES:
            self.path, self.layer = self._choose(layer)

    def _choose(self, wanted: str | None) -> tuple[str, str]:
        paths = [self.path]
        if suffix_of(self.path) == ".zip" and os.path.isfile(self.path):
            # GDAL alone finds nothing in a zipped folder. A .json beside a map is usually its metadata.
            inside = [path for path in members(self.path) if is_vector_file(path) and not is_hidden(path)]
            paths = [path for path in inside if suffix_of(path) != ".json"] or inside or paths
        elif suffix_of(self.path) == ".shp" and os.path.isfile(self.path):
            _check_length(self.path)
        with self._reading():
            # Tables without geometry, such as QGIS's styles, are not candidates.
            layers = [(path, name) for path in paths for name, geometry in pyogrio.list_layers(path) if geometry]
        chosen = [(path, name) for path, name in layers if wanted is None or name.casefold() == str(wanted).casefold()]
        if len(chosen) == 1:
            return chosen[0]
        if not layers:
            raise DataError(f"{self.name} has no layer with geometries")
        problem = f"{len(layers)} layers" if wanted is None or chosen else f"no layer {wanted!r}"
        raise DataError(f"{self.name} has {problem}. Set `layer` to one of: {', '.join(name for _, name in layers)}")

    def survey(self, bounds: Bounds | None, crs: CRS | None) -> tuple[Bounds | None, Bounds | None]:
        """In the layer's own CRS: its extent, and a box around `bounds` for its spatial index."""
        with self._reading():
            info = pyogrio.read_info(self.path, layer=self.layer, force_total_bounds=True)
        extent = info["total_bounds"] if info["features"] else None
        if not bounds:
            return extent, None
        own = _trusted_crs(self.name, _parse_crs(info["crs"]), crs, extent, quiet=True)
        outline = reproject_outline(shapely.box(*bounds), crs, own)
        return extent, _extent_of(outline.buffer(outline.length / 100))

    def read(self, where: str | None, fields: Sequence[str], box: Bounds | None = None) -> Features:
        # With some drivers, `where` sees only the columns that are read. A field's letter case may differ too.
        columns = None if where or fields else []
        with self._reading():
            try:
                meta, fids, wkb, values = pyogrio.raw.read(
                    self.path, self.layer, columns=columns, where=where, bbox=box, force_2d=True, return_fids=True
                )
            except (ValueError, DataLayerError):
                if not where:
                    raise
                known = ", ".join(pyogrio.read_info(self.path, layer=self.layer)["fields"])
                raise DataError(f"`where` is not valid SQL for {self.name}: {where}. Its fields are: {known}") from None
        if wkb is None:
            raise DataError(f"{self.name} has no layer with geometries")
        found = dict(zip(meta["fields"], values, strict=True))
        # Shapefile writers often put field names in capitals.
        found = {name.casefold(): column for name, column in found.items()} | found
        chosen = {}
        for field in fields:
            chosen[field] = found.get(field, found.get(field.casefold(), np.empty(0, object)))
            if len(chosen[field]) != len(wkb):
                raise DataError(f"{self.name} has no field {field!r}. Its fields are: {', '.join(meta['fields'])}")
        return Features(wkb, fids, _parse_crs(meta["crs"]), chosen)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                yield
        except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
            raise DataError(f"{self.name} can't be read as vectors: {error}") from None
        # GDAL may warn about every feature. Its first complaint is enough.
        if complaints := [warning for warning in caught if warning.category is RuntimeWarning]:
            log.warning("%s: %s", self.name, redact(str(complaints[0].message)))


def _check_length(shapefile: str) -> None:
    """GDAL reads the features past a truncated Shapefile's end as having no geometry."""
    with open(shapefile, "rb") as file:
        declared = 2 * int.from_bytes(file.read(28)[24:], "big")
    if os.path.getsize(shapefile) < declared:
        raise DataError(f"{shapefile} is truncated: it has {os.path.getsize(shapefile)} of its {declared} bytes")


def _parse_crs(text: str | None) -> CRS | None:
    # A GeoPackage has placeholders for "no CRS".
    return CRS.from_user_input(text) if text and '["Undefined ' not in text[:30] else None


def _trusted_crs(
    name: str, own: CRS | None, target: CRS | None, extent: Bounds | None, quiet: bool = False
) -> CRS | None:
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
    if target is not None and not quiet:
        log.warning("%s names no CRS that fits its coordinates. They are taken to be in %s.", name, target)
    return None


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
