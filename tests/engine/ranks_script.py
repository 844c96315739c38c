"""Runs the same small jobs on however many ranks it is given, and saves what each rank saw."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import AUROC

from callbacks import ModelCheckpoint
from engine import Event, Schedule, Task, Trainer, on, world
from engine.tasks import SegmentationTask


class WithSpare(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.never_used = nn.Linear(2, 2)


def fit(samples, batch_size, handlers=(), schedules=(), resume_from=None, **settings):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(samples, 3), torch.randn(samples, 1))
    task = Task(WithSpare(), nn.MSELoss())
    return Trainer(handlers, accelerator="cpu", **settings).fit(
        task,
        DataLoader(data, batch_size, shuffle=True),
        DataLoader(data, 2),
        optimizer=torch.optim.SGD(task.parameters(), 0.1),
        schedules=schedules,
        resume_from=resume_from,
    )


def confusion(tiles):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(tiles, 2, 6, 6), torch.randint(3, (tiles, 6, 6)))
    task = SegmentationTask(nn.Conv2d(2, 3, 1), None, [AUROC("multiclass", num_classes=3)], class_names="abc")
    trainer = Trainer(accelerator="cpu")
    scores = trainer.validate(task, DataLoader(data, 1))
    return trainer.state.scores.confusion.tolist(), scores["loss/val"] + scores["auroc/val"]


def jobs(ranks):
    seen = {"confusion": [confusion(5), confusion(1)]}
    for samples in 3, 37:
        state = fit(samples, 6 // ranks, max_epochs=2, accumulate_grad_batches=2)
        seen[samples] = state.model.weight.detach(), state.metrics

    rates, exchanges, draws = [], [], []

    @on(Event.GRADIENTS_READY)
    def watch(state):
        rates.append(state.optimizer.param_groups[0]["lr"])
        draws.append(torch.rand(()).item())
        if state.step == 0 and ranks > 1:
            counted = lambda group, bucket: exchanges.append(state.step) or allreduce_hook(group, bucket)  # noqa: E731
            state.trainer._updater._ddp.register_comm_hook(None, counted)

    fit(101, 4, [watch], [Schedule(partial(OneCycleLR, max_lr=0.1))], max_epochs=2, accumulate_grad_batches=3)
    seen["untouched"] = state.model.never_used.weight.grad is None
    seen |= {"rates": rates, "exchanges": exchanges, "draws": draws}

    @on(Event.TRAIN_EPOCH_END)
    def disagree(state):
        state.log("local", state.epoch * (2 if state.rank else -0.5))
        if state.epoch == 3 and state.rank == ranks - 1:
            state.stop("the last rank says so")

    state = fit(8, 2, [disagree], [Schedule(partial(ReduceLROnPlateau, patience=0), monitor="local")])
    seen["ending"] = state.epoch, state.stop_reason, state.metrics["local"], state.optimizer.param_groups[0]["lr"]
    return seen, state.rank


def users_of_parameters():
    """For each update, how many ranks DDP takes to have used each parameter."""
    users = []

    @on(Event.GRADIENTS_READY)
    def count(state):
        users.append(state.trainer._updater._ddp.reducer._get_local_used_map().tolist())

    task, batches = Task(nn.Linear(3, 1), nn.MSELoss()), [(torch.ones(2, 3), torch.ones(2, 1))] * 12
    Trainer([count], accelerator="cpu", max_epochs=1, accumulate_grad_batches=2).fit(task, batches)
    return users


if __name__ == "__main__":
    results, rank = jobs(int(sys.argv[1]))
    results["users"] = users_of_parameters()
    fit(
        36,
        2,
        [ModelCheckpoint(), on(Event.OPTIMIZER_STEP, every=2)(lambda state: state.stop())],
        output_dir=sys.argv[2],
    )
    torch.save(results, Path(sys.argv[2]) / f"{rank}.pt")
    world.leave()
