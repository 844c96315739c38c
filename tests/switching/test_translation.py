import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from engine import convert
from engine.config import load_config, targets
from engine.errors import ConfigError


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("gpus: -1, distributed_backend: ddp", {"accelerator": "cuda", "devices": "auto", "strategy": "ddp"}),
        ("gpus: '0,2', accelerator: ddp_spawn", {"accelerator": "cuda", "devices": [0, 2], "strategy": "ddp"}),
        ("gpus: 2, accelerator: cpu", {"accelerator": "cpu", "devices": "auto"}),
        ("devices: '2', strategy: {_target_: PL.strategies.DDPStrategy}", {"devices": 2, "strategy": "ddp"}),
        ("precision: bf16-true, progress_bar_refresh_rate: 0", {"precision": "bf16", "enable_progress_bar": False}),
    ],
)
def test_the_trainer_through_lightnings_versions(load, given, expected):
    assert load(f"pl_trainer: {{{given}}}").trainer.model_dump(include=set(expected)) == expected


def test_an_override_wins_in_either_spelling(load):
    assert load("trainer: {_target_: PL.Trainer, max_epochs: 9}", "+pl_trainer.max_epochs=2").trainer.max_epochs == 2
    assert load("pl_trainer: {max_epochs: 9}", "trainer.max_epochs=2").trainer.max_epochs == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *((name, "loss/val") for name in ("loss/val", "val_loss", "val/loss", "validation_loss", "avg_val_loss")),
        ("metrics/val_iou", "iou/val"),
        ("val/BinaryF1Score", "f1/val"),
        ("train_loss_step", "step_loss/train"),
        ("losses/val_seg", "losses/val_seg"),
        ("iou_road/val", "iou_road/val"),
        ("iou_Road/val", "iou_Road/val"),
    ],
)
def test_monitors_in_handlers_file_names_and_schedulers(load, theirs, ours):
    config = load(f"""
callbacks:
  stop: {{_target_: PL.callbacks.EarlyStopping, monitor: {theirs}}}
  save: {{_target_: lightning.pytorch.callbacks.ModelCheckpoint, filename: '{{epoch}}_{{{theirs}:.2f}}'}}
  bar: null
scheduler_list: [{{scheduler: {{_target_: a.B}}, monitor: {theirs}}}]""")
    stop, save = config.callbacks
    assert (stop["monitor"], config.scheduler_list[0].monitor) == (ours, ours)
    assert (save["filename"], save["monitor"]) == (f"{{epoch}}_{{{ours}:.2f}}", None)


def test_what_is_not_used_is_listed(load):
    text = """
backbone: {name: x}
hyperparameters: {epochs: 3, max_lr: 0.1}
pl_trainer: {max_epochs: '${hyperparameters.epochs}', val_check_interval: 0.5, deterministic: true}
compute_seg: true
checkpoint_path: ???
polygonizer: {_target_: PEER.Anything, password: '${oc.env:NOT_SET_ANYWHERE}'}
"""
    _, unused, differs, *_ = load(text).notes
    assert set(unused.removeprefix("Not used: ").rstrip(".").split(", ")) == {
        "pl_trainer.deterministic",
        "backbone",
        "compute_seg",
        "checkpoint_path",
        "polygonizer",
        "hyperparameters.max_lr",
    }
    assert "val_check_interval" in differs


def test_gaps_in_keys_that_nothing_reads_stop_nothing(load):
    config = load("""
which: small
sizes: {small: 2, large: '${oc.env:NOT_SET_ANYWHERE}', huge: '???'}
task: binary
metrics: [{_target_: torchmetrics.Accuracy, task: '${task}'}]
hyperparameters: {batch_size: '${sizes.${which}}', val_batch_size: 4, classes: '${model.gone}'}""")
    assert (config.hyperparameters.batch_size, config.task, config.metrics[0]["task"]) == (2, None, "binary")


def test_arguments_that_spell_out_the_usual_are_passed_over(load):
    text = """
model: {_target_: PEER.FrameFieldModel, replace_seg_head: true, module_activation: null}
val_dataset: {_target_: DATA.FrameFieldSegmentationDataset, size_mask_key: size_mask, image_width: 224}"""
    config = load(text, base="field")
    assert (list(config.model), list(config.val_dataset.target)) == (["_target_"], ["_target_"])
    assert "Not used: model.replace_seg_head, val_dataset.image_width, val_dataset.size_mask_key." in config.notes


@pytest.mark.parametrize(
    ("text", "epochs"),
    [
        ("", 1000),
        ("pl_trainer: {max_epochs: null, max_steps: -1}", 1000),
        ("pl_trainer: {max_steps: 5}", None),
        ("pl_trainer: {precision: 32}\ntrain_dataset: {_target_: imagery.SceneDataset}", 10),
    ],
)
def test_a_run_with_no_limit_is_as_long_as_it_was(load, text, epochs):
    assert load(text).trainer.max_epochs == epochs


