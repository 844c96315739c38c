"""PostGIS tables in place of vector files. psycopg is imported only when one is opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ..errors import DataError
from .address import EXAMPLE, Address, is_same_table, is_table, table_address
from .scene_key import SceneKey

if TYPE_CHECKING:
    from .writing import TableWriter

__all__ = ["SceneKey", "is_same_table", "is_table", "open_table", "table_address"]


@contextmanager
def open_table(address: str, layer: str | None = None) -> Iterator["TableWriter"]:
    """A table to write to, which need not exist yet."""
    from .database import connect
    from .writing import TableWriter

    parsed = Address.parse(address, layer)
    if not parsed.table:
        raise DataError(f"{parsed.name} names no table to write to. The form is {EXAMPLE}")
    with connect(parsed) as connection:
        yield TableWriter(connection, parsed)
