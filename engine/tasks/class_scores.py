"""Scores that follow from a confusion matrix."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.scores import Scores

if TYPE_CHECKING:
    from torchmetrics import Metric


class ClassScores(Scores):
    """Accuracy, precision, recall and F1; for maps also IoU, and each class's IoU and predicted share.

    They are the foreground's in a `binary` task, and otherwise means over the classes that occur.
    After `compute`, `confusion` holds the counts of all ranks, with a row for each true class.
    """

    def __init__(
        self, metrics: "dict[str, Metric]", device: torch.device, names: Sequence[str], binary: bool, maps: bool
    ) -> None:
        super().__init__(metrics, device)
        self.unscored: list[int] = []  # Classes whose pixels are all ignored.
        self.needs_foreground = False
        self._names, self._binary, self._maps = list(names), binary, maps
        # One more cell takes what is ignored, because selecting pixels would make the host wait for the device.
        self._counts = torch.zeros(len(names) ** 2 + 1, dtype=torch.int64, device=device)
        self.confusion = torch.zeros(len(names), len(names), dtype=torch.int64)

    def count(self, predicted: Tensor, true: Tensor, valid: Tensor | None = None) -> None:
        cells = true * len(self._names) + predicted
        cells = (cells if valid is None else cells.where(valid, len(self._counts) - 1)).flatten()
        if cells.is_cpu:
            self._counts += cells.bincount(minlength=len(self._counts))
        else:  # bincount reads the largest value back.
            self._counts.index_add_(0, cells, torch.ones_like(cells))

    def compute(self) -> dict[str, float]:
        counts = self._counts.clone()
        if dist.is_initialized():
            dist.all_reduce(counts)
        self.confusion = counts[:-1].view_as(self.confusion).cpu()
        matrix = self.confusion.double()
        hits, true, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
        iou = hits / (true + predicted - hits)  # NaN for a class that is absent.
        by_class = {
            "precision": hits / predicted.clamp_min(1),
            "recall": hits / true.clamp_min(1),
            "f1": 2 * hits / (true + predicted).clamp_min(1),
        }
        if self.needs_foreground and counts[-1] and not true[1]:
            raise ValueError("The masks hold only 0 and 255, and 255 means ignore. Give the foreground the value 1.")
        iou[self.unscored] = torch.nan
        occurs = ~iou.isnan()
        scored = occurs & (torch.arange(len(iou)) == 1) if self._binary else occurs
        values = {"iou": iou[scored].mean()} if self._maps else {}
        values["accuracy"] = hits.sum() / true.sum()
        values |= {name: each[scored].mean() for name, each in by_class.items()}
        if self._maps:
            for index, name in enumerate(self._names):
                values[f"iou_{name}"], values[f"share_{name}"] = iou[index], predicted[index] / predicted.sum()
        return {name: value.item() for name, value in values.items()} | super().compute()

    def part_name(self, index: int, parts: int) -> str:
        return self._names[index] if parts == len(self._names) else str(index)

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": super().state_dict(), "counts": self._counts.cpu()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved["metrics"])
        self._counts.copy_(saved["counts"])


def for_metric(metric: "Metric", probabilities: Tensor) -> Tensor:
    """From P×K, or P×1 for a foreground, to what a binary or a multi-class metric takes."""
    if type(metric).__name__.startswith("Multiclass"):
        return torch.cat([1 - probabilities, probabilities], 1) if probabilities.shape[1] == 1 else probabilities
    return probabilities[:, -1] if probabilities.shape[1] <= 2 else probabilities
