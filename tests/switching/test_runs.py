"""The kinds of example in the peer's manual, each trained for an epoch."""

import csv
import json
from pathlib import Path

import pytest
import torch

import imagery
from engine import convert, train
from engine.config import Run

SHORT = "+pl_trainer.accelerator=cpu", "+pl_trainer.num_sanity_val_steps=0", "val_dataset=${train_dataset}"


@pytest.fixture
def fit(write, tiles):
    def fit(text, base="roofs", *overrides):
        assert train.main([write(text, base), "pl_trainer.max_epochs=1", *SHORT, *overrides]) == 0
        return json.loads(Path("runs/old/summary.json").read_text())

    return fit


def weights(run):
    return torch.load(f"{run}/checkpoints/last.ckpt")["state_dict"]


def learning_rates():
    with Path("runs/old/metrics.csv").open() as file:
        return [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]]


AREA = "{_target_: LOSS.SegLoss, name: area, gt_channel_selector: 0, bce_coef: 0.7, dice_coef: 0.3}"
DICE = "{_target_: SMP.losses.DiceLoss, mode: binary}"
WEIGHTED = "{_target_: torch.nn.CrossEntropyLoss, weight: [1, 2, 3]}"
WRAPPED = f"{{_target_: PEER.custom_losses.loss_builder.LossWrapper, name: ce, loss_func: {WEIGHTED}}}"
TERMS = f"""
compound_loss:
  epoch_thresholds: [0, 4]
  pre_processes: [{{_target_: LOSS.ComputeSegGrads, device: cuda}}]
  losses:
    - {{loss: {AREA}, weight: [1, 3]}}
    - {{loss: {DICE}, weight: 0.5}}
    - {{loss: {{_target_: LOSS.CrossfieldAlignLoss, name: along}}, weight: [0, 2]}}
    - {{loss: {{_target_: LOSS.CrossfieldAlign90Loss, name: across}}, weight: 1}}
    - {{loss: {{_target_: LOSS.CrossfieldSmoothLoss, name: calm}}, weight: 0.25}}
    - {{loss: {{_target_: LOSS.SegCrossfieldLoss, name: tied, pred_channel: 1}}, weight: 1}}
    - {{loss: {{_target_: LOSS.SegEdgeInteriorLoss, name: rim}}, weight: 1}}
"""
COEFS = """
loss_params:
  multi_loss: {coefs: {epoch_thresholds: [0, 3], seg: 4, crossfield_align: [0, 2], seg_edge_interior: 1}}
  seg_loss_params: {bce_coef: 0.7, dice_coef: 0.3, use_dist: false, use_size: false, w0: 5, sigma: 2}
"""


@pytest.mark.parametrize(
    ("text", "base", "first_weights"),
    [
        (f"loss: {AREA}", "roofs", {"area": 1}),
        ("loss: {_target_: SMP.utils.losses.DiceLoss}", "roofs", {"DiceLoss": 1}),
        (f"loss: {{_target_: LOSS.MultiLoss, loss_funcs: [{WRAPPED}], weights: [2]}}", "cover", {"ce": 2}),
        ("loss_params: {compound_loss: {normalize_losses: true}, multi_loss: null}", "roofs", {"seg": 1}),
        (TERMS, "field", {"area": 1, "DiceLoss": 0.5, "along": 0, "across": 1, "calm": 0.25, "tied": 1, "rim": 1}),
        (COEFS, "field", {"seg": 4, "crossfield_align": 0, "seg_edge_interior": 1}),
    ],
    ids=["single", "smp.utils", "wrapped", "norms alone", "compound", "coefs"],
)
@pytest.mark.filterwarnings("ignore:.*smp.utils")
def test_losses(fit, text, base, first_weights):
    scores = fit(text, base)
    total = sum(weight * scores[f"losses/train_{term}"] for term, weight in first_weights.items())
    assert scores["loss/train"] == pytest.approx(total, rel=1e-5)


def test_one_cycle_counts_updates_under_accumulation_clipping_and_batch_augmentation(fit):
    text = """
optimizer: {lr: 0.5}
hyperparameters: {batch_size: 1}
pl_trainer: {accumulate_grad_batches: 2, gradient_clip_val: 0.5, precision: bf16, log_every_n_steps: 1}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 0.01, epochs: 2, steps_per_epoch: null}
    interval: step
    name: cycle
callbacks: [{_target_: PL.callbacks.LearningRateMonitor}]
"""
    flips = "+train_dataset.gpu_augmentation_list=[{_target_:kornia.augmentation.RandomVerticalFlip,p:0.5}]"
    fit(text, "roofs", flips, "pl_trainer.max_epochs=2", "+train_dataset.selected_bands=[3,1]", "+model.in_channels=2")
    rates = learning_rates()
    assert (len(rates), rates[0], rates[-1]) == (4, pytest.approx(0.01 / 25), pytest.approx(0.01 / 25 / 1e4))


