import json
import os
import sys
from pathlib import Path

import pytest
import yaml

import imagery
from engine import train as command


@pytest.fixture(scope="session")
def town(tmp_path_factory):
    return imagery.write_town(tmp_path_factory.mktemp("town"), width=192, train_height=128, val_height=64)


@pytest.fixture
def config(town):
    """A frame-field run that takes a second."""
    scene = {"_target_": "imagery.SceneDataset", "labels": str(town.buildings), "crop_size": 32}
    network = {
        "_target_": "segmentation_models_pytorch.Unet",
        "encoder_name": "tu-test_resnet",
        "encoder_weights": None,
        "encoder_depth": 3,
        "decoder_channels": [8, 8, 8],
    }
    return {
        "output_dir": "run",
        "model": {"_target_": "models.FrameFieldModel", "segmentation_model": network},
        "train_dataset": {**scene, "images": str(town.train), "samples_per_epoch": 8},
        "val_dataset": {**scene, "images": str(town.val), "crop_size": 64},
        "hyperparameters": {"batch_size": 4},
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, for commands in this process or another."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    yield tmp_path
    # The next test may write another module of the same name.
    for file in tmp_path.glob("*.py"):
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]


@pytest.fixture
def train(folder, config):
    """Runs the command in this process, and gives its exit status."""

    def run(*arguments):
        Path("cfg.yaml").write_text(yaml.safe_dump(config))
        return command.main(["cfg.yaml", *arguments])

    return run


@pytest.fixture
def summary():
    return lambda run="run": json.loads(Path(run, "summary.json").read_text())
