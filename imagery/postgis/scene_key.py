"""What the rows made from an input are filed under, so that the next run finds them."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

from ..paths import is_virtual
from ..redaction import redact

if TYPE_CHECKING:
    from ..rasters import Raster


@dataclass(frozen=True)
class SceneKey:
    """A scene is the same under the same name, or with the same contents: its files may be changed, or moved."""

    name: str
    inputs: "tuple[Raster | str | os.PathLike[str], ...]" = ()

    @classmethod
    def of(cls, *inputs: "Raster | str | os.PathLike[str]") -> Self:
        """Named by whole paths, because 2023/a.tif is not 2024/a.tif."""
        paths = (os.path.expanduser(each if isinstance(each, str | os.PathLike) else each.source) for each in inputs)
        return cls(" ".join(redact(path) if is_virtual(path) else os.path.realpath(path) for path in paths), inputs)

    @cached_property
    def digest(self) -> str:
        """Of every byte, since two years' masks may differ in one house. Without files, the name has to do."""
        parts = [part for each in self.inputs for part in _contents(each)] or [self.name]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _contents(source: "Raster | str | os.PathLike[str]") -> list[object]:
    if isinstance(source, str | os.PathLike):
        return [_digest_of(path)] if os.path.isfile(path := os.path.expanduser(source)) else [SceneKey.of(path).name]
    if is_virtual(source.source.path):  # A URL, or one of many scenes in an archive.
        return [SceneKey.of(source).name]
    return [*map(_digest_of, source.source.files), source.native.transform[:6]]  # A world file may be what places it.


def _digest_of(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
