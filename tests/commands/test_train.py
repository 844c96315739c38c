import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from engine.bundle import load_bundle
from engine.config.resuming import exclusive

HANDLER = """
from engine import Event, Handler, on

class StopWhenGood(Handler):
    def __init__(self, iou):
        self.iou = iou

    @on(Event.EVAL_END, phase="val")
    def check(self, state):
        if state.metrics["iou/val"] >= self.iou:
            state.stop("good enough")

@on(Event.TRAIN_EPOCH_END)
def count(state):
    state.log("epochs", state.epoch)
"""


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def test_a_run_leaves_what_the_manual_says_and_a_users_handler_stops_it(train, config, folder, summary):
    (folder / "my_handlers.py").write_text(HANDLER)
    config["callbacks"] = [{"_target_": "my_handlers.StopWhenGood", "iou": 0}, {"_target_": "my_handlers.count"}]
    assert train("test_dataset=${val_dataset}") == 0
    written = {path.relative_to("run").as_posix() for path in Path("run").rglob("*")}
    assert written >= {"config.yaml", "metrics.csv", "tensorboard", "checkpoints/last.ckpt", "checkpoints/best.ckpt"}
    result = summary()
    assert (result["epochs"], result["status"], result["stop_reason"]) == (1, "stopped", "good enough")
    assert result["loss/test"] == result["loss/val"]
    assert result.keys() >= {"loss/train", "iou/train", "losses/val_crossfield_align", "share_background/val"}
    bundle = load_bundle("run/checkpoints/best.ckpt")
    assert bundle.network()(torch.full((1, 3, 32, 32), torch.nan)).isfinite().all()
    assert bundle.card.preprocessing["pixel_size"] == pytest.approx(0.3, rel=0.01)


def test_check_runs_a_batch_and_writes_nothing(train, capsys):
    assert train("--check") == 0
    assert "4 steps, 2 batches an epoch" in capsys.readouterr().out
    assert not Path("run").exists()


SEG = "{_target_: losses.SegLoss, name: seg, gt_channel_selector: 0}"


@pytest.mark.parametrize(
    ("override", "terms"),
    [
        (f"loss={SEG[:-1]}, use_mixup: true}}", {"seg"}),
        (
            f"loss_params.compound_loss={{epoch_thresholds: [0, 1], normalize_losses: true, losses: [{{loss: {SEG}, "
            "weight: [0, 1]}, {name: dice, loss: {_target_: segmentation_models_pytorch.losses.DiceLoss, "
            "mode: multilabel}}]}",
            {"seg", "dice"},
        ),
        (
            "loss_params={multi_loss: {normalization_params: {min_samples: 4}, coefs: {seg: 10, seg_edge_interior: 1}},"
            " seg_loss_params: {use_dist: true, use_size: true}}",
            {"seg", "seg_edge_interior"},
        ),
    ],
    ids=["single", "compound", "multiloss"],
)
def test_the_three_forms_of_a_loss(train, summary, override, terms):
    assert train(override, "trainer.max_epochs=1") == 0
    assert {name.removeprefix("losses/val_") for name in summary() if name.startswith("losses/val_")} == terms


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.segmentation_model.clases=5", "model.segmentation_model.clases: .* Did you mean 'classes'"),
        ("model.segmentation_model.in_channels=4", "model takes 4 bands .* has 3"),
        ("model._target_=models.FramefieldModel", "Did you mean 'FrameFieldModel'"),
        ("train_dataset.images=nowhere.tif", "train_dataset.*nowhere.tif"),
        ("train_dataset.crop=3", "train_dataset.crop: .*'crop_size'"),
        ("train_dataset.gpu_augmentation_list=[{_target_: kornia.augmentation.Flip}]", "gpu_augmentation_list.0"),
        ("optimizer={_target_: torch.optim.SGD, lr: -1}", "optimizer .*Invalid learning rate"),
        ("scheduler_list=[{scheduler: {_target_: torch.optim.lr_scheduler.StepLR}}]", "step_size"),
        ("callbacks=[{_target_: my_missing.Handler}]", "callbacks.0._target_: .*No module my_missing"),
        ("callbacks=[{_target_: callbacks.ModelCheckpoint, every_n_epochs: two}]", "every_n_epochs: .*a number"),
        ("init_from=nothing.ckpt", "nothing.ckpt"),
        ("task=segmentaton", "Did you mean 'segmentation'"),
    ],
)
def test_a_mistake_is_named_with_status_2(train, capsys, override, named):
    assert train(override) == 2
    error = capsys.readouterr().err
    assert re.search(named, error), error
    assert "Traceback" not in error


def test_resuming_is_asked_for_and_refuses_another_model_loss_or_dataset(train, town, capsys, summary):
    assert train("--resume", "trainer.max_epochs=1") == 0
    refusals = {
        "Add --resume": [],
        "decoder_channels.0 was 8 and is 4": ["--resume", "model.segmentation_model.decoder_channels.0=4"],
        "loss._target_ was not set": ["--resume", f"loss={SEG}"],
        "train_dataset's files": ["--resume", f"train_dataset.images={town.val}", "val_dataset=null"],
    }
    for message, arguments in refusals.items():
        assert train(*arguments) == 2
        assert message in capsys.readouterr().err
    assert train("--resume") == 0
    assert "length in steps was 2 and is 4" in capsys.readouterr().err
    assert summary()["step"] == 4


def test_resuming_can_release_a_frozen_encoder(train):
    def stem():
        return next(iter(weights("run/checkpoints/last.ckpt").values()))

    assert train("hyperparameters.freeze_encoder=true", "trainer.max_epochs=1", "train_dataset.crop_size='32'") == 0
    frozen = stem()
    assert train("--resume") == 0
    assert not stem().equal(frozen)


