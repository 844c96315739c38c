"""An output folder's memory: which files are ours, and what each was made from."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import rasterio

from engine.files import write_text
from imagery import Raster
from imagery.raster_file import GDAL_OPTIONS

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output / ".mansard"
        self._names = self.folder / "names.jsonl"
        self._ours = set(self._names.read_text().splitlines()) if self._names.exists() else set()

    def owns(self, path: Path) -> bool:
        return json.dumps(path.name) in self._ours and path.parent.resolve() == self.output.resolve()

    def claim(self, paths: Iterable[Path]) -> None:
        """Note files before they are written, so that even after a crash they are never taken for the user's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._names.open("a") as file:
            file.writelines(f"{name}\n" for name in sorted({json.dumps(path.name) for path in paths} - self._ours))

    def is_finished(self, paths: Sequence[Path], key: str) -> bool:
        try:
            record = json.loads(self._record(paths).read_text())
            return record["key"] == key and all(record["sizes"].get(p.name) == p.stat().st_size for p in paths)
        except FileNotFoundError:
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
        write_text(self._record(paths), json.dumps({"key": key, "sizes": sizes}))

    def _record(self, paths: Sequence[Path]) -> Path:
        return self.folder / f"{paths[0].name}.json"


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


def stamp(raster: Raster) -> str:
    """Changes when any file behind a raster does. A remote one always may have."""
    if not raster.source.files:
        return os.urandom(16).hex()
    bands = [(band.nodata, band.scale, band.offset) for band in raster.bands]
    versions = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files_behind(raster)]
    return fingerprint(versions, raster.native.grid, raster.positions, bands)
