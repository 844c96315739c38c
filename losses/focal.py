"""Focal loss with class weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .batches import IGNORE, TINY, in_float32


def as_class_logits(logits: Tensor) -> Tensor:
    """One channel of logits as two, whose softmax is its sigmoid."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


class FocalLoss(nn.Module):
    """Cross-entropy × (1 − p)^gamma, called as `nn.CrossEntropyLoss` is, which it equals at gamma 0."""

    weight: Tensor | None

    def __init__(
        self, gamma: float = 2.0, weight: Tensor | Sequence[float] | None = None, ignore_index: int = IGNORE
    ) -> None:
        super().__init__()
        if gamma < 0:
            raise ValueError(f"gamma of FocalLoss can't be negative: {gamma}")
        self.gamma, self.ignore_index = gamma, ignore_index
        self.register_buffer("weight", None if weight is None else torch.as_tensor(weight, dtype=torch.float32))

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = as_class_logits(in_float32(logits))
        if self.weight is not None and len(self.weight) != logits.shape[1]:
            raise ValueError(f"weight of FocalLoss has {len(self.weight)} values for {logits.shape[1]} classes")
        valid = target != self.ignore_index
        target = target.where(valid, 0)
        weights = valid.to(logits.dtype) if self.weight is None else self.weight[target] * valid
        cross_entropy = nn.functional.cross_entropy(logits, target, reduction="none")
        doubt = (-torch.expm1(-cross_entropy)).clamp_min(TINY)  # For gamma < 1, the power is infinitely steep at 0.
        return (doubt**self.gamma * cross_entropy * weights).sum() / weights.sum().clamp_min(TINY)
