"""What differs on a GPU. Where the logic can be run without one, it is."""

import math
from contextlib import nullcontext
from copy import deepcopy

import pytest
import segmentation_models_pytorch as smp
import torch
from kornia import augmentation
from torch import nn

import imagery
import models
from engine import Event, Trainer, on
from engine.batches import Upload
from engine.errors import DivergedError
from engine.tasks import ClassificationTask, FrameFieldTask, SegmentationTask

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@on(Event.FIT_START)
def never_wait(state):
    state.trainer._updater.guard.waits = False


def with_batch_norm():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [math.inf, math.nan, 1e30])
@pytest.mark.parametrize(("kind", "options"), [(torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {})])
def test_a_bad_batch_is_undone_without_reading_anything_back(line, device, value, kind, options):
    def fit(task, batches):
        optimizer = kind(task.to(device).parameters(), 0.1, **options)
        trainer = Trainer([never_wait], max_epochs=1, accelerator=device, gradient_clip_val=1)
        return trainer.fit(task, batches, optimizer=optimizer)

    task, loader = line(model=with_batch_norm)
    batches = list(loader)
    clean = fit(deepcopy(task), batches)
    spoiled = fit(task, [*batches[:2], (batches[0][0] * value, batches[0][1]), *batches[2:]])
    assert (clean.skipped_steps, spoiled.skipped_steps) == (0, 1)
    assert spoiled.metrics["loss/train"] == pytest.approx(clean.metrics["loss/train"])
    for name, expected in clean.model.state_dict().items():
        if expected.is_floating_point():
            torch.testing.assert_close(spoiled.model.state_dict()[name], expected)


@pytest.mark.parametrize("epochs", [1, 20])
def test_lasting_nan_still_ends_the_run(line, epochs):
    task, loader = line()
    batches = [(inputs * math.nan, targets) for inputs, targets in loader]
    with pytest.raises(DivergedError, match="the loss"):
        Trainer([never_wait], max_epochs=epochs, accelerator="cpu").fit(task, batches)
    assert task.model.weight.isfinite().all()


def image_problem(kind):
    preprocessing = imagery.Preprocessing(
        ("red", "green", "blue"), "uint8", *[(each,) * 3 for each in (99, 50, 0, 255)]
    )
    operations = [
        augmentation.RandomHorizontalFlip(),
        augmentation.RandomRotation(90.0, p=0.7),
        augmentation.ColorJitter(brightness=0.2, contrast=0.2),
    ]
    options = {
        "preprocessing": preprocessing,
        "augmentation": {"train": imagery.BatchAugmentation(operations, preprocessing)},
    }
    batch = {"image": torch.rand(4, 3, 32, 32) * 255}
    if kind == "classification":
        model = nn.Sequential(nn.Conv2d(3, 2, 32), nn.Flatten())
        return ClassificationTask(model, class_names="ab", **options), batch | {"label": torch.tensor([0, 1, 1, 0])}
    mask = torch.randint(2, (4, 32, 32))
    batch |= {"mask": mask, "valid": mask < 2}
    unet = smp.Unet("resnet18", encoder_weights=None, encoder_depth=2, decoder_channels=(8, 8))
    if kind == "segmentation":
        return SegmentationTask(unet, **options), batch
    batch |= {"gt_polygons_image": torch.rand(4, 3, 32, 32), "gt_field": torch.rand(4, 2, 32, 32)}
    return FrameFieldTask(models.FrameFieldModel(unet), **options), batch


KINDS = "frame_field", "segmentation", "classification"


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_steps_run_on_a_device_whose_values_cant_be_read(kind, monkeypatch):
    """The meta device has shapes and no values, so whatever would wait for a GPU raises there."""

    class DoneError(Exception):
        pass

    @on(Event.OPTIMIZER_STEP, every=3)
    def leave(state):
        raise DoneError

    # The two things that it lacks.
    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", lambda *_: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    task, batch = image_problem(kind)
    trainer = Trainer([leave], accelerator="cpu", gradient_clip_val=1, compile=False)
    trainer.world.device = torch.device("meta")
    monkeypatch.setattr("engine.snapshot.Snapshot.check", lambda self: None)
    with pytest.raises(DoneError):
        trainer.fit(task, [{key: value.to("meta") for key, value in batch.items()}] * 3)
    assert trainer.state.loss.is_meta


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_step_never_waits_for_the_gpu(kind, precision):
    @on(Event.OPTIMIZER_STEP)
    def forbid(state):
        torch.cuda.set_sync_debug_mode("error" if 2 <= state.step < 8 else "default")

    task, batch = image_problem(kind)
    batches = [{key: value.pin_memory() for key, value in batch.items()}] * 8
    try:
        state = Trainer([forbid], max_epochs=1, precision=precision, compile=False).fit(task, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.step == 8 and math.isfinite(state.metrics["loss/train"])


@pytest.mark.cuda
def test_batches_arrive_whole_while_the_gpu_is_busy():
    upload, busy = Upload(torch.device("cuda", 0)), torch.rand(2048, 2048, device="cuda")
    sums = []
    for value in range(20):
        batch = upload({"image": torch.full((1024, 1024), value).pin_memory()})
        busy = (busy @ busy).tanh()
        sums.append(batch["image"].sum())
    assert [int(total) for total in sums] == [value * 1024**2 for value in range(20)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_network_trains_alike_and_keeps_its_names(line, device, monkeypatch):
    graphs, compile = [], torch.compile
    if device == "cpu":  # Traced as usual, but without the minute that generating C++ takes.
        monkeypatch.setattr(
            torch, "compile", lambda model: compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
        )

    class Network(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.tanh())

    plain, compiled = (
        Trainer(max_epochs=2, accelerator=device, compile_model=wanted, tf32=False).fit(
            *line(model=lambda: Network(3, 1))
        )
        for wanted in (False, True)
    )
    assert graphs or device == "cuda"
    torch.testing.assert_close(compiled.model.state_dict(), plain.model.state_dict())
