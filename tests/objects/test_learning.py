"""Every object model learns, and works with all that the Trainer offers."""

import copy
import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

import callbacks
from engine import Event, Schedule, Trainer, on

MAIN = ["FasterRCNN", "MaskRCNN", "PolygonRNN", "ModPolyMapper"]
ALL = [*MAIN, "RetinaNet", "FCOS"]
SCRIPT = Path(__file__).with_name("object_ranks_script.py")


def trainer(*handlers, **settings):
    return Trainer(handlers, **{"accelerator": "cpu", "num_sanity_val_steps": 0, **settings})


@pytest.mark.parametrize(
    ("name", "steps", "bounds"),
    [
        ("FasterRCNN", 80, {"ap_50": 0.9}),
        ("RetinaNet", 80, {"ap_50": 0.9}),
        ("FCOS", 60, {"ap_50": 0.9}),
        ("MaskRCNN", 80, {"ap_50": 0.9, "mask_ap_50": 0.9}),
        ("PolygonRNN", 100, {"iou": 0.8}),
        ("ModPolyMapper", 130, {"f1_50": 0.7, "mask_ap_50": 0.9}),
    ],
)
def test_it_overfits_a_few_tiles(tiny_task, tiles, name, steps, bounds):
    task, batches = tiny_task(name), list(DataLoader(tiles(2), 2))
    before = trainer().validate(task, batches)
    optimizer = torch.optim.AdamW(task.parameters(), fused=True)
    schedule = Schedule(partial(OneCycleLR, max_lr=0.007 if name == "RetinaNet" else 0.015, pct_start=0.15))
    fitting = trainer(max_epochs=1, gradient_clip_val=2.0)
    after = fitting.fit(task, batches * steps, batches, optimizer=optimizer, schedules=[schedule]).metrics
    for metric, bound in bounds.items():
        assert before[f"{metric}/val"] < bound - 0.25
        assert after[f"{metric}/val"] > bound
    assert after["loss/val"] < before["loss/val"]
    if name == "PolygonRNN":
        assert after["box_iou/val"] < 0.55
        assert after["vertex_ratio/val"] == pytest.approx(1, abs=0.15)
        assert after["polis/val"] < 0.7


@pytest.mark.parametrize("name", ALL)
def test_validation_changes_nothing_and_gives_the_training_terms(tiny_task, tiles, name):
    task, loader = tiny_task(name), DataLoader(tiles(2, empty=[1]), 1)
    running = trainer(max_epochs=1)
    trained = dict(running.fit(task, loader).metrics)
    weights, modes = copy.deepcopy(task.state_dict()), [module.training for module in task.modules()]
    scores = running.validate(task, loader)
    torch.testing.assert_close(task.state_dict(), weights, rtol=0, atol=0)
    assert [module.training for module in task.modules()] == modes
    terms = [key.replace("train", "val") for key in trained if key.startswith("losses/")]
    assert len(terms) == {"MaskRCNN": 5, "PolygonRNN": 2, "ModPolyMapper": 6, "RetinaNet": 2, "FCOS": 3}.get(name, 4)
    assert scores["loss/val"] == pytest.approx(sum(scores[term] for term in terms), rel=1e-5)


@pytest.mark.parametrize("name", MAIN)
def test_resuming_is_exact_with_ema_warm_up_and_accumulation(tiny_task, tiles, tmp_path, name):
    def fit(stop_at=None, resume_from=None):
        task = tiny_task(name)
        start = copy.deepcopy(task.model.encoder.state_dict())

        @on(Event.OPTIMIZER_STEP)
        def watch(state):
            now = task.model.encoder.state_dict()
            assert all(torch.equal(now[key], start[key]) for key in start) == (state.epoch == 0)
            if state.step == stop_at:
                state.stop("for the test")

        handlers = callbacks.EMACallback(0.5), callbacks.WarmupCallback(1), watch
        running = trainer(*handlers, max_epochs=2, accumulate_grad_batches=2)
        state = running.fit(task, DataLoader(tiles(6, empty=[2]), 2, shuffle=True), resume_from=resume_from)
        running.save_checkpoint(tmp_path / "last.ckpt")
        return state.model.state_dict(), state.eval_model.state_dict(), state.step

    unbroken = fit()
    assert fit(stop_at=1)[2] == 1
    torch.testing.assert_close(fit(resume_from=tmp_path / "last.ckpt"), unbroken, rtol=0, atol=0)
    assert any(not torch.equal(unbroken[0][key], average) for key, average in unbroken[1].items())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("precision", ["bf16", "16"])
@pytest.mark.parametrize("name", ALL)
def test_half_precision_gives_about_the_loss_of_full(tiny_task, tiles, name, precision, device):
    def fit(precision):
        task, loader = tiny_task(name), DataLoader(tiles(2), 2)
        losses = []
        note = on(Event.TRAIN_BATCH_END)(lambda state: losses.append(state.loss.item()))
        optimizer = torch.optim.SGD(task.parameters(), 0)
        lower = on(Event.FIT_START)(
            lambda state: setattr(state.trainer._updater._scaler or state.task, "_init_scale", 1)
        )
        running = trainer(note, lower, max_epochs=1, precision=precision, accelerator=device)
        state = running.fit(task, loader, optimizer=optimizer)
        assert state.step == 1
        if precision != "32":
            (found,) = running.predict(task, [next(iter(DataLoader(tiles(1), 1)))])[0]
            assert all(polygon.is_valid for polygon in found.polygons)
        return losses[0]

    assert fit(precision) == pytest.approx(fit("32"), rel=0.15)


def test_two_ranks_train_alike_and_score_as_one(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    command += ["--nproc-per-node=2", str(SCRIPT), str(tmp_path)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    script = runpy.run_path(str(SCRIPT))
    for name in MAIN:
        torch.testing.assert_close(first[name]["parameters"], second[name]["parameters"], rtol=0, atol=0)
        task = script["make_task"](name)
        assert not torch.equal(first[name]["parameters"][0], next(task.parameters()))
        task.model.load_state_dict(first[name]["average"])
        alone = script["validate"](task)
        assert alone.get("ar/val", alone.get("iou/val")) > 0
        for rank in first, second:
            assert rank[name]["scores"] == pytest.approx(alone, rel=1e-5, nan_ok=True)
