"""Counts, a window at a time, how often each true value meets each predicted one."""

from collections import Counter
from typing import Any

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize

from imagery import DataError, Grid, is_vector_file, limit_cache, open_classes
from imagery.classes import IGNORE, Value, as_value
from imagery.raster_file import Window

from .confusion import Labels, confusion_scores
from .layers import Layer, scored_ground
from .options import Options

WINDOW = 1024
MOST_VALUES = 1000


class RasterLabels:
    def __init__(self, path: str, grid: Grid | None = None) -> None:
        raster = open_classes(path, grid)
        if 0.9 < 255 * raster.file.scales[0] < 1.1:
            raise DataError(f"{raster.name} holds probabilities, not classes. Score the map or the polygons instead.")
        # Masks often declare their background, or their buildings, to be nodata. The counts will tell.
        doubtful = int(raster.nodata) if raster.nodata in (0, IGNORE) else None
        self._raster = raster if doubtful is None else open_classes(path, grid, keep_nodata=True)
        self.grid = raster.grid
        tags = {key.removeprefix("CLASS_"): name for key, name in raster.tags.items() if key.startswith("CLASS_")}
        names = {value: name for key, name in tags.items() if isinstance(value := as_value(key), int)}
        self.labels = Labels(raster.name, names, doubtful)

    def read(self, window: Window) -> np.ndarray:
        return self._raster.read(*window)


class VectorLabels:
    """Polygons drawn on a raster's pixels: 0 between them, and else 1 + the index of their value."""

    def __init__(self, layer: Layer, raster: RasterLabels) -> None:
        layer.move_to(raster.grid)
        self.layer = layer
        self._codes = np.ones(len(layer.wkb), np.int32)
        values: list[Value | None] = [1]
        if layer.values is not None:
            # A polygon with no value has no class, and its ground is left out.
            given = [None if value is None or value != value else as_value(value) for value in layer.values]
            codes = {value: code for code, value in enumerate(dict.fromkeys(given), 1)}
            self._codes, values = np.array([codes[value] for value in given], np.int32), list(codes)
        self.labels = Labels(layer.name, drawn=values, has_field=layer.values is not None)

    def read(self, window: Window) -> np.ndarray:
        (top, bottom), (left, right) = window.ranges
        x0, y0, x1, y1 = self.layer.bounds.T
        near = np.flatnonzero((y1 > top) & (y0 < bottom))
        near = near[(x1[near] > left) & (x0[near] < right)]
        return _draw(shapely.from_wkb(self.layer.wkb[near]), self._codes[near], window)


def score_pixels(truth_path: str, prediction_path: str, options: Options) -> dict[str, Any]:
    options.refuse("changes", "score_field", "pixel_size", reason="needs polygons as both truth and prediction")
    limit_cache(128)
    truth, predicted, grid = _open(truth_path, prediction_path, options)
    ground = scored_ground(grid, options, shapely.box(0, 0, grid.width, grid.height))
    shapely.prepare(ground)
    if isinstance(truth, VectorLabels):
        truth.layer.check_meets(ground, predicted.labels.name)

    counts: Counter[tuple[int, int]] = Counter()
    for window in Window(0, 0, grid.height, grid.width).pieces(WINDOW):
        (top, bottom), (left, right) = window.ranges
        box = shapely.box(left, top, right, bottom)
        if not shapely.intersects(ground, box):
            continue
        true, found = truth.read(window), predicted.read(window)
        if not shapely.covers(ground, box):
            scored = _draw(np.array([ground & box]), np.ones(1, np.int32), window) > 0
            true, found = true[scored], found[scored]
        counts.update(_count(true.ravel(), found.ravel()))
        for side, source in enumerate((truth, predicted)):
            if len({pair[side] for pair in counts}) > MOST_VALUES:
                raise DataError(f"{source.labels.name} holds over {MOST_VALUES} values, so they can't be classes")
    return confusion_scores(counts, truth.labels, predicted.labels, options.ignore)


def _open(
    truth: str, prediction: str, options: Options
) -> tuple[RasterLabels | VectorLabels, RasterLabels | VectorLabels, Grid]:
    """Bring both to the prediction's grid, or to the truth's where the prediction has none."""
    if is_vector_file(prediction):
        options.refuse("truth_layer", "truth_where", reason="is for a vector file")
        raster = RasterLabels(truth)
        near = raster.grid.crs, raster.grid.bounds
        layer = Layer.read(
            prediction, options.prediction_layer, options.prediction_where, options.class_field, near=near
        )
        return raster, VectorLabels(layer, raster), raster.grid
    options.refuse("prediction_layer", "prediction_where", reason="is for a vector file")
    raster = RasterLabels(prediction)
    if is_vector_file(truth):
        near = raster.grid.crs, raster.grid.bounds
        layer = Layer.read(truth, options.truth_layer, options.truth_where, options.class_field, near=near)
        return VectorLabels(layer, raster), raster, raster.grid
    options.refuse("truth_layer", "truth_where", "class_field", reason="is for a vector file")
    return RasterLabels(truth, raster.grid), raster, raster.grid


def _draw(shapes: np.ndarray, codes: np.ndarray, window: Window) -> np.ndarray:
    """Give each pixel the code of the last shape that holds its centre."""
    parts, index = shapely.get_parts(shapes, return_index=True)
    solid = (shapely.get_dimensions(parts) == 2) & (shapely.length(parts) > 0)
    pixels = np.zeros((window.height, window.width), np.int32)
    if solid.any():
        shift = Affine.translation(window.col, window.row)
        rasterize(zip(parts[solid], codes[index[solid]].tolist(), strict=True), out=pixels, transform=shift)
    return pixels


def _count(true: np.ndarray, found: np.ndarray) -> dict[tuple[int, int], int]:
    """Count runs of equal pairs instead of pixels: maps have far fewer, whatever their values are."""
    if not len(true):
        return {}
    starts = np.append(0, np.flatnonzero((true[1:] != true[:-1]) | (found[1:] != found[:-1])) + 1)
    (rows, row), (cols, col) = (np.unique(values[starts], return_inverse=True) for values in (true, found))
    pairs, pair = np.unique(row * len(cols) + col, return_inverse=True)
    totals = np.bincount(pair, np.diff(starts, append=len(true))).astype(np.int64)
    keys = zip(rows[pairs // len(cols)].tolist(), cols[pairs % len(cols)].tolist(), strict=True)
    return dict(zip(keys, totals.tolist(), strict=True))
