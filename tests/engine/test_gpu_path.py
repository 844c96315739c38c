"""What differs on a GPU. Where the logic can be run without one, it is."""

import math
from contextlib import nullcontext
from copy import deepcopy
from functools import partial

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from kornia import augmentation
from torch import nn

import imagery
import models
from callbacks import MixStyleCallback, ModelCheckpoint
from engine import Event, Task, Trainer, on
from engine.assembly import with_shared_statistics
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
        torch.testing.assert_close(spoiled.model.state_dict()[name], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_fused_sgd_has_no_momentum_after_a_bad_first_batch(line, device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, math.nan))
    task, loader = line()
    (inputs, targets), *_ = loader
    optimizer = torch.optim.SGD(task.to(device).parameters(), 0.1, momentum=0.9, fused=True)
    Trainer([never_wait], max_epochs=1, accelerator=device).fit(
        task, [(inputs * math.nan, targets), (inputs, targets)], optimizer=optimizer
    )
    assert task.model.weight.isfinite().all()


@pytest.mark.parametrize("saves", [False, True])
def test_a_skip_is_counted_when_the_run_stops_before_a_logging_step(line, saves, tmp_path):
    task, loader = line()
    batches = list(loader)
    batches[1] = batches[1][0] * math.nan, batches[1][1]
    handlers = [never_wait, on(Event.OPTIMIZER_STEP, every=3)(lambda state: state.stop()), *[ModelCheckpoint()] * saves]
    assert Trainer(handlers, output_dir=tmp_path, accelerator="cpu").fit(task, batches).skipped_steps == 1
    if saves:
        assert torch.load(tmp_path / "checkpoints/last.ckpt")["training"]["shared"]["state"]["skipped_steps"] == 1


def test_shared_batch_statistics_leave_the_network_as_it_was():
    plain = timm.create_model("test_efficientnet").train()  # Its norm layers hold their activations.
    shared, image = with_shared_statistics(deepcopy(plain)), torch.randn(2, 3, 32, 32)
    assert any(isinstance(layer, nn.SyncBatchNorm) for layer in shared.modules())
    torch.testing.assert_close(shared(image), plain(image))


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


def test_mixstyle_acts_in_a_compiled_network(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))

    class Network(nn.Sequential):
        def forward(self, image):
            return self[1](self[0](image))

    def weights(compile_model):
        torch.manual_seed(0)
        task = Task(Network(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 1, 1)), nn.MSELoss())
        batches = [(torch.randn(4, 3, 4, 4) * torch.rand(4, 3, 1, 1), torch.randn(4, 1, 4, 4))] * 10
        mixing = MixStyleCallback(stages=["0"], alpha=2)
        Trainer([mixing], max_epochs=1, accelerator="cpu", compile_model=compile_model).fit(task, batches)
        return task.model.state_dict()

    torch.testing.assert_close(weights(True), weights(False))