def test_weight_auto_serves_a_loss_that_names_its_class_weights_otherwise(train, config, capsys):
    config["model"] = config["model"]["segmentation_model"]
    config["loss"] = {"_target_": "losses.SegLoss", "name": "seg", "weight": "auto"}
    assert train("trainer.max_steps=1") == 0
    assert "Class weights: background" in capsys.readouterr().err


def test_fine_tuning_keeps_weights_and_statistics_and_replaces_the_head_for_other_classes(train, config, town):
    config["model"] = config["model"]["segmentation_model"]
    config["loss"] = {"_target_": "torch.nn.BCEWithLogitsLoss", "weight": "auto"}
    config["metrics"] = [{"_target_": "torchmetrics.JaccardIndex"}]
    assert train() == 0
    first = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert first["metrics"]["jaccard_index/val"] == pytest.approx(first["metrics"]["iou/val"])

    common = ["init_from=run/checkpoints/last.ckpt", "trainer.max_epochs=0", "val_dataset=null"]
    assert train(*common, "output_dir=same", f"train_dataset.images={town.val}") == 0
    same = torch.load("same/checkpoints/last.ckpt", weights_only=True)
    torch.testing.assert_close(same["state_dict"], first["state_dict"], rtol=0, atol=0)
    assert same["card"]["preprocessing"] == first["card"]["preprocessing"]
    assert not same["training"]["shared"]["updater"]["optimizer"]["state"]

    first["card"]["class_names"][1] = "water"
    torch.save(first, "run/checkpoints/last.ckpt")
    assert train(*common, "output_dir=other") == 0
    changed = [k for k, v in weights("other/checkpoints/last.ckpt").items() if not v.equal(first["state_dict"][k])]
    assert changed == ["segmentation_head.0.weight", "segmentation_head.0.bias"]


@pytest.mark.parametrize("target", ["os.system", "timm.models._hub.os.system", "torch.nn.modules.module.torch.load"])
def test_a_checkpoint_builds_nothing_but_known_networks(folder, target):
    card = {"task": "segmentation", "preprocessing": {}, "class_names": [], "label_values": [], "crop_size": None}
    card["model"] = {"_target_": "torch.nn.Sequential", "_args_": [{"_target_": target, "_args_": ["touch ran"]}]}
    torch.save({"format_version": 1, "state_dict": {}, "card": card}, "bad.ckpt")
    with pytest.raises(ValueError, match="--trust"):
        load_bundle("bad.ckpt")
    assert not Path("ran").exists()


def test_any_torchvision_dataset_trains_a_classifier_with_a_new_head(train, config, summary):
    random = np.random.default_rng(0)
    for band, name in enumerate(["red", "green", "blue"]):
        Path("pictures", name).mkdir(parents=True)
        for index in range(12):
            pixels = random.integers(60, size=(20, 20, 3)) + 150 * np.eye(3)[band]
            Image.fromarray(pixels.astype("uint8")).save(f"pictures/{name}/{index}.png")
    steps = [
        {"_target_": "torchvision.transforms.Resize", "size": [32, 32]},
        {"_target_": "torchvision.transforms.RandomHorizontalFlip"},
        {"_target_": "torchvision.transforms.ToTensor"},
        {"_target_": "torchvision.transforms.Normalize", "mean": [0.5] * 3, "std": [0.25] * 3},
    ]
    transform = {"_target_": "torchvision.transforms.Compose", "transforms": steps}
    config["train_dataset"] = {
        "_target_": "torchvision.datasets.ImageFolder",
        "root": "pictures",
        "transform": transform,
    }
    config["model"] = {"_target_": "timm.create_model", "model_name": "test_resnet"}
    config["hyperparameters"] = {"batch_size": 9, "validation_split": 0.25}
    assert train("val_dataset=null", "trainer.max_epochs=12", "optimizer={_target_: torch.optim.Adam, lr: 5e-3}") == 0
    assert summary()["accuracy/val"] == 1
    bundle = load_bundle("run/checkpoints/best.ckpt")
    green = torch.tensor([30.0, 180, 30]).view(1, 3, 1, 1) + 10 * torch.randn(1, 3, 32, 32)
    assert bundle.card.class_names[bundle.network()(green).argmax()] == "green"
    assert bundle.card.preprocessing["mean"] == [127.5] * 3


def test_a_models_folder_of_weights_hides_nothing(folder):
    Path("models").mkdir()
    Path("models/best.ckpt").touch()
    # As in an editable install, whose finder is asked only after the path, where a bare folder passes for a package.
    root = os.environ["PYTHONPATH"]
    script = f"""
import runpy, sys
from importlib.machinery import PathFinder
class Editable:
    def find_spec(name, path=None, target=None):
        return None if path else PathFinder.find_spec(name, [{root!r}])
sys.path = [entry for entry in sys.path if entry != {root!r}]
sys.meta_path.append(Editable)
sys.argv = ["train", "--help"]
try:
    runpy.run_module("engine.train", run_name="__main__", alter_sys=True)
finally:
    import models
    print(models.__file__)
"""
    done = subprocess.run([sys.executable, "-E", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.endswith(f"{Path(root, 'models', '__init__.py')}\n")


def test_a_folder_in_use_is_refused_and_a_users_models_py_hides_nothing(folder, config):
    Path("cfg.yaml").write_text(yaml.safe_dump(config))
    Path("models.py").write_text("raise SystemExit('the wrong models')")
    with exclusive(Path("run")):
        done = subprocess.run([sys.executable, "-m", "engine.train", "cfg.yaml"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "error: Another run is writing to run. Choose another output_dir.\n")
