"""A table's address: libpq's URL, with the parameters `table` and `geometry` added."""

import re
from dataclasses import dataclass, field
from typing import Self, TypeGuard
from urllib.parse import quote, unquote, urlencode

from ..errors import DataError
from ..redaction import redact

EXAMPLE = "postgresql://user@host:5432/database?table=schema.name"
LONGEST_NAME = 63  # Bytes. PostgreSQL cuts a longer name short, and so might take another table for it.
_HOST = r"(?:\[[^\]@]*\]|[\w.%-]*)(?::\d+)?"
# The credentials are taken out here: libpq would read the end of p@ss as a host, look it up, and quote it in its error.
_URL = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:/?]*)(?::(?P<password>.*?))?@)??"
    rf"(?P<server>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?(?P<query>[a-z_]+=.*))?"
)
_QUALIFIED = re.compile(r'(?:("(?:[^"]|"")+"|[^".]+)\.)?(.+)', re.DOTALL)


def is_table(path: object) -> TypeGuard[str]:
    """Other tools' spellings count too, so that they get a message that shows ours."""
    return isinstance(path, str) and re.match(r"postgres(ql)?(\+\w+)?:|PG:", path) is not None


def is_same_table(first: object, second: object) -> bool:
    """As far as the addresses alone tell."""
    if not (is_table(first) and is_table(second)):
        return False
    a, b = Address.parse(first), Address.parse(second)
    places = [(each.server, each.keywords.get("dbname"), each.schema or "public", each.table) for each in (a, b)]
    return places[0] == places[1]


def table_address(table: str | None, geometry: str | None = None, **connection: object) -> str:
    """The address of a table, from libpq's keywords: `host`, `port`, `dbname`, `user`, `password` and so on."""
    given = {**connection, "table": table, "geometry": geometry}
    return "postgresql://?" + urlencode({k: v for k, v in given.items() if v not in (None, "")}, quote_via=quote)


@dataclass(frozen=True)
class Address:
    name: str  # For messages.
    server: str  # A URL with no credentials and no parameters.
    keywords: dict[str, str] = field(repr=False)
    schema: str | None
    table: str | None
    geometry: str | None

    @classmethod
    def parse(cls, text: str, layer: str | None = None) -> Self:
        """`layer` may name the table, as it would a layer of a file."""
        if not (url := _URL.fullmatch(text)):
            # It isn't shown, because there is no telling which part of it is the password.
            raise ValueError(f"A PostGIS table is named as {EXAMPLE}, and this address has another form")
        pairs = [pair.split("=", 1) for pair in re.split(r"&(?=[a-z_]+=)", url["query"] or "") if pair]
        given = {"user": url["user"], "password": url["password"]} | dict(pairs)
        keywords = {key: unquote(value) for key, value in given.items() if value}
        name, table = redact(text), keywords.pop("table", None)
        if table and layer and table != layer:
            raise DataError(f"{name} names its table, so `layer` can't be {layer!r}")
        if layer and not table:
            name, table = f"{name}{'&' if pairs else '?'}table={layer}", str(layer)
        parts = _QUALIFIED.fullmatch(table or "")
        schema, table = map(_unquoted, parts.groups()) if parts else (None, None)
        geometry = keywords.pop("geometry", None)
        if long := [part for part in (schema, table, geometry) if part and len(part.encode()) > LONGEST_NAME]:
            raise DataError(f"{name}: {long[0]!r} is longer than the {LONGEST_NAME} bytes that PostgreSQL allows")
        return cls(name, f"postgresql://{url['server']}", keywords, schema, table, geometry)


def _unquoted(name: str | None) -> str | None:
    return name[1:-1].replace('""', '"') if name and re.fullmatch(r'".+"', name) else name
