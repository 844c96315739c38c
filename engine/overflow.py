"""Keeping inf and NaN out of the weights, and ending a run in which they last."""

import logging

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from engine.errors import diverged
from engine.state import State
from engine.task import TOTAL, Losses
from engine.world import World

log = logging.getLogger(__name__)
# Updates skipped in a row before the run is given up. Finding fp16's loss scale can take about twenty.
BAD_LOSS_LIMIT, BAD_GRADIENT_LIMIT = 10, 50


class _RunningStatistics:
    """BatchNorm's buffers change in the forward pass, so one that overflows has to be undone."""

    def __init__(self, model: nn.Module) -> None:
        norms = [module for module in model.modules() if isinstance(module, _NormBase)]
        self.variances = [norm.running_var for norm in norms if norm.running_var is not None]
        buffers = [buffer.view(-1) for norm in norms for buffer in norm.buffers()]
        # Those of one type are handled together, in a few kernels and not a hundred.
        self._groups = [[each for each in buffers if each.dtype == dtype] for dtype in {each.dtype for each in buffers}]

    def remember(self) -> None:
        self._before = list(map(torch.cat, self._groups))

    def restore(self, only_if: Tensor | None = None) -> None:
        for buffers, before in zip(self._groups, self._before, strict=True):
            kept = before if only_if is None else before.where(only_if, torch.cat(buffers))
            torch._foreach_copy_(buffers, kept.split([len(each) for each in buffers]))


class Guard:
    """Looks at each update before it is applied.

    Reading the verdict costs nothing on the CPU. On a GPU it would make the host wait, which only fp16 has to pay for.
    So there the verdict stays a tensor: the device undoes the damage, and the host hears of it at the next `review`.
    """

    def __init__(self, state: State, world: World, scales_loss: bool) -> None:
        self._state, self._world, self._scales_loss = state, world, scales_loss
        self.statistics = _RunningStatistics(state.model)
        self.waits = world.device.type == "cpu" or scales_loss
        self._found, self._one = torch.zeros((), device=world.device), torch.ones((), device=world.device)
        self._unread: list[tuple[Tensor, list[Losses]]] = []
        self.skipped_in_a_row = self.bad_losses_in_a_row = 0
        self._last_fault = ""

    def inspect(self, batches: list[Losses], gradients: list[Tensor]) -> bool | Tensor:
        """Whether any rank met inf or NaN in these batches."""
        values = [losses[TOTAL] for losses in batches] + gradients + self.statistics.variances
        if not self._found.is_cpu:  # There, the kernel below takes tensors of one type.
            values = [value.float() for value in values]
        # GradScaler's own kernel, with a scale of 1: one pass, and one flag.
        torch._amp_foreach_non_finite_check_and_unscale_(values, self._found, self._one)
        if not self.waits:
            return self._judge_on_device(batches)
        spoiled = bool(self._world.max(self._found.item())[0])
        if spoiled:
            self._found.zero_()
            self.statistics.restore()
        self._count(spoiled, batches)
        return spoiled

    def _judge_on_device(self, batches: list[Losses]) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(self._found)
        spoiled = self._found.bool()
        self._found.zero_()
        self.statistics.restore(only_if=spoiled)
        self._unread.append((spoiled, batches))
        return spoiled

    def review(self) -> None:
        """Read the verdicts that stayed on the device. All ranks must call it."""
        unread, self._unread = self._unread, []
        for spoiled, batches in unread:
            self._count(bool(spoiled), batches)

    def _count(self, spoiled: bool, batches: list[Losses]) -> None:
        if not spoiled:
            self.skipped_in_a_row = self.bad_losses_in_a_row = 0
            return
        bad = [losses for losses in batches if not losses[TOTAL].isfinite()]
        names = [name for losses in bad for name, term in losses.items() if name != TOTAL and not term.isfinite()]
        faults = self._world.gather([f"the loss term {name!r}" for name in names] or ["the loss"] * bool(bad))
        culprits = sorted({fault for rank in faults for fault in rank})
        self._last_fault = " and ".join(culprits) or "the gradients"
        self._state.skipped_steps += 1
        self.skipped_in_a_row += 1
        self.bad_losses_in_a_row = self.bad_losses_in_a_row + 1 if culprits else 0
        if self.bad_losses_in_a_row >= BAD_LOSS_LIMIT or self.skipped_in_a_row >= BAD_GRADIENT_LIMIT:
            raise diverged(self._last_fault)
        if self.skipped_in_a_row == 1 and (culprits or not self._scales_loss):
            log.warning("Skipped an update: inf or NaN in %s.", self._last_fault)

    def require_progress(self) -> None:
        """A run too short to reach the limits must not pass for trained if it skipped every update."""
        self.review()
        state = self._state
        applied = state.step if self.waits else state.step - state.skipped_steps
        if state.skipped_steps and applied <= 0 and not state.stop_reason:
            raise diverged(self._last_fault)
