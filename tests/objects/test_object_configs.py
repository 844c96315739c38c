"""From a config to a checkpoint that finds objects by itself."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import imagery
import models
from engine.bundle import load_bundle
from engine.config import network
from engine.train import main

CONFIGS = Path(__file__).parents[2] / "configs"
RECIPES = {
    "detection": ("FasterRCNN", "detection", "ap_50/val"),
    "instances": ("MaskRCNN", "instances", "mask_ap_50/val"),
    "polygon-rnn": ("PolygonRNN", "polygon_rnn", "polis/val"),
    "mod-polymapper": ("ModPolyMapper", "polymapper", "f1_50/val"),
}


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return imagery.write_town(tmp_path_factory.mktemp("town"), width=128, train_height=96, val_height=64)


@pytest.fixture
def train(town, tmp_path):
    def run(recipe, model, *arguments):
        config = yaml.safe_load((CONFIGS / f"{recipe}.yaml").read_text())
        config["model"] = model(config["model"])
        for key, image in ("train_dataset", town.train), ("val_dataset", town.val):
            config[key] |= {"images": str(image), "labels": str(town.buildings), "crop_size": 64}
        config["train_dataset"]["samples_per_epoch"] = 4
        config |= {
            "data": str(tmp_path),
            "output_dir": "${data}/run",
            "trainer": {"max_steps": 2, "limit_val_batches": 1},
        }
        config["hyperparameters"]["batch_size"] = 2
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return main([str(tmp_path / "config.yaml"), *arguments])

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_train_and_their_checkpoints_find_objects(train, tiny_options, town, tmp_path, recipe):
    name, kind, metric = RECIPES[recipe]
    assert train(recipe, lambda block: block | tiny_options[name]) == 0
    assert metric in json.loads((tmp_path / "run/summary.json").read_text())
    bundle = load_bundle(tmp_path / "run/checkpoints/best.ckpt")
    assert (type(bundle.model).__name__, bundle.card.task) == (name, kind) and bundle.finds_objects
    assert bundle.card.class_names == ["background", "building"] and not bundle.card.model["pretrained"]
    pixels = torch.from_numpy(imagery.open_raster(town.val).read(-5, 0, 30, 30))[None]
    (found,) = bundle.find(pixels, boxes=[[[2, 6, 25, 28]]], min_score=0.0)
    assert len(found) and all(polygon.is_valid for polygon in found.polygons)
    with pytest.raises(ValueError, match="gives objects"):
        bundle.network()


def test_a_detector_of_torchvision_is_a_target_like_any_other(train, tmp_path):
    block = {"_target_": "torchvision.models.detection.ssdlite320_mobilenet_v3_large", "weights_backbone": None}
    assert train("detection", lambda _: {"_target_": block["_target_"]}) == 2
    assert train("detection", lambda _: block) == 0
    model = load_bundle(tmp_path / "run/checkpoints/last.ckpt").model
    assert isinstance(model, models.Detector) and model.num_classes == 2


def test_pretrained_detectors_are_loaded_whole_and_stored_without_downloads():
    block = {"_target_": "torchvision.models.detection.maskrcnn_resnet50_fpn", "weights": "DEFAULT", "num_classes": 2}
    fitted = network.fitted_to_objects(block, ["background", "house"])
    assert "num_classes" not in fitted
    stored = network.trusted(network.without_downloads(fitted), Path("a.ckpt"))
    assert stored["weights"] is stored["weights_backbone"] is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.num_classes=1", "num_classes is 1, but there are 2: background, building"),
        ("loss._target_=torch.nn.BCEWithLogitsLoss", "has its own loss"),
        ("task=polygon_rnn", "needs the task detection"),
    ],
)
def test_mistakes_are_named(train, tiny_options, capsys, override, message):
    assert train("detection", lambda block: block | tiny_options["FasterRCNN"], override) == 2
    assert message in " ".join(capsys.readouterr().err.split())
