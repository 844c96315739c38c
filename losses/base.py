"""The base of every term: float32, MixUp and the norm."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .batches import Batch, device_of, in_float32
from .mixup import partners

log = logging.getLogger(__name__)

SMALLEST_NORM = 1e-9


class Loss(nn.Module):
    """A named term. Subclasses write `compute`; calling the term divides that by its calibrated norm, 1 at first."""

    targets: frozenset[str] = frozenset()  # The optional batch keys that a dataset must make for this term.
    fusable = False  # Whether `compute` is pure tensor code, which `MultiLoss.compile` may take into its graph.

    norm: Tensor
    norm_totals: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.extra_info: dict[str, Any] = {}
        self.register_buffer("norm", torch.ones(1))
        self.register_buffer("norm_totals", torch.zeros(2))  # Σ samples × value, and Σ samples.

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define compute(pred_batch, gt_batch)")

    def forward(self, pred_batch: Any, gt_batch: Any, normalize: bool = True) -> tuple[Tensor, dict[str, Any]]:
        self.extra_info = {}
        value = self._raw_value(pred_batch, gt_batch)
        extra_info, self.extra_info = self.extra_info, {}  # Kept here, it would keep a batch alive.
        return value / self.norm[0] if normalize else value, extra_info

    def _raw_value(self, pred: Any, gt: Any) -> Tensor:
        pred, gt = in_float32(pred), in_float32(gt)
        with torch.autocast(device_of(pred).type, enabled=False):
            if isinstance(gt, dict) and "mixup_order" in gt:
                share = gt["mixup_lam"]
                return (1 - share) * self.compute(pred, partners(gt)) + share * self.compute(pred, gt)
            return self.compute(pred, gt)

    def check_activation(self, activation: str) -> None:
        """Raise a ValueError if this term can't take the output of a model that ends in `activation`."""

    def reset_norm(self) -> None:
        self.norm.fill_(1)
        self.norm_totals.zero_()

    @torch.no_grad()
    def observe(self, pred_batch: Any, gt_batch: Any, nums: int) -> None:
        """Count a batch of `nums` samples toward the norm, which `sync` then sets."""
        self.norm_totals[0] += nums * self(pred_batch, gt_batch, normalize=False)[0].item()
        self.norm_totals[1] += nums

    def update_norm(self, pred_batch: Any, gt_batch: Any, nums: int) -> None:
        """Take a batch of `nums` samples into the norm, which is the term's mean over all samples so far."""
        self.observe(pred_batch, gt_batch, nums)
        self._set_norm()

    def sync(self, world_size: int) -> None:
        """Make the norm the mean over the samples of all ranks."""
        if world_size > 1:
            dist.all_reduce(self.norm_totals)
            self.norm_totals /= world_size  # So that a second call changes nothing.
        self._set_norm()

    def _set_norm(self) -> None:
        weighted_sum, samples = self.norm_totals.tolist()
        if not samples:
            return
        mean = weighted_sum / samples
        usable = SMALLEST_NORM < mean < float("inf")
        if not usable:
            log.warning("The loss term '%s' averages %g, which can't be its norm: using 1", self.name, mean)
        self.norm.fill_(mean if usable else 1)

    def extra_repr(self) -> str:
        return f"name={self.name!r}"
