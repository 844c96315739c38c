"""Each task, and each handler, in a short run of a tiny network. The run with no handler is the one to subtract."""

import itertools
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torch.utils.data import DataLoader, default_collate

import callbacks
import imagery
import models
from engine import Trainer, tasks

FRAME_FIELD_HANDLERS = [
    "ClassificationReportCallback",
    "ConfusionMatrixCallback",
    "CSVLogger",
    "EarlyStopping",
    "EMACallback",
    "FrameFieldComputeWeightNormLossesCallback",
    "FrameFieldOnlyCrossfieldWarmupCallback",
    "FrameFieldOverlayedResultCallback",
    "FrameFieldResultCallback",
    "ImageSegmentationResultCallback",
    "LearningRateMonitor",
    "MixStyleCallback",
    "MLFlowLogger",
    "ModelCheckpoint",
    "PolygonScores",
    "Profiler",
    "Progress",
    "StopOnSignal",
    "Summary",
    "TensorBoardLogger",
    "WarmupCallback",
]
RUNS = [
    *((task, None) for task in ("segmentation", "classification", "frame_field")),
    *(("frame_field", handler) for handler in FRAME_FIELD_HANDLERS),
    ("detection", "ObjectDetectionResultCallback"),
    ("polygon_rnn", "PolygonRNNResultCallback"),
    ("polymapper", "ModPolyMapperResultCallback"),
]
PREDICTIONS = [
    ("frame_field", "FrameFieldPolygonizerCallback"),
    ("frame_field", "ActiveSkeletonsPolygonizerCallback"),
    ("polymapper", "ModPolymapperPolygonizerCallback"),
]
DETECTOR = {"strides": [4, 8], "channels": 8, "box_batch_size_per_image": 16, "rpn_post_nms_top_n_train": 16}
OUTLINER = {"grid_size": 8, "hidden_channels": [4], "max_vertices": 4}
OBJECT_MODELS = {
    "detection": partial(models.FasterRCNN, **DETECTOR),
    "polygon_rnn": partial(models.PolygonRNN, crop_size=64, channels=8, **OUTLINER),
    "polymapper": partial(models.ModPolyMapper, polygon_channels=8, **DETECTOR, **OUTLINER),
}


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return imagery.write_town(tmp_path_factory.mktemp("town"), width=256, train_height=32, val_height=64)


@pytest.fixture
def prepared(benchmark, town, tmp_path, monkeypatch):
    """Gives a task, its training and validation batches, and a function that makes a new Trainer with the handler."""
    monkeypatch.chdir(tmp_path)
    folders = (tmp_path / str(number) for number in itertools.count())

    def prepare(kind, handler):
        if benchmark.disabled and handler not in (None, "ModelCheckpoint"):
            pytest.skip("the tests run this handler")
        torch.manual_seed(0)
        dataset = imagery.SceneDataset(town.val, town.buildings, crop_size=64)
        dataset.request({"objects"} if kind in OBJECT_MODELS else {"gt_polygons_image", "gt_field"})
        batch = default_collate([dataset[index] for index in range(4)])
        validation = DataLoader(dataset, batch_size=4)
        if kind == "classification":
            batch = {"image": batch["image"], "label": torch.tensor([0, 1, 0, 1])}
            validation = [batch]
        benchmark.group = f"short run: {kind}"

        def trainer():
            handlers = [getattr(callbacks, handler)()] if handler else []
            return Trainer(handlers, output_dir=next(folders), max_epochs=1, compile=False, accelerator="cpu")

        return make_task(kind, preprocessing=dataset.measure()), [batch] * 4, validation, trainer

    return prepare


def make_task(kind, **options):
    if kind in OBJECT_MODELS:
        model = OBJECT_MODELS[kind](backbone="test_resnet", pretrained=False)
        return tasks.OBJECT_TASKS[kind](model, **options)
    if kind == "classification":
        return tasks.ClassificationTask(timm.create_model("test_resnet", num_classes=2), class_names="ab", **options)
    unet = smp.Unet("tu-test_resnet", encoder_weights=None, encoder_depth=3, decoder_channels=[8, 8, 8])
    if kind == "segmentation":
        return tasks.SegmentationTask(unet, **options)
    return tasks.FrameFieldTask(models.FrameFieldModel(unet), **options)


@pytest.mark.parametrize(("kind", "handler"), RUNS)
def test_four_steps_and_a_validation(benchmark, prepared, kind, handler):
    task, batches, validation, trainer = prepared(kind, handler)
    assert benchmark.pedantic(lambda: trainer().fit(task, batches, validation), rounds=3, warmup_rounds=1).step == 4


@pytest.mark.parametrize(("kind", "handler"), PREDICTIONS)
def test_predicting_four_images(benchmark, prepared, tmp_path, kind, handler):
    task, batches, _, trainer = prepared(kind, handler)
    benchmark.pedantic(lambda: trainer().predict(task, batches[:1]), rounds=3, warmup_rounds=1)
    assert len(list(tmp_path.glob("0/polygons/*.gpkg"))) == 4
