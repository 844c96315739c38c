"""What the detectors and the polygon models have in common."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

# One image's objects: `boxes` K×4 (x0, y0, x1, y1 in pixels) and `labels` K, from 1. As targets they may have `masks`
# K×H×W, or `rings` K×V×2 with their `vertex_counts` K. As predictions they have `scores` K, and may have rings, or
# `masks` K×1×M×M that fill their boxes.
Instances = dict[str, Tensor]
MIN_SCORE = 0.05


class ObjectModel(nn.Module):
    """Takes normalised N×C×H×W images of any size. Validation encodes them once, for both losses and predictions."""

    kind: str  # What it gives: "detection", "instances", "polygon_rnn" or "polymapper".

    def renew_head(self, num_classes: int | None = None) -> None:
        """Start the layers that tell classes apart afresh, if there are any."""

    def encode(self, image: Tensor) -> Any:
        return image

    def losses(self, encoded: Any, targets: Sequence[Instances]) -> dict[str, Tensor]:
        """The loss terms, in training or evaluation mode."""
        raise NotImplementedError

    def find(self, encoded: Any, boxes: Sequence[Tensor] | None, min_score: float) -> list[Instances]:
        """Each image's objects. `boxes` is for a model that outlines objects but doesn't detect them."""
        raise NotImplementedError

    def forward(
        self, image: Tensor, boxes: Sequence[Tensor] | None = None, min_score: float = MIN_SCORE
    ) -> list[Instances]:
        return self.find(self.encode(image), boxes, min_score)
