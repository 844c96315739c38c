import math
from copy import deepcopy
from functools import partial

import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate

from engine import Event, Schedule, Step, Task, Trainer, on
from engine.batches import collate_as_they_come
from engine.errors import DivergedError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def fit_with_sgd(task, loader, handlers=(), lr=0.1, **settings):
    return Trainer(handlers, **settings).fit(task, loader, optimizer=torch.optim.SGD(task.parameters(), lr))


def weights(model):
    return torch.cat([value.flatten().double().cpu() for value in model.state_dict().values()])


def with_batch_norm():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


@given(samples=st.integers(1, 30), batch_size=st.integers(1, 5), accumulate=st.integers(1, 4))
def test_accumulating_equals_a_plain_loop_on_the_larger_batch(line, samples, batch_size, accumulate):
    task, loader = line(samples, batch_size)
    reference, losses = deepcopy(task.model), []
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for inputs, targets in DataLoader(loader.dataset, batch_size * accumulate):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(reference(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item() * len(inputs))
    state = fit_with_sgd(task, loader, max_epochs=1, accumulate_grad_batches=accumulate, accelerator="cpu")
    assert state.step == math.ceil(samples / (batch_size * accumulate))
    torch.testing.assert_close(weights(task.model), weights(reference), atol=1e-5, rtol=1e-5)
    assert state.metrics["loss/train"] == pytest.approx(sum(losses) / samples, rel=1e-4)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


@pytest.mark.parametrize("form", ["list", "dicts", "stream"])
def test_any_kind_of_loader_trains_alike(line, form):
    expected = fit_with_sgd(*line(10), max_epochs=2, accumulate_grad_batches=2)
    task, loader = line(10)
    batches = {
        "list": list(loader),
        "dicts": DataLoader([{"pixel_values": x, "labels": y} for x, y in loader.dataset], 4),
        "stream": DataLoader(Stream(list(loader.dataset)), 4),
    }[form]
    state = fit_with_sgd(task, batches, max_epochs=2, accumulate_grad_batches=2)
    assert torch.equal(weights(state.model), weights(expected.model))


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", math.inf)])
@pytest.mark.parametrize("precision", ["32", "16"])
def test_clipping_bounds_the_unscaled_update(line, algorithm, order, precision):
    task, loader = line()
    before, norms = weights(task.model), []
    watch = on(Event.GRADIENTS_READY)(lambda state: norms.append(state.model.weight.grad.norm().item()))
    clipping = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": algorithm}
    fit_with_sgd(task, loader, [watch], lr=1, max_steps=1, precision=precision, **clipping)
    assert (weights(task.model) - before).norm(order) == pytest.approx(0.01, rel=1e-3)
    assert 0.1 < norms[-1] < 100


@pytest.mark.parametrize(("has_bf16", "chosen"), [(True, "bf16"), (False, "32")])
def test_automatic_precision_follows_the_processor(monkeypatch, has_bf16, chosen):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert Trainer(accelerator="cpu", precision="auto").settings.precision == chosen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision_learns(line, device, precision, dtype):
    state = fit_with_sgd(*line(), max_epochs=20, precision=precision, accelerator=device)
    assert state.outputs.dtype == dtype
    assert state.metrics["loss/train"] < 0.01  # From about 5.


@pytest.mark.parametrize("device", DEVICES)
def test_an_infinite_gradient_under_fp16_moves_nothing(line, device):
    task, loader = line()
    history, stepped = [], []

    @on(Event.TRAIN_BATCH_END)
    def overflow(state):
        if state.epoch == 3 and state.batch_index == 1:
            state.model.weight.grad[0, 0] = math.inf

    @on(Event.CHECKPOINT)
    def watch(state):
        if state.epoch == 3 and state.batch_index in (1, 2):
            history.append((weights(state.model), state.step, state.optimizer.param_groups[0]["lr"]))
            stepped.append(state.skipped_steps)

    decay = Schedule(partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9), "step")
    Trainer([overflow, watch], max_epochs=4, precision=16, accelerator=device).fit(task, loader, schedules=[decay])
    assert torch.equal(history[0][0], history[1][0])
    assert history[0][1:] == history[1][1:]
    assert stepped[1] == stepped[0] + 1


