"""Keeping inf and NaN out of the weights, and ending a run in which they last."""

import logging

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from engine.errors import diverged
from engine.state import State
from engine.task import Step
from engine.world import World

log = logging.getLogger(__name__)
# Updates skipped in a row before the run is given up. Finding fp16's loss scale can take about twenty.
BAD_LOSS_LIMIT, BAD_GRADIENT_LIMIT = 10, 50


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

    def restore_if(self, spoiled: Tensor) -> None:
        """Joined up, they take a few kernels and not a hundred. The counts of batches can't overflow."""
        now, before = ([each for each in part if each.is_floating_point()] for part in (self.buffers, self._before))
        kept = torch.cat(before).where(spoiled, torch.cat(now))
        torch._foreach_copy_(now, kept.split([len(each) for each in now]))

    def largest(self) -> Tensor:
        return torch.cat(self._variances).max()


class Guard:
    """Looks at each update before it is applied.

    Reading the verdict costs nothing on the CPU. On a GPU it would make the host wait, which only fp16 has to pay for.
    So there the verdict stays a tensor: the device undoes the damage, and the host hears of it at the next `review`.
    """

    def __init__(self, state: State, world: World, scales_loss: bool) -> None:
        self._state, self._world, self._scales_loss = state, world, scales_loss
        statistics = _RunningStatistics(state.model)
        self.statistics = statistics if statistics.buffers else None
        self.waits = world.device.type == "cpu" or scales_loss
        self._found, self._one = torch.zeros((), device=world.device), torch.ones((), device=world.device)
        self._unread: list[tuple[Tensor, list[Step]]] = []
        self.skipped_in_a_row = self.bad_losses_in_a_row = 0
        self.last_fault = ""

    def inspect(self, steps: list[Step], gradients: list[Tensor]) -> bool | Tensor:
        """Whether any rank met inf or NaN in these batches."""
        values = [step.loss.data for step in steps] + gradients
        if self.statistics:
            values.append(self.statistics.largest())
        if not values[0].is_cpu:  # There, the kernel below takes tensors of one type.
            values = [value.float() for value in values]
        # GradScaler's own kernel, with a scale of 1: one pass, and one flag.
        torch._amp_foreach_non_finite_check_and_unscale_(values, self._found, self._one)
        return self._judge_here(steps) if self.waits else self._judge_on_device(steps)

    def _judge_here(self, steps: list[Step]) -> bool:
        if not self._world.max(self._found.item())[0]:
            self.skipped_in_a_row = self.bad_losses_in_a_row = 0
            return False
        self._found.zero_()
        if self.statistics:
            self.statistics.restore()
        self._count_skip(steps)
        return True

    def _judge_on_device(self, steps: list[Step]) -> Tensor:
        if self._world.size > 1:
            dist.all_reduce(self._found)
        spoiled = self._found.bool()
        self._found.zero_()
        if self.statistics:
            self.statistics.restore_if(spoiled)
        self._unread.append((spoiled, [step.detached() for step in steps]))
        return spoiled

    def review(self) -> None:
        """Read the verdicts that stayed on the device. All ranks must call it."""
        unread, self._unread = self._unread, []
        for spoiled, steps in unread:
            if spoiled:
                self._count_skip(steps)
            else:
                self.skipped_in_a_row = self.bad_losses_in_a_row = 0

    def _count_skip(self, steps: list[Step]) -> None:
        bad = [step for step in steps if not step.loss.isfinite()]
        names = [name for step in bad for name, term in step.terms.items() if not term.isfinite()]
        faults = self._world.gather([f"the loss term {name!r}" for name in names] or ["the loss"] * bool(bad))
        culprits = sorted({fault for rank in faults for fault in rank})
        self.last_fault = " and ".join(culprits) or "the gradients"
        self._state.skipped_steps += 1
        self.skipped_in_a_row += 1
        self.bad_losses_in_a_row = self.bad_losses_in_a_row + 1 if culprits else 0
        if self.bad_losses_in_a_row >= BAD_LOSS_LIMIT or self.skipped_in_a_row >= BAD_GRADIENT_LIMIT:
            raise diverged(self.last_fault)
        if self.skipped_in_a_row == 1 and (culprits or not self._scales_loss):
            log.warning("Skipped an update: inf or NaN in %s.", self.last_fault)

    def require_progress(self) -> None:
        """A run too short to reach the limits must not pass for trained if it skipped every update."""
        state = self._state
        applied = state.step if self.waits else state.step - state.skipped_steps
        if state.skipped_steps and applied <= 0 and not state.stop_reason:
            raise diverged(self.last_fault)
