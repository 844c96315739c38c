"""One layer of a vector file, as it is stored."""

import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from .archives import members
from .errors import DataError
from .geojson_check import check_feature_types
from .ground import Bounds
from .paths import check_for_pyogrio, existing_path, is_hidden, suffix_of
from .postgis import is_table
from .redaction import redact

log = logging.getLogger(__name__)
Column = TypeVar("Column")

GEOJSON_SUFFIXES = (".geojson", ".json")
VECTOR_SUFFIXES = (*GEOJSON_SUFFIXES, ".gpkg", ".geojsonl", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", ".sqlite")


@dataclass(frozen=True)
class Features:
    """WKB (None where there is no geometry), feature ids and attribute columns."""

    wkb: np.ndarray
    fids: np.ndarray
    crs: CRS | None
    columns: dict[str, np.ndarray]


def is_vector_file(path: object) -> bool:
    """A PostGIS table counts as one."""
    if is_table(path):
        return True
    if not isinstance(path, str | os.PathLike):
        return False
    if suffix_of(path) == ".zip":
        return not os.path.isfile(path) or bool(_zipped_layers(os.fspath(path)))
    return suffix_of(path) in VECTOR_SUFFIXES


def choose_fields(
    name: str, stored: Mapping[str, Column], fields: Sequence[str], optional_fields: Sequence[str]
) -> dict[str, Column]:
    # Shapefile writers often put field names in capitals, and PostGIS loaders in lower case.
    spellings = {field.casefold(): field for field in stored}
    found = {
        field: field if field in stored else spellings.get(field.casefold()) for field in (*fields, *optional_fields)
    }
    if missing := [field for field in fields if found[field] is None]:
        raise DataError(f"{name} has no field {missing[0]!r}. Its fields are: {', '.join(stored)}")
    return {field: stored[spelling] for field, spelling in found.items() if spelling is not None}


class VectorFile:
    def __init__(self, path: str | os.PathLike[str], layer: str | None) -> None:
        self.path = existing_path(path)
        check_for_pyogrio(self.path)
        self.name = redact(self.path)
        self.layer = layer
        # GeoJSON has one layer, and GDAL parses the whole file each time it is opened.
        self.is_geojson = suffix_of(self.path) in GEOJSON_SUFFIXES
        if layer is not None or not self.is_geojson:
            self.path, self.layer = self._choose(layer)

    @cached_property
    def info(self) -> dict[str, Any]:
        with self._reading():
            info = pyogrio.read_info(self.path, layer=self.layer, force_total_bounds=True)
        return info | {"crs": _parse_crs(info["crs"])}

    def read(
        self,
        where: str | None = None,
        fields: Sequence[str] = (),
        optional_fields: Sequence[str] = (),
        box: Bounds | None = None,
    ) -> Features:
        # With some drivers, `where` sees only the columns that are read. A field's letter case may differ too.
        columns: list[str] | None = None if where or fields or optional_fields else []
        with self._reading():
            try:
                meta, fids, wkb, values = pyogrio.raw.read(
                    self.path, self.layer, columns=columns, where=where, bbox=box, force_2d=True, return_fids=True
                )
            except (ValueError, DataLayerError) as error:
                if not where:
                    raise DataSourceError(error) from None
                known = ", ".join(self.info["fields"])
                raise DataError(f"`where` is not valid SQL for {self.name}: {where}. Its fields are: {known}") from None
        if wkb is None:
            raise DataError(f"{self.name} has no layer with geometries")
        stored = dict(zip(meta["fields"], values, strict=True))
        if not len(wkb):  # An empty GeoJSON file lists no fields.
            stored = dict.fromkeys((*fields, *optional_fields), np.empty(0)) | stored
        if suffix_of(self.path) in (*GEOJSON_SUFFIXES, ".geojsonl") and os.path.isfile(self.path):
            check_feature_types(self.path)
        chosen = choose_fields(self.name, stored, fields, optional_fields)
        return Features(wkb, fids, _parse_crs(meta["crs"]), chosen)

    def _choose(self, wanted: str | None) -> tuple[str, str]:
        paths = [self.path]
        if suffix_of(self.path) == ".zip" and os.path.isfile(self.path):
            paths = _zipped_layers(self.path) or paths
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

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("once")
                yield
        except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
            # pyogrio goes on with advice about drivers, which is no help here.
            cause = str(error).partition("; It might help")[0]
            raise DataError(f"{self.name} can't be read as vectors: {cause}") from None
        # GDAL may warn about every feature. Its first complaint is enough.
        if complaints := [warning for warning in caught if warning.category is RuntimeWarning]:
            log.warning("%s: %s", self.name, redact(str(complaints[0].message)))


def _zipped_layers(archive: str) -> list[str]:
    """GDAL alone finds nothing in a zipped folder. A .json beside a map is usually its metadata."""
    names = [re.sub(r"(?<=\.gdb)/.*", "", name) for name in members(archive) if not is_hidden(name)]
    inside = [name for name in dict.fromkeys(names) if suffix_of(name) in VECTOR_SUFFIXES]
    return [name for name in inside if suffix_of(name) != ".json"] or inside


def _check_length(shapefile: str) -> None:
    """GDAL reads the features past a truncated Shapefile's end as having no geometry."""
    with open(shapefile, "rb") as file:
        declared = 2 * int.from_bytes(file.read(28)[24:], "big")
    if os.path.getsize(shapefile) < declared:
        raise DataError(f"{shapefile} is truncated: it has {os.path.getsize(shapefile)} of its {declared} bytes")


def _parse_crs(text: str | None) -> CRS | None:
    # A GeoPackage has placeholders for "no CRS".
    return CRS.from_user_input(text) if text and '["Undefined ' not in text[:30] else None