def test_a_trial_leaves_no_checkpoint_in_the_real_runs_way(fit, capsys):
    text = "callbacks: [{_target_: PL.callbacks.ModelCheckpoint, dirpath: kept}]"
    fit(text, "roofs", "+pl_trainer.fast_dev_run=true")
    fit(text)
    assert train.main(["old.yaml", "output_dir=other", *SHORT]) == 2
    assert "choose another dirpath" in capsys.readouterr().err


def test_warm_up_checkpoints_and_resuming(fit):
    text = """
optimizer: {_target_: torch.optim.SGD, lr: 0.1}
hyperparameters: {warmup_epochs: 1}
scheduler_list: [{scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 3, verbose: false}}]
callbacks:
  - {_target_: PL.callbacks.LearningRateMonitor}
  - _target_: PL.callbacks.ModelCheckpoint
    monitor: val_loss
    save_top_k: 4
    dirpath: ./kept
    filename: '{epoch}_{val_loss:.3f}'
    auto_insert_metric_name: false
"""
    first = fit(text)
    assert Path(f"kept/1_{first['loss/val']:.3f}.ckpt").exists()
    fit(text, "roofs", "pl_trainer.max_epochs=3", "+hyperparameters.resume_from_checkpoint=./kept/last.ckpt")
    assert learning_rates() == pytest.approx([0.001, 0.1, 0.05])


def test_handlers_loggers_and_old_metrics_for_land_cover(fit):
    scores = fit(
        """
trainer:
  _target_: PL.Trainer
  callbacks:
    - {_target_: HOOK.WarmupCallback, warmup_epochs: 1}
    - {_target_: HOOK.EMACallback, decay: 0.9}
    - {_target_: HOOK.MixStyleCallback, stages: [0]}
callbacks:
  - {_target_: PEER.custom_callbacks.image_callbacks.ImageSegmentationResultCallback, n_samples: 1}
  - {_target_: PEER.custom_callbacks.metrics_callbacks.ConfusionMatrixCallback, num_classes: 3, figsize: [2, 2]}
  - {_target_: PEER.custom_callbacks.metrics_callbacks.ClassificationReportCallback, num_classes: 3}
  - {_target_: PL.callbacks.TQDMProgressBar}
logger:
  - {_target_: PL.loggers.TensorBoardLogger, save_dir: boards, name: cover}
  - {_target_: PL.loggers.CSVLogger, save_dir: tables, version: 2}
metrics:
  - {_target_: torchmetrics.IoU, num_classes: 3, absent_score: 0}
  - {_target_: PL.metrics.F1, num_classes: 3, average: macro, mdmc_average: global}
  - {_target_: SMP.utils.metrics.Fscore, beta: 1, eps: 1e-7}
""",
        "cover",
    )
    assert scores["jaccard_index/val"] == pytest.approx(scores["iou/val"])
    assert [scores["f1_score/val"], scores["fbeta_score/val"]] == pytest.approx([scores["f1/val"]] * 2)
    assert Path("tables/lightning_logs/version_2/metrics.csv").read_text() == Path("runs/old/metrics.csv").read_text()
    for folder in "image_logs", "confusion_matrices", "classification_reports", "../../boards/cover/old":
        assert any(Path("runs/old", folder).iterdir())


def test_a_frame_field_run_and_its_converted_form_give_the_same_weights(fit, capsys):
    text = f"""{COEFS}
size: 24
optimizer: {{_target_: PEER.optimizers.gradient_centralization.AdamW, lr: 1e-2, use_gc: true}}
hyperparameters: {{batch_size: 2}}
callbacks:
  - {{_target_: HOOK.FrameFieldComputeWeightNormLossesCallback}}
  - {{_target_: HOOK.FrameFieldOnlyCrossfieldWarmupCallback, warmup_epochs: 1}}
  - {{_target_: HOOK.FrameFieldPolygonizerCallback, write_interval: epoch}}
  - {{_target_: HOOK.ActiveSkeletonsPolygonizerCallback}}
  - {{_target_: PEER.custom_callbacks.image_callbacks.FrameFieldResultCallback, n_samples: 1}}
  - {{_target_: PEER.custom_callbacks.image_callbacks.FrameFieldOverlayedResultCallback, n_samples: 1}}
"""
    steps = "{_target_: albumentations.Flip}, {_target_: albumentations.CenterCrop, height: '${size}', width: 24}"
    overrides = "pl_trainer.max_epochs=2", f"+train_dataset.augmentation_list=[{steps}]"
    fit(text, "field", *overrides)
    assert "Differs on purpose: angle masks" in capsys.readouterr().err
    assert convert.main(["old.yaml", *SHORT, *overrides]) == 0
    Path("new.yaml").write_text(printed := capsys.readouterr().out)
    assert "pytorch_segmentation_models_trainer" not in printed
    assert train.main(["new.yaml"]) == 0
    assert "Translated" not in capsys.readouterr().err
    torch.testing.assert_close(weights("runs/new"), weights("runs/old"), rtol=0, atol=0)


