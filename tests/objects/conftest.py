import numpy as np
import pytest
import shapely
import torch
from shapely import affinity

import models
from engine.tasks import OBJECT_TASKS
from imagery import Objects

BACKBONE = {"backbone": "test_resnet", "pretrained": False}
DETECTOR = BACKBONE | {"strides": [4, 8], "channels": 16}
TWO_STAGE = DETECTOR | {"box_batch_size_per_image": 12, "rpn_pre_nms_top_n_train": 30, "rpn_post_nms_top_n_train": 20}
OUTLINER = {"grid_size": 10, "hidden_channels": [6, 6], "max_vertices": 8, "box_jitter": 0.05}
TINY = {
    "FasterRCNN": TWO_STAGE,
    "MaskRCNN": TWO_STAGE,
    "RetinaNet": DETECTOR,
    "FCOS": DETECTOR | {"channels": 32},
    "PolygonRNN": BACKBONE | OUTLINER | {"crop_size": 20, "channels": 16},
    "ModPolyMapper": TWO_STAGE | OUTLINER | {"polygon_channels": 16},
}


@pytest.fixture(scope="session")
def tiny_options():
    return TINY


@pytest.fixture(scope="session")
def tiny_task():
    return make_task


@pytest.fixture(scope="session")
def tiles():
    return make_tiles


def make_task(name, **options):
    torch.manual_seed(0)
    classes = {} if name == "PolygonRNN" else {"num_classes": 3}
    model = getattr(models, name)(**TINY[name] | classes | options)
    return OBJECT_TASKS[model.kind](model, class_names=["background", "house", "tent"])


def make_tiles(count, empty=(), side=32):
    """Each has a turned rectangle in one band and a triangle in another, neither of which fills its box."""
    rng, samples = np.random.default_rng(0), []
    for index in range(count):
        house = affinity.rotate(shapely.box(3, 6, 16, 15), rng.uniform(25, 60))
        tent = shapely.Polygon([(17, 17), (29, 19), (20, 30)])
        shapes = [affinity.rotate(shape, 90 * index, (16, 16)) for shape in (house, tent)]
        objects = Objects.of(shapes, [1, 2])[: 0 if index in empty else 2]
        image = rng.normal(0, 0.1, (3, side, side)).astype(np.float32)
        image[: len(objects)] += 2 * objects.masks(side, side)
        samples.append({"image": torch.from_numpy(image), "objects": objects})
    return samples
