"""From what a user names (a file, a folder, a pattern or a list) to the scenes that it means."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import DataError, redact

RASTER_SUFFIXES = frozenset(
    ".tif .tiff .gtiff .jp2 .j2k .vrt .img .png .jpg .jpeg .webp .bmp .gif .ntf .nitf .bil .bsq .bip .asc".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Source:
    """One scene: a file or a product at `path`, or else `band_files`, which are pairs of a band's name and file."""

    path: str
    band_files: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return redact(self.path)

    def __repr__(self) -> str:
        return f"Source({str(self)!r})"

    def __fspath__(self) -> str:
        return self.path

    @property
    def stem(self) -> str:
        """A name for what is made from this scene."""
        if self.band_files:
            return Path(self.path).absolute().name
        return Path(self.path.partition("?")[0] if is_remote(self.path) else self.path).stem

    @property
    def files(self) -> list[Path]:
        """The files on disk that hold it, without sidecars."""
        paths = [Path(path) for _, path in self.band_files] or [Path(self.path)]
        inside = sorted(file for path in paths if path.is_dir() for file in path.rglob("*"))
        return [path for path in paths + inside if path.is_file()]


SourceLike = Source | str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]]


def is_remote(path: str) -> bool:
    """Whether GDAL must find it: a URL, a /vsi path, or a part of a file such as NETCDF:a.nc:b."""
    return re.match(r"/vsi|[A-Za-z][\w+]+:", path) is not None


def find_rasters(sources: SourceLike | Iterable[SourceLike]) -> list[Source]:
    """The scenes that files, folders and patterns name, each once. Folders are searched at any depth, in order."""
    entries = [sources] if isinstance(sources, Source | str | os.PathLike | Mapping) else list(sources)
    found: dict[object, Source] = {}
    for entry in entries:
        for source in _expand(entry):
            found.setdefault(source.band_files or os.path.abspath(source.path), source)
    if not found:
        raise DataError("The list of rasters is empty")
    return list(found.values())


def one_source(source: SourceLike) -> Source:
    found = find_rasters(source)
    if len(found) > 1:
        raise DataError(f"{source} holds {len(found)} scenes where one is needed: {found[0]}, {found[1]}, ...")
    return found[0]


def missing_file(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(path))


def _expand(entry: SourceLike) -> list[Source]:
    if isinstance(entry, Source):
        return [entry]
    path = os.path.expanduser(entry)
    if os.path.isdir(path):
        files = list(_walk(Path(path)))
    elif os.path.exists(path) or is_remote(path):
        return [Source(path)]
    elif matches := glob.glob(path, recursive=True):
        files = [file for match in sorted(matches) for file in _walk(Path(match))]
    else:
        raise missing_file(path)
    if not files:
        raise DataError(f"{path} holds no raster")
    return [Source(str(file)) for file in files]


def _walk(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _walk(child)
    elif path.suffix.lower() in RASTER_SUFFIXES:
        yield path
