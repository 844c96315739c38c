"""Calibrating the norms that bring the terms of a loss to one scale."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine import Event, Handler, State, on
from engine.batches import sample_count, to_device
from engine.devices import autocast
from engine.feed import Feed
from engine.randomness import Draw, derive, private_draws, seed_host
from losses import MultiLoss

log = logging.getLogger(__name__)


class ComputeWeightNormLossesCallback(Handler):
    """Before training, sets each term's norm to its mean on training samples, with the untrained model.

    It takes an epoch's samples, but at least `min_samples` and at most `max_samples`, in whole batches shared among
    the ranks. The norms are buffers of the loss, so a resumed run has them already.
    """

    def __init__(self, min_samples: int = 10, max_samples: int | None = None) -> None:
        max_samples = max(min_samples, 1000) if max_samples is None else max_samples
        if max_samples < 1 or min_samples < 0:
            raise ValueError(f"Loss norms need samples: min_samples is {min_samples}, max_samples {max_samples}")
        self.min_samples, self.max_samples = min(min_samples, max_samples), max_samples

    @on(Event.FIT_START)
    def calibrate(self, state: State) -> None:
        loss = state.task.loss
        if not isinstance(loss, MultiLoss) or loss.calibrated or state.step:
            return
        with torch.no_grad(), private_draws(), _buffers_kept(state.model):
            for raw, samples in self._batches(state):
                batch = state.task.prepare(to_device(raw, state.device), "train")
                with autocast(state.trainer.settings, state.device):
                    outputs = state.task.predict(state.model, batch)
                if samples:
                    loss.observe(outputs, batch, samples)
        loss.sync(state.world_size)
        log.info("Loss norms: %s", ", ".join(f"{name} {term.norm.item():.3g}" for name, term in loss.terms.items()))

    def _batches(self, state: State) -> Iterator[tuple[Any, int]]:
        """This rank's batches and their sizes. One of size 0 only keeps the rank in step, for SyncBatchNorm."""
        loader, trainer = state.train_loader, state.trainer
        size = getattr(loader, "batch_size", None) or sample_count(next(iter(loader)))
        seen = epoch = 0
        while not epoch or seen < self.min_samples:
            wanted = self.min_samples - seen if epoch else self.max_samples
            feed = Feed(loader, trainer.world, trainer.seed, math.ceil(wanted / size), training=False)
            own = 0
            for turn, (batch, factor, _) in enumerate(feed.for_training(epoch, 0, accumulate=1, pairs=True)):
                # Seeded by the batch's place among all ranks', so that the norms don't depend on their number.
                seed_host(derive(trainer.seed, Draw.EVAL, epoch, turn * state.world_size + state.rank))
                samples = sample_count(batch) if factor else 0
                own += samples
                yield batch, samples
            if not (everyone := sum(trainer.world.gather(own))):
                return
            seen, epoch = seen + everyone, epoch + 1


class FrameFieldComputeWeightNormLossesCallback(ComputeWeightNormLossesCallback):
    """The same calibration, under its other name."""


@contextmanager
def _buffers_kept(model: torch.nn.Module) -> Iterator[None]:
    """The model stays in training mode, to give what the first steps will see, but its statistics must not move."""
    kept = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in kept.items():
            model.get_buffer(name).copy_(buffer)
