"""What the tasks on images share: augmentation, normalisation, and a loss of named terms."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import imagery
import losses
import models
from engine import machine
from engine.state import State
from engine.task import Step, Task, inputs_of

if TYPE_CHECKING:
    from torchmetrics import Metric

log = logging.getLogger(__name__)


class ImageTask(Task):
    """With `preprocessing`, batches hold raw pixel values, as our datasets give them. Without, they go in as they are.

    `augmentation` maps a phase ("train", "val" or "test") to a module that takes and returns the raw batch.
    """

    kind: str
    loss: losses.MultiLoss
    # How many pixels a run must train on before fusing the loss wins back the half minute that it takes.
    pixels_worth_compiling = math.inf

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None,
        metrics: "Iterable[Metric] | Mapping[str, Metric]" = (),
        *,
        class_names: Sequence[str],
        preprocessing: imagery.Preprocessing | None = None,
        augmentation: Mapping[str, nn.Module] | None = None,
    ) -> None:
        super().__init__(model, None if loss is None else losses.as_multiloss(loss), metrics)
        self.class_names, self.preprocessing = list(class_names), preprocessing
        self.normalize = imagery.Normalize(preprocessing) if preprocessing else nn.Identity()
        # Outside the module tree, so that its generators' buffers stay out of checkpoints and of DDP.
        self.augmentation = dict(augmentation or {})
        self._mixup_alpha = getattr(self.loss, "mixup_alpha", None)
        self._compile: bool | str = False
        self._planned_batches = math.inf
        self._batch_size: int | None = None

    def setup(self, state: State) -> None:
        for parameter in self.model.parameters():
            if parameter.ndim == 4:
                # `contiguous` would leave a 1×1 kernel's strides unlike its gradient's, which DDP warns of.
                parameter.data = parameter.data.to(memory_format=torch.channels_last)
        if state.device.type == "cpu":
            machine.keep_freed_memory()
            models.speed_up(self.model)
        for operations in self.augmentation.values():
            operations.to(state.device)
        settings = state.trainer.settings
        self._compile = settings.compile
        if state.total_steps:
            self._planned_batches = state.total_steps * settings.accumulate_grad_batches
        elif settings.max_time and settings.max_time.total_seconds() < 600:
            self._planned_batches = 0
        self._batch_size = getattr(state.train_loader, "batch_size", None)

    def prepare(self, batch: Any, phase: str) -> dict[str, Any]:
        batch = self.standardize(batch)
        if operations := self.augmentation.get("val" if phase == "sanity" else phase):
            batch = operations(batch)
        batch["image"] = self.normalize(batch["image"])
        if phase == "train":
            self._consider_compiling(batch["image"])
            if self._mixup_alpha:
                batch = losses.mix_batch(batch, self._mixup_alpha)
        batch["image"] = batch["image"].contiguous(memory_format=torch.channels_last)
        return batch

    def standardize(self, batch: Any) -> dict[str, Any]:
        """A new dict with our keys, whichever the batch came with."""
        image = inputs_of(batch)
        return {**(batch if isinstance(batch, Mapping) else {}), "image": image.float()}

    def _consider_compiling(self, image: Tensor) -> None:
        wanted, self._compile = self._compile, False
        pixels = self._planned_batches * (self._batch_size or len(image)) * image.shape[-2] * image.shape[-1]
        if not wanted or (wanted == "auto" and pixels <= self.pixels_worth_compiling):
            return
        if not losses.can_compile(image.device):
            log.log(logging.WARNING if wanted is True else logging.INFO, "No compiler found: the loss runs unfused.")
        elif any(term.fusable for term in self.loss.terms.values()):
            log.info("Fusing the loss with torch.compile. The first time on a machine, this takes up to a minute.")
            self.loss.compile()

    def step(self, model: nn.Module, batch: dict[str, Any]) -> Step:
        outputs = self.predict(model, batch)
        self.check_outputs(outputs, batch)
        # Evaluation uses a schedule's last weights, so that epochs can be compared.
        total, terms, _ = self.loss(outputs, batch, epoch=self.epoch if self.training else None)
        return Step(total, outputs, terms)

    def check_outputs(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        """Raise if the model's outputs don't fit the classes."""
