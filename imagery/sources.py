"""From what a user names (a file, a folder, a pattern or a list) to the scenes that it means."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .archives import file_on_disk, is_archive, members
from .band_files import SIZE_FOLDERS, find_stacks, scene_folder
from .errors import DataError
from .paths import existing_path, is_hidden, is_virtual, matching_paths, suffix_of, without_query
from .products import is_product_archive, sentinel2_metadata
from .raster_file import RasterFile
from .redaction import redact

log = logging.getLogger(__name__)

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif")
MAP_SUFFIXES = (".tif", ".tiff", ".gtiff", ".jp2", ".j2k", ".vrt", ".img", ".ntf", ".nitf", ".bil", ".bsq", ".asc")
# Listed so that they are refused by name, not passed over, where GDAL lacks their drivers.
RASTER_SUFFIXES = (*PICTURE_SUFFIXES, *MAP_SUFFIXES, ".ecw", ".sid")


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
        if self.band_files and not os.path.isfile(self.path):
            return os.path.basename(os.path.abspath(self.path))
        name = without_query(self.path) if is_virtual(self.path) else Path(self.path).absolute()
        return name.stem.removesuffix(".SAFE")

    @property
    def files(self) -> list[Path]:
        """The files on disk that hold its pixels."""
        names = [path for _, path in self.band_files] or [self.path, *_parts_of(self.path)]
        paths = [Path(name) for name in dict.fromkeys(map(file_on_disk, names))]
        inside = sorted(file for path in paths if path.is_dir() for file in path.rglob("*"))
        return [path for path in paths + inside if path.is_file()]


SourceLike = Source | str | os.PathLike[str] | Mapping[str, str | os.PathLike[str]]


def find_rasters(sources: SourceLike | Iterable[SourceLike]) -> list[Source]:
    """The scenes in files, folders, archives and patterns, each once. A mapping names one scene's band files."""
    entries = [sources] if isinstance(sources, Source | str | os.PathLike | Mapping) else list(sources)
    if not entries:
        raise DataError("The list of rasters is empty")
    found: dict[Source, Source] = {}
    for entry in entries:
        for source in _expand(entry):
            found.setdefault(Source(os.path.abspath(source.path), source.band_files), source)
    # A shell hands over B*.jp2 as a list of files.
    return _with_stacks(list(found.values())) if len(entries) > 1 else list(found.values())


def one_source(source: SourceLike) -> Source:
    if isinstance(source, str) and os.path.isfile(source) and not is_archive(source):  # Tiles, by the thousand.
        return Source(source)
    found = find_rasters(source)
    if len(found) > 1:
        raise DataError(f"{source} holds {len(found)} scenes where one is needed: {found[0]}, {found[1]}, ...")
    return found[0]


def _expand(entry: SourceLike) -> list[Source]:
    if isinstance(entry, Source):
        return [entry]
    if isinstance(entry, Mapping) and entry:
        band_files = tuple((str(name), existing_path(path)) for name, path in entry.items())
        return [Source(band_files[0][1], band_files)]
    if not isinstance(entry, str | os.PathLike) or not os.fspath(entry):
        raise DataError(f"A raster is named by a file, a folder or a pattern, not by {entry!r}")
    path = os.path.expanduser(entry)
    if not os.path.exists(path) and (matches := matching_paths(path)):
        found = _among(matches)
    elif os.path.isdir(existing_path(path)) or is_archive(path):
        found = scenes_inside(path)
    else:
        return [Source(path)]
    if not found:
        raise DataError(f"{path} holds no raster. These suffixes are looked for: {' '.join(RASTER_SUFFIXES)}")
    return found


def scenes_inside(container: str) -> list[Source]:
    """The scenes in an archive, or in a folder and its subfolders."""
    if sentinel2_metadata(container):
        return [Source(container)]
    return _among(members(container) if is_archive(container) else _listing(container), container)


def _listing(folder: str) -> list[str]:
    paths = []
    for entry in os.scandir(folder):
        paths += _listing(entry.path) if entry.name in SIZE_FOLDERS and entry.is_dir() else [entry.path]
    return paths


def _among(paths: list[str], container: str | None = None) -> list[Source]:
    paths = sorted(path for path in paths if not is_hidden(path))
    files = _without_copies([path for path in paths if suffix_of(path) in RASTER_SUFFIXES and not os.path.isdir(path)])
    found = _with_stacks([Source(file) for file in files])
    if container and len(found) == 1 and found[0].band_files:
        found = [Source(container, found[0].band_files)]
    folders = [path for path in paths if os.path.isdir(path)]
    unpacked = {Source(folder).stem for folder in folders}
    for folder in folders:
        found += scenes_inside(folder)
    for archive in filter(is_archive, paths):
        if Source(archive).stem not in unpacked:
            found += _products_in(archive)
    return found


def _products_in(archive: str) -> list[Source]:
    try:
        return scenes_inside(archive) if is_product_archive(archive) else []
    except DataError:
        # A broken download fails when it is opened, without stopping the search for others.
        return [Source(archive)]


def _parts_of(path: str) -> list[str]:
    """The files that a VRT refers to. A broken one has none, and fails when it is opened."""
    try:
        return RasterFile(path).files()[1:] if suffix_of(path) == ".vrt" else []
    except DataError:
        return []


def _without_copies(files: list[str]) -> list[str]:
    """Leave out the parts of a VRT that is among the files, and the picture that previews a map of the same name."""
    maps = {os.path.splitext(file)[0] for file in files if suffix_of(file) in MAP_SUFFIXES}
    parts = {os.path.abspath(part) for file in files for part in _parts_of(file)}
    previews = {file for file in files if suffix_of(file) in PICTURE_SUFFIXES and os.path.splitext(file)[0] in maps}
    copies = previews | {file for file in files if os.path.abspath(file) in parts}
    if copies:
        log.info("Left out %d previews and parts of a VRT, such as %s", len(copies), redact(min(copies)))
    return [file for file in files if file not in copies]


def _with_stacks(sources: list[Source]) -> list[Source]:
    """Join band files into scenes. Other files with such a scene's name are its previews and quality layers."""
    stacks = {stack[0].scene: stack for stack in find_stacks(s.path for s in sources if not s.band_files)}
    if not stacks:
        return sources
    prefixes: dict[str, list[str]] = {}
    for folder, before, _ in stacks:
        prefixes.setdefault(folder, []).append(before)

    def stands_alone(source: Source) -> bool:
        taken = tuple(prefixes.get(scene_folder(source.path), ()))
        return bool(source.band_files) or not os.path.basename(source).startswith(taken)

    others = list(filter(stands_alone, sources))
    used = {file.path for stack in stacks.values() for file in stack} | {source.path for source in others}
    if unused := [str(source) for source in sources if source.path not in used]:
        log.info("Left out %d files that lie among a scene's band files, such as %s", len(unused), unused[0])
    for (folder, before, after), stack in sorted(stacks.items()):
        name = (before + after).strip("_-. ")
        others.append(Source(os.path.join(folder, name) if name else folder, tuple((f.band, f.path) for f in stack)))
    return others
