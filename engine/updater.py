"""From batches to an update of the weights: AMP, DDP and clipping."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.devices import autocast
from engine.overflow import Guard
from engine.settings import Settings
from engine.state import State
from engine.task import Losses, Task, losses_of
from engine.world import World


class _Objective(nn.Module):
    """Shows DDP the loss alone, so that it knows which parameters never reach it."""

    def __init__(self, task: Task, device: torch.device) -> None:
        super().__init__()
        self.task = task
        # DDP warns if its search for such parameters finds none, so it always finds this one.
        self.spare = nn.Parameter(torch.zeros((), device=device))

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
        self.has_batch_norm = bool(self.guard.statistics.variances)
        self._ddp: DistributedDataParallel | None = None
        self._trainable: list[bool] = []
        self._losses: list[Losses] = []  # Of each batch of the update in progress.

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def backward(self, batch: Any, factor: float, completes: bool) -> tuple[Losses, Any]:
        """Add one batch's gradients, which ranks exchange if it `completes` an update. Return losses and outputs."""
        if not self._losses:
            self._begin_update()
        if self._ddp is None:
            with self._autocast:
                step = self._task.step(self._model, batch)
            self._backpropagate(step.loss, factor)
        else:
            with nullcontext() if completes else self._ddp.no_sync():
                with self._autocast:
                    loss = self._ddp(batch)
                self._backpropagate(loss, factor)
            step = self._ddp.module.last_step
        self._losses.append(losses := losses_of(step))
        return losses, step.outputs

    def _begin_update(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self.guard.statistics.remember()
        if self._world.size > 1:
            self._ready_ddp()

    def _ready_ddp(self) -> None:
        # DDP fixes its set of parameters when it is built, and handlers freeze and unfreeze them.
        trainable = [parameter.requires_grad for parameter in self._parameters]
        if self._ddp is None or trainable != self._trainable:
            self._ddp, self._trainable = None, trainable  # The old one's buckets and hooks go first.
            self._ddp = DistributedDataParallel(_Objective(self._task, self._world.device), find_unused_parameters=True)
        # For a parameter with no gradient in the whole update, DDP would wait for the GPU to ask the other ranks.
        self._ddp.module.spare.backward()

    def _backpropagate(self, loss: Tensor, factor: float) -> None:
        loss = loss if factor == 1 else loss * factor
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def unscale(self) -> None:
        if self._scaler:
            self._scaler.unscale_(self._optimizer)

    def update(self) -> bool | Tensor:
        """Clip and step, unless any rank met inf or NaN. Return that verdict, which may still be on the GPU."""
        losses, self._losses = self._losses, []
        parameters = self._optimized()
        gradients = [_real_values(gradient) for each in parameters if (gradient := each.grad) is not None]
        spoiled = self.guard.inspect(losses, gradients)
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
    """Fused Adam and AdamW skip by a flag on the device, as they do for GradScaler. Any other is given zeros.

    A wrapper doesn't pass the flag on, and fused SGD leaves its momentum uninitialised if it skips its first step.
    """
    if isinstance(optimizer, torch.optim.Adam) and all(group["fused"] for group in optimizer.param_groups):
        vars(optimizer)["found_inf"] = spoiled.float()
    else:
        for gradient in gradients:
            gradient.masked_fill_(spoiled, 0)
    optimizer.step()
    vars(optimizer).pop("found_inf", None)
