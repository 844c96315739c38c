"""A class for each image."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from engine.scores import Scores
from engine.task import has_targets, targets_of
from engine.tasks.class_scores import ClassScores, for_metric
from engine.tasks.images import ImageTask

if TYPE_CHECKING:
    from torchmetrics import Metric


def logits_of(outputs: Any) -> Tensor:
    return getattr(outputs, "logits", outputs)  # Some networks add auxiliary outputs in training.


class ClassificationTask(ImageTask):
    """The default loss is cross-entropy."""

    kind = "classification"

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None = None,
        metrics: "Iterable[Metric] | Mapping[str, Metric]" = (),
        *,
        class_names: Sequence[str],
        **options: Any,
    ) -> None:
        loss = loss if loss is not None else nn.CrossEntropyLoss()
        super().__init__(model, loss, metrics, class_names=class_names, **options)

    def standardize(self, batch: Any) -> dict[str, Any]:
        return super().standardize(batch) | ({"label": targets_of(batch)} if has_targets(batch) else {})

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"logits": logits_of(model(batch["image"]))}

    def check_outputs(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        shape, classes = tuple(outputs["logits"].shape[1:]), len(self.class_names)
        if shape != (classes,):
            raise ValueError(f"The model gives scores of shape {shape} for an image, but there are {classes} classes.")

    def new_scores(self, phase: str, device: torch.device) -> ClassScores:
        return ClassScores(self.metrics, device, self.class_names, binary=False, maps=False)

    def score(self, scores: Scores, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        logits = outputs["logits"].detach().float()
        if isinstance(scores, ClassScores):
            scores.count(logits.argmax(1), batch["label"])
        for metric in scores.metrics.values():
            metric.update(for_metric(metric, logits.softmax(1)), batch["label"])