def test_the_least_length_holds_early_stopping_back(load):
    config = load("pl_trainer: {min_epochs: 7, callbacks: [{_target_: PL.callbacks.EarlyStopping, verbose: true}]}")
    assert config.callbacks == [{"_target_": "callbacks.EarlyStopping", "min_epochs": 7}]


def test_a_config_of_ours_has_nothing_to_say(write):
    for path in (Path(__file__).parents[2] / "configs").glob("*.yaml"):
        assert load_config(path).notes == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("callbacks: [{_target_: PL.callbacks.StochasticWeightAveraging}]", r"callbacks\.0: .*Averaging.*EMACallback"),
        ("callbacks: [{_target_: HOOK.MixStileCallback}]", "MixStileCallback is not .* callbacks.MixStyleCallback"),
        ("val_dataset: {_target_: DATA.ObjectDetectionDataset, bbox_format: xyxy}", "bbox_format: xyxy is not.*width"),
        ("model: {_target_: PEER.FrameFieldModel, replace_seg_head: false}", "replace_seg_head: False is not"),
        ("hyperparameters: {batch_size: '${sizes.small}'}\nsizes: {small: '???'}", "batch_size: .*Missing"),
        ("logger: {_target_: PL.loggers.WandbLogger}", "logger: .*WandbLogger.*MLFlowLogger"),
        ("loss: {_target_: PEER.custom_losses.loss.FancyFocal}", "FancyFocal.*losses.FocalLoss"),
        ("val_dataset: {_target_: DATA.RandomCropDataset}", "val_dataset: .*SceneDataset"),
        ("pl_model: {_target_: mine.Module}", "pl_model: mine.Module.*engine.Task"),
        ("pl_trainer: {strategy: fsdp}", "strategy: fsdp is not supported.*ddp"),
        ("pl_trainer: {overfit_batches: 2}", "overfit_batches.*limit_train_batches"),
        ("pl_trainer: {max_epoch: 2}", "max_epoch: unknown key. Did you mean 'max_epochs'"),
        ("hyperparameters: {batch_sise: 2}", "batch_sise: unknown key. Did you mean 'batch_size'"),
        ("optimiser: {}", "Did you mean 'optimizer'"),
        (
            "train_dataset: {object_detection: {input_csv_path: a}}",
            r"polygon_rnn\.input_csv_path: this key is required",
        ),
    ],
)
def test_what_would_change_training_is_refused(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_an_output_needs_its_head_and_its_losses(load):
    config = load("compute_crossfield: false\nseg_params: {compute_edge: true, compute_vertex: false}", base="field")
    assert (config.model["compute_crossfield"], config.model["seg_params"]) == (False, {"compute_vertex": False})


@pytest.mark.parametrize(("params", "kept"), [("", 0), (", normalization_params: {max_samples: 4}", 1)])
def test_the_general_norms_callback_acts_only_where_the_loss_asks(load, params, kept):
    loss = f"loss_params: {{compound_loss: {{losses: [{{loss: {{_target_: a.B}}}}]{params}}}}}"
    assert len(load(f"{loss}\ncallbacks: [{{_target_: HOOK.ComputeWeightNormLossesCallback}}]").callbacks) == kept


def test_a_detector_is_torchvisions_with_a_head_for_the_data(load):
    config = load("""
model:
  _target_: PEER.custom_models.models.InstanceSegmentationModel
  base_model: {_target_: torchvision.models.detection.maskrcnn_resnet50_fpn, pretrained: true, num_classes: 91}
  box_predictor: {_target_: torchvision.models.detection.faster_rcnn.FastRCNNPredictor, num_classes: 2}
  mask_predictor: {_target_: torchvision.models.detection.mask_rcnn.MaskRCNNPredictor, num_classes: 2}
loss: {_target_: SMP.utils.losses.DiceLoss}
metrics: [{_target_: torchmetrics.Accuracy}]
callbacks: [{_target_: PL.callbacks.ModelCheckpoint, monitor: metrics/val_iou, mode: max}]""")
    assert config.model == {"_target_": "torchvision.models.detection.maskrcnn_resnet50_fpn", "weights": "DEFAULT"}
    assert (config.loss, config.metrics, config.callbacks[0]["monitor"]) == (None, [], "ap_50/val")
    assert "Not used: loss, the metric Accuracy." in config.notes


def test_the_peers_checkpoints_start_a_run_and_are_not_overwritten(load):
    Path("saved").mkdir()
    torch.save({"state_dict": {}, "pytorch-lightning_version": "2.0"}, "saved/last.ckpt")
    config = load("""
hyperparameters: {resume_from_checkpoint: saved/last.ckpt}
callbacks: [{_target_: PL.callbacks.ModelCheckpoint, dirpath: saved}]""")
    assert (config.init_from, config.hyperparameters.resume_from_checkpoint) == (Path("saved/last.ckpt"), None)
    assert config.callbacks[0]["dirpath"] == "saved/mansard"
    Path("saved").rename("checkpoints")
    assert load("pl_trainer: {default_root_dir: .}").output_dir == Path("mansard")


def transform(load, text):
    config = load(f"val_dataset: {{_target_: a.B, augmentation_list: [{{_target_: ALB.{text}}}]}}")
    (block,) = config.val_dataset.target["augmentation_list"]
    targets.check(block, "")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Argument")  # How albumentations drops one that it doesn't know.
        return targets.build(block, "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("augmentations.transforms.Blur, always_apply: true, p: 0.1", {"p": 1}),
        ("Blur, always_apply: false, p: 0.1", {"p": 0.1}),
        ("RandomResizedCrop, height: 8, width: 16", {"size": (8, 16)}),
        ("GaussNoise, var_limit: [0, 2601], mean: 51", {"std_range": (0, 0.2), "mean_range": (0.2, 0.2)}),
        ("IAAAdditiveGaussianNoise, scale: [0, 51]", {"std_range": (0, 0.2)}),
        ("Cutout, num_holes: 3, max_h_size: 4, fill_value: 9", {"num_holes_range": (3, 3), "fill": 9}),
        ("CoarseDropout, min_height: 2, max_height: 5", {"hole_height_range": (2, 5), "hole_width_range": (8, 8)}),
        ("RandomContrast, limit: 0.3", {"contrast_limit": (-0.3, 0.3), "brightness_limit": (0, 0)}),
        ("JpegCompression, quality_lower: 70", {"quality_range": (70, 100)}),
        ("Affine, mode: 1, cval: 3, cval_mask: 255", {"border_mode": 1, "fill": 3, "fill_mask": 255}),
        ("Solarize, threshold: 51", {"threshold_range": (0.2, 0.2)}),
    ],
)
def test_albumentations_1(load, text, expected):
    built = transform(load, text)
    assert {key: getattr(built, key) for key in expected} == expected


