"""A table or a view, read as a layer of a vector file is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from rasterio.crs import CRS

from ..classes import some
from ..errors import DataError
from ..ground import Bounds
from ..vector_file import Features, choose_fields
from .address import Address
from .database import Column, Connection, connect, crs_of, describe, psycopg, reason_of, sql, transaction

ROWS_FETCHED = 20_000
INTEGERS = "int2", "int4", "int8"


class Table:
    """It holds no connection between calls, so it may be left waiting through a training run."""

    def __init__(self, address: str, layer: str | None) -> None:
        self._address = Address.parse(address, layer)
        self.name = self._address.name
        with self._reading() as connection:
            relation = describe(connection, self._address) if self._address.table else None
            relation = relation or describe(connection, self._only_table(connection))
            assert relation is not None
            self._relation = relation
            self._attributes = {name: column for name, column in relation.columns.items() if not column.shape}
            self._column = sql.Identifier(self._relation.geometry.name)
            self._shape = sql.SQL("{}::geometry").format(self._column)
            self._srid = self._relation.geometry.srid or self._srid_of_rows(connection)
            self.crs: CRS | None = crs_of(connection, self._address, self._srid)

    @cached_property
    def info(self) -> dict[str, Any]:
        """As pyogrio's, of which only the extent, the CRS and the fields are needed."""
        query = "SELECT ST_XMin(e), ST_YMin(e), ST_XMax(e), ST_YMax(e) FROM (SELECT ST_Extent({}) e FROM {}) AS extent"
        with self._reading() as connection:
            [box] = connection.execute(sql.SQL(query).format(self._shape, self._relation.identifier))
        return {"crs": self.crs, "total_bounds": None if None in box else box, "fields": list(self._attributes)}

    def read(
        self,
        where: str | None = None,
        fields: Sequence[str] = (),
        optional_fields: Sequence[str] = (),
        box: Bounds | None = None,
    ) -> Features:
        chosen = choose_fields(self.name, self._attributes, fields, optional_fields)
        keys = [column for column in self._attributes.values() if column.is_key]
        ids = keys if len(keys) == 1 and keys[0].type in INTEGERS else []
        columns = [*chosen.values(), *ids]
        # ST_ForceSFS turns arcs into short lines, and the surfaces of 3D models into polygons.
        selected = [sql.SQL("ST_AsBinary(ST_ForceSFS(ST_Force2D({})))").format(self._shape), *map(_plain, columns)]
        # The server's own order changes from one query to the next, and a run must be repeatable.
        by_key = [sql.Identifier("layer", key.name) for key in keys]
        order: Sequence[sql.Composable] = by_key or [sql.Literal(place + 1) for place in range(len(selected))]
        # The line break ends any comment in `where`.
        query = sql.SQL("SELECT {} FROM {} AS layer WHERE {} AND ({}\n) ORDER BY {}").format(
            sql.SQL(", ").join(selected),
            self._relation.identifier,
            self._touching(box),
            sql.SQL(where or "true"),
            sql.SQL(", ").join(order),
        )
        wkb, *values = self._fetch(query, len(selected), where)
        arrays = list(map(_as_array, values, columns))
        fids = arrays.pop() if ids else np.arange(1, len(wkb) + 1)
        return Features(np.array(wkb, object), fids, self.crs, dict(zip(chosen, arrays, strict=True)))

    def _fetch(self, query: sql.Composed, width: int, where: str | None) -> list[list[Any]]:
        columns: list[list[Any]] = [[] for _ in range(width)]
        with self._reading() as connection, connection.cursor("features", binary=True) as cursor:
            connection.execute("SET LOCAL cursor_tuple_fraction = 1")  # Plan for all rows, not for the first few.
            try:
                cursor.execute(query)
            except (psycopg.ProgrammingError, psycopg.DataError) as error:
                if not where or isinstance(error, psycopg.errors.InsufficientPrivilege):
                    raise
                raise DataError(
                    f"`where` is not valid SQL for {self.name}: {where} ({reason_of(error)}). "
                    f"Its fields are: {', '.join(self._relation.columns)}"
                ) from None
            while rows := cursor.fetchmany(ROWS_FETCHED):
                for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
                    column += cells
        return columns

    def _touching(self, box: Bounds | None) -> sql.Composable:
        """A condition that the column's spatial index can answer."""
        if box is None:
            return sql.SQL("true")
        envelope = sql.SQL("ST_MakeEnvelope({}, {}, {}, {}, {})").format(*map(float, box), self._srid)
        if self._relation.geometry.type == "geography" and (np.abs(box) < (180, 90, 180, 90)).all():
            return sql.SQL("{} && ST_Segmentize({}, 0.1)::geography").format(self._column, envelope)
        return sql.SQL("{} && {}").format(self._shape, envelope)

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with connect(self._address) as connection, transaction(connection, self._address, read_only=True):
            yield connection

    def _only_table(self, connection: Connection) -> Address:
        """An address may leave out the table, as a file's may its only layer."""
        tables = connection.execute(
            """SELECT f_table_schema, f_table_name FROM geometry_columns
               UNION SELECT f_table_schema, f_table_name FROM geography_columns ORDER BY 1, 2"""
        ).fetchall()
        if self._address.table or len(tables) != 1:
            names = [".".join(table) for table in tables]
            problem = "doesn't exist" if self._address.table else "names no table"
            raise DataError(f"{self.name} {problem}. The tables with geometries are: {some(names, 20) or 'none'}")
        return replace(self._address, schema=tables[0][0], table=tables[0][1])

    def _srid_of_rows(self, connection: Connection) -> int:
        """A view's computed column declares none."""
        query = sql.SQL("SELECT DISTINCT ST_SRID({0}) FROM {1} WHERE NOT ST_IsEmpty({0}) ORDER BY 1")
        srids = [srid for [srid] in connection.execute(query.format(self._shape, self._relation.identifier))]
        if len(srids) > 1:
            raise DataError(f"{self.name} mixes the SRIDs {some(srids)}. Read a view that brings them into one.")
        return srids[0] if srids else 0


def _plain(column: Column) -> sql.Composed:
    """Dates, enums and the like are read as text."""
    kind = "int8" if column.type in INTEGERS else "float8" if column.is_number else "text"
    return sql.SQL("{}::{}").format(sql.Identifier(column.name), sql.SQL("bool" if column.type == "bool" else kind))


def _as_array(values: list[Any], column: Column) -> np.ndarray:
    """As from a file: numbers with gaps are floats with NaN."""
    if not column.is_number and column.type != "bool":
        return np.array(values, object)
    return np.array(values, np.float64 if None in values else None)
