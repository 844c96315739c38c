"""Polygon metrics during validation, so that a checkpoint can be chosen by the outlines that it gives."""

import logging
import math
from typing import Any

import numpy as np
import shapely
import torch
from rasterio.features import shapes
from torch.utils.data import Subset

from engine import Event, Handler, State, on
from engine.errors import ConfigError
from polygonizers import FRAME_FIELD_BANDS, PolygonTally, compare_polygons, make_method, polygonize
from polygonizers.maps import FIELD_BANDS

log = logging.getLogger(__name__)

LOGGED = "quality", "f1_50", "f1_75", "c_iou", "vertex_ratio", "polis", "angle"


class PolygonScores(Handler):
    """Polygonizes each window of the validation and test data, and logs `quality/val` and its companions.

    A building counts in the one window that holds a certain point inside it, and is scored as far as that reaches.
    """

    def __init__(self, method: str = "walls", threshold: float = 0.5) -> None:
        if not make_method(method, threshold=threshold).finds_objects:
            raise ValueError(f"PolygonScores scores objects, which the method {method!r} doesn't find")
        self.method, self.threshold = method, threshold
        self._tally = PolygonTally()
        self._unscored = False

    @on(Event.EVAL_START, phase=("sanity", "val", "test"))
    def start(self, state: State) -> None:
        self._tally, self._unscored = PolygonTally(), False
        if state.phase != "test" and (problem := _problem(_dataset(state))):
            raise ConfigError(f"PolygonScores can't score the validation data: {problem}")

    @on(Event.EVAL_BATCH_END, phase=("sanity", "val", "test"))
    def add_batch(self, state: State) -> None:
        dataset = _dataset(state)
        if _problem(dataset):
            self._unscored = True
            return
        _refuse_moved_windows(state, dataset)
        maps, names = _maps(state)
        known = getattr(state.task, "preprocessing", None)
        pixel_size = known.pixel_size / math.sqrt(math.prod(known.zoom)) if known and known.pixel_size else None
        for window, valid, index in zip(maps, state.batch["valid"].cpu().numpy(), state.batch["index"], strict=True):
            if valid.any():
                method = make_method(self.method, threshold=self.threshold)
                found = polygonize(window, names, ground=pixel_size, method=method).geometries
                self._tally += _tally_window(dataset.outlines(int(index)), found, valid)

    @on(Event.EVAL_END, phase=("val", "test"))
    def log_scores(self, state: State) -> None:
        tallies, unscored = zip(*state.trainer.world.gather((self._tally, self._unscored)), strict=True)
        if any(unscored):  # A finished training is not failed for this.
            log.warning("PolygonScores leaves the test data unscored: it needs a SceneDataset with vector labels.")
            return
        scores = sum(tallies, PolygonTally()).scores()
        for name in LOGGED:
            # A model that has found nothing yet has no such mean. NaN is never taken for a best value.
            state.log(f"{name}/{state.phase}", np.nan if scores[name] is None else scores[name])


def _dataset(state: State) -> Any:
    dataset = getattr(state.eval_loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _problem(dataset: Any) -> str | None:
    if not getattr(dataset, "has_outlines", False):
        return (
            "it has no true outlines. Use a SceneDataset whose `labels` are vectors, with no `samples_per_epoch` and "
            "no warp in its `augmentation_list`."
        )
    if len(dataset.class_names) > 2:
        return f"it needs one class of objects, but the labels have {', '.join(dataset.class_names)}."
    return None


def _refuse_moved_windows(state: State, dataset: Any) -> None:
    """A flip or a crop would move the maps away from the outlines."""
    if getattr(state.task, "augmentation", {}).get("val" if state.phase == "sanity" else state.phase):
        for mask, index in zip(state.batch["mask"].cpu(), state.batch["index"], strict=True):
            if not torch.equal(mask == 1, dataset[int(index)]["mask"] == 1):
                raise ConfigError(
                    "PolygonScores can't score windows that the evaluation data's augmentation has moved."
                )


def _maps(state: State) -> tuple[np.ndarray, list[str]]:
    seg, field = state.outputs["seg"], state.outputs.get("crossfield")
    if hasattr(state.model, "seg_channels"):
        names = [FRAME_FIELD_BANDS[channel] for channel in state.model.seg_channels]  # type: ignore[union-attr]
    elif field is not None:
        names = list(FRAME_FIELD_BANDS[: seg.shape[1]])
    else:
        seg, names = seg[:, -1:], ["interior"]
    if field is not None:
        seg, names = torch.cat([seg, field], dim=1), [*names, *FIELD_BANDS]
    return seg.detach().float().cpu().numpy(), names


def _tally_window(truth: np.ndarray, found: np.ndarray, valid: np.ndarray) -> PolygonTally:
    # Rounded, and nudged off the pixels' borders, so that every window takes the same pixel for a building's own.
    inside = shapely.point_on_surface(shapely.transform(truth, lambda xy: np.round(xy * 1024) / 1024))
    col, row = np.floor(shapely.get_coordinates(inside) + 1e-6).astype(np.intp).T
    own = (row >= 0) & (row < valid.shape[0]) & (col >= 0) & (col < valid.shape[1])
    own[own] = valid[row[own], col[own]]
    tally = compare_polygons(truth, found, _ground(valid), counted=(own, np.ones(len(found), bool))).tally
    tally.detections.clear()  # Only AP needs them, and they alone would grow with the data.
    return tally


def _ground(valid: np.ndarray) -> shapely.Geometry:
    """The outline of the scored pixels, without the steps that would add vertices to every building that it cuts."""
    parts = [shapely.geometry.shape(part) for part, _ in shapes(valid.view(np.uint8), valid)]
    return shapely.union_all(shapely.simplify(parts, 1.0))
