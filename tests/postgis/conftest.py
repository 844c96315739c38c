import os
import uuid
from dataclasses import dataclass
from urllib.parse import quote, urlencode

import pytest
import shapely

from tests.commands.conftest import config, folder, town, train  # noqa: F401

PASSWORD = "hunter p@ss/w#rd:?;'&%zz"


@dataclass
class Database:
    """Call it for the address of a table. `sql` runs as the ordinary role that the addresses name."""

    socket: str
    name: str
    connection: object
    admin: object
    password = PASSWORD

    def __call__(self, table, **more):
        server = f"{self.name}:{PASSWORD}@{quote(self.socket, safe='')}:5432/{self.name}"
        return f"postgresql://{server}" + bool(table) * f"?{urlencode({'table': table, **more}, quote_via=quote)}"

    def sql(self, query, *values):
        cursor = self.connection.execute(query, values or None)
        return cursor.fetchall() if cursor.description else None

    def load(self, table, shapes, srid):
        self.sql(f"CREATE TABLE {table} (id serial PRIMARY KEY, geom geometry(Geometry, {srid}))")
        query = f"INSERT INTO {table} (geom) SELECT ST_GeomFromWKB(unnest(%s::bytea[]), {srid})"
        self.sql(query, shapely.to_wkb(shapes).tolist())
        return self(table)

    def shapes(self, table):
        return shapely.from_wkb([wkb for [wkb] in self.sql(f"SELECT ST_AsBinary(geom) FROM {table} ORDER BY fid")])


@pytest.fixture(scope="session")
def database():
    if not (socket := os.environ.get("MANSARD_TEST_POSTGIS")):
        pytest.skip("no PostGIS server: run the tests under .ci/postgis")
    import psycopg

    name, server = f"test_{uuid.uuid4().hex}", {"host": socket, "port": 5432, "autocommit": True}
    with psycopg.connect(**server, user="postgres", dbname="postgres") as root:
        root.execute(psycopg.sql.SQL(f"CREATE ROLE {name} LOGIN PASSWORD {{}}").format(PASSWORD))
        root.execute(f"CREATE DATABASE {name} OWNER {name}")
        with (
            psycopg.connect(**server, user=name, dbname=name, password=PASSWORD) as connection,
            psycopg.connect(**server, user="postgres", dbname=name) as admin,
        ):
            admin.execute(f"GRANT ALL ON SCHEMA public TO {name}")
            yield Database(socket, name, connection, admin)
        root.execute(f"DROP DATABASE {name} WITH (FORCE)")
        root.execute(f"DROP ROLE {name}")


@pytest.fixture
def db(database):
    """A database with no tables."""
    yield database
    database.admin.execute(f"DROP OWNED BY {database.name} CASCADE; GRANT ALL ON SCHEMA public TO {database.name}")
