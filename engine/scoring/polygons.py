"""Two vector files in, polygon scores and a layer of the differences out."""

import logging
import os
from contextlib import nullcontext
from typing import Any

import numpy as np
import shapely
from affine import Affine

from engine.machine import cores
from imagery import DataError, Grid, VectorWriter, is_table, open_raster
from imagery.postgis import SceneKey, is_same_table
from polygonizers import PolygonTally, compare_layers
from polygonizers.metrics import MIN_AREA

from .layers import Layer, Near, from_pixels, local_crs, scored_bounds, scored_ground
from .options import FilePath, Options

log = logging.getLogger(__name__)

PIXEL_SIZE = 0.25
"""Without a grid, the metres that stand for a pixel in the smallest scored area and in the pieces of an outline."""
MOST_THREADS = 8  # Each holds a block of polygons.
CHANGE_FIELDS = {"status": str, "iou": float, "truth_fid": int, "pred_fid": int}


def score_layers(truth_path: str, prediction_path: str, options: Options) -> dict[str, Any]:
    options.refuse("class_field", "ignore", reason="is for rasters. To score one class of polygons, use --truth-where.")
    if options.changes:
        _refuse_overwriting(options.changes, truth_path, prediction_path, options.area)
    near = scored_bounds(options) if is_table(truth_path) or is_table(prediction_path) else None
    truth = Layer.read(truth_path, options.truth_layer, options.truth_where, None, near=near)
    predicted = _read_prediction(prediction_path, options, near)
    grid, unit, pixel = _frame(truth, predicted, options)
    ground = scored_ground(grid, options, shapely.box(0, 0, grid.width, grid.height) if options.grid else None)
    truth.move_to(grid)
    predicted.move_to(grid)
    if ground is not None:
        truth.check_meets(ground, "the ground that is scored")

    tally = PolygonTally()
    crs = truth.crs or predicted.crs or grid.crs
    true_fids, predicted_fids = np.append(truth.fids, -1), np.append(predicted.fids, -1)
    scene = SceneKey.of(*filter(None, (prediction_path, options.grid, options.area)))
    with VectorWriter(options.changes, crs, CHANGE_FIELDS, scene=scene) if options.changes else nullcontext() as writer:
        for block in compare_layers(truth.wkb, predicted.wkb, ground, predicted.values, min(cores(), MOST_THREADS)):
            tally += block.tally
            if writer:
                columns = block.status, block.iou, true_fids[block.true_index], predicted_fids[block.predicted_index]
                writer.write(from_pixels(block.polygons, grid, crs), dict(zip(CHANGE_FIELDS, columns, strict=True)))

    _explain_nothing(tally, truth, predicted, f"{MIN_AREA * pixel**2:g} {unit}²")
    scores = tally.scores()
    polis = None if scores["polis"] is None else scores["polis"] * pixel
    return {**scores, "polis": polis, "overlap": tally.overlap * pixel**2, "unit": unit}


def _read_prediction(path: str, options: Options, near: Near | None) -> Layer:
    field = options.score_field or "score"
    layer = Layer.read(path, options.prediction_layer, options.prediction_where, field, not options.score_field, near)
    if layer.values is None:
        return layer
    try:
        layer.values = np.nan_to_num(np.asarray(layer.values, np.float64), nan=-np.inf)
    except (TypeError, ValueError):
        raise DataError(f"{layer.name}: the field {field!r} must hold numbers") from None
    return layer


def _frame(truth: Layer, predicted: Layer, options: Options) -> tuple[Grid, str, float]:
    """Return the pixels to score in, the unit to report in, and a pixel's side in that unit."""
    if options.grid:
        options.refuse("pixel_size", reason="can't be given with --grid, which has its own")
        return open_raster(options.grid).grid, "px", 1.0
    if options.pixel_size is not None and not 0 < options.pixel_size < np.inf:
        raise ValueError(f"--pixel-size must be above 0, not {options.pixel_size}")
    crs = local_crs(truth, predicted)
    pixel = options.pixel_size or (PIXEL_SIZE if crs else 1.0)
    return Grid(0, 0, crs, Affine.scale(pixel, -pixel)), "m" if crs else "units", pixel


def _refuse_overwriting(output: FilePath, *inputs: Any) -> None:
    for path in filter(None, inputs):
        are_files = os.path.exists(output) and os.path.exists(path)
        if os.path.samefile(output, path) if are_files else is_same_table(output, path):
            raise DataError(f"--changes would overwrite the input {path}")


def _explain_nothing(tally: PolygonTally, truth: Layer, predicted: Layer, smallest: str) -> None:
    for layer, count in ((truth, tally.true), (predicted, tally.predicted)):
        if not count:
            log.warning("%s has no polygon of %s or more on the scored ground", layer.name, smallest)
    if tally.true and tally.predicted and not tally.common_area:
        log.warning("%s and %s cover no common ground. Check that each has the right CRS.", truth.name, predicted.name)
