"""Bringing a table up to date with a GeoPackage of polygons, scene by scene.

Each row of ours holds its scene's key, and a checksum of what we wrote. Only rows that still match it are ever deleted.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS

from ..errors import DataError
from ..ground import LONGITUDE_LATITUDE, reproject
from ..vector_file import VectorFile
from .address import Address
from .database import Connection, Relation, crs_of, describe, identifier_of, psycopg, sql, transaction
from .scene_key import SceneKey

log = logging.getLogger(__name__)

SQL_TYPES = {"f": "double precision", "i": "bigint", "u": "bigint", "b": "boolean"}
OWN_COLUMNS = {"mansard_scene": "text", "mansard_input": "uuid", "mansard_checksum": "uuid"}
ROWS_HELD = 20_000

# The table's statistics may not know of a scene's rows yet, and a nested loop over them would take hours.
_PREPARE = "SET LOCAL enable_nestloop = off; UPDATE pg_temp.mansard_new SET mansard_checksum = {checksum}"
# A scene that has moved takes its rows along, and one that has changed in its place keeps them.
_REFILE = """
    UPDATE {table} SET mansard_scene = mansard_name FROM {keys}
    WHERE mansard_input = ANY({digests}) AND mansard_input = mansard_digest AND mansard_scene <> mansard_name;
    UPDATE {table} SET mansard_input = mansard_digest FROM {keys}
    WHERE mansard_scene = ANY({scenes}) AND mansard_scene = mansard_name AND mansard_input <> mansard_digest"""
# A row is left as it is if the new polygons have its checksum too, so it keeps its id and whatever was added to it.
_DELETE_OLD = """
    DELETE FROM {table} AS old
    WHERE mansard_scene = ANY({scenes}) AND {inside} AND mansard_checksum = {checksum} AND NOT EXISTS (
        SELECT FROM pg_temp.mansard_new AS new WHERE (new.mansard_scene, new.mansard_checksum)
                                                   = (old.mansard_scene, old.mansard_checksum))"""
_INSERT_NEW = """
    INSERT INTO {table} ({columns}, mansard_scene, mansard_input, mansard_checksum)
    SELECT {columns}, mansard_scene, mansard_digest, mansard_checksum
    FROM pg_temp.mansard_new AS new JOIN {keys} ON mansard_name = mansard_scene WHERE NOT EXISTS (
        SELECT FROM {table} AS old WHERE old.mansard_scene = ANY({scenes})
        AND (new.mansard_scene, new.mansard_checksum) = (old.mansard_scene, old.mansard_checksum))
    ORDER BY mansard_order"""
_COUNT_EDITED = "SELECT count(*) FROM {table} WHERE mansard_scene = ANY({scenes}) AND mansard_checksum <> {checksum}"


@dataclass(frozen=True)
class TableWriter:
    connection: Connection
    address: Address

    def check(self, fields: Mapping[str, type]) -> None:
        """Rehearse a write, so that a missing right or column is found before hours of work."""
        with transaction(self.connection, self.address, read_only=False):
            relation = self._lock_or_create({name: np.dtype(kind) for name, kind in fields.items()}, None)
            self._stage(relation, list(fields))
            self._merge(relation, list(fields), {}, None)
            raise psycopg.Rollback

    def replace(
        self,
        geopackage: str | os.PathLike[str],
        scenes: Mapping[SceneKey, shapely.Geometry | None],
        area: shapely.Geometry | None = None,
    ) -> None:
        """Make the file's polygons the rows of these scenes, in one transaction.

        Of several scenes, each has its ground in the file's CRS, and gets the polygons whose middle is nearest to it.
        Old rows whose middle lies outside `area`, which is in that CRS too, are kept.
        """
        file, digests = VectorFile(geopackage, None), {scene.name: scene.digest for scene in scenes}
        crs, fields = file.info["crs"], list(file.info["fields"])
        with transaction(self.connection, self.address, read_only=False):
            relation = self._lock_or_create(dict(zip(fields, map(np.dtype, file.info["dtypes"]), strict=True)), crs)
            srid, target = self._srid_for(relation, crs)
            self._stage(relation, fields)
            columns = _listed([relation.geometry.name, *fields, "mansard_scene"])
            statement = sql.SQL("COPY pg_temp.mansard_new ({}) FROM STDIN").format(columns)
            with self.connection.cursor().copy(statement) as copy:
                for polygons, values in _batches(file):
                    shapes = self._as_stored(reproject(polygons, crs, target), relation, srid)
                    for row in zip(shapes, *values, _scene_of_each(polygons, scenes), strict=True):
                        copy.write_row(row)
            limit = None if area is None else _ewkb(reproject(np.array(area), crs, target), srid)
            if edited := self._merge(relation, fields, digests, limit):
                log.warning("%s: someone has edited %d of its rows, so they are kept.", self.address.name, edited)

    def _lock_or_create(self, fields: Mapping[str, np.dtype], crs: CRS | None) -> Relation:
        # Writers take turns, also to create the table. Readers and people who edit are not held up.
        self.connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [f"mansard {self.address.table}"])
        types = {name: SQL_TYPES.get(dtype.kind, "text") for name, dtype in fields.items()} | OWN_COLUMNS
        definitions = {name: sql.SQL("{} {}").format(sql.Identifier(name), sql.SQL(types[name])) for name in types}
        table = identifier_of(self.address)
        if relation := describe(self.connection, self.address):
            if missing := [definitions[name] for name in types if name not in relation.columns]:
                advice = sql.SQL("ALTER TABLE {} ADD {};").format(table, sql.SQL(", ADD ").join(missing))
                raise DataError(
                    f"{self.address.name} exists, and lacks columns that are to be written. Name a new table, or "
                    f"add them, which keeps its rows safe: {advice.as_string(self.connection)}"
                )
            return relation
        create = """CREATE TABLE {table} ({key} bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
                                          {shape} geometry(Polygon, {srid}), {columns});
                    CREATE INDEX ON {table} USING gist ({shape});
                    CREATE INDEX ON {table} (mansard_scene); CREATE INDEX ON {table} (mansard_input)"""
        key, shape = sql.Identifier("fid"), sql.Identifier(self.address.geometry or "geom")
        columns, srid = sql.SQL(", ").join(definitions.values()), self._choose_srid(crs)
        self.connection.execute(sql.SQL(create).format(table=table, key=key, shape=shape, srid=srid, columns=columns))
        return self._lock_or_create(fields, crs)

    def _choose_srid(self, crs: CRS | None) -> int:
        """The database's number for a CRS. Adding one is its owner's business, so the last resort is EPSG:4326."""
        if crs is None or not (crs.is_projected or crs.is_geographic):
            return 0
        authority, code = crs.to_authority() or (None, None)
        candidates = self.connection.execute(
            """SELECT srid FROM spatial_ref_sys WHERE (upper(auth_name), auth_srid::text) = (%s, %s)
               OR coalesce(upper(auth_name), '') NOT IN ('EPSG', 'ESRI') ORDER BY srid""",
            [authority, code],
        )
        for [srid] in candidates.fetchall():
            with suppress(DataError):
                if crs_of(self.connection, self.address, srid) == crs:
                    return srid
        log.info("%s: spatial_ref_sys lacks the input's CRS, so longitude and latitude are used.", self.address.name)
        return LONGITUDE_LATITUDE.to_epsg()

    def _srid_for(self, relation: Relation, crs: CRS | None) -> tuple[int, CRS | None]:
        """The table's SRID and CRS. A column that declares none follows its rows."""
        srid = relation.geometry.srid
        if not srid:
            names = sql.Identifier(relation.geometry.name), relation.identifier
            query = sql.SQL("SELECT ST_SRID({0}) FROM {1} WHERE {0} IS NOT NULL LIMIT 1").format(*names)
            [srid] = self.connection.execute(query).fetchone() or [self._choose_srid(crs)]
        if bool(srid) != bool(crs and (crs.is_projected or crs.is_geographic)):
            sides = "is on the map, and these polygons aren't" if srid else "has no CRS, and these polygons have one"
            raise DataError(f"{self.address.name} {sides}. Name another table.")
        return srid, crs_of(self.connection, self.address, srid)

    def _stage(self, relation: Relation, fields: list[str]) -> None:
        """A place for the new rows, with the table's own types, so that checksums are of what will be stored."""
        query = """CREATE TEMPORARY TABLE mansard_new ON COMMIT DROP AS SELECT {}, mansard_scene FROM {} LIMIT 0;
                   ALTER TABLE pg_temp.mansard_new ADD mansard_order bigserial, ADD mansard_checksum uuid"""
        self.connection.execute(sql.SQL(query).format(_listed([relation.geometry.name, *fields]), relation.identifier))

    def _merge(self, relation: Relation, fields: list[str], digests: dict[str, str], area: str | None) -> int:
        """Return how many rows of these scenes someone has edited."""
        columns = _listed([relation.geometry.name, *fields])
        scenes = sql.SQL("{}::text[]").format(list(digests))
        keys = sql.SQL("unnest({scenes}, {digests}) AS mansard_keys (mansard_name, mansard_digest)")
        parts = {"table": relation.identifier, "columns": columns, "scenes": scenes}
        parts["digests"] = sql.SQL("{}::uuid[]").format(list(digests.values()))
        parts["keys"] = keys.format(**parts)
        inside = sql.SQL("ST_Intersects({}::geometry, ST_PointOnSurface({}::geometry))" if area else "true")
        parts["inside"] = inside.format(area, sql.Identifier(relation.geometry.name))
        parts["checksum"] = sql.SQL("md5(ROW({})::text)::uuid").format(columns)
        for statement in _PREPARE, _REFILE, _DELETE_OLD, _INSERT_NEW:
            self.connection.execute(sql.SQL(statement).format(**parts))
        [[edited]] = self.connection.execute(sql.SQL(_COUNT_EDITED).format(**parts))
        return edited

    def _as_stored(self, polygons: np.ndarray, relation: Relation, srid: int) -> np.ndarray:
        if not np.isfinite(shapely.get_coordinates(polygons)).all():
            raise DataError(f"{self.address.name} has the SRID {srid}, in which these polygons have no place")
        shape = str(relation.geometry.shape)
        if shape.startswith("MultiPolygon"):
            polygons = shapely.multipolygons(polygons[:, None])
        if shape.endswith("Z"):
            polygons = shapely.force_3d(polygons)
        return _ewkb(polygons, srid)


def _ewkb(shapes: np.ndarray, srid: int) -> Any:
    return shapely.to_wkb(shapely.set_srid(shapes, srid), hex=True, include_srid=True)


def _listed(names: list[str]) -> sql.Composed:
    return sql.SQL(", ").join(map(sql.Identifier, names))


def _batches(file: VectorFile) -> Iterator[tuple[np.ndarray, list[list[object]]]]:
    last = -1
    while True:
        _, fids, wkb, columns = pyogrio.raw.read(
            file.path, where=f"fid > {last}", max_features=ROWS_HELD, return_fids=True
        )
        if not len(fids):
            return
        # NaN stands for NULL.
        yield shapely.from_wkb(wkb), [[None if cell != cell else cell for cell in each.tolist()] for each in columns]
        last = fids[-1]


def _scene_of_each(polygons: np.ndarray, scenes: Mapping[SceneKey, shapely.Geometry | None]) -> list[str]:
    names = [scene.name for scene in scenes]
    if len(names) == 1:
        return names * len(polygons)
    nearest = shapely.STRtree(list(scenes.values())).nearest(shapely.centroid(polygons))
    return np.array(names, object)[nearest].tolist()
