import csv
import json
import math

import pytest
import torch

from callbacks import CSVLogger, EarlyStopping, ModelCheckpoint, Summary
from callbacks.monitor import sign_of
from engine import Event, Trainer, checkpoint, on


def scores(*values, name="score"):
    return on(Event.TRAIN_EPOCH_END)(lambda state: state.log(name, values[state.epoch - 1]))


def saved_epochs(folder):
    return {path.name: torch.load(path, weights_only=True)["epoch"] for path in (folder / "checkpoints").iterdir()}


def test_top_k_follows_a_value_that_a_later_handler_logs(line, tmp_path):
    saver = ModelCheckpoint(monitor="my/score", mode="max", save_top_k=2, filename="{epoch:02d}-{my/score:.1f}")
    Trainer([saver, scores(1, 4, math.nan, 3, 2, name="my/score")], output_dir=tmp_path, max_epochs=5).fit(*line())
    assert saved_epochs(tmp_path) == {
        "best.ckpt": 2,
        "last.ckpt": 5,
        "epoch=02-my_score=4.0.ckpt": 2,
        "epoch=04-my_score=3.0.ckpt": 4,
    }
    assert saver.best_model_score == 4


def test_saving_by_steps(line, tmp_path):
    saver = ModelCheckpoint(
        filename="{step}", auto_insert_metric_name=False, save_top_k=-1, every_n_train_steps=3, every_n_epochs=0
    )
    Trainer([saver], output_dir=tmp_path, max_epochs=2).fit(*line())
    assert saved_epochs(tmp_path).keys() == {"3.ckpt", "6.ckpt", "best.ckpt", "last.ckpt"}


def test_saving_by_time_keeps_a_long_epoch(line, tmp_path):
    steps = []
    read = on(Event.TRAIN_BATCH_START, every=3)(
        lambda state: steps.append(checkpoint.read(tmp_path / "checkpoints/last.ckpt")["step"])
    )
    Trainer([ModelCheckpoint(train_time_interval=1e-6), read], output_dir=tmp_path, max_epochs=1).fit(*line())
    assert steps == [2]


def test_the_best_checkpoint_gives_the_logged_score(line, tmp_path):
    task, loader = line()
    saver = ModelCheckpoint(save_weights_only=True)
    diverging = torch.optim.SGD(task.parameters(), lr=1.5)
    state = Trainer([saver], output_dir=tmp_path, max_epochs=3).fit(task, loader, loader, optimizer=diverging)
    assert Trainer().test(line()[0], loader, saver.best_model_path)["loss/test"] == saver.best_model_score
    assert saver.best_model_score < state.metrics["loss/val"]
    assert "training" not in checkpoint.read(saver.best_model_path)


def test_early_stopping_is_saved_whatever_the_order_and_stays_stopped(line, tmp_path):
    def fit(**options):
        handlers = [ModelCheckpoint(), Summary(), EarlyStopping("score", 0.1, 2), scores(3, 2, 1.95, 2.5, 0, 0)]
        return Trainer(handlers, output_dir=tmp_path, max_epochs=6).fit(*line(), **options)

    assert fit().epoch == 4
    assert fit(resume_from=tmp_path / "checkpoints/last.ckpt").step == 16
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["score"]) == ("stopped", 2.5)


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({"mode": "min", "stopping_threshold": 1.5}, 4),
        ({"mode": "min", "divergence_threshold": 3.5}, 3),
        ({"mode": "max", "stopping_threshold": 3.5}, 3),
        ({"mode": "max", "divergence_threshold": 2.5}, 2),
        ({"mode": "max", "patience": 1, "min_epochs": 3}, 4),
        ({"mode": "max", "patience": 1, "min_steps": 17}, 5),
    ],
)
def test_early_stopping_at_a_threshold_and_not_too_early(line, tmp_path, options, epochs):
    for start in None, tmp_path / "checkpoints/last.ckpt":
        handlers = [ModelCheckpoint(), EarlyStopping("score", **options), scores(3, 2, 4, 1, 1, 1)]
        assert Trainer(handlers, output_dir=tmp_path, max_epochs=6).fit(*line(), resume_from=start).epoch == epochs


def test_a_misspelt_monitor_loses_no_training(line, tmp_path):
    task, loader = line()
    with pytest.raises(ValueError, match="Did you mean 'loss/val'"):
        Trainer([EarlyStopping("loss/vall"), ModelCheckpoint(monitor="loss/vall")], output_dir=tmp_path).fit(
            task, loader, loader
        )
    assert saved_epochs(tmp_path) == {"last.ckpt": 1}


def test_metric_names_stay_text_and_test_scores_join_the_last_row(line, tmp_path):
    task, loader = line()
    trainer = Trainer([CSVLogger(), Summary(), scores(math.nan, name="=1+1,\n")], output_dir=tmp_path, max_epochs=1)
    trainer.fit(task, loader)
    loss = trainer.test(task, loader)["loss/test"]
    with (tmp_path / "metrics.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["'=1+1,\n"], float(row["loss/test"]), row["step"]) == ("nan", loss, "4")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["=1+1,\n"], summary["loss/test"], summary["status"]) == (None, loss, "finished")


def test_two_savers_in_one_folder_keep_their_own_files(line, tmp_path):
    savers = [ModelCheckpoint(monitor="score", mode=mode, save_top_k=2, filename="{epoch}") for mode in ("max", "min")]
    Trainer([*savers, scores(1, 2, 3, 4)], output_dir=tmp_path, max_epochs=4).fit(*line())
    kept = {"epoch=3.ckpt": 3, "epoch=4.ckpt": 4, "epoch=1-2.ckpt": 1, "epoch=2-2.ckpt": 2}
    assert saved_epochs(tmp_path) == kept | {"best.ckpt": 4, "best-2.ckpt": 1, "last.ckpt": 4}


def test_a_metrics_name_says_which_way_is_better():
    names = "ap_50/val", "iou_forest_loss/val", "metrics/val_iou", "dice_loss", "val_loss", "losses/val_dice"
    assert [sign_of(name, "auto") for name in names] == [1, 1, 1, -1, -1, -1]
