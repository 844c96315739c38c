"""The handlers that change what is trained: EMA, the warm-ups and MixStyle, alone and together."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from callbacks import (
    ConfusionMatrixCallback,
    EMACallback,
    FrameFieldOnlyCrossfieldWarmupCallback,
    ImageSegmentationResultCallback,
    LearningRateMonitor,
    MixStyleCallback,
    ModelCheckpoint,
    Profiler,
    WarmupCallback,
)
from callbacks.mixstyle import mix_styles
from engine import Event, Step, Task, Trainer, on
from engine.tasks import FrameFieldTask, SegmentationTask
from models import FrameFieldModel, Segformer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential()
        for name in "layer1", "layer2":
            self.encoder.add_module(name, nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout(0.1)))
        self.head = nn.Conv2d(3, 2, 1)

    def forward(self, image):
        return self.head(self.encoder(image))


def tiles(count=8, batch_size=2):
    images = torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(images, (images[:, 0] > 0).long()), batch_size)


def fit(folder, handlers, model=None, resume=False, **settings):
    task = SegmentationTask(model or Net(), nn.CrossEntropyLoss())
    trainer = Trainer(handlers, output_dir=folder, **{"max_epochs": 3, **settings})
    optimizer = torch.optim.AdamW(task.parameters(), 0.05, weight_decay=0.1)
    checkpoint = folder / "checkpoints" / "last.ckpt" if resume else None
    return trainer.fit(task, tiles(), tiles(5), optimizer=optimizer, resume_from=checkpoint)


def weights(module):
    return copy.deepcopy(module.state_dict())


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def stop_at(step):
    @on(Event.OPTIMIZER_STEP)
    def stop(state):
        if state.step == step:
            state.stop(interrupt=True)

    return stop


class Climb(Task):
    """Under SGD at rate 1, the weight and the `level` buffer both equal the number of updates."""

    def __init__(self):
        super().__init__(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(self.model.weight)
        for name, value in ("level", 0.0), ("count", 0), ("mask", -torch.inf):
            self.model.register_buffer(name, torch.tensor(value))

    def step(self, model, batch):
        if model.training:
            model.level, model.count = model.weight.detach().sum() + 1, model.weight.detach().sum().long() + 1
        return Step(-model.weight.sum() * batch.mean())

    def predict(self, model, batch):
        return model.weight.item()


@pytest.mark.parametrize(
    ("decay", "batches", "accumulate", "expected"),
    [
        (0.999, [1], 1, 9 / 11),
        (0.999, [1, 1], 1, 3 / 12 * 9 / 11 + 9 / 12 * 2),
        (0.2, [1, 1], 1, 0.2 * 9 / 11 + 0.8 * 2),
        (0.2, [1] * 5, 3, 0.2 * 9 / 11 + 0.8 * 2),
        (0.2, [1, torch.nan, 1], 1, 0.2 * 9 / 11 + 0.8 * 2),
    ],
)
def test_ema_by_hand_on_real_updates_only(tmp_path, decay, batches, accumulate, expected):
    task, batches = Climb(), [torch.tensor([float(value)]) for value in batches]
    trainer = Trainer([EMACallback(decay)], output_dir=tmp_path, max_epochs=1, accumulate_grad_batches=accumulate)
    state = trainer.fit(task, batches, batches[:1], optimizer=torch.optim.SGD(task.parameters(), 1))
    average = state.eval_model
    assert task.model.weight.item() == pytest.approx(state.step)
    assert [average.weight.item(), average.level.item(), -state.metrics["loss/val"]] == pytest.approx([expected] * 3)
    assert (average.count, average.mask) == (task.model.count, -torch.inf)
    assert trainer.test(task, batches[:1])["loss/test"] == pytest.approx(-expected)
    assert trainer.predict(task, batches[:1]) == pytest.approx([expected])


def test_ema_stands_still_when_fp16_overflows(tmp_path):
    seen = []

    @on(Event.CHECKPOINT)
    def watch(state):
        seen.append((state.step, weights(state.eval_model)))

    @on(Event.TRAIN_BATCH_START)
    def overflow(state):
        if state.batch_index == 2:
            state.batch["image"] *= 1e30

    state = fit(tmp_path, [EMACallback(), overflow, watch], max_epochs=1, precision="16")
    assert state.skipped_steps and state.step
    assert seen[1][0] == seen[2][0] and same(seen[1][1], seen[2][1])
    assert all(value.isfinite().all() for value in seen[-1][1].values())


def test_ema_follows_a_part_frozen_at_first_and_the_best_checkpoint_gives_its_score(tmp_path):
    saver = ModelCheckpoint()
    state = fit(tmp_path, [WarmupCallback(1), saver, EMACallback()])
    start, average, online = weights(Net()), weights(state.eval_model), weights(state.model)
    for key in "encoder.layer1.0.weight", "encoder.layer1.1.running_mean":
        assert not torch.equal(average[key], start[key]) and not torch.equal(average[key], online[key])
    fresh = Net()
    fresh.load_state_dict(torch.load(saver.best_model_path, weights_only=True)["state_dict"])
    scores = Trainer().validate(SegmentationTask(fresh, nn.CrossEntropyLoss()), tiles(5))
    assert scores["loss/val"] == pytest.approx(saver.best_model_score, rel=1e-6)


def test_a_frozen_encoder_stays_identical_costs_no_backward_and_then_trains(tmp_path):
    encoders, graphs, model = [], [], Net()
    model.encoder.register_forward_hook(lambda module, inputs, output: graphs.append(output.requires_grad))

    @on(Event.TRAIN_EPOCH_END)
    def watch(state):
        encoders.append((weights(model.encoder), any(graphs)))

    fit(tmp_path, [WarmupCallback(2), watch], model)
    assert [(same(each, weights(Net().encoder)), traced) for each, traced in encoders] == [
        (True, False),
        (True, False),
        (False, True),
    ]
    assert model.encoder.layer1[1].num_batches_tracked == 4


def test_a_warm_up_releases_only_what_it_froze(tmp_path):
    model = Net()
    model.encoder.layer1.requires_grad_(False)
    fit(tmp_path, [WarmupCallback(1)], model)
    assert same(weights(model.encoder.layer1), weights(Net().encoder.layer1))
    assert not same(weights(model.encoder.layer2), weights(Net().encoder.layer2))


@pytest.mark.parametrize("order", [1, -1])
def test_the_field_head_warms_up_alone_beside_a_longer_encoder_warm_up(tmp_path, order):
    model = FrameFieldModel(smp.Unet("tu-test_resnet", encoder_weights=None, decoder_channels=(4,) * 5))
    batch = {
        "image": torch.randn(2, 3, 32, 32),
        "mask": torch.ones(2, 32, 32, dtype=torch.long),
        "gt_polygons_image": torch.rand(2, 3, 32, 32),
        "gt_field": nn.functional.normalize(torch.randn(2, 2, 32, 32)),
    }
    parts, changed = {"encoder": model.encoder, "field": model.crossfield_module, "seg": model.seg_module}, []
    start = {name: weights(part) for name, part in parts.items()}

    @on(Event.TRAIN_EPOCH_END)
    def watch(state):
        changed.append({name for name, part in parts.items() if not same(weights(part), start[name])})

    handlers = [FrameFieldOnlyCrossfieldWarmupCallback(1), WarmupCallback(2)][::order]
    Trainer([*handlers, watch], output_dir=tmp_path, max_epochs=3).fit(FrameFieldTask(model), [batch])
    assert changed == [{"field"}, {"field", "seg"}, {"field", "seg", "encoder"}]


def every_handler():
    return [MixStyleCallback(), EMACallback(), WarmupCallback(1), LearningRateMonitor(), Profiler(), ModelCheckpoint()]


@pytest.mark.parametrize("step", [1, 2, 3, 5])
def test_resuming_is_exact_on_either_side_of_unfreezing(tmp_path, step):
    settings = {"accumulate_grad_batches": 2}
    whole = fit(tmp_path / "whole", every_handler(), **settings)
    assert fit(tmp_path, [*every_handler(), stop_at(step)], **settings).step == step
    resumed = fit(tmp_path, every_handler(), resume=True, **settings)
    assert same(weights(whole.model), weights(resumed.model))
    assert same(weights(whole.eval_model), weights(resumed.eval_model))
    assert resumed.metrics == whole.metrics


def _reports(folder):
    return [
        ImageSegmentationResultCallback(3, str(folder)),
        ConfusionMatrixCallback(figsize=(3, 3), output_path=str(folder)),
    ]


def _rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = {"whole": fit(folder / "whole", every_handler())}
    for step in 1, 3:
        fit(folder / str(step), [*every_handler(), stop_at(step)])
        results[step] = fit(folder / str(step), every_handler(), resume=True)
    saved = {name: (weights(state.model), weights(state.eval_model)) for name, state in results.items()}
    task = SegmentationTask(Net(), nn.CrossEntropyLoss())
    scores = Trainer(_reports(folder / "two"), output_dir=folder).validate(task, tiles(5))
    torch.save((saved, scores), folder / f"{rank}.pt")
    dist.barrier()


def test_two_ranks_unfreeze_together_resume_exactly_and_report_as_one(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=300)
    (first, scores), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for step in 1, 3:
        assert all(map(same, first["whole"], first[step]))
    for run in first:
        for ours, theirs in zip(first[run], second[run], strict=True):
            assert all(torch.equal(ours[name], theirs[name]) for name, _ in Net().named_parameters())
            assert not torch.equal(ours["encoder.layer1.0.weight"], Net().encoder.layer1[0].weight)

    task = SegmentationTask(Net(), nn.CrossEntropyLoss())
    alone = Trainer(_reports(tmp_path / "one"), output_dir=tmp_path).validate(task, tiles(5))
    assert scores == pytest.approx(alone)
    one, two = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("one", "two"))
    assert len(one) == 4 and one == two


def test_mixstyle_by_hand_with_no_gradient_through_the_statistics():
    # Means 2 and 20, deviations 1 and 10.
    features = torch.tensor([[1.0, 2, 3], [10, 30, 20]]).view(2, 1, 1, 3).requires_grad_()
    mixed = mix_styles(features, torch.tensor([1, 0]), torch.tensor([0.75, 0.5]))
    assert mixed.flatten().tolist() == pytest.approx([6.5 - 3.25, 6.5, 6.5 + 3.25, 11 - 5.5, 11 + 5.5, 11], abs=1e-4)
    mixed.sum().backward()
    assert features.grad.flatten().tolist() == pytest.approx([3.25] * 3 + [0.55] * 3, abs=1e-4)


@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 3, 300, 300)])
def test_mixstyle_stays_finite_on_flat_half_precision_maps(shape):
    features = torch.full(shape, 400.0, dtype=torch.float16)
    torch.testing.assert_close(mix_styles(features, torch.tensor([1, 0]), torch.tensor([0.3, 0.6])), features)


def encoder(name, **options):
    return lambda: nn.ModuleDict({"encoder": smp.encoders.get_encoder(name, weights=None, **options)})


TINY_SWIN = {"embed_dim": 6, "depths": (1, 1), "num_heads": (1, 1), "img_size": 32, "window_size": 4}


class Forward(Task):
    def step(self, model, batch):
        outputs = (model.encoder if isinstance(model, nn.ModuleDict) else model)(batch)
        return Step((outputs[-1] if isinstance(outputs, list) else outputs).mean())


@pytest.mark.parametrize(
    ("build", "stage", "space"),
    [
        (encoder("resnet18", depth=3), "encoder.layer2", (2, 3)),
        (encoder("mit_b0", depth=3), "encoder.norm2", (2, 3)),
        (encoder("tu-test_resnet"), "encoder.model.layer2", (2, 3)),
        (encoder("tu-test_convnext"), "encoder.model.stages_1", (2, 3)),
        (encoder("tu-test_efficientnet"), "encoder.model.blocks.1", (2, 3)),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224", **TINY_SWIN), "layers.1", (1, 2)),
        (lambda: timm.create_model("test_vit", img_size=32), "blocks.1", (1,)),
        (lambda: Segformer(2, config={"depths": [1] * 4}), "segformer.stages.1", (2, 3)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mixstyle_finds_the_stage_and_mixes_each_channel_with_the_other_sample(tmp_path, build, stage, space):
    if stage.startswith("segformer"):
        pytest.importorskip("transformers", "5")
    model, seen = build(), []
    module = next(module for name, module in model.named_modules() if name.endswith(stage))

    @on(Event.TRAIN_BATCH_START)
    def watch(state):
        for prepend in True, False:
            module.register_forward_hook(lambda *call: seen.append(call[2].detach().mean(space)), prepend=prepend)

    # So large an alpha draws only shares of one half.
    trainer = Trainer([MixStyleCallback(1, 1e9, [1]), watch], output_dir=tmp_path, max_epochs=1)
    trainer.fit(Forward(model), [torch.randn(2, 3, 32, 32) * torch.tensor([1, 5]).view(2, 1, 1, 1)])
    before, after = seen
    assert (before[0] - before[1]).abs().max() > 0.01
    torch.testing.assert_close(after, before.mean(0).expand(2, -1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_mixstyle_acts_in_training_only_and_never_reaches_the_ema_copy(tmp_path, order):
    @on(Event.EVAL_BATCH_END, Event.CHECKPOINT)
    def no_hooks(state):
        assert not any(module._forward_hooks for model in (state.model, state.eval_model) for module in model.modules())

    mixed = fit(tmp_path, [*[MixStyleCallback(1), EMACallback()][::order], no_hooks], precision="bf16", max_epochs=1)
    plain = fit(tmp_path, [MixStyleCallback(0)], precision="bf16", max_epochs=1)
    assert not torch.allclose(mixed.model.head.weight, plain.model.head.weight)


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda: MixStyleCallback(stages=[2]), "stage 2.*finds 2 stages"),
        (lambda: MixStyleCallback(stages=["encoder.stem"]), "no module named 'encoder.stem'"),
        (lambda: MixStyleCallback(p=2), "between 0 and 1"),
        (lambda: EMACallback(1.0), "less than 1"),
        (FrameFieldOnlyCrossfieldWarmupCallback, "needs a FrameFieldModel, not Net"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, handler, message):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, [handler()], max_epochs=0)


if __name__ == "__main__":  # Forking from a fresh process pays for the imports once.
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
