"""A loss: Tversky's index, which can make a missed building pixel cost more than a false one."""

from torch import Tensor, nn


class TverskyLoss(nn.Module):
    def __init__(self, miss_weight: float = 0.7) -> None:
        super().__init__()
        self.miss_weight = miss_weight

    def forward(self, logits: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """`logits` and `target` are N×1×H×W. An argument named `valid` is given the N×H×W pixels that count."""
        found, true = logits.sigmoid() * valid[:, None], target * valid[:, None]
        hits, missed, false = (found * true).sum(), ((1 - found) * true).sum(), (found * (1 - true)).sum()
        return 1 - (hits + 1) / (hits + self.miss_weight * missed + (1 - self.miss_weight) * false + 1)
