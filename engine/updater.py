"""From batches to an update of the weights: AMP, DDP and clipping."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.overflow import Guard
from engine.settings import Settings
from engine.state import State
from engine.task import Step, Task
from engine.world import World


def autocast(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    if settings.precision == "32":
        return nullcontext()
    return torch.autocast(device.type, torch.float16 if settings.precision == "16" else torch.bfloat16)


class _Objective(nn.Module):
    """Shows DDP the loss alone, so that it knows which parameters never reach it."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, batch: Any) -> Tensor:
        self.last_step = self.task.step(self.task.model, batch)
        return self.last_step.loss


class Updater:
    def __init__(self, state: State, settings: Settings, world: World) -> None:
        task, optimizer = state.task, state.optimizer
        self._task, self._model, self._optimizer, self._world = task, task.model, optimizer, world
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS evaluates each batch many times, which the Trainer doesn't. Use another optimizer.")
        self._parameters = list(dict.fromkeys([*task.parameters(), *self._optimized()]))
        self._autocast = autocast(settings, world.device)
        self._scaler = torch.amp.GradScaler(world.device.type) if settings.precision == "16" else None
        self._clip, self._by_norm = settings.gradient_clip_val, settings.gradient_clip_algorithm == "norm"
        self.guard = Guard(state, world, scales_loss=self._scaler is not None)
        self._ddp: tuple[list[bool], DistributedDataParallel] | None = None
        self._steps: list[Step] = []

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    @property
    def has_batch_norm(self) -> bool:
        return self.guard.statistics is not None

    def backward(self, batch: Any, factor: float, completes: bool) -> Step:
        """Add one batch's gradients. Ranks exchange them only on the batch that completes an update."""
        if not self._steps:
            self._begin_update()
        if self._ddp is None:
            with self._autocast:
                step = self._task.step(self._model, batch)
            self._backpropagate(step.loss, factor)
        else:
            ddp = self._ddp[1]
            with nullcontext() if completes else ddp.no_sync():
                with self._autocast:
                    loss = ddp(batch)
                self._backpropagate(loss, factor)
            step = ddp.module.last_step
        self._steps.append(step if completes else step._replace(outputs=None))
        return step

    def _begin_update(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if self.guard.statistics:
            self.guard.statistics.remember()
        if self._world.size > 1:
            # DDP fixes its set of parameters when it is built, and handlers freeze and unfreeze them.
            trainable = [parameter.requires_grad for parameter in self._parameters]
            if self._ddp is None or self._ddp[0] != trainable:
                self._ddp = None
                self._ddp = trainable, DistributedDataParallel(_Objective(self._task), find_unused_parameters=True)

    def _backpropagate(self, loss: Tensor, factor: float) -> None:
        loss = loss if factor == 1 else loss * factor
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def unscale(self) -> None:
        if self._scaler:
            self._scaler.unscale_(self._optimizer)

    def update(self) -> bool | Tensor:
        """Clip and step, unless any rank met inf or NaN. Return that verdict, which may still be on the GPU."""
        steps, self._steps = self._steps, []
        parameters = self._optimized()
        gradients = [_real_values(gradient) for each in parameters if (gradient := each.grad) is not None]
        spoiled = self.guard.inspect(steps, gradients)
        if spoiled is not True:
            if self._clip and self._by_norm:
                nn.utils.clip_grad_norm_(parameters, self._clip)
            elif self._clip:
                nn.utils.clip_grad_value_(parameters, self._clip)
            if spoiled is False:
                self._optimizer.step()
            else:
                _step_unless(spoiled, self._optimizer, gradients)
        if self._scaler:
            self._scaler.update()
        return spoiled

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": type(self._optimizer).__name__,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "skips": (self.guard.skipped_in_a_row, self.guard.bad_losses_in_a_row),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["kind"] != type(self._optimizer).__name__:
            raise ValueError(f"the optimizer was {saved['kind']}, and is now {type(self._optimizer).__name__}")
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._scaler and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        self.guard.skipped_in_a_row, self.guard.bad_losses_in_a_row = saved["skips"]


def _real_values(gradient: Tensor) -> Tensor:
    gradient = gradient._values() if gradient.is_sparse else gradient
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def _step_unless(spoiled: Tensor, optimizer: torch.optim.Optimizer, gradients: list[Tensor]) -> None:
    """A fused optimizer skips by a flag on the device, as it does for GradScaler. Any other is given zeros."""
    if all(group.get("fused") for group in optimizer.param_groups):
        vars(optimizer)["found_inf"] = spoiled.float()
    else:
        for gradient in gradients:
            gradient.masked_fill_(spoiled, 0)
    optimizer.step()
    vars(optimizer).pop("found_inf", None)
