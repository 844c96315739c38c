"""The arguments of those of the peer's classes that become settings here, and are never built."""

import difflib
import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, ValidationError

from engine.config.peer.notes import Notes, peer_class, unsupported
from engine.errors import ConfigError, suggestion
from engine.settings import Block

_HYDRAS = "_target_", "_convert_", "_recursive_", "hydra"


class Arguments(Block):
    """Declares the keys that have an effect here. The others are listed as not used, unless they look misspelt."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def read(cls, block: Any, where: str, notes: Notes) -> Self:
        prefix = f"{where}." if where else ""
        try:
            arguments = cls.model_validate(block)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            problem = "this key is required" if error["type"] == "missing" else error["msg"].replace("Input", "it", 1)
            raise ConfigError(f"{'.'.join([where, *map(str, error['loc'][:1])]).lstrip('.')}: {problem}.") from None
        absent = cls.model_fields.keys() - block.keys()
        for key, value in (arguments.model_extra or {}).items():
            if difflib.get_close_matches(key, absent, cutoff=0.92):
                raise ConfigError(f"{prefix}{key}: unknown key.{suggestion(key, absent)}")
            if key not in _HYDRAS and value is not None:
                notes.ignored(f"{prefix}{key}")
        return arguments


Kind = TypeVar("Kind", bound=Arguments)


def read_target(block: Any, where: str, kinds: Mapping[str, type[Kind]], nearest: str, notes: Notes) -> Kind:
    """The arguments of a block that names one of the peer's classes in `kinds`."""
    if not isinstance(block, dict) or "_target_" not in block:
        raise ConfigError(f"{where}: it needs a `_target_`: {', '.join(kinds)}.")
    name = peer_class(block) or ""
    if name not in kinds:
        raise unsupported(where, str(block["_target_"]), nearest)
    notes.translated(name)
    return kinds[name].read(block, where, notes)


def files_in(folder: Path, extension: str, recursive: bool = True) -> str:
    """The pattern for them."""
    return str(Path(glob.escape(str(folder)), "**" * recursive, f"*.{extension.lstrip('.')}"))


def without_passwords(node: Any, notes: Notes) -> Any:
    """For a command line, which other users of the machine can see."""
    if not isinstance(node, dict):
        return node
    if node.get("password"):
        notes.differs("the database's password is left out: put it in PGPASSWORD or ~/.pgpass.")
    return {key: without_passwords(value, notes) for key, value in node.items() if key != "password"}


class Database(Arguments):
    database: str
    user: str | None = None
    password: str | None = None
    host: str = "localhost"
    port: int | str = 5432
    geometry_column: str = "geom"

    def address(self, table: str) -> str:
        from imagery.postgis import table_address

        login = self.model_dump(include={"user", "password", "host", "port"}, exclude_none=True)
        return table_address(table, self.geometry_column, dbname=self.database, **login)
