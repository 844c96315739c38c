"""Writing polygons as they come, in bounded memory, with nothing under the final name until all are there."""

import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyogrio
import shapely
from numpy.typing import ArrayLike
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from .paths import check_for_pyogrio
from .postgis import SceneKey, is_table, open_table

log = logging.getLogger(__name__)

DRIVERS = {".gpkg": "GPKG", ".geojson": "GeoJSON", ".json": "GeoJSON", ".shp": "ESRI Shapefile", ".fgb": "FlatGeobuf"}
COLUMN_TYPES: dict[type, type] = {float: np.float64, int: np.int64, bool: np.bool_, str: np.object_}
# What describes an earlier file of the same name, and would corrupt the new one.
LEFTOVERS = {
    "GPKG": (".gpkg-wal", ".gpkg-shm", ".gpkg-journal"),
    "ESRI Shapefile": (".shp", ".prj", ".qpj", ".qix", ".sbn", ".sbx"),
}
POLYGONS_HELD = 10_000

# Polygons from a plain picture are in pixels, on purpose.
warnings.filterwarnings("ignore", "'crs' was not provided")


class VectorWriter:
    """Writes one layer, in the format that the suffix names. It replaces any earlier file when it is closed.

    `fields` gives each attribute's type: float, int, bool or str. GeoJSON is written in longitude and latitude.
    In a PostGIS table, it replaces only the rows that were written for the same `scene`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        crs: CRS | str | None,
        fields: Mapping[str, type] | None = None,
        layer: str | None = None,
        scene: str | SceneKey = "",
    ) -> None:
        self._table = (path, layer) if is_table(path) else None
        self._scene = SceneKey(scene) if isinstance(scene, str) else scene
        if self._table:
            with open_table(*self._table) as table:
                table.check(fields or {})
            # The polygons gather in a file, so that the table's one transaction is short.
            path, layer = Path(tempfile.gettempdir(), f"mansard-{uuid.uuid4().hex}.gpkg"), None
        self.path = Path(path)
        if self.path.suffix.lower() not in DRIVERS:
            raise ValueError(f"{path}: polygons can be written as {', '.join(DRIVERS)}")
        self.count = 0
        self._driver = DRIVERS[self.path.suffix.lower()]
        self._wkt = _wkt_of(CRS.from_user_input(crs)) if crs else None
        if self._driver == "GeoJSON" and self._wkt and self._wkt.startswith("ENGCRS"):
            raise ValueError(f"{path}: GeoJSON needs longitude and latitude, which a site grid lacks. Write a .gpkg.")
        # GeoPackage refuses names that start with punctuation, or as its own tables do.
        self._layer = re.sub(r"^(?=\W|gpkg|sqlite_|rtree_)", "_", layer or self.path.stem, flags=re.IGNORECASE)
        self._types = {name: COLUMN_TYPES.get(kind, kind) for name, kind in (fields or {}).items()}
        self._held: list[list[np.ndarray]] = []
        self._spooled = 0
        # A fixed name, so that the next attempt clears away what a killed one left.
        self._drafts = self.path.with_name(f".{self.path.name.replace('!', '%21')}.partial")
        # Only a GeoPackage can be appended to cheaply, so every format starts as one.
        self._spool = self._drafts / "spool.gpkg"
        check_for_pyogrio(str(self._spool))
        self._is_open = True
        shutil.rmtree(self._drafts, ignore_errors=True)
        self._drafts.mkdir(parents=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.abort()

    def write(
        self, polygons: Sequence[shapely.Polygon] | np.ndarray, attributes: Mapping[str, ArrayLike] | None = None
    ) -> None:
        """Add polygons. Each attribute has a value for each polygon, or one for them all."""
        attributes = attributes or {}
        if attributes.keys() != self._types.keys():
            raise ValueError(f"{self.path} has the fields {list(self._types)}, but was given {list(attributes)}")
        if not len(polygons):
            return
        columns: list[np.ndarray] = [
            np.broadcast_to(np.array(attributes[name], kind), len(polygons)) for name, kind in self._types.items()
        ]
        self._held.append([shapely.to_wkb(polygons), *columns])
        self.count += len(polygons)
        if self.count - self._spooled >= POLYGONS_HELD:
            self._flush()

    def close(self) -> None:
        if not self._is_open:
            return
        try:
            self._flush()
            if self._table:
                with open_table(*self._table) as table:
                    table.replace(self._spool, {self._scene: None})
            else:
                self._publish(self._spool if self._driver == "GPKG" else self._convert())
        finally:
            self.abort()

    def abort(self) -> None:
        """Give up, and leave any earlier file as it was."""
        self._is_open = False
        shutil.rmtree(self._drafts, ignore_errors=True)

    def _flush(self) -> None:
        nothing: list[np.ndarray] = [np.empty(0, kind) for kind in (np.object_, *self._types.values())]
        wkb, *columns = (np.concatenate(parts) for parts in zip(nothing, *self._held, strict=True))
        with self._writing():
            pyogrio.raw.write(
                self._spool,
                wkb,
                columns,
                list(self._types),
                layer=self._layer,
                driver="GPKG",
                geometry_type="Polygon",
                crs=self._wkt,
                append=self._spool.exists(),
                # The GDAL in long-term releases of QGIS warns about later versions.
                dataset_options={"VERSION": "1.2"},
                layer_options={"SPATIAL_INDEX": "YES" if self._driver == "GPKG" and not self._table else "NO"},
            )
        self._held, self._spooled = [], self.count

    def _convert(self) -> Path:
        draft = self._drafts / f"draft{self.path.suffix.lower()}"
        options: dict[str, Any] = {}
        if self._driver == "GeoJSON" and self._wkt:
            # The default of seven decimals is 1 cm, which bends corners and makes neighbours overlap.
            options = {"RFC7946": "YES", "COORDINATE_PRECISION": 15}
        elif self._driver == "GeoJSON":
            log.warning("%s: the input has no CRS, so these coordinates are not longitude and latitude", self.path)
        with self._writing(), pyogrio.raw.open_arrow(self._spool, batch_size=POLYGONS_HELD) as (meta, stream):
            pyogrio.raw.write_arrow(
                stream,
                draft,
                layer=self._layer,
                driver=self._driver,
                geometry_name=meta["geometry_name"],
                geometry_type="Polygon",
                crs=self._wkt,
                layer_options=options,
            )
        return draft

    def _publish(self, draft: Path) -> None:
        sidecars = [file for file in self._drafts.glob(f"{draft.stem}.*") if file != draft]
        for file in (*sidecars, draft):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        # A Shapefile's old .shp goes first and its new one comes last, so that no reader sees a mix of both.
        for suffix in LEFTOVERS.get(self._driver, ()):
            self.path.with_suffix(suffix).unlink(missing_ok=True)
        for file in sidecars:
            file.replace(self.path.with_suffix(file.suffix))
        draft.replace(self.path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (DataSourceError, DataLayerError) as error:
            raise OSError(f"{self.path} could not be written: {error}") from error


def _wkt_of(crs: CRS) -> str:
    if crs.is_projected and crs.linear_units_factor[1] != 1:
        # Unless it has some code, GDAL gives a UTM zone in feet the EPSG code of that zone in metres.
        definition = crs.to_dict(projjson=True)
        definition.get("source_crs", definition).setdefault("id", {"authority": "CUSTOM", "code": 100000})
        crs = CRS.from_user_input(json.dumps(definition))
    return crs.to_wkt(version="WKT2_2019")
