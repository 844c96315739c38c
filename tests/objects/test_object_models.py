import numpy as np
import pytest
import shapely
import torch
from torchvision.models import detection

import models
from engine.tasks import DetectionTask, InstanceTask
from engine.tasks.found import as_objects
from imagery import Objects
from models import rings


@pytest.mark.parametrize("name", ["FasterRCNN", "FCOS", "PolygonRNN", "ModPolyMapper"])
def test_any_bands_and_any_size(tiny_task, name):
    model = tiny_task(name, in_channels=5).model.eval()
    boxes = [torch.tensor([[3.0, 4, 20, 30]]), torch.zeros(0, 4)]
    with torch.no_grad():
        found = [as_objects(each) for each in model(torch.randn(2, 5, 37, 21), boxes, min_score=0.0)]
    assert len(found) == 2 and len(found[0])
    for objects in found:
        assert shapely.is_valid(objects.polygons).all() and (objects.labels > 0).all()
        assert (objects.boxes >= 0).all() and (objects.boxes[:, 2:] <= (21, 37)).all()


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet"])
def test_no_built_in_limit_loses_the_objects_of_a_crowded_window(tiny_task, name):
    with torch.no_grad():
        (found,) = tiny_task(name).model.eval()(torch.randn(1, 3, 224, 224), min_score=0.0)
    assert len(found["boxes"]) > 400


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet"])
def test_bfloat16_does_not_round_the_boxes_even_with_a_new_head(tiny_task, name):
    model = tiny_task(name, channels=8).model.eval()
    model.renew_head()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        (found,) = model(torch.randn(1, 3, 32, 320), min_score=0.0)
    far = found["boxes"][found["boxes"] > 256]
    assert (far != far.bfloat16().float()).any()


@pytest.mark.parametrize("builder", ["fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large"])
def test_torchvision_detectors_get_a_new_head_and_keep_their_weights(builder):
    network = getattr(detection, builder)(weights_backbone=None)
    first = next(network.backbone.parameters())
    model = models.Detector(network, 3).eval()
    assert next(models.find_encoder(model).parameters()) is first
    with torch.no_grad():
        encoded = model.encode(torch.randn(1, 3, 64, 64))
        terms = model.losses(encoded, [{"boxes": torch.tensor([[5.0, 5, 40, 30]]), "labels": torch.tensor([2])}])
        (found,) = model.find(encoded, None, 0.0)
    assert sum(terms.values()).isfinite() and set(found["labels"].tolist()) == {1, 2}


def test_pretrained_frozen_norms_load_into_a_network_built_without_weights():
    from torchvision.ops import FrozenBatchNorm2d

    def build(norm):
        backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 4), norm(8))
        backbone.out_channels = 8
        anchors = detection.anchor_utils.AnchorGenerator([[8]], [[1.0]])
        return models.Detector(
            detection.FCOS(backbone, 2, anchor_generator=anchors, head=detection.fcos.FCOSHead(32, 1, 2))
        )

    frozen = build(FrozenBatchNorm2d)
    assert not frozen.encoder[1].weight.requires_grad
    build(torch.nn.BatchNorm2d).load_state_dict(frozen.state_dict())


def test_an_object_is_decoded_alike_alone_and_among_others(tiny_task):
    model, image = tiny_task("PolygonRNN").model.eval(), torch.randn(2, 3, 40, 40)
    torch.nn.init.normal_(model.outliner.head.choose[-1].weight, std=3)
    model.outliner.head.choose[-1].bias.data[1] += 6
    corners = torch.rand(2, 6, 2) * 20
    boxes = list(torch.cat([corners, corners + 5 + 15 * torch.rand(2, 6, 2)], -1))
    with torch.no_grad():
        together = model(image, boxes)[1]
        for index, count in enumerate(together["vertex_counts"]):
            (alone,) = model(image[1:], [boxes[1][index : index + 1]])
            assert alone["vertex_counts"] == count
            torch.testing.assert_close(alone["rings"][0, :count], together["rings"][index, :count], atol=1e-2, rtol=0)


def test_padding_enters_no_loss(tiny_task):
    head = tiny_task("PolygonRNN").model.outliner.head.eval()
    features, given, counts = torch.randn(2, 32, 10, 10), torch.rand(2, 8, 2) * 10, torch.tensor([5, 3])

    def terms(vertices):
        torch.manual_seed(0)
        return head.losses(features, vertices, counts)

    padded = given.clone()
    padded[0, 5:], padded[1, 3:] = 0, 0
    torch.testing.assert_close(terms(padded), terms(given), rtol=0, atol=0)


