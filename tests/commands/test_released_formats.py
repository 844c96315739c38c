"""A checkpoint of each released format must open, whole, for ever. Never write these fixtures again."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from engine.bundle import load_bundle

VERSION_1 = Path(__file__).parents[1] / "fixtures/checkpoint-v1.ckpt"


def test_version_1_predicts_what_its_weights_and_statistics_say():
    saved, pixels = torch.load(VERSION_1, weights_only=True), 255 * torch.rand(1, 3, 8, 8)
    w, statistics = saved["state_dict"], saved["card"]["preprocessing"]
    mean, std = (torch.tensor(statistics[name]).view(3, 1, 1) for name in ("mean", "std"))
    features = F.conv2d((pixels - mean) / std, w["0.weight"], w["0.bias"], padding=1)
    features = F.batch_norm(features, w["1.running_mean"], w["1.running_var"], w["1.weight"], w["1.bias"])
    expected = F.conv2d(features, w["2.weight"], w["2.bias"]).sigmoid()
    torch.testing.assert_close(load_bundle(VERSION_1).network()(pixels), expected)


def test_version_1_resumes(train, config, town, folder):
    saved = torch.load(VERSION_1, weights_only=True)
    config.clear()
    config.update(saved["config"])
    for path in town.train, town.val, town.buildings:
        shutil.copy(path, folder)
    # Another release of GDAL may write the same town in other bytes.
    torch.save(saved | {"fingerprint": None}, "old.ckpt")
    assert train("hyperparameters.resume_from_checkpoint=old.ckpt", "trainer.max_epochs=3") == 0
    resumed = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    optimizer = resumed["training"]["shared"]["updater"]["optimizer"]
    assert (resumed["step"], optimizer["state"][0]["step"]) == (6, 6)
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(1e-3 / 8)
