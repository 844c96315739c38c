import json
import runpy
from pathlib import Path

import pytest
import torch

import imagery
from engine import train

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _town_here(folder, town):
    (folder / "town").symlink_to(town.train.parent)


def run(name, *arguments):
    assert train.main([str(EXAMPLES / f"{name}.yaml"), "train_dataset.samples_per_epoch=8", *arguments]) == 0
    return json.loads(Path("runs", name, "summary.json").read_text())


def test_the_handler_keeps_its_streak_over_a_resume(capfd):
    scores = run("custom_handler", "callbacks.0.tolerance=100", "trainer.max_epochs=1")
    assert -1 <= scores["area_error/val"] < 100
    run("custom_handler", "callbacks.0.tolerance=100", "--resume")
    assert torch.load("runs/custom_handler/checkpoints/last.ckpt")["epoch"] == 2
    assert "for 2 epochs" in "".join(capfd.readouterr())


def test_the_loss():
    assert 0 < run("custom_loss", "trainer.max_epochs=1")["loss/val"] < 1
    loss = runpy.run_path(EXAMPLES / "custom_loss.py")["TverskyLoss"](0.7)
    # A hit, two misses, a false pixel, and a false one that doesn't count.
    logits, target = torch.tensor([[50.0, -50, -50, 50, 50], [1, 1, 1, 0, 0]]).view(2, 1, 1, 1, 5)
    assert loss(logits, target, torch.arange(5).view(1, 1, 5) < 4).item() == pytest.approx(1 - 2 / (2 + 1.4 + 0.3))


def test_the_task():
    scores = run("custom_task", "trainer.max_epochs=1")
    assert 0 < scores["error/val"] ** 2 <= scores["loss/val"] < 1


def test_plain_python(town):
    runpy.run_path(EXAMPLES / "plain_python.py")["main"](epochs=1, samples=160)
    found = imagery.read_vectors("runs/plain_python/val.gpkg")
    scene = imagery.open_raster(town.val)
    assert found.crs == scene.crs
    assert len(found) and all(scene.grid.footprint().buffer(1).covers(polygon) for polygon in found.polygons)
