import csv
import json
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

from callbacks import CSVLogger, EarlyStopping, ModelCheckpoint, Summary, TensorBoardLogger
from engine import Event, Handler, Schedule, Task, Trainer, checkpoint, on


class Noisy(Dataset):
    reads = 0

    def __len__(self):
        return 18

    def __getitem__(self, index):
        Noisy.reads += 1
        inputs = torch.randn(3) + random.random() + np.random.rand()
        return inputs, inputs.sum(0, keepdim=True) + index / 9


class Tally(Handler):
    total = 0.0

    @on(Event.TRAIN_BATCH_END, Event.TRAIN_EPOCH_START, Event.EVAL_END, Event.TRAIN_EPOCH_END)
    def draw(self, state):
        self.total += random.random() + np.random.rand() + torch.rand(()).item()
        state.log("total", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"]


def run(folder, extra=(), stop_at=None, die_at=None, workers=0, batch_size=4, **settings):
    @on(Event.OPTIMIZER_STEP)
    def end(state):
        if state.step == stop_at:
            state.stop()
        if state.step == die_at:
            raise KeyboardInterrupt

    torch.manual_seed(0)
    task = Task(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)), nn.MSELoss())
    stopper = EarlyStopping(patience=9)
    handlers = [*extra, ModelCheckpoint(), end, Tally(), stopper, CSVLogger(), TensorBoardLogger(), Summary()]
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "log_every_n_steps": 2, "accelerator": "cpu"} | settings
    return Trainer(handlers, output_dir=folder, **settings).fit(
        task,
        DataLoader(Noisy(), batch_size, shuffle=True, num_workers=workers),
        DataLoader(Noisy(), 8),
        schedules=[Schedule(partial(ReduceLROnPlateau, patience=0))],
        warmup_epochs=1,
        resume_from=checkpoint.find_latest([folder / "checkpoints"]),
    )


def outcome(folder):
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    saved = {name: torch.load(folder / f"checkpoints/{name}.ckpt", weights_only=True) for name in ("last", "best")}
    parts = saved["last"]["training"]["shared"]
    return {
        "weights": [{key: value.tolist() for key, value in each["state_dict"].items()} for each in saved.values()],
        "handlers": [parts[name] for name in ("EarlyStopping", "ModelCheckpoint", "schedules")],
        "csv": (folder / "metrics.csv").read_text(),
        "summary": json.loads((folder / "summary.json").read_text()),
        "board": {tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in board.Tags()["scalars"]},
    }


@pytest.mark.parametrize("precision", [32, 16])
def test_stopping_at_every_step_changes_nothing(tmp_path, precision):
    steps = run(tmp_path / "whole", precision=precision).step
    for step in range(1, steps + 1):
        assert run(tmp_path / "broken", stop_at=step, precision=precision).step == step
    run(tmp_path / "broken", precision=precision)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_crash_and_other_workers_change_nothing(tmp_path):
    run(tmp_path / "whole")
    run(tmp_path / "broken", stop_at=3, workers=2)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", die_at=9)
    assert json.loads((tmp_path / "broken/summary.json").read_text())["status"] == "failed"
    run(tmp_path / "broken", workers=1)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    steps = [row["step"] for row in csv.DictReader((tmp_path / "broken/metrics.csv").read_text().splitlines())]
    assert steps == ["2", "3", "4", "6", "8", "9"]


def test_a_signal_during_validation_changes_nothing(tmp_path):
    @on(Event.EVAL_BATCH_END)
    def logs(state):
        state.log("batch", state.eval_batch_index)

    signal = on(Event.EVAL_BATCH_END)(lambda state: state.epoch == 1 and state.stop("signal", interrupt=True))
    run(tmp_path / "whole", [logs])
    assert run(tmp_path / "broken", [logs, signal]).validation_due
    run(tmp_path / "broken", [logs])
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_extending_a_finished_cosine_goes_on_along_the_longer_one(line, tmp_path):
    def fit(epochs, **options):
        cosine = Schedule(partial(CosineAnnealingLR, T_max=epochs))
        trainer = Trainer([ModelCheckpoint(), watch], output_dir=tmp_path, max_epochs=epochs)
        trainer.fit(*line(), schedules=[cosine], **options)

    rates = []
    watch = on(Event.TRAIN_EPOCH_START)(lambda state: rates.append(state.optimizer.param_groups[0]["lr"]))
    fit(2)
    fit(4, resume_from=tmp_path / "checkpoints/last.ckpt")
    assert rates == pytest.approx([1e-3, 5e-4, 5e-4, 5e-4 * (1 - 0.5**0.5)])


def test_resuming_replays_nothing_and_a_finished_run_trains_nothing(tmp_path):
    run(tmp_path, stop_at=8)
    Noisy.reads = 0
    run(tmp_path)
    assert Noisy.reads == 2 + 18  # The last batch, and the validation.
    before, Noisy.reads = outcome(tmp_path), 0
    run(tmp_path)
    assert (Noisy.reads, outcome(tmp_path)) == (0, before)


def test_a_copied_run_leaves_the_first_folder_alone(tmp_path):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "first").rglob("*") if path.is_file()}

    run(tmp_path / "first", stop_at=4)
    before = files()
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    assert run(tmp_path / "copy").step == 9
    assert files() == before


def test_another_batch_size_works_and_says_that_it_is_not_exact(tmp_path, caplog):
    run(tmp_path, stop_at=4)
    assert run(tmp_path, batch_size=2).epoch == 3
    assert "not exact: batch size was 4 and is 2" in caplog.text


def test_a_damaged_checkpoint_falls_back_to_an_earlier_one(tmp_path, caplog):
    run(tmp_path / "whole")
    run(tmp_path / "broken", stop_at=4)
    last = tmp_path / "broken/checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    run(tmp_path / "broken")
    assert "last.ckpt is damaged" in caplog.text
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_full_disk_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    run(tmp_path, stop_at=1)
    real_open = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: real_open(Path("/dev/full") if ".ckpt." in path.name else path, *a, **k)
    )
    with pytest.raises(OSError, match="No space left"):
        run(tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["last.ckpt"]
    assert torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["step"] == 1


@pytest.mark.parametrize("value", [np.float64(1), Path("a"), {"deep": [np.zeros(2)]}])
def test_state_that_would_not_load_is_refused_at_once(line, value):
    handler, started = Tally(), []
    handler.total = value
    with pytest.raises(ValueError, match=r"Tally\.state_dict\(\)\['total'\]"):
        Trainer([handler, on(Event.TRAIN_EPOCH_START)(lambda state: started.append(1))]).fit(*line())
    assert not started
