import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from affine import Affine
from shapely import box
from torch.utils.data import DataLoader

from callbacks import ModelCheckpoint, PolygonScores
from engine import Event, Trainer, on, world
from engine.errors import ConfigError
from engine.tasks import SegmentationTask
from imagery import SceneDataset, VectorWriter

CRS, GRID = "EPSG:32631", Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
# In pixels. With windows of 32 or 64, the second lies on four, and the middle of the third on a window's border.
SEEN = [(4, 4, 24, 20), (50, 50, 80, 76), (52, 8, 76, 26), (90, 84, 110, 98)]
MISSED, IMAGINED = (8, 70, 28, 90), (100, 8, 116, 24)


def write_layer(path, boxes):
    with VectorWriter(path, CRS) as writer:
        writer.write(shapely.transform(box(*np.transpose(boxes)), lambda xy: xy * [0.5, -0.5] + [GRID.c, GRID.f]))


@pytest.fixture
def scene(tmp_path):
    image = np.zeros((1, 110, 125), np.uint8)
    for left, top, right, bottom in (*SEEN, IMAGINED):
        image[:, top:bottom, left:right] = 1
    with rasterio.open(tmp_path / "image.tif", "w", "GTiff", 125, 110, 1, CRS, GRID, "uint8") as file:
        file.write(image)
    write_layer(tmp_path / "houses.gpkg", [*SEEN, MISSED])
    write_layer(tmp_path / "area.gpkg", [(0, 0, 125, 110)])
    return tmp_path


def loader(folder, crop_size=64, labels="houses.gpkg", **options):
    dataset = SceneDataset(folder / "image.tif", folder / labels, None, crop_size, area=folder / "area.gpkg", **options)
    return DataLoader(dataset, batch_size=2)


class Threshold(torch.nn.Module):
    """Sees a building wherever the image is bright."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(20.0))

    def forward(self, image):
        return self.gain * (image.nan_to_num() - 0.5)


def validate(data, method="simple", **options):
    trainer = Trainer([PolygonScores(method)])
    trainer.validate(SegmentationTask(Threshold(), **options), data)
    return trainer.state.metrics


@pytest.mark.parametrize("crop_size", [32, 64, 128])
def test_each_building_counts_once_wherever_the_windows_fall(scene, crop_size):
    scores = validate(loader(scene, crop_size))
    expected = {"quality/val": 4 / 5, "f1_50/val": 4 / 5, "c_iou/val": 1, "vertex_ratio/val": 1, "polis/val": 0}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_ignored_ground_is_left_out(scene):
    write_layer(scene / "ignore.gpkg", [(0, 66, 34, 100), (95, 0, 125, 30)])
    assert validate(loader(scene, ignore=scene / "ignore.gpkg"), "walls")["quality/val"] == pytest.approx(1, abs=0.01)


def test_two_ranks_give_the_score_of_one(scene):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([*torchrun, "-m", "tests.callbacks.test_polygon_scores", scene], check=True, capture_output=True)
    assert json.loads((scene / "rank-1.json").read_text())["quality/val"] == pytest.approx(4 / 5, abs=1e-3)


def test_the_best_checkpoint_follows_quality(scene):
    @on(Event.TRAIN_EPOCH_START)
    def right_only_in_the_second_epoch(state):
        state.model.gain.data.fill_(20 if state.epoch == 1 else -20)

    handlers = [ModelCheckpoint(monitor="quality/val", mode="max"), PolygonScores(), right_only_in_the_second_epoch]
    trainer = Trainer(handlers, output_dir=scene / "run", max_epochs=3)
    state = trainer.fit(SegmentationTask(Threshold()), loader(scene), loader(scene))
    assert state.metrics["quality/val"] == 0
    assert np.isnan(state.metrics["polis/val"])
    assert torch.load(scene / "run" / "checkpoints" / "best.ckpt")["state_dict"]["gain"] > 0


def test_data_with_no_outlines(scene, caplog):
    shutil.copy(scene / "image.tif", scene / "mask.tif")
    for data in (loader(scene, labels="mask.tif"), loader(scene, samples_per_epoch=2)):
        with pytest.raises(ConfigError, match="no true outlines"):
            validate(data)
    trainer = Trainer([PolygonScores()])
    trainer.test(SegmentationTask(Threshold()), loader(scene, labels="mask.tif"))
    assert "iou/test" in trainer.state.metrics
    assert "quality/test" not in trainer.state.metrics
    assert "leaves the test data unscored" in caplog.text


def test_windows_that_were_moved_are_refused(scene):
    class Flip(torch.nn.Module):
        def forward(self, batch):
            return {key: value if key == "index" else value.flip(-1) for key, value in batch.items()}

    with pytest.raises(ConfigError, match="augmentation has moved"):
        validate(loader(scene), augmentation={"val": Flip()})
    assert validate(loader(scene), augmentation={"val": torch.nn.Identity()})["f1_50/val"] == 0.8


if __name__ == "__main__":  # The ranks of the test above.
    folder = Path(sys.argv[1])
    scores = validate(loader(folder, 48))
    (folder / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(scores))
    world.leave()
