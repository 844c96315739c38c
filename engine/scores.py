"""A task's metrics over one pass of the data."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torchmetrics import Metric


def _gather(tensor: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """torchmetrics' own way aborts when a rank has seen nothing, since that rank's state has another type."""
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, tensor.cpu(), group=group)
    return [part.to(tensor.device) for part in gathered if part.numel()] or [tensor]


class Scores:
    """Holds fresh copies of torchmetrics metrics, by name. `compute` covers all ranks, so all must call it."""

    def __init__(self, metrics: "dict[str, Metric]", device: torch.device) -> None:
        self.metrics = {name: deepcopy(metric).to(device) for name, metric in metrics.items()}
        for metric in self.metrics.values():
            metric.reset()
            metric.persistent(True)
            metric.dist_sync_fn = _gather

    def update(self, outputs: Any, targets: Any) -> None:
        for metric in self.metrics.values():
            metric.update(outputs, targets)

    def compute(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, metric in self.metrics.items():
            with warnings.catch_warnings():
                # A rank may have had no batch of its own, or only restored counts.
                warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
                values.update(self._named(name, metric.compute()))
        return values

    def _named(self, name: str, value: Any) -> Iterable[tuple[str, float]]:
        if isinstance(value, dict):
            return [pair for key, part in value.items() for pair in self._named(f"{name}_{key}", part)]
        if value.numel() == 1:
            return [(name, value.item())]
        parts = value.flatten().tolist()
        return [(f"{name}_{self.part_name(index, len(parts))}", part) for index, part in enumerate(parts)]

    def part_name(self, index: int, parts: int) -> str:
        """What to call one value of a metric that gives several."""
        return str(index)

    def state_dict(self) -> dict[str, Any]:
        return {name: metric.state_dict() for name, metric in self.metrics.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in self.metrics.keys() & saved.keys():
            self.metrics[name].load_state_dict(saved[name])
            self.metrics[name].to(self.metrics[name].device)
