import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau, StepLR

from engine import Event, Schedule, Trainer, on, parameter_groups


def rates_used(task, loader, schedules, *, handlers=(), groups=None, warmup=0, **settings):
    rates = []
    watch = on(Event.GRADIENTS_READY)(lambda state: rates.append([g["lr"] for g in state.optimizer.param_groups]))
    optimizer = torch.optim.SGD(groups or task.parameters(), lr=0.1)
    trainer = Trainer([watch, *handlers], **settings)
    trainer.fit(task, loader, loader, optimizer=optimizer, schedules=schedules, warmup_epochs=warmup)
    return rates if groups else [rate for (rate,) in rates]


def test_one_cycle_counts_the_real_steps_and_ends_at_its_last_rate(line, caplog):
    caplog.set_level("INFO", "engine")
    cycle = Schedule(partial(OneCycleLR, max_lr=0.1))
    rates = rates_used(*line(101, 4), [cycle], warmup=1, max_epochs=2, accumulate_grad_batches=3)
    assert len(rates) == 18
    assert (rates[0], rates[-1]) == pytest.approx((0.1 / 25, 0.1 / 25 / 1e4))
    assert "18 steps (2 epochs of 9)" in caplog.text


def test_one_cycle_shorter_than_the_run_holds_its_last_rate(line):
    rates = rates_used(*line(), [Schedule(partial(OneCycleLR, max_lr=0.1, total_steps=6))], max_epochs=2)
    assert rates[5:] == pytest.approx([0.1 / 25 / 1e4] * 3)


def test_groups_keep_their_ratio_under_one_max_lr(line):
    task, loader = line(model=lambda: nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)))
    groups = parameter_groups(task.model, task.model[0].parameters(), encoder_lr=0.01)
    rates = rates_used(task, loader, [Schedule(partial(OneCycleLR, max_lr=0.05))], groups=groups, max_epochs=5)
    assert [encoder / main for main, encoder in rates] == pytest.approx([0.1] * 20)
    assert max(main for main, _ in rates) == pytest.approx(0.05)


def test_norms_and_biases_get_no_decay():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    decayed, spared = parameter_groups(model, no_decay_on_norms_and_biases=True)
    assert [tuple(p.shape) for p in decayed["params"]] == [(2, 3)]
    assert (len(spared["params"]), spared["weight_decay"]) == (3, 0)


def test_warm_up_ramps_from_one_percent_and_shortens_the_cosine(line):
    rates = rates_used(*line(), [Schedule(partial(CosineAnnealingLR, T_max=5))], warmup=2, max_epochs=5)
    assert rates[:8] == pytest.approx([0.1 * (0.01 + 0.99 * step / 8) for step in range(8)])
    assert rates[8::4] == pytest.approx([0.05 * (1 + math.cos(math.pi * epoch / 3)) for epoch in range(3)])


def test_plateau_makes_no_cut_during_the_ramp_and_then_stays_cut(line):
    values = iter([1, 2, 3, 4, 0.5, 0.4])
    logs = on(Event.TRAIN_EPOCH_END)(lambda state: state.log("mine", next(values)))
    plateau = Schedule(partial(ReduceLROnPlateau, patience=0), monitor="mine")
    rates = rates_used(*line(), [plateau], handlers=[logs], warmup=2, max_epochs=6)
    assert rates[:9] == sorted(rates[:9])
    assert rates[8::4] == pytest.approx([0.1, 0.1, 0.01, 0.01])


def test_plateau_judges_each_validation_once(line):
    flat = on(Event.EVAL_END)(lambda state: state.log("flat", 1))
    plateau = Schedule(partial(ReduceLROnPlateau, patience=0), monitor="flat")
    rates = rates_used(*line(4), [plateau], handlers=[flat], max_epochs=6, check_val_every_n_epoch=2)
    assert rates == pytest.approx([0.1] * 4 + [0.01] * 2)


def test_frequency(line):
    halving = Schedule(partial(StepLR, step_size=1, gamma=0.5), "step", frequency=3)
    assert rates_used(*line(), [halving], max_steps=7) == pytest.approx([0.1] * 3 + [0.05] * 3 + [0.025])


def test_a_misspelt_monitor_is_an_error(line):
    with pytest.raises(ValueError, match=r"'los/val', which nothing logs\. Did you mean 'loss/val'"):
        rates_used(*line(), [Schedule(ReduceLROnPlateau, monitor="los/val")], max_epochs=2)