@pytest.mark.parametrize("value", [math.inf, math.nan, 1e30])
def test_a_forward_pass_that_overflows_leaves_no_trace(line, value):
    task, loader = line(model=with_batch_norm)
    batches = list(loader)
    clean = fit_with_sgd(deepcopy(task), batches, max_epochs=1, accelerator="cpu")
    bad = batches[0][0] * value, batches[0][1]
    state = fit_with_sgd(task, [*batches[:2], bad, *batches[2:]], max_epochs=1, accelerator="cpu")
    assert state.skipped_steps == 1
    assert torch.equal(weights(state.model), weights(clean.model))
    assert state.metrics["loss/train"] == clean.metrics["loss/train"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("epochs", [1, 20])
def test_lasting_nan_stops_the_run_and_names_the_term(line, device, epochs):
    class Broken(Task):
        def step(self, model, batch):
            terms = {"fine": model(batch[0]).mean(), "rotten": model(batch[0]).mean() * math.nan}
            return Step(sum(terms.values()), terms=terms)

    with pytest.raises(DivergedError, match="'rotten'"):
        Trainer(max_epochs=epochs, accelerator=device).fit(Broken(nn.Linear(3, 1)), line()[1])


def test_a_frozen_part_stays_bit_identical(line):
    task, loader = line(model=with_batch_norm)
    frozen = task.model[:2].requires_grad_(False)
    before, head = weights(frozen), weights(task.model[3])
    optimizer = torch.optim.AdamW(task.parameters(), weight_decay=0.5)
    Trainer(max_epochs=3).fit(task, loader, loader, optimizer=optimizer)
    assert torch.equal(weights(frozen), before)
    assert not torch.equal(weights(task.model[3]), head)


def test_fewer_samples_than_a_batch_train_or_give_both_numbers(line):
    assert fit_with_sgd(*line(3, 8), max_epochs=1).step == 1
    with pytest.raises(ValueError, match="3 samples give no batch of 8"):
        fit_with_sgd(*line(3, 8, drop_last=True))


def test_a_lone_last_sample_does_not_break_batch_norm(line):
    assert fit_with_sgd(*line(9, 4, model=with_batch_norm), max_epochs=1).step == 3


def test_validation_counts_every_sample_despite_drop_last(line):
    task, loader = line(10, 4, drop_last=True)
    task.metrics = {"error": torchmetrics.MeanAbsoluteError()}
    inputs, targets = loader.dataset.tensors
    errors = (task.model(inputs) - targets).double().detach()
    expected = {"loss/val": errors.square().mean().item(), "error/val": errors.abs().mean().item()}
    assert Trainer().validate(task, loader) == pytest.approx(expected)


def test_regions_are_scored_apart_and_together(line):
    task, loader = line(10, 4)
    first, rest = (DataLoader(TensorDataset(*loader.dataset[part]), 4) for part in (slice(3), slice(3, None)))
    scores = Trainer().test(task, {"north": first, "south": rest})
    assert scores["loss/test"] == pytest.approx(0.3 * scores["loss/test/north"] + 0.7 * scores["loss/test/south"])
    assert scores["loss/test/north"] == pytest.approx(Trainer().test(task, first)["loss/test"])


def test_limits_end_the_run_with_a_validation(line):
    task, loader = line()
    state = Trainer(max_steps=6, check_val_every_n_epoch=5).fit(task, loader, loader)
    assert (state.epoch, state.step, "loss/val" in state.metrics) == (1, 6, True)
    assert Trainer(max_epochs=2, limit_train_batches=0.5).fit(task, loader).step == 4
    assert Trainer(fast_dev_run=True, max_epochs=9).fit(task, loader, loader).step == 1
    assert Trainer(max_time={"seconds": 0.05}).fit(task, loader).elapsed >= 0.05


def test_each_epoch_has_its_own_order_and_a_users_sampler_is_kept(line):
    def orders(seed, **options):
        seen = []
        task, loader = line(8, 8, **options)
        Trainer([on(Event.TRAIN_BATCH_START)(lambda s: seen.append(s.batch[1].tolist()))], max_epochs=2, seed=seed).fit(
            task, loader
        )
        return seen

    first, second = orders(0, shuffle=True)
    assert first != second
    assert sorted(first) == sorted(second)
    assert orders(0, shuffle=True) == [first, second] != orders(1, shuffle=True)
    only_one = orders(0, sampler=WeightedRandomSampler([1] + [0] * 7, 8))[0]
    assert only_one == only_one[:1] * 8


def test_a_nan_gradient_with_a_finite_loss_is_skipped(line):
    spoil = on(Event.TRAIN_BATCH_END)(lambda state: state.batch_index == 1 and state.model.bias.grad.fill_(math.nan))
    state = fit_with_sgd(*line(), [spoil], max_epochs=1, accelerator="cpu")
    assert (state.step, state.skipped_steps, weights(state.model).isfinite().all()) == (3, 1, True)


def test_dict_samples_are_collated_as_torch_does_it():
    samples = [{"x": torch.ones(2, 3) * n, "y": torch.tensor(value)} for n, value in enumerate([1, 2.5, 3])]
    torch.testing.assert_close(collate_as_they_come(iter(samples), 3), default_collate(samples))
    with pytest.raises(ValueError, match=r"'x' has \(2, 3\) and \(3,\)"):
        collate_as_they_come(iter([samples[0], {"x": torch.ones(3), "y": 1}]), 2)
