"""The shipped recipes, through the real command, on generated data laid out as they expect it."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from engine import cli
from engine.bundle import load_bundle
from engine.package import ROOT

RANDOM_ENCODER = "{encoder_name: tu-test_resnet, encoder_weights: null}"
CROPS = ["train_dataset.crop_size=32", "val_dataset.crop_size=64"]


def lay_out_buildings(town):
    Path("data/banepa").mkdir(parents=True)
    for scene in town.train, town.val:
        Path("data/banepa", scene.name).symlink_to(scene)
    return [f"model.segmentation_model={RANDOM_ENCODER}", f"train_dataset.labels={town.buildings}", *CROPS]


def lay_out_land_cover(town):
    for part, scene in ("train", town.train), ("val", town.val):
        for kind in "images", "labels":
            Path("data/korea", part, kind).mkdir(parents=True)
        Path("data/korea", part, "images/a.tif").symlink_to(scene)
        with rasterio.open(scene) as image:
            profile = {key: image.profile[key] for key in ("width", "height", "crs", "transform", "dtype")}
            codes = np.array([10, 30, 50, 70, 100], np.uint8)[image.read(1) % 5]
        with rasterio.open(f"data/korea/{part}/labels/a.tif", "w", count=1, **profile) as labels:
            labels.write(codes, 1)
    return [f"model={RANDOM_ENCODER}", *CROPS]


def lay_out_classification(town):
    rng = np.random.default_rng(0)
    for part in "train", "val", "test":
        for name in "field", "forest":
            (folder := Path("data/eurosat", part, name)).mkdir(parents=True)
            for number in range(2):
                Image.fromarray(rng.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{number}.png")
    return ["model={model_name: test_resnet, pretrained: false}"]


@pytest.mark.parametrize(
    ("recipe", "lay_out", "metric", "classes"),
    [
        ("buildings", lay_out_buildings, "quality/val", 2),
        ("land-cover", lay_out_land_cover, "iou_road/val", 5),
        ("classification", lay_out_classification, "accuracy/test", 2),
    ],
)
def test_a_recipe_trains_a_model_that_can_predict(folder, town, summary, recipe, lay_out, metric, classes):
    short = ["data=data", "output_dir=run", "trainer.max_epochs=2", "trainer.limit_train_batches=1"]
    assert cli.main(["train", str(ROOT / "configs" / f"{recipe}.yaml"), *short, *lay_out(town)]) == 0
    assert metric in summary()
    assert len(load_bundle("run/checkpoints/best.ckpt").card.class_names) == classes
