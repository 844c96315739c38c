"""Boxes, instance masks and polygons. A batch has `objects`, and a prediction is the same: an `Objects` an image."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.scores import Scores
from engine.task import Step
from engine.tasks.found import as_objects, as_tensors, box_tensors
from engine.tasks.images import ImageTask
from engine.tasks.object_scores import ObjectScores, as_boxes
from imagery import Objects
from models.object_model import MIN_SCORE, ObjectModel

if TYPE_CHECKING:
    from torchmetrics import Metric


class ModelTerms(nn.Module):
    """The sum of the terms that an object model works out itself."""

    def __init__(self, weights: Mapping[str, float]) -> None:
        super().__init__()
        self.weights = dict(weights)

    def forward(self, terms: Mapping[str, Tensor]) -> Tensor:
        if unknown := self.weights.keys() - terms.keys():
            raise ValueError(f"loss_weights: there is no term {min(unknown)}. The model has {', '.join(terms)}.")
        return torch.stack([term.float() * self.weights.get(name, 1.0) for name, term in terms.items()]).sum()


class ObjectTask(ImageTask):
    """`loss_weights` has a factor for any of the model's terms. `metrics` are torchmetrics' for detection."""

    def __init__(
        self,
        model: nn.Module,
        metrics: "Iterable[Metric] | Mapping[str, Metric]" = (),
        *,
        class_names: Sequence[str] = ("background", "foreground"),
        loss_weights: Mapping[str, float] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, ObjectModel):
            raise ValueError(
                f"The task {self.kind} can't train a {type(model).__name__}. It takes Mansard's object models, and "
                "torchvision's detectors inside a models.Detector."
            )
        if model.kind != self.kind:
            raise ValueError(f"A {type(model).__name__} needs the task {model.kind}, not {self.kind}.")
        if options.pop("loss", None) is not None:
            raise ValueError(
                f"{type(model).__name__} has its own loss. Remove `loss`; task.loss_weights weighs its terms."
            )
        if (count := getattr(model, "num_classes", len(class_names))) != len(class_names):
            raise ValueError(f"num_classes is {count}, but there are {len(class_names)}: {', '.join(class_names)}.")
        super().__init__(model, None, metrics, class_names=class_names, **options)
        self.loss: Any = ModelTerms(loss_weights or {})

    def prepare(self, batch: Any, phase: str) -> dict[str, Any]:
        batch = super().prepare(batch, phase)
        if phase != "predict":
            if "objects" not in batch:
                raise ValueError(f"The task {self.kind} needs samples with `objects`: dataset.request({{'objects'}}).")
            height, width = batch["image"].shape[-2:]
            device = batch["image"].device
            batch["targets"] = [as_tensors(self.targets(each, height, width), device) for each in batch["objects"]]
        return batch

    def targets(self, objects: Objects, height: int, width: int) -> dict[str, np.ndarray]:
        return {"boxes": objects.boxes, "labels": objects.labels}

    def step(self, model: Any, batch: dict[str, Any]) -> Step:
        encoded = model.encode(batch["image"])
        terms = model.losses(encoded, batch["targets"])
        return Step(self.loss(terms), None if model.training else self._find(model, encoded, batch), terms)

    def predict(self, model: Any, batch: dict[str, Any]) -> list[Objects]:
        return self._find(model, model.encode(batch["image"]), batch)

    def _find(self, model: ObjectModel, encoded: Any, batch: dict[str, Any]) -> list[Objects]:
        return [as_objects(each) for each in model.find(encoded, None, MIN_SCORE)]

    def new_scores(self, phase: str, device: torch.device) -> Scores:
        # Finding the objects would double the cost of a training step.
        return Scores({}, device) if phase == "train" else ObjectScores(self.metrics, device, self.class_names)

    def score(self, scores: Scores, outputs: list[Objects] | None, batch: dict[str, Any]) -> None:
        if not isinstance(scores, ObjectScores) or outputs is None:
            return
        for truth, found in zip(batch["objects"], outputs, strict=True):
            self.compare(scores, truth, found)
        if scores.metrics:
            arrays = ({"boxes": each.boxes, "labels": each.labels, "scores": each.scores} for each in outputs)
            scores.update([as_tensors(each, batch["image"].device) for each in arrays], batch["targets"])

    def compare(self, scores: ObjectScores, truth: Objects, found: Objects) -> None:
        raise NotImplementedError


class DetectionTask(ObjectTask):
    kind = "detection"

    def compare(self, scores: ObjectScores, truth: Objects, found: Objects) -> None:
        scores.add_ranking("", as_boxes(truth), found)
        scores.add_matching(as_boxes(truth), found)


class InstanceTask(ObjectTask):
    kind = "instances"

    def targets(self, objects: Objects, height: int, width: int) -> dict[str, np.ndarray]:
        # torchvision reads a mask as if pixel centres lay on whole numbers, but boxes count from pixel corners.
        return super().targets(objects, height, width) | {"masks": objects.masks(height, width, shift=0.5)}

    def compare(self, scores: ObjectScores, truth: Objects, found: Objects) -> None:
        scores.add_ranking("", as_boxes(truth), as_boxes(found))
        scores.add_ranking("mask_", truth, found)
        scores.add_matching(truth, found)


class _RingTask(ObjectTask):
    model: Any

    def targets(self, objects: Objects, height: int, width: int) -> dict[str, np.ndarray]:
        rings, counts = objects.rings(self.model.outliner.head.max_vertices)
        return super().targets(objects, height, width) | {"rings": rings, "vertex_counts": counts}


class PolygonRNNTask(_RingTask):
    """It outlines the boxes of the batch's `objects`, in their order, and keeps their classes and scores."""

    kind = "polygon_rnn"

    def _find(self, model: ObjectModel, encoded: Any, batch: dict[str, Any]) -> list[Objects]:
        given = batch.get("objects")
        boxes = None if given is None else box_tensors([each.boxes for each in given], batch["image"].device)
        found = zip(batch.get("objects", ()), map(as_objects, model.find(encoded, boxes, MIN_SCORE)), strict=True)
        return [Objects(each.boxes, outlined.polygons, each.labels, each.scores) for each, outlined in found]

    def compare(self, scores: ObjectScores, truth: Objects, found: Objects) -> None:
        scores.add_outlines(truth, found)


class PolyMapperTask(_RingTask):
    kind = "polymapper"

    def compare(self, scores: ObjectScores, truth: Objects, found: Objects) -> None:
        scores.add_ranking("", as_boxes(truth), as_boxes(found))
        scores.add_ranking("mask_", truth, found)
        scores.add_outlines(*scores.add_matching(truth, found))


OBJECT_TASKS = {task.kind: task for task in (DetectionTask, InstanceTask, PolygonRNNTask, PolyMapperTask)}
