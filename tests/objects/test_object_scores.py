import math

import numpy as np
import pytest
import shapely
import torch

from engine.tasks.object_scores import ObjectScores
from imagery import Objects

NAMES = ["background", "house", "shed", "absent"]


def new_scores():
    return ObjectScores({}, torch.device("cpu"), NAMES)


def test_ap_is_that_of_pycocotools():
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    rng, scores, true_rows, found_rows = np.random.default_rng(0), new_scores(), [], []
    for image, count in enumerate([12, 0, 7, 15]):
        true, labels = (
            np.hstack([rng.uniform(0, 60, (count, 2)), rng.uniform(10, 30, (count, 2))]),
            rng.integers(1, 3, count),
        )
        strays = np.hstack([rng.uniform(0, 60, (4, 2)), rng.uniform(10, 30, (4, 2))])
        found = np.vstack([true[2:] + rng.normal(0, 1, true[2:].shape), true[:4] + 2, strays])
        found_labels, sureness = np.concatenate([labels[2:], labels[:4], rng.integers(1, 4, 4)]), rng.random(len(found))
        layers = []
        for rows, boxes, classes, ranks in (
            (true_rows, true, labels, [1] * count),
            (found_rows, found, found_labels, sureness),
        ):
            layers.append(Objects.of(shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T), classes, ranks))
            for box, label, score in zip(boxes.tolist(), classes.tolist(), ranks, strict=True):
                rows.append({"id": len(rows) + 1, "image_id": image, "category_id": label, "bbox": box, "score": score})
        scores.add_ranking("", *layers)
    truth = coco.COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(4)],
        "categories": [{"id": label} for label in (1, 2, 3)],
        "annotations": [row | {"iscrowd": 0, "area": 100} for row in true_rows],
    }
    truth.createIndex()
    theirs = cocoeval.COCOeval(truth, truth.loadRes(found_rows), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = scores.compute()
    assert 0.1 < ours["ap"] < 0.9
    assert [ours[key] for key in ("ap", "ap_50", "ap_75", "ar")] == pytest.approx(theirs.stats[[0, 1, 2, 8]])
    assert ours["ap"] == pytest.approx((ours["ap_of_house"] + ours["ap_of_shed"]) / 2) and "ap_of_absent" not in ours


def test_hand_worked_matching_and_outlines():
    triangle = shapely.Polygon([(20, 0), (30, 0), (20, 10)])
    truth = Objects.of([shapely.box(0, 0, 10, 10), triangle, shapely.box(50, 0, 60, 10)], [1, 1, 2])
    # Shifted by 2; exact; of the wrong class; too unsure to count.
    shapes = [shapely.box(2, 0, 12, 10), triangle, shapely.box(50, 0, 60, 10), shapely.box(50, 0, 60, 10)]
    scores = new_scores()
    scores.add_outlines(*scores.add_matching(truth, Objects.of(shapes, [1, 1, 1, 2], [0.9, 0.6, 0.9, 0.4])))
    expected = {"f1_50": 2 / 3, "precision": 2 / 3, "recall": 2 / 3, "polis": 0.5, "vertex_ratio": 1}
    assert scores.compute() == pytest.approx(expected | {"iou": (2 / 3 + 1) / 2, "box_iou": (2 / 3 + 1 / 2) / 2})


def test_nothing_found_scores_zero_and_nothing_to_find_scores_nothing():
    nothing, one = Objects.of([]), Objects.of([shapely.box(0, 0, 5, 5)])
    missed, blank = new_scores(), new_scores()
    for scores, truth in (missed, one), (blank, nothing):
        scores.add_ranking("", truth, nothing)
        scores.add_outlines(*scores.add_matching(truth, nothing))
    assert missed.compute()["ap"] == missed.compute()["f1_50"] == 0
    assert all(map(math.isnan, blank.compute().values()))
