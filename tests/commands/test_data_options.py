"""`augmentation_list` and `data_loader` through the command."""

import json
import logging
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from rasterio.windows import Window

from engine import Settings, checkpoint, predict
from engine.config import load_config, targets
from engine.config.data import Datasets
from engine.config.tasks import wants_objects
from engine.errors import ConfigError
from engine.feed import Feed
from engine.world import World

needs_albumentations = pytest.mark.skipif(not find_spec("albumentations"), reason="needs albumentations")


def listed(**transforms):
    return [{"_target_": f"albumentations.{name}", **arguments} for name, arguments in transforms.items()]


@needs_albumentations
def test_workers_and_resuming_change_nothing_and_prediction_follows_the_list(train, config, town, monkeypatch):
    monkeypatch.setattr("engine.machine.cores", lambda: 2)
    scaling = {"Resize": {"height": 32, "width": 32}, "Normalize": {"mean": 0.5, "std": 0.25}}
    config["train_dataset"] |= {"crop_size": 64, "augmentation_list": listed(D4={}, GaussNoise={}, **scaling)}
    config["val_dataset"]["augmentation_list"] = listed(**scaling)
    assert train("output_dir=whole") == 0
    assert train("trainer.max_steps=3", "train_dataset.data_loader.num_workers=1") == 0
    assert train("--resume") == 0
    whole, resumed = (checkpoint.read(Path(run, "checkpoints/last.ckpt")) for run in ("whole", "run"))
    torch.testing.assert_close(whole["state_dict"], resumed["state_dict"], rtol=0, atol=0)
    told = whole["card"]["preprocessing"]
    assert (told["mean"], told["std"], told["zoom"]) == ([127.5] * 3, [63.75] * 3, [0.5, 0.5])

    assert predict.main(["whole/checkpoints/last.ckpt", str(town.val), "-o", "map", "--maps", "--runtime=torch"]) == 0
    with rasterio.open(next(Path("map").glob("*.maps.tif"))) as maps, rasterio.open(town.val) as scene:
        assert maps.bounds == pytest.approx(scene.bounds)


def test_missing_albumentations_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    with pytest.raises(ConfigError, match="pip install 'albumentations"):
        targets.locate("albumentations.D4", "train_dataset.augmentation_list.0")


@pytest.fixture
def weighted(folder, config, town):
    """The datasets of some tiles with those weights. Each tile's pixels hold its number."""
    with rasterio.open(town.train) as scene:
        for number in range(12):
            place = {"crs": scene.crs, "transform": scene.window_transform(Window(32 * number, 0, 32, 32))}
            for name, values in ("image", np.full((32, 32), number)), ("mask", np.eye(32)):
                with rasterio.open(f"{name}{number}.tif", "w", None, 32, 32, 1, dtype="uint8", **place) as file:
                    file.write(values, 1)

    def make(weights, *overrides):
        rows = [f"image{number}.tif,mask{number}.tif,{weight}" for number, weight in enumerate(weights)]
        Path("index.csv").write_text("\n".join(["image,mask,Sampler Weight", *rows]))
        tiles = {"_target_": "imagery.SegmentationDataset", "input_csv_path": "index.csv"}
        config.pop("val_dataset", None)
        config["train_dataset"] = tiles | {"data_loader": {"weighted_sampler": True}}
        Path("cfg.yaml").write_text(json.dumps(config))
        return Datasets(load_config("cfg.yaml", overrides), None)

    return make


def drawn(loader, epoch, start=0, rank=0, ranks=1):
    world = World(Settings(accelerator="cpu"))
    world.rank, world.size = rank, ranks
    batches = Feed(loader, world, 0, None, training=True).for_training(epoch, start, accumulate=1, pairs=False)
    return [batch["image"][:, 0, 0, 0].int().tolist() for batch, *_ in batches]


def test_rows_are_drawn_by_weight_alike_on_any_ranks_and_after_resuming(weighted):
    loader, *_ = weighted([0, 1, 3, 0, 0, 0.0], "hyperparameters.batch_size=3").loaders(torch.device("cpu"))
    counts = Counter(np.ravel([drawn(loader, epoch) for epoch in range(60)]).tolist())
    assert counts.keys() == {1, 2} and counts[2] / 360 == pytest.approx(0.75, abs=0.07)
    first, second = drawn(loader, 5)
    assert drawn(loader, 5, start=1) == [second]
    assert [drawn(loader, 5, rank=rank, ranks=2) for rank in (0, 1)] == [[first], [second]]


def test_a_split_validates_on_each_of_its_rows_once_and_never_draws_them(weighted):
    data = weighted([2, 3] * 6, "hyperparameters.validation_split=0.25")
    loader, val, _ = data.loaders(torch.device("cpu"))
    held = [number for batch in val for number in batch["image"][:, 0, 0, 0].int().tolist()]
    seen = {number for epoch in range(20) for batch in drawn(loader, epoch) for number in batch}
    assert len(held) == 3 and seen == set(range(12)) - set(held)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1], "tile 2: .* not -1"), ([1, "nan"], "not 'nan'"), ([1, ""], "line 3: .* is empty"), ([0, 0], "Every")],
)
def test_bad_weights_are_named(weighted, weights, message):
    with pytest.raises(ValueError, match=message):
        len(weighted(weights).train)


def test_the_ground_between_objects_of_several_classes_is_told_as_background(folder, config, town, caplog):
    with rasterio.open(town.train) as scene:
        (left, top), crs = scene.xy(0, 0, offset="ul"), scene.crs
    sheds = shapely.to_wkb([shapely.box(left + at, top - at - 5, left + at + 5, top - at) for at in (2, 12)])
    kinds = [np.array(["shed", "house"], object)]
    pyogrio.raw.write("kinds.gpkg", sheds, kinds, ["kind"], crs=crs.to_wkt(), geometry_type="Polygon")
    config["train_dataset"] |= {"labels": "kinds.gpkg", "class_field": "kind"}
    del config["val_dataset"]
    Path("cfg.yaml").write_text(json.dumps(config))
    caplog.set_level(logging.INFO)
    run = load_config("cfg.yaml", ["task=detection"])
    Datasets(run, None, wants_objects(run))
    assert "Training labels: background" in caplog.text
