"""From batches to an update of the weights: AMP, DDP, clipping, and skipping what isn't finite."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel

from engine.errors import DivergedError
from engine.settings import Settings
from engine.task import Step, Task
from engine.world import World

log = logging.getLogger(__name__)
# Updates skipped in a row before the run is given up. Finding fp16's loss scale can take about twenty.
BAD_LOSS_LIMIT, BAD_GRADIENT_LIMIT = 10, 50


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


class _RunningStatistics:
    """BatchNorm's buffers change in the forward pass, so one that overflows has to be undone."""

    def __init__(self, model: nn.Module) -> None:
        norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        self.buffers = [buffer for norm in norms for buffer in norm.buffers()]
        self._variances = [norm.running_var for norm in norms if norm.running_var is not None]
        self._before = [buffer.clone() for buffer in self.buffers]

    def remember(self) -> None:
        torch._foreach_copy_(self._before, self.buffers)

    def restore(self) -> None:
        torch._foreach_copy_(self.buffers, self._before)

    def largest(self) -> Tensor:
        return torch.cat(self._variances).max()


class Updater:
    def __init__(self, task: Task, optimizer: torch.optim.Optimizer, settings: Settings, world: World) -> None:
        self._task, self._model, self._optimizer, self._world = task, task.model, optimizer, world
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError("LBFGS evaluates each batch many times, which the Trainer doesn't. Use another optimizer.")
        self._parameters = list(dict.fromkeys([*task.parameters(), *self._optimized()]))
        self._autocast = autocast(settings, world.device)
        self._scaler = torch.amp.GradScaler(world.device.type) if settings.precision == "16" else None
        self._clip, self._by_norm = settings.gradient_clip_val, settings.gradient_clip_algorithm == "norm"
        statistics = _RunningStatistics(task.model)
        self._statistics = statistics if statistics.buffers else None
        # Looking at a value costs nothing on the CPU. On a GPU it is a sync, which only fp16 has to pay for.
        self._checks = world.device.type == "cpu" or self._scaler is not None
        self._ddp: tuple[list[bool], DistributedDataParallel] | None = None
        self._found, self._one = torch.zeros(1, device=world.device), torch.ones(1, device=world.device)
        self._steps: list[Step] = []
        self._skipped_in_a_row = self._bad_losses_in_a_row = 0
        self.last_fault = ""

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    @property
    def has_batch_norm(self) -> bool:
        return self._statistics is not None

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
        if self._statistics and self._checks:
            self._statistics.remember()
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

    def update(self) -> bool:
        """Clip and step, or leave everything as it was if any rank met inf or NaN. Return whether it stepped."""
        steps, self._steps = self._steps, []
        parameters = self._optimized()
        sound = not self._checks or self._is_finite(steps, parameters)
        if sound:
            if self._clip and self._by_norm:
                nn.utils.clip_grad_norm_(parameters, self._clip)
            elif self._clip:
                nn.utils.clip_grad_value_(parameters, self._clip)
            self._optimizer.step()
            self._skipped_in_a_row = self._bad_losses_in_a_row = 0
        else:
            self._skip(steps)
        if self._scaler:
            self._scaler.update()
        return sound

    def _is_finite(self, steps: list[Step], parameters: list[Tensor]) -> bool:
        values = [step.loss.data for step in steps]
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                gradient = gradient._values() if gradient.is_sparse else gradient
                values.append(torch.view_as_real(gradient) if gradient.is_complex() else gradient)
        if self._statistics:
            values.append(self._statistics.largest())
        if not values[0].is_cpu:  # There, the kernel below takes tensors of one type.
            values = [value.float() for value in values]
        # GradScaler's own kernel, with a scale of 1: one pass, and one flag to read.
        torch._amp_foreach_non_finite_check_and_unscale_(values, self._found, self._one)
        if found := self._found.item():
            self._found.zero_()
        return not self._world.max(found)[0]

    def _skip(self, steps: list[Step]) -> None:
        if self._statistics:
            self._statistics.restore()
        bad = [step for step in steps if not step.loss.isfinite()]
        names = [name for step in bad for name, term in step.terms.items() if not term.isfinite()]
        faults = self._world.gather([f"the loss term {name!r}" for name in names] or ["the loss"] * bool(bad))
        culprits = sorted({fault for rank in faults for fault in rank})
        self.last_fault = " and ".join(culprits) or "the gradients"
        self._skipped_in_a_row += 1
        self._bad_losses_in_a_row = self._bad_losses_in_a_row + 1 if culprits else 0
        if self._bad_losses_in_a_row >= BAD_LOSS_LIMIT or self._skipped_in_a_row >= BAD_GRADIENT_LIMIT:
            raise diverged(self.last_fault)
        if self._skipped_in_a_row == 1 and (culprits or not self._scaler):
            log.warning("Skipped an update: inf or NaN in %s.", self.last_fault)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": type(self._optimizer).__name__,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict() if self._scaler else None,
            "skips": (self._skipped_in_a_row, self._bad_losses_in_a_row),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["kind"] != type(self._optimizer).__name__:
            raise ValueError(f"the optimizer was {saved['kind']}, and is now {type(self._optimizer).__name__}")
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._scaler and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        self._skipped_in_a_row, self._bad_losses_in_a_row = saved["skips"]


def diverged(culprit: str) -> DivergedError:
    return DivergedError(
        f"Training has diverged: inf or NaN in {culprit}. Lower the learning rate, set trainer.gradient_clip_val, "
        "or use precision bf16 or 32. The saved checkpoints are sound."
    )
