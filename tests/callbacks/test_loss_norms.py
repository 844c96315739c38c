import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import losses
from callbacks import ComputeWeightNormLossesCallback, FrameFieldComputeWeightNormLossesCallback
from engine import Event, Task, Trainer, on
from engine.task import Step


class MeanOfTargets(losses.Loss):
    def compute(self, pred_batch, gt_batch):
        return gt_batch["y"].mean() + 0 * pred_batch["x"].sum()


class Counting(Task):
    """Sample i has the loss i + 1."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)), losses.as_multiloss(MeanOfTargets("y")))
        self.calibration_batches = 0

    def predict(self, model, batch):
        self.calibration_batches += 1
        return {"x": model(batch["x"])}

    def step(self, model, batch):
        return Step(self.loss({"x": model(batch["x"])}, batch)[0])


def fit(folder, *handlers, resume_from=None):
    samples = [{"x": torch.randn(1), "y": torch.tensor(i + 1.0)} for i in range(10)]
    task, trainer = Counting(), Trainer(handlers, output_dir=folder, max_epochs=1)
    trainer.fit(task, DataLoader(samples, batch_size=4), resume_from=resume_from)
    return trainer, task


def norm_of(task):
    return task.loss.terms["y"].norm.item()


@pytest.mark.parametrize(
    ("limits", "batches", "norm"),
    [({}, 3, 5.5), ({"max_samples": 7}, 2, 4.5), ({"min_samples": 14}, 4, 65 / 14)],
)
def test_the_norm_is_the_mean_over_samples(tmp_path, limits, batches, norm):
    _, task = fit(tmp_path, ComputeWeightNormLossesCallback(**limits))
    assert task.calibration_batches == batches and norm_of(task) == pytest.approx(norm)


def test_once_when_listed_twice_and_never_on_resuming(tmp_path):
    trainer, task = fit(tmp_path, ComputeWeightNormLossesCallback(), FrameFieldComputeWeightNormLossesCallback())
    assert task.calibration_batches == 3
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    _, resumed = fit(tmp_path, *trainer.handlers, resume_from=tmp_path / "a.ckpt")
    assert resumed.calibration_batches == 0 and norm_of(resumed) == norm_of(task)


def test_the_model_and_the_generators_are_left_as_they_were(tmp_path):
    seen = []

    @on(Event.FIT_START)
    def look(state):
        seen.append([torch.get_rng_state(), *(value.clone() for value in state.model.state_dict().values())])

    fit(tmp_path, look, ComputeWeightNormLossesCallback(), look)
    torch.testing.assert_close(seen[0], seen[1], rtol=0, atol=0)


def test_two_ranks_with_unequal_shares_get_the_norm_of_one(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    subprocess.run([*launcher, __file__, str(tmp_path)], check=True, timeout=300)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == pytest.approx([5.5, 5.5])


if __name__ == "__main__":
    from engine.world import leave

    trainer, task = fit(sys.argv[1], ComputeWeightNormLossesCallback())
    Path(sys.argv[1], f"{trainer.world.rank}.json").write_text(json.dumps(norm_of(task)))
    leave()
