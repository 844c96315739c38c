"""Scores of predicted objects. They are worked out from the records of all ranks, in an order that changes nothing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
import torch
import torch.distributed as dist

from engine.scores import Scores
from imagery.objects import Objects, largest_part
from polygonizers.matching import DETECTION, Pairs, coco_scores, detections, match
from polygonizers.nearest import Segments
from polygonizers.outline_errors import polis

if TYPE_CHECKING:
    from torchmetrics import Metric

SURE = 0.5  # The score from which a prediction counts for precision, recall and F1.


class ObjectScores(Scores):
    """A task calls the `add_` methods that suit it, and gets the scores that follow from those."""

    def __init__(self, metrics: "dict[str, Metric]", device: torch.device, names: Sequence[str]) -> None:
        super().__init__(metrics, device)
        self._names = list(names)
        self._records: dict[Any, list[Any]] = defaultdict(list)

    def add_ranking(self, prefix: str, truth: Objects, found: Objects) -> None:
        """For COCO's AP and AR, with no limit on the detections of an image."""
        hits = detections(_meetings(truth, found), found.scores)
        self._records["ranking", prefix].append((hits, found.labels, truth.labels))

    def add_matching(self, truth: Objects, found: Objects) -> tuple[Objects, Objects]:
        """For precision, recall and F1 at an IoU above 0.5. Returns the pairs."""
        found = found[found.scores >= SURE]
        pairs = match(_meetings(truth, found))
        self._records["counts"].append((len(pairs.iou), len(truth), len(found)))
        return truth[pairs.true], found[pairs.predicted]

    def add_outlines(self, truth: Objects, found: Objects) -> None:
        """For the mean IoU, PoLiS and vertex ratio of pairs, and the IoU that the boxes alone have."""
        if len(truth):
            true, predicted = Segments.of(np.array([*map(largest_part, truth.polygons)])), Segments.of(found.polygons)
            ious = (_iou(truth.polygons, each.polygons) for each in (found, as_boxes(found)))
            rows = np.column_stack([*ious, polis(predicted, true), predicted.counts, true.counts])
            self._records["outlines"].append(rows)

    def compute(self) -> dict[str, float]:
        ranks: list[Any] = [self._records] * (dist.get_world_size() if dist.is_initialized() else 1)
        if dist.is_initialized():
            dist.all_gather_object(ranks, self._records)
        values: dict[str, float] = {}
        for key in sorted({key for rank in ranks for key in rank}, key=str):
            records = [record for rank in ranks for record in rank.get(key, ())]
            if key == "counts":
                values |= _matching_scores(records)
            elif key == "outlines":
                values |= _outline_scores(np.concatenate(records))
            else:
                values |= {key[1] + name: value for name, value in self._ranking_scores(records).items()}
        return values | super().compute()

    def _ranking_scores(self, records: list[tuple[np.ndarray, ...]]) -> dict[str, float]:
        """Means over the classes that occur in the truth."""
        hits, labels, true = map(np.concatenate, zip(*records, strict=True))
        by_class = {
            name: coco_scores(hits[labels == index].astype(DETECTION), int((true == index).sum()))
            for index, name in enumerate(self._names)
            if index in true
        }
        values = {
            key: _ratio(sum(each[key] or 0.0 for each in by_class.values()), len(by_class))
            for key in ("ap", "ap_50", "ap_75", "ar")
        }
        # Not `ap_<name>`, which a class called 50 would turn into `ap_50`.
        named = {f"ap_of_{name}": each["ap"] or 0.0 for name, each in by_class.items()}
        return values | (named if len(self._names) > 2 else {})


def as_boxes(objects: Objects) -> Objects:
    return Objects(objects.boxes, shapely.box(*objects.boxes.T), objects.labels, objects.scores)


def _matching_scores(records: list[tuple[int, int, int]]) -> dict[str, float]:
    pairs, true, found = map(sum, zip(*records, strict=True))
    return {"f1_50": _ratio(2 * pairs, true + found), "precision": _ratio(pairs, found), "recall": _ratio(pairs, true)}


def _outline_scores(rows: np.ndarray) -> dict[str, float]:
    iou, box_iou, distance, vertices, true_vertices = (math.fsum(column) / len(rows) for column in rows.T)
    return {"iou": iou, "box_iou": box_iou, "polis": distance, "vertex_ratio": vertices / true_vertices}


def _meetings(truth: Objects, found: Objects) -> Pairs:
    """The true and predicted objects of one class that meet."""
    true, predicted = shapely.STRtree(found.polygons).query(truth.polygons)
    same = truth.labels[true] == found.labels[predicted]
    true, predicted = true[same], predicted[same]
    return Pairs(true, predicted, _iou(truth.polygons[true], found.polygons[predicted]))


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    common = shapely.area(shapely.intersection(a, b))
    return common / (shapely.area(a) + shapely.area(b) - common)


def _ratio(total: float, count: float) -> float:
    return total / count if count else math.nan