def test_the_maps_of_a_concave_ring_are_shapelys():
    shape = shapely.Polygon([(1.2, 1.1), (10.3, 2.2), (9.1, 10.7), (6.4, 5.3), (2.2, 9.4)])
    ring, counts = map(torch.from_numpy, Objects.of([shape]).rings(12))
    cells = rings.cell_centres(12)
    (maps,) = rings.drawn(rings.from_any_start(ring, counts), cells).numpy()
    points = shapely.points(cells.numpy())
    assert (maps[0] == shapely.contains(shape, points)).all()
    for drawn, part in zip(maps[1:], (shape.exterior, shapely.MultiPoint(shape.exterior.coords)), strict=True):
        assert drawn == pytest.approx(np.exp(-(shapely.distance(part, points) ** 2) / 2), abs=1e-4)


def test_mask_targets_come_back_as_the_same_outline(tiny_task):
    """Through torchvision's own projection onto a box, and then our contour: no half pixel is lost on the way."""
    truth = Objects.of([shapely.Point(30.3, 25.6).buffer(12).difference(shapely.Point(30.3, 25.2).buffer(5))])
    masks = torch.from_numpy(tiny_task("MaskRCNN").targets(truth, 64, 64)["masks"])
    box, one = torch.tensor([[15.0, 10, 46, 40]]), torch.ones(1)
    small = detection.roi_heads.project_masks_on_boxes(masks, box, torch.zeros(1), 28)
    (outline,) = as_objects({"boxes": box, "labels": one.long(), "scores": one, "masks": small[:, None]}).polygons
    assert len(outline.interiors) == 1
    assert outline.centroid.distance(truth.polygons[0].centroid) < 0.15
    assert outline.area == pytest.approx(truth.polygons[0].area, rel=0.03)


def test_noisy_masks_give_valid_outlines_around_their_sure_cells():
    masks = torch.randint(0, 5, (6, 1, 14, 14), generator=torch.Generator().manual_seed(0)) / 4  # Many are just 0.5.
    masks[0] = 0
    found = {"boxes": torch.tensor([[0.0, 0, 14, 14]] * 6), "labels": torch.ones(6).long(), "scores": torch.ones(6)}
    outlines = as_objects(found | {"masks": masks}).polygons
    assert shapely.is_valid(outlines).all() and outlines[0].is_empty
    rows, cols = np.indices((14, 14)) + 0.5
    for outline, mask in zip(outlines, masks[:, 0].numpy(), strict=True):
        inside = shapely.contains_xy(outline, cols, rows)
        assert inside[mask == 1].all() and not inside[mask == 0].any()


def test_a_ring_that_crosses_itself_or_collapses_gives_a_valid_polygon():
    bow_tie, point = [[0, 0], [9, 6], [9, 0], [0, 3]], [[2, 2]] * 4
    found = {"boxes": torch.tensor([[0.0, 0, 9, 6]] * 2), "labels": torch.ones(2).long(), "scores": torch.ones(2)}
    found |= {"rings": torch.tensor([bow_tie, point]).float(), "vertex_counts": torch.tensor([4, 3])}
    assert shapely.area(as_objects(found).polygons) == pytest.approx([18, 54])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "hf-hub:someone/network"}, "timm has no network"),
        ({"strides": [4, 64]}, "has only"),
        ({"anchor_sizes": [8, 16]}, "one for each stride"),
        ({"box_batch_size": 5}, "no argument box_batch_size"),
        ({"min_size": 800}, "no argument min_size"),
        ({"num_classes": 5}, "num_classes is 5, but there are 3"),
    ],
)
def test_mistakes_are_named(tiny_task, options, message):
    with pytest.raises(ValueError, match=message):
        tiny_task("FasterRCNN", **options)


def test_loss_weights_and_the_wrong_task(tiny_task, tiles):
    model, names = tiny_task("FasterRCNN").model, ["background", "a", "b"]
    with pytest.raises(ValueError, match="needs the task detection"):
        InstanceTask(model, class_names=names)
    task = DetectionTask(model, class_names=names, loss_weights={"classifier": 3, "objectness": 0})
    batch = task.prepare(torch.utils.data.default_collate(tiles(2)), "train")
    loss, _, terms = task.step(model, batch)
    torch.testing.assert_close(loss, 3 * terms["classifier"] + terms["box_reg"] + terms["rpn_box_reg"])
    with pytest.raises(ValueError, match="no term mask"):
        DetectionTask(model, class_names=names, loss_weights={"mask": 2}).step(model, batch)
