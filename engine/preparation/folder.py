"""An output folder's memory: which files are ours, what they were made from, and how far the work has come."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from engine.files import atomic_path, write_text
from engine.preparation.records import Scene, Tile
from imagery.classes import Classes, some
from imagery.fingerprints import fingerprint
from imagery.raster_file import Window

log = logging.getLogger(__name__)

RECORDS = ".mansard-prepare"


class Folder:
    """Tiles are saved here before they are made, so that even after a crash no file of ours passes for the user's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._plan, self._journal, self._digests_file = (
            path / RECORDS / name for name in ("plan.json", "journal", "digests.json")
        )
        plan = json.loads(self._plan.read_bytes()) if self._plan.exists() else {}
        self.scenes = [
            Scene(**scene | {"tiles": [Tile(**tile | {"window": Window(*tile["window"])}) for tile in scene["tiles"]]})
            for scene in plan.get("scenes", ())
        ]
        classes = [Classes(tuple(names), dict(indices)) for names, indices in plan.get("classes", ())]
        # Without and with an assumed meaning of 255.
        self.classes = (classes[0], classes[1]) if classes else None
        # Files of ours that no tile needs any more.
        self.stale: list[str] = plan.get("stale", [])
        # The last two versions of each index and picture: a crash may come between noting one and writing it.
        self._digests = json.loads(self._digests_file.read_bytes()) if self._digests_file.exists() else {}
        self._read_journal()

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator["Folder"]:
        """Runs into one folder take turns. Each has use for all the cores anyway."""
        (path / RECORDS).mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / RECORDS / "lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Waiting for another run that is writing to %s.", path)
            lock.acquire()
        try:
            yield cls(path)
        finally:
            lock.release()

    def own_files(self) -> set[str]:
        return {*self.stale, *self._digests, *(file for scene in self.scenes for file in scene.files)}

    def has_written(self, name: str) -> bool:
        return name in self._digests

    def save(self) -> None:
        classes = [(each.names, list(each.indices.items())) for each in self.classes or ()]
        write_text(
            self._plan, json.dumps({"scenes": self.scenes, "stale": self.stale, "classes": classes}, default=vars)
        )
        self._journal.unlink(missing_ok=True)

    def note_made(self, tile: Tile) -> None:
        with self._journal.open("a") as journal:
            journal.write(json.dumps([tile.name, tile.key, tile.class_count, tile.fingerprints]) + "\n")

    def _read_journal(self) -> None:
        if self._journal.exists():
            # What follows the last line break is half a line at most.
            lines = self._journal.read_text().split("\n")[:-1]
            made = {(name, key): result for name, key, *result in map(json.loads, lines)}
            for tile in (tile for scene in self.scenes for tile in scene.tiles):
                if result := made.get((tile.name, tile.key)):
                    tile.class_count, tile.fingerprints = result

    def fingerprints(self) -> dict[str, str]:
        """Of the files of the tiles that are made."""
        tiles = (tile for scene in self.scenes for tile in scene.tiles if tile.class_count)
        return {file: mark for tile in tiles for file, mark in zip(tile.files.values(), tile.fingerprints, strict=True)}

    def keep_edits(self, earlier: dict[str, str]) -> None:
        """Save what someone has changed in the files that are about to go. `earlier` are the former `fingerprints`."""
        going = {self.path / file: earlier[file] for file in sorted(earlier.keys() - self.fingerprints().keys())}
        paths = (path for path in going if path.is_file() and path.stat().st_size)
        _keep_copies([path for path in paths if fingerprint([path]) != going[path]])

    def remove_stale(self) -> None:
        for file in self.stale:
            (self.path / file).unlink(missing_ok=True)
        for name in {os.path.dirname(file) for file in self.stale}:
            with suppress(OSError):  # Unless it is empty, it stays.
                (self.path / name).rmdir()
        self.stale = []

    def require_free(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.path / name) and not self.has_written(name):
                raise ValueError(
                    f"{self.path / name} is not from `mansard prepare`, and would be replaced. Move it, or choose "
                    "another output folder or index name."
                )

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Give a draft of an index or picture. One changed since we wrote it is someone's work, and is kept."""
        self.require_free([name])
        path = self.path / name
        with atomic_path(path) as draft:
            yield draft
            digests = [fingerprint([file]) for file in (path, draft) if file.exists()]
            if path.exists() and digests[0] not in (*self._digests[name], digests[1]):
                _keep_copies([path])
            self._digests[name] = digests
            write_text(self._digests_file, json.dumps(self._digests))


def _keep_copies(edited: list[Path]) -> None:
    copies = [path.with_suffix(f".edited-{int(path.stat().st_mtime)}{path.suffix}") for path in edited]
    for path, copy in zip(edited, copies, strict=True):
        shutil.copy2(path, copy)
    if copies:
        log.warning(
            "Prepared files that were edited since have to be replaced. Your work is kept as %s.", some(copies, 3)
        )
