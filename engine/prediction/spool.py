"""A scene's maps on their way from the network to the polygonizer."""

import shutil
import threading
from bisect import bisect_right
from pathlib import Path

import numpy as np
import rasterio
from rasterio.io import MemoryFile

from engine.files import atomic_path
from engine.prediction.legend import NO_MAP, Legend
from imagery import Grid
from imagery.raster_file import GDAL_OPTIONS, Window
from imagery.tiling import Block, Span, Tiling

# How far the network may get ahead of the polygonizer.
LEAD_ROWS = 4096


class AbandonedError(Exception):
    """The rest of the maps will never come."""


class Spool:
    """A raster that one thread writes in blocks while another reads windows of it, both from top to bottom.

    The blocks lie on disk, so memory doesn't depend on the scene's width. Those that have been read are removed,
    unless they are to be kept for a run that takes over after an interruption.
    """

    def __init__(self, folder: Path, grid: Grid, tiling: Tiling, legend: Legend, keep: bool) -> None:
        self.grid, self.band_names = grid, legend.band_names
        self._folder, self._tiling, self._legend, self._keep = folder, tiling, legend, keep
        self._changed = threading.Condition()
        self._rows_ready = self._rows_wanted = self._rows_removed = 0
        self._is_abandoned = False

    @staticmethod
    def rows_kept(folder: Path) -> int:
        """Above this row, an earlier run left every block."""
        return max((int(row.name) for row in folder.glob("*")), default=0)

    def put(self, block: Block, valid: np.ndarray) -> None:
        stored = self._legend.encode(block.maps, valid)
        if not self._legend.finds_objects:
            # Only the winner counts, and rounding must not change which class that is.
            winners = np.arange(len(stored))[:, None, None] == self._legend.winners(block.maps)
            stored = np.where(valid, np.maximum(stored, 1) * winners, stored)
        size = dict(zip(("count", "height", "width"), stored.shape, strict=True))
        layout = {"tiled": True, "blockysize": 64, "interleave": "band", "compress": "zstd", "zstd_level": 1}
        # Through memory, because GDAL doesn't report a disk that fills up while a file is closed.
        with MemoryFile() as memory, atomic_path(self._path(block.row, block.col), durable=self._keep) as draft:
            with memory.open(driver="GTiff", dtype="uint8", transform=self.grid.transform, **size, **layout) as file:
                file.write(stored)
            draft.write_bytes(memory.getbuffer())

    def advance(self, row: int) -> None:
        """Say that all blocks above this row are there, and wait while the reader is too far behind."""
        with self._changed:
            self._rows_ready = row
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_abandoned or row <= self._rows_wanted + LEAD_ROWS)

    def abandon(self) -> None:
        """Either side calls this when it stops, so that the other doesn't wait for it."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def read(self, row: int, col: int, height: int, width: int) -> np.ndarray:
        with self._changed:
            self._rows_wanted = row + height
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_abandoned or row + height <= self._rows_ready)
            if self._is_abandoned:
                raise AbandonedError
        self._remove_above(row)
        stored = np.full((len(self.band_names), height, width), NO_MAP, np.uint8)
        for block_row, top, bottom in _parts(self._tiling.rows, row, height):
            for block_col, left, right in _parts(self._tiling.cols, col, width):
                if (path := self._path(block_row, block_col)).exists():
                    part = Window(top - block_row, left - block_col, bottom - top, right - left)
                    with rasterio.Env(**GDAL_OPTIONS), rasterio.open(path) as file:
                        stored[:, top - row : bottom - row, left - col : right - col] = file.read(window=part.ranges)
        return self._legend.decode(stored)

    def _remove_above(self, row: int) -> None:
        while not self._keep and (span := self._tiling.rows[self._rows_removed]).handover <= row:
            shutil.rmtree(self._folder / str(span.start), ignore_errors=True)
            self._rows_removed += 1

    def _path(self, row: int, col: int) -> Path:
        return self._folder / str(row) / f"{col}.tif"


def _parts(spans: list[Span], first: int, length: int) -> list[tuple[int, int, int]]:
    """For each block that holds some of a range: where the block starts, and where its part starts and stops."""
    after, until = (bisect_right(spans, edge, key=lambda span: span.handover) for edge in (first, first + length - 1))
    return [(s.start, max(s.start, first), min(s.handover, first + length)) for s in spans[after : until + 1]]
