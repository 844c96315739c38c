"""Writing one input's rasters, on its own grid, from the blocks of the scene that it is part of."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from engine.files import atomic_path
from engine.prediction.area import Area
from engine.prediction.legend import NO_MAP, Legend
from imagery import Grid, Raster, RasterWriter
from imagery.mosaic import placement
from imagery.raster_file import GDAL_OPTIONS, Window
from imagery.tiling import Block, Span

PREVIEW_SIDE = 1024
PIECE_SIDE = 2048  # An input may be many times finer than the scene, and its part of a block as much larger.


class SheetWriter:
    """`paths` are those of the classes, the preview and, if they are wanted, the maps."""

    def __init__(self, sheet: Raster, scene: Grid, paths: Sequence[Path], legend: Legend, area: Area | None) -> None:
        self.sheet, self.scene, self.paths, self.legend, self.area = sheet, scene, paths, legend, area
        self._to_scene = placement(sheet.grid, scene)
        names = {f"CLASS_{value}": name for value, name in legend.classes.items()}
        colours = None if legend.dtype == "int32" else legend.colours
        self._classes = RasterWriter(
            _draft(paths[0]), sheet.grid, ["class"], legend.dtype, legend.nodata, colours=colours, tags=names
        )
        self._maps = None
        if len(paths) > 2:
            self._maps = RasterWriter(
                _draft(paths[2]),
                sheet.grid,
                legend.band_names,
                "uint8",
                NO_MAP,
                scales=legend.scales,
                offsets=legend.offsets,
            )

    def add(self, block: Block, valid: np.ndarray | None = None) -> None:
        """Write the pixels whose centres the block holds. `valid` spares a second reading where the grids agree."""
        a, _, c, _, e, f = self._to_scene[:6]
        top, bottom = _share(block.tile.rows, e, f, self.scene.height, self.sheet.height)
        left, right = _share(block.tile.cols, a, c, self.scene.width, self.sheet.width)
        for piece in Window(top, left, bottom - top, right - left).pieces(PIECE_SIDE):
            rows, cols = (np.arange(*span) + 0.5 for span in piece.ranges)
            maps = _sample(block.extended, rows * e + f - 0.5 - block.row, axis=1)
            maps = _sample(maps, cols * a + c - 0.5 - block.col, axis=2)
            if valid is None:
                has_data = ~np.isnan(self.sheet.read(*piece)[0])
                has_data &= self.area.mask(self.sheet.grid, piece) if self.area else True
            else:
                has_data = valid[piece.slices_in(Window(*block.tile.window))]
            self._classes.write(piece.row, piece.col, self.legend.labels(maps, has_data)[None])
            if self._maps:
                self._maps.write(piece.row, piece.col, self.legend.encode(maps, has_data))

    @property
    def is_empty(self) -> bool:
        return not self._classes.written

    def publish(self) -> None:
        for writer, path in zip((self._classes, self._maps), self.paths[::2], strict=False):
            assert writer is not None
            with atomic_path(path) as draft:
                writer.save(draft)
                # What a GIS has noted about an earlier file of this name would be shown for the new one.
                for sidecar in (".aux.xml", ".ovr"):
                    Path(f"{path}{sidecar}").unlink(missing_ok=True)
        self._write_preview()

    def discard(self) -> None:
        for path in self.paths:
            _draft(path).unlink(missing_ok=True)

    def _write_preview(self) -> None:
        shrink = max(1, max(self.sheet.height, self.sheet.width) / PREVIEW_SIDE)
        shape = max(1, round(self.sheet.height / shrink)), max(1, round(self.sheet.width / shrink))
        with rasterio.Env(**GDAL_OPTIONS), rasterio.open(self.paths[0], GEOREF_SOURCES="NONE") as classes:
            labels = classes.read(1, out_shape=shape)
        colours = self.legend.colours
        indices = np.zeros(shape, np.uint8)
        for index, value in enumerate(colours, 1):
            indices[labels == value] = index
        picture = Image.fromarray(indices)
        picture.putpalette(np.array([(0, 0, 0), *colours.values()], np.uint8).tobytes())
        with atomic_path(self.paths[1], durable=False) as draft:
            picture.save(draft, "png", transparency=0, compress_level=3)


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def _share(span: Span, scale: float, shift: float, scene_size: int, size: int) -> tuple[int, int]:
    """Along one axis, the sheet's pixels from the centre of a block's first pixel to that of the next block's."""

    def first_from(edge: int) -> int:
        if edge in (0, scene_size):
            return size if edge else 0
        return min(max(math.ceil((edge + 0.5 - shift) / scale - 0.5), 0), size)

    return first_from(span.start), first_from(span.handover)


def _sample(values: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    """Interpolate linearly along an axis."""
    positions = positions.clip(0, values.shape[axis] - 1)
    lower = positions.astype(int)
    if (positions == lower[0] + np.arange(len(lower))).all():
        return values[(slice(None),) * axis + (slice(lower[0], lower[-1] + 1),)]
    share = (positions - lower).astype(np.float32).reshape((-1, 1) if axis == 1 else -1)
    below, above = values.take(lower, axis), values.take(lower + 1, axis, mode="clip")
    return below + (above - below) * share
