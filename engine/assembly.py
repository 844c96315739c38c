"""Everything that `fit` puts in place before its first batch."""

import logging
import math
from collections.abc import Sequence

import torch

from engine.context import Context
from engine.errors import ConfigError
from engine.feed import Feed
from engine.modes import Modes, start_training
from engine.schedules import Schedule, Schedules
from engine.snapshot import Snapshot
from engine.state import State
from engine.updater import Updater

log = logging.getLogger(__name__)


def assemble(
    context: Context,
    train: Feed,
    optimizer: torch.optim.Optimizer | None,
    schedules: Sequence[Schedule],
    warmup_epochs: float,
) -> tuple[Updater, Schedules, Snapshot]:
    """Complete the state, and return what applies updates, what sets the rates, and what saves and resumes."""
    state, settings = context.state, context.settings
    if train.rounds == 0:
        raise ConfigError(
            f"There is nothing to train on: {train.samples} samples give no batch of {train.batch_size}. "
            "Lower the batch size, or check drop_last and limit_train_batches."
        )
    steps_per_epoch = train.rounds and math.ceil(train.rounds / settings.accumulate_grad_batches)
    by_epochs = steps_per_epoch and settings.max_epochs and steps_per_epoch * settings.max_epochs
    state.total_steps = min(filter(None, (by_epochs, settings.max_steps)), default=None)
    state.train_loader, state.batches_per_epoch = train.loader, train.rounds
    _ready_the_model(context)
    context.generators.start()

    state.optimizer = optimizer or _default_optimizer(state)
    updater = Updater(state, settings, context.world)
    rates = Schedules(schedules, state, warmup_epochs, steps_per_epoch)
    context.recorder.on_publish = rates.observe
    snapshot = Snapshot(
        state,
        context.world,
        shared={"state": state, "task": state.task, "modes": Modes(state.task), "updater": updater, "schedules": rates},
        own={"generators": context.generators, "recorder": context.recorder},
        layout={
            "samples": train.samples,
            "batch size": train.batch_size,
            "batches per epoch": train.rounds,
            "accumulation": settings.accumulate_grad_batches,
            "world size": state.world_size,
            "length in steps": state.total_steps,
            "precision": settings.precision,
            "seed": state.trainer.seed,
        },
    )
    return updater, rates, snapshot


def _default_optimizer(state: State) -> torch.optim.Optimizer:
    parameters = list(state.task.parameters())
    can_fuse = state.device.type == "cuda" and not any(each.is_complex() for each in parameters)
    return torch.optim.AdamW(parameters, lr=1e-3, fused=can_fuse or None)


def with_shared_statistics(model: torch.nn.Module) -> torch.nn.Module:
    """Convert to SyncBatchNorm. Many of timm's norm layers hold their activation, which torch's own way drops."""
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def _ready_the_model(context: Context) -> None:
    state, task = context.state, context.state.task
    if context.settings.sync_batchnorm and state.world_size > 1:
        if state.device.type == "cuda":
            state.model = state.eval_model = task.model = with_shared_statistics(task.model)
        else:
            log.warning("sync_batchnorm needs CUDA, so each rank keeps its own batch statistics.")
    task.setup(state)
    start_training(task)
    context.world.copy_from_rank_zero(tensor.data for tensor in (*task.parameters(), *task.buffers()))
    if context.settings.compile_model:
        log.info("Compiling the network. The first steps take minutes.")
        task.model.compile()  # In place, so that the weights keep their names.
