"""An output folder's memory: which files are ours, and what each was made from."""

import contextlib
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import rasterio

from imagery import Raster, Source
from imagery.paths import is_virtual
from imagery.raster_file import GDAL_OPTIONS

log = logging.getLogger(__name__)

Origin = Mapping[str, str]
"""The inputs that an output is made from: each one's `place_of` and `stamp`."""


class Ledger:
    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / ".mansard"
        self._names = self.folder / "names.jsonl"
        self._ours = set(self._names.read_text().splitlines()) if self._names.exists() else set()
        self._origin_log = self.folder / "origins.jsonl"
        self.origins: dict[str, Origin] = dict(_entries(self._origin_log))  # By the name of a group's first file.

    def owns(self, path: Path) -> bool:
        return json.dumps(path.name) in self._ours and path.parent.resolve() == self.output.resolve()

    def claim(self, paths: Iterable[Path]) -> None:
        """Note files before they are written, so that even after a crash they are never taken for the user's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._names.open("a") as file:
            file.writelines(f"{name}\n" for name in sorted({json.dumps(path.name) for path in paths} - self._ours))

    def note_origins(self, origins: Mapping[str, Origin]) -> None:
        if changed := {name: origin for name, origin in origins.items() if origin != self.origins.get(name)}:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._origin_log.open("a") as file:
                file.writelines(f"\n{json.dumps(entry)}" for entry in changed.items())
            self.origins |= changed

    def is_vacated(self, paths: Sequence[Path]) -> bool:
        """Whether these outputs were finished and then taken away. Unfinished ones may still be under way."""
        return self._record(paths).exists() and not any(path.exists() for path in paths)

    def is_finished(self, paths: Sequence[Path], key: str) -> bool:
        try:
            record = json.loads(self._record(paths).read_text())
            return record["key"] == key and all(record["sizes"].get(p.name) == p.stat().st_size for p in paths)
        except (FileNotFoundError, json.JSONDecodeError):
            return False

    def forget(self, paths: Sequence[Path]) -> None:
        """Make way for new outputs. A layer that has changed since we wrote it is someone's work, and is copied."""
        record = self._record(paths)
        for path in paths if record.exists() else ():
            edited = path.stat().st_mtime_ns if path.exists() else 0
            if path.suffix in (".gpkg", ".geojson", ".fgb") and edited > record.stat().st_mtime_ns:
                copy = path.with_suffix(f".edited-{edited // 10**9}{path.suffix}")
                shutil.copy2(path, copy)
                log.warning("%s was changed after it was predicted, so it is kept as %s.", path, copy.name)
        record.unlink(missing_ok=True)

    def finish(self, paths: Sequence[Path], key: str) -> None:
        sizes = {path.name: path.stat().st_size for path in paths}
        # Not waiting for the disk: a record that a crash cuts short only has its outputs made again.
        self._record(paths).write_text(json.dumps({"key": key, "sizes": sizes}))

    def _record(self, paths: Sequence[Path]) -> Path:
        return self.folder / f"{paths[0].name}.json"


def _entries(path: Path) -> Iterator[Any]:
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # A line that a crash cut short.
            yield json.loads(line)


def place_of(source: Source) -> str:
    """A URL's query is left out, since it holds tokens that change."""
    return str(source).partition("?")[0] if is_virtual(source.path) else os.path.realpath(source)


def fingerprint(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def files_behind(raster: Raster) -> list[Path]:
    """The files on disk that a raster is read from, with its sidecars and a VRT's sources."""
    files = set(map(str, raster.source.files))
    with rasterio.Env(**GDAL_OPTIONS):
        for path in {band.file.path for band in raster.bands}:
            with rasterio.open(path) as dataset:
                files.update(dataset.files)
    # GIS programs add statistics and overviews to files that they show. What matters of those is in the grid.
    return [Path(file) for file in sorted(files) if not file.endswith((".aux.xml", ".ovr")) and os.path.isfile(file)]


def stamp(raster: Raster, files: Sequence[Path]) -> str:
    """Changes when any of the `files_behind` a raster does. A remote one always may have."""
    if not raster.source.files:
        return os.urandom(16).hex()
    bands = [(band.nodata, band.scale, band.offset) for band in raster.bands]
    versions = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return fingerprint(versions, raster.native.grid, raster.positions, bands)
