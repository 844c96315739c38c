"""What a kind of problem does with a batch."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.batches import SEQUENCES
from engine.scores import Scores

if TYPE_CHECKING:
    from torchmetrics import Metric

    from engine.state import State

INPUT_KEYS = "image", "pixel_values", "input", "inputs", "x"
TARGET_KEYS = "mask", "label", "labels", "target", "targets", "y"


class Step(NamedTuple):
    loss: Tensor  # A mean over the batch's samples.
    outputs: Any = None
    terms: Mapping[str, Tensor] = {}  # Parts of the loss, to log.


Losses = dict[str, Tensor]  # A step's terms by name, and its TOTAL, holding no memory of the pass.
TOTAL = ""


def losses_of(step: Step) -> Losses:
    losses = {TOTAL: step.loss.detach()}
    for name, term in step.terms.items():
        losses[name] = torch.as_tensor(term).detach()
    return losses


class Task(nn.Module):
    """Supervised learning on `(inputs, targets)` or dict batches. Override `step` for anything else."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Any] | None = None,
        metrics: "Iterable[Metric] | Mapping[str, Metric]" = (),
    ) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.metrics = dict(metrics) if isinstance(metrics, Mapping) else _by_name(metrics)
        self.description: dict[str, Any] = {}  # Plain data that a checkpoint carries beside the weights.
        self.epoch = 0  # Kept up to date by the Trainer, for losses that change over a run.

    def setup(self, state: "State") -> None:
        """Called on the device, before `fit`, `validate`, `test` or `predict` starts."""

    def prepare(self, batch: Any, phase: str) -> Any:
        """Augment and normalise a batch on the device, before handlers and the model see it."""
        return batch

    def step(self, model: nn.Module, batch: Any) -> Step:
        """Run `model`, which is the EMA copy when that is evaluated, and work out the loss."""
        if self.loss is None:
            raise ValueError("A Task needs a loss, or a `step` method of its own.")
        outputs = model(inputs_of(batch))
        return Step(self.loss(outputs, targets_of(batch)), outputs)

    def predict(self, model: nn.Module, batch: Any) -> Any:
        return model(inputs_of(batch))

    def new_scores(self, phase: str, device: torch.device) -> Scores:
        return Scores(self.metrics, device)

    def score(self, scores: Scores, outputs: Any, batch: Any) -> None:
        if scores.metrics:
            scores.update(outputs.detach(), targets_of(batch))


def inputs_of(batch: Any) -> Any:
    if isinstance(batch, SEQUENCES):
        return batch[0]
    return _lookup(batch, INPUT_KEYS) if isinstance(batch, Mapping) else batch


def targets_of(batch: Any) -> Any:
    return batch[1] if isinstance(batch, SEQUENCES) else _lookup(batch, TARGET_KEYS)


def has_targets(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return any(key in batch for key in TARGET_KEYS)
    return isinstance(batch, SEQUENCES) and len(batch) > 1


def _lookup(batch: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in batch:
            return batch[key]
    raise ValueError(f"A batch needs one of the keys {', '.join(keys)}; it has {', '.join(map(str, batch))}.")


def _by_name(metrics: "Iterable[Metric]") -> "dict[str, Metric]":
    """Name each after its class: MulticlassF1Score is f1_score, and a second one f1_score_2."""
    named: dict[str, Metric] = {}
    for metric in metrics:
        words = re.sub(r"^(Binary|Multiclass|Multilabel)", "", type(metric).__name__).replace("IoU", "Iou")
        name = base = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()
        count = 1
        while name in named:
            count += 1
            name = f"{base}_{count}"
        named[name] = metric
    return named