def test_centralised_gradients_leave_each_filters_mean_alone(load, tiles):
    optimizer = "{_target_: PEER.optimizers.gradient_centralization.SGD, lr: 0.5, use_gc: true}"
    models = [
        Run(load(f"optimizer: {optimizer}", f"pl_trainer.max_epochs={n}", f"output_dir={n}")).train().model
        for n in (0, 1)
    ]
    before, after = (model.segmentation_head[0] for model in models)
    change = (after.weight - before.weight).detach()
    assert change.mean().abs() < 1e-7 < 1e-4 < change.std()
    assert after.bias != before.bias


BOXES = "{_target_: DATA.ObjectDetectionDataset, input_csv_path: data/boxes.csv, bbox_params: {format: coco}}"
RINGS = "{_target_: DATA.PolygonRNNDataset, input_csv_path: data/rings.csv, sequence_length: 6, grid_size: 4}"
PICTURES = "PEER.custom_callbacks.image_callbacks"
OBJECTS = {
    "box_reg": f"""
pl_model: {{_target_: PEER.model_loader.detection_model.ObjectDetectionPLModel}}
model:
  _target_: PEER.custom_models.models.ObjectDetectionModel
  base_model:
    _target_: torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    pretrained: false
    pretrained_backbone: false
  head: {{_target_: torchvision.models.detection.faster_rcnn.FastRCNNPredictor, num_classes: 2}}
train_dataset: {BOXES}
pl_trainer: {{enable_checkpointing: false}}
callbacks: [{{_target_: {PICTURES}.ObjectDetectionResultCallback, n_samples: 1, threshold: 0.3}}]
""",
    "vertices": f"""
pl_model: {{_target_: PEER.model_loader.polygon_rnn_model.PolygonRNNPLModel}}
model: {{load_vgg: false, backbone: test_resnet, crop_size: 32}}
train_dataset: {RINGS}
callbacks: [{{_target_: {PICTURES}.PolygonRNNResultCallback, n_samples: 1}}]
""",
    "outline_maps": f"""
pl_model: {{_target_: PEER.model_loader.mod_polymapper.GenericPolyMapperPLModel}}
model:
  _target_: PEER.custom_models.mod_polymapper.modpolymapper.ModPolyMapper
  num_classes: 2
  pretrained: false
  backbone: test_resnet
  channels: 8
train_dataset: {{object_detection: {BOXES}, polygon_rnn: {RINGS}}}
hyperparameters: {{object_detection_batch_size: 4, polygon_rnn_batch_size: 2}}
callbacks:
  - {{_target_: {PICTURES}.ModPolyMapperResultCallback, n_samples: 1, show_label_scores: true}}
  - {{_target_: HOOK.ModPolymapperPolygonizerCallback, convert_output_to_world_coords: false}}
""",
}


@pytest.mark.parametrize("term", OBJECTS)
def test_object_models(fit, term):
    assert fit(OBJECTS[term], None)[f"losses/train_{term}"] > 0
    assert any(Path("runs/old/image_logs").iterdir())


def test_boxes_get_their_outlines_and_one_without_is_ignored(tiles):
    boxes = [{"class": 7, "bbox": [26, 26, 5, 5]}, {"class": 3, "bbox": [6, 4, 20, 20]}]
    (tiles / "boxes.json").write_text(json.dumps(boxes))
    dataset = imagery.OutlinedBoxesDataset(tiles / "boxes.csv", outlines_csv_path=tiles / "rings.csv")
    objects = dataset[0]["objects"]
    assert [(each.area, dataset.class_names[n]) for each, n in zip(objects.polygons, objects.labels, strict=True)] == [
        (200, "3")
    ]
    assert (~dataset[0]["valid"]).sum() == 25

    (tiles / "rings.csv").write_text("original_image_path,original_polygon_wkt\nother.png,POINT (0 0)")
    with pytest.raises(imagery.DataError, match="names a tile"):
        imagery.OutlinedBoxesDataset(tiles / "boxes.csv", outlines_csv_path=tiles / "rings.csv")


def test_validate_config_checks_arguments_and_needs_no_data(write, capsys):
    assert train.main([write("mode: validate-config")]) == 0
    assert "imagery.SegmentationDataset" in capsys.readouterr().out
    assert train.main(["old.yaml", "+model.clases=2"]) == 2
    assert "Did you mean 'classes'" in capsys.readouterr().err
    assert not Path("runs").exists()