def test_flip_goes_either_way_or_both(load):
    flip, image = transform(load, "Flip, p: 0.75"), np.arange(4, dtype=np.uint8).reshape(2, 2, 1)
    flip.set_random_seed(0)
    corners = [flip(image=image)["image"][0, 0, 0] for _ in range(800)]
    assert np.bincount(corners) / 800 == pytest.approx([0.25] * 4, abs=0.06)


def test_convert_keeps_variables_and_no_secret(write, monkeypatch, capsys):
    monkeypatch.setenv("ODD", "from-environment")
    monkeypatch.setenv("CARDS", "0,1")
    text = """
root: ${oc.env:WHERE,data}
pl_trainer: {gpus: '${oc.env:CARDS}', default_root_dir: 'out/${now:%Y}', accumulate_grad_batches: 1}
logger:
  _target_: a.B
  uri: postgresql://me:${oc.env:ODD}@localhost/${root}
  token: ${oc.env:MY_TOKEN,in-default}
  password: in-the-file
  name: '1e5'
"""
    assert convert.main([write(text)]) == 0
    printed = capsys.readouterr().out
    assert not any(secret in printed for secret in ("from-environment", "in-default", "in-the-file"))
    new = yaml.safe_load(printed)
    assert new["output_dir"] == "out/${now:%Y}"
    assert new["trainer"] == {"accelerator": "cuda", "devices": [0, 1], "max_epochs": 1000}
    assert new["logger"]["uri"] == "postgresql://me:${oc.env:ODD}@localhost/${oc.env:WHERE,data}"
    assert (new["logger"]["token"], "root" in new, "name: '1e5'" in printed) == ("${oc.env:MY_TOKEN}", False, True)

    monkeypatch.delenv("ODD")
    assert convert.main(["old.yaml", "~pl_trainer.gpus"]) == 0
    assert "${oc.env:ODD}" in capsys.readouterr().out


def test_convert_writes_utf_8_in_any_locale(write, monkeypatch):
    with Path("new.yaml").open("w", encoding="latin-1") as file:
        monkeypatch.setattr(sys, "stdout", file)
        assert convert.main([write(), "output_dir=edificações/屋顶"]) == 0
    assert load_config("new.yaml").output_dir == Path("edificações/屋顶")


def test_translating_imports_no_torch(write):
    code = (
        "import sys; from engine import convert; assert not convert.main(sys.argv[1:]) and 'torch' not in sys.modules"
    )
    path = Path(write(base="field")).resolve()
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=Path(__file__).parents[2])
