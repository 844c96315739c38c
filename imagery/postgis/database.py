"""A connection, and what the catalogue says about a table."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rasterio.crs import CRS
from rasterio.env import ensure_env
from rasterio.errors import CRSError

from ..errors import DataError
from .address import Address

try:
    import psycopg
    from psycopg import sql
except ImportError:
    raise DataError("A PostGIS table needs psycopg: pip install 'psycopg[binary]'") from None

Connection = psycopg.Connection[Any]
SECONDS_TO_CONNECT = 20


@contextmanager
def connect(address: Address) -> Iterator[Connection]:
    """Nothing is kept on the server between transactions, so a connection pooler may stand in between."""
    with explained(address):
        defaults = {option.keyword.decode(): option.val for option in psycopg.pq.Conninfo.get_defaults()}
        if unknown := sorted(address.keywords.keys() - defaults.keys()):
            # What follows `password=` may be the rest of a password that holds an &.
            which = "an unknown parameter" if "password=" in address.name else f"the unknown parameter `{unknown[0]}`"
            raise ValueError(f"A PostGIS address has {which}. It takes `table`, `geometry` and those of libpq.")
        keywords: dict[str, Any] = {} if defaults["connect_timeout"] else {"connect_timeout": SECONDS_TO_CONNECT}
        keywords |= {"fallback_application_name": "mansard", **address.keywords, "client_encoding": "utf8"}
        with psycopg.connect(address.server, autocommit=True, prepare_threshold=None, **keywords) as connection:
            yield connection


@contextmanager
def explained(address: Address) -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise DataError(f"{address.name}: {reason_of(error)}") from None


def reason_of(error: psycopg.Error) -> str:
    return error.diag.message_primary or " ".join(str(error).split())


@contextmanager
def transaction(connection: Connection, address: Address, read_only: bool) -> Iterator[None]:
    # A writer that has waited for another must see that one's rows, whatever the server's default.
    connection.isolation_level, connection.read_only = psycopg.IsolationLevel.READ_COMMITTED, read_only
    with explained(address), connection.transaction():
        # Hosted databases keep PostGIS in a schema that is not on the search path. Our temporary table must hide none.
        found = connection.execute(
            """SELECT set_config('search_path', concat_ws(',', nullif(current_setting('search_path'), ''),
                                                          extnamespace::regnamespace, 'pg_temp'), true),
                      set_config('extra_float_digits', '3', true)
               FROM pg_extension WHERE extname = 'postgis'"""
        )
        if not found.rowcount:
            raise DataError(f"{address.name}: this database lacks PostGIS. Run CREATE EXTENSION postgis in it.")
        yield


class Column(NamedTuple):
    name: str
    type: str  # As pg_type names it: int4, text, geometry.
    is_number: bool
    is_key: bool
    # What a geometry column is restricted to: MultiPolygonZ and 4326, say, or else Geometry and 0.
    shape: str | None
    srid: int | None


@dataclass(frozen=True)
class Relation:
    """A table, a view or the like."""

    identifier: sql.Identifier
    columns: dict[str, Column]
    geometry: Column


def identifier_of(address: Address) -> sql.Identifier:
    return sql.Identifier(*filter(None, (address.schema, address.table)))


def describe(connection: Connection, address: Address) -> Relation | None:
    """None if there is no such table."""
    identifier = identifier_of(address)
    rows = connection.execute(
        """SELECT attname, base.typname, base.typcategory = 'N', coalesce(attnum = ANY(indkey), false),
                  CASE WHEN spatial THEN postgis_typmod_type(typmod) END,
                  CASE WHEN spatial THEN postgis_typmod_srid(typmod) END
           FROM pg_attribute
           JOIN pg_type own ON own.oid = atttypid
           JOIN pg_type base ON base.oid = coalesce(nullif(own.typbasetype, 0), own.oid)
           LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary,
           LATERAL (SELECT base.typname IN ('geometry', 'geography'), greatest(atttypmod, own.typtypmod))
               AS kind (spatial, typmod)
           WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum""",
        [identifier.as_string(connection)],
    )
    if not (columns := {row[0]: Column(*row) for row in rows}):
        return None
    shapes = [column.name for column in columns.values() if column.shape]
    if not shapes:
        raise DataError(f"{address.name} has no geometry column")
    chosen = [name for name in shapes if address.geometry in (None, name)]
    if len(chosen) != 1:
        problem = f"{len(shapes)} geometry columns" if chosen else f"no geometry column {address.geometry!r}"
        raise DataError(f"{address.name} has {problem}. Add &geometry= and one of: {', '.join(shapes)}")
    return Relation(identifier, columns, columns[chosen[0]])


@ensure_env  # Else GDAL prints its own complaint about a code that it doesn't know.
def crs_of(connection: Connection, address: Address, srid: int) -> CRS | None:
    """An SRID is only a row of the database's own list, and need not be an EPSG code."""
    if not srid:
        return None
    query = "SELECT upper(auth_name) || ':' || auth_srid, srtext, proj4text FROM spatial_ref_sys WHERE srid = %s"
    code, *definitions = connection.execute(query, [srid]).fetchone() or [None]
    for text in filter(None, [code if str(code).startswith(("EPSG:", "ESRI:")) else None, *definitions]):
        with suppress(CRSError):
            return CRS.from_user_input(text)
    raise DataError(f"{address.name} has the SRID {srid}, for which spatial_ref_sys holds no readable definition")
