"""A task: estimate the share of each window that buildings cover."""

from typing import Any

from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError

from engine import Step, Task


class BuiltShare(Task):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, metrics={"error": MeanAbsoluteError()})  # Logged as error/train and error/val.

    def prepare(self, batch: dict[str, Any], phase: str) -> dict[str, Tensor]:
        """From what the dataset gives, which is raw pixels and a mask, to what the problem needs."""
        built, labelled = (batch["mask"] == 1).sum((1, 2)), batch["valid"].sum((1, 2))
        return {"image": batch["image"].float() / 255, "target": built / labelled.clamp(min=1)}

    def predict(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return model(batch["image"])[:, 0].sigmoid()

    def step(self, model: nn.Module, batch: dict[str, Tensor]) -> Step:
        """Use `model`, not `self.model`: it may be wrapped for DDP, or be the EMA's copy."""
        share = self.predict(model, batch)
        return Step(nn.functional.mse_loss(share, batch["target"]), outputs=share)
