import contextlib
import io
import runpy

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from shapely import affinity, box

from polygonizers import PolygonTally, compare_layers, compare_polygons, metrics, outline_errors, score_polygons
from polygonizers.nearest import Segments


def untidy_town(seed, count=40, size=150):
    """Overlapping true houses, some with yards, and predictions that are shifted, turned, doubled or missing."""
    rng = np.random.default_rng(seed)
    truth, predicted = [], []
    for x, y, w, h, angle in rng.uniform([-5, -5, 4, 4, 0], [size, size, 25, 25, 90], (count, 5)):
        house = box(x, y, x + w, y + h)
        if rng.random() < 0.3:
            house -= affinity.scale(house, 0.3, 0.3)
        truth.append(affinity.rotate(house, angle))
        for _ in range(rng.choice(3, p=[0.15, 0.7, 0.15])):
            guess = affinity.rotate(affinity.translate(truth[-1], *rng.normal(0, 1, 2)), rng.normal(0, 5))
            predicted.append(shapely.segmentize(guess, rng.uniform(5, 30)))
    bow_tie = shapely.Polygon([(20, 20), (40, 40), (40, 20), (20, 40)])
    return np.array(truth), np.array([*predicted, bow_tie])


def test_a_hand_worked_case():
    truth = [box(0, 0, 10, 10), box(20, 0, 30, 10)]
    shifted = shapely.Polygon([(1, 0), (6, 0), (11, 0), (11, 10), (1, 10)])
    scores = score_polygons(truth, [shifted, box(50, 0, 60, 10), box(55, 0, 65, 10), box(80, 0, 84, 4)])
    c_iou = 90 / 110 * (1 - 1 / 9)
    expected = {
        "quality": c_iou / 2.5,
        "iou": 90 / (200 + 250 - 90),
        "f1_50": 0.4,
        "f1_75": 0.4,
        "precision": 1 / 3,
        "recall": 0.5,
        "c_iou": c_iou,
        "vertex_ratio": 1.25,
        "polis": (2 / 5 + 2 / 4) / 2,
        "overlap": 50,
        "true": 2,
        "predicted": 3,
        "matched": 1,
        "missed": 1,
        "new": 2,
        "invalid": 0,
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_a_turned_wall_gives_its_angle():
    truth = box(0, 0, 200, 100)
    sloped = shapely.Polygon([(0, 0), (200, 0), (200, 100), (0, 100 + 200 * np.tan(np.radians(3)))])
    scores = score_polygons([truth], [sloped])
    assert scores["max_tangent_angle"] == pytest.approx(3)
    assert 0.9 < scores["angle"] < 3
    # One that is mostly off the truth is not judged, however wrong its walls are.
    astray = affinity.rotate(box(195, 30, 235, 70), 45)
    assert score_polygons([truth], [sloped, astray])["max_tangent_angle"] == pytest.approx(3)


def test_a_layer_is_perfect_against_itself():
    truth, _ = untidy_town(0)
    scores = score_polygons(truth, truth)
    assert [scores[name] for name in ("quality", "iou", "f1_75", "ap", "ar")] == pytest.approx([1] * 5)
    assert [scores[name] for name in ("polis", "angle", "max_tangent_angle")] == pytest.approx([0] * 3, abs=1e-6)


@pytest.mark.parametrize(("n_true", "n_predicted", "iou", "ap"), [(0, 0, None, None), (1, 0, 0, 0), (0, 1, 0, None)])
def test_empty_layers(n_true, n_predicted, iou, ap):
    scores = score_polygons([box(0, 0, 9, 9)] * n_true, [box(0, 0, 9, 9)] * n_predicted + [None, shapely.Polygon()])
    assert (scores["quality"], scores["polis"], scores["iou"], scores["ap"]) == (0, None, iou, ap)
    assert (scores["true"], scores["predicted"]) == (n_true, n_predicted)


@given(st.integers(0, 1000))
def test_areas_are_those_of_the_unions(seed):
    truth, predicted = (layer[:-1][shapely.area(layer[:-1]) >= 20] for layer in untidy_town(seed, 15, 60))
    true, found = shapely.union_all(truth), shapely.union_all(predicted)
    scores = score_polygons(truth, predicted)
    assert scores["iou"] == pytest.approx((true & found).area / (true | found).area)
    assert scores["overlap"] == pytest.approx(shapely.area(predicted).sum() - found.area, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_wkb_add_up_to_the_whole(seed, monkeypatch):
    truth, predicted = untidy_town(seed, 120, 300)
    ground, sureness = shapely.Point(150, 150).buffer(170), np.random.default_rng(seed).random(len(predicted))
    whole = compare_polygons(truth, predicted, ground, sureness)
    monkeypatch.setattr(metrics, "_BLOCK", 20)
    monkeypatch.setattr(outline_errors, "_PIECES_AT_ONCE", 100)
    blocks = list(compare_layers(shapely.to_wkb(truth), shapely.to_wkb(predicted), ground, sureness, threads=3))
    assert len(blocks) > 8
    assert sum((block.tally for block in blocks), PolygonTally()).scores() == pytest.approx(whole.tally.scores())
    rows = [row for block in blocks for row in zip(block.true_index, block.predicted_index, strict=True)]
    assert sorted(rows) == sorted(zip(whole.true_index, whole.predicted_index, strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_the_reference_scorer(seed, real_data):
    tool = real_data.parent / "tools" / "score_polygons.py"
    if not tool.exists():
        pytest.skip("no reference scorer beside the data")
    truth, predicted = untidy_town(seed)
    expected = runpy.run_path(str(tool))["score"](truth, predicted, 150, 140)
    scores = score_polygons(truth, predicted, box(0, 0, 150, 140))
    assert expected["invalid"] == 1
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=5.01e-4)


@pytest.mark.parametrize("seed", range(4))
def test_ap_and_ar_agree_with_pycocotools(seed):
    from pycocotools import mask
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # Corners on the pixel grid, so that masks and polygons have exactly the same IoU. More than COCO's usual 100.
    rng = np.random.default_rng(seed)
    corner = rng.integers(5, 160, (130, 2))
    truth = np.hstack([corner, corner + rng.integers(10, 30, (130, 2))])
    predicted = truth[rng.integers(0, 130, 150)] + rng.integers(-2, 3, (150, 4))
    sureness = rng.random(150)

    def dataset(boxes, scores):
        coco = COCO()
        notes = []
        for k, ((x0, y0, x1, y1), score) in enumerate(zip(boxes, scores, strict=True)):
            pixels = np.zeros((200, 200), np.uint8, order="F")
            pixels[y0:y1, x0:x1] = 1
            common = {"image_id": 1, "category_id": 1, "iscrowd": 0, "area": pixels.sum()}
            notes.append({"id": k + 1, "segmentation": mask.encode(pixels), "score": score, **common})
        image = {"id": 1, "height": 200, "width": 200}
        coco.dataset = {"images": [image], "categories": [{"id": 1}], "annotations": notes}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCOeval(dataset(truth, np.ones(130)), dataset(predicted, sureness), "segm")
        coco.params.maxDets, coco.params.areaRng = [1000], coco.params.areaRng[:1]
        coco.evaluate()
        coco.accumulate()
    ap, ar = coco.eval["precision"].squeeze().mean(axis=1), coco.eval["recall"].squeeze()
    scores = score_polygons(box(*truth.T), box(*predicted.T), scores=sureness)
    ours = [scores[name] for name in ("ap", "ap_50", "ap_75", "ar", "ar_50", "ar_75")]
    assert ours == pytest.approx([ap.mean(), ap[0], ap[5], ar.mean(), ar[0], ar[5]])


def test_order_in_the_file_changes_nothing():
    truth, predicted = untidy_town(1)
    assert score_polygons(truth[::-1], predicted[::-1]) == pytest.approx(score_polygons(truth, predicted))


@given(st.integers(0, 1000))
def test_nearest_segments_agree_with_geos(seed):
    polygons, _ = untidy_town(seed, 1 + seed % 30)
    polygons = shapely.segmentize(polygons, 3)
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-20, 170, (2, 50))
    which = rng.integers(len(polygons), size=50)
    distances = shapely.distance(shapely.points(x, y)[:, None], shapely.boundary(polygons))
    segments, points = Segments.of(polygons), x + 1j * y
    assert abs(segments.nearest(points)[1] - points) == pytest.approx(distances.min(axis=1))
    assert abs(segments.nearest(points, which)[1] - points) == pytest.approx(distances[np.arange(50), which])
