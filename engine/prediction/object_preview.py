"""A small picture of a scene with its objects, built up while the windows go by."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from callbacks import drawing
from engine.files import atomic_path
from engine.prediction.sheets import PREVIEW_SIDE
from imagery import Grid, Objects
from imagery.tiling import Span, Tile


class ObjectPreview:
    def __init__(self, grid: Grid, band_names: Sequence[str], class_names: Sequence[str]) -> None:
        self._scale = min(1, PREVIEW_SIDE / max(grid.height, grid.width))
        height, width = (max(1, round(side * self._scale)) for side in (grid.height, grid.width))
        self._pixels = np.full((len(band_names), height, width), np.nan, np.float32)
        self._outlines = Image.new("RGBA", (width, height))
        self._band_names, self._names = band_names, class_names
        self._colours, self._shown = drawing.class_colours(len(class_names)), set[int]()

    def add_window(self, tile: Tile, image: np.ndarray) -> None:
        (rows, own_rows), (cols, own_cols) = map(self._samples, tile, self._pixels.shape[1:])
        self._pixels[:, rows[:, None], cols] = image[:, own_rows[:, None], own_cols]

    def add_objects(self, objects: Objects) -> None:
        colours = [self._colours[label] for label in objects.labels]
        drawing.draw_outlines(self._outlines, objects.polygons, colours, self._scale)
        self._shown.update(objects.labels.tolist())

    def save(self, path: Path) -> None:
        photo = Image.fromarray(drawing.dimmed(drawing.true_colour(self._pixels, self._band_names)))
        photo.paste(self._outlines, mask=self._outlines)
        legend = [(self._names[label], self._colours[label]) for label in sorted(self._shown)]
        with atomic_path(path) as draft:
            Image.fromarray(drawing.sheet({"": np.asarray(photo)}, legend)).save(draft, "png", compress_level=3)

    def _samples(self, span: Span, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Along one axis, the picture's pixels that show a window, and the window's pixels that they show."""
        sources = ((np.arange(size) + 0.5) / self._scale).astype(int)
        shown = np.flatnonzero((sources >= span.start) & (sources < span.stop))
        return shown, sources[shown] - span.start
