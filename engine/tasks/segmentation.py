"""A class for each pixel, with or without a frame field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import losses
from engine.scores import Scores
from engine.task import has_targets, targets_of
from engine.tasks.class_scores import ClassScores, for_metric
from engine.tasks.images import ImageTask
from engine.tasks.maps import final_activation, padded_maps, size_multiple
from imagery import IGNORE

if TYPE_CHECKING:
    from torchmetrics import Metric

BINARY = "background", "foreground"


class SegmentationTask(ImageTask):
    """Binary or multi-class segmentation. The default loss is cross-entropy with Dice."""

    kind = "segmentation"
    pixels_worth_compiling = 3e8

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module | None = None,
        metrics: "Iterable[Metric] | Mapping[str, Metric]" = (),
        *,
        class_names: Sequence[str] = BINARY,
        **options: Any,
    ) -> None:
        loss = loss if loss is not None else self.default_loss(model, len(class_names))
        super().__init__(model, loss, metrics, class_names=class_names, **options)
        self.binary = len(class_names) == 2 and class_names[0] == "background"
        self._foreign_masks = self.preprocessing is None  # Our own datasets tell 0/255 masks from ignored pixels.
        self._multiple, self._activation = size_multiple(model), final_activation(model)
        if self._activation:
            self.loss.check_activation(self._activation)
        # Labels that the loss leaves out are left out of the scores too.
        indices = {getattr(module, "ignore_index", None) for module in self.loss.modules()}
        self._also_ignored = [index for index in indices if index not in (None, IGNORE)]

    @staticmethod
    def default_loss(model: nn.Module, classes: int) -> nn.Module:
        return losses.segmentation_loss(classes)

    def standardize(self, batch: Any) -> dict[str, Any]:
        standard = super().standardize(batch)
        if not has_targets(batch):
            return standard
        if "valid" not in standard:
            mask = targets_of(batch)
            mask = (mask.squeeze(1) if mask.ndim == 4 else mask).long()
            standard |= {"mask": mask, "valid": mask != IGNORE}
        for index in self._also_ignored:
            mask = standard["mask"].masked_fill(standard["mask"] == index, IGNORE)
            standard |= {"mask": mask, "valid": standard["valid"] & (mask != IGNORE)}
        return standard

    def prepare(self, batch: Any, phase: str) -> dict[str, Any]:
        batch = super().prepare(batch, phase)
        return batch | {key: batch[key].long() for key in batch.keys() & {"mask"}}

    def predict(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor]:
        return padded_maps(model, batch["image"], self._multiple, activated=bool(self._activation))

    def check_outputs(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        channels, classes = outputs["seg"].shape[1], len(self.class_names)
        if channels > 1 and "gt_polygons_image" in batch:  # The loss would take channel 0, the background, for it.
            raise ValueError("With frame-field targets, give the model `classes: 1`, or use models.FrameFieldModel.")
        if max(channels, 2) != classes:
            names = ", ".join(self.class_names)
            raise ValueError(f"The model gives {channels} channels, but there are {classes} classes ({names}).")

    def class_probabilities(self, outputs: dict[str, Tensor]) -> Tensor | None:
        """N×K×H×W, or one channel for the foreground alone."""
        return outputs["seg"]

    def new_scores(self, phase: str, device: torch.device) -> ClassScores:
        # The user's own metrics need the valid pixels picked out, which is too slow for every training step.
        scores = ClassScores({} if phase == "train" else self.metrics, device, self.class_names, self.binary, maps=True)
        scores.unscored = [index for index in self._also_ignored if 0 <= index < len(self.class_names)]
        scores.needs_foreground = self.binary and self._foreign_masks and phase == "train"
        return scores

    def score(self, scores: Scores, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        probabilities = self.class_probabilities(outputs)
        if probabilities is None or not isinstance(scores, ClassScores):
            return
        probabilities, mask, valid = probabilities.detach(), batch["mask"], batch["valid"]
        predicted = probabilities[:, 0] > 0.5 if probabilities.shape[1] == 1 else probabilities.max(1).indices
        scores.count(predicted, mask, valid)
        if scores.metrics and valid.any():
            pixels = probabilities.movedim(1, -1)[valid].float()
            for metric in scores.metrics.values():
                if type(metric).__module__.startswith("torchmetrics.segmentation"):  # These take whole maps.
                    metric.update(predicted[valid].long()[None, :, None], mask[valid][None, :, None])
                else:
                    metric.update(for_metric(metric, pixels), mask[valid])


class FrameFieldTask(SegmentationTask):
    """Interior, edge and vertex maps with a frame field. The scores are the interior's."""

    kind = "frame_field"
    pixels_worth_compiling = 3e7

    @staticmethod
    def default_loss(model: nn.Module, classes: int) -> nn.Module:
        return losses.frame_field_loss(getattr(model, "seg_channels", 3), getattr(model, "compute_crossfield", True))

    def check_outputs(self, outputs: dict[str, Tensor], batch: dict[str, Any]) -> None:
        if len(self.class_names) != 2:
            names = ", ".join(self.class_names)
            raise ValueError(f"A frame-field model finds one class, but the labels have these: {names}.")

    def class_probabilities(self, outputs: dict[str, Tensor]) -> Tensor | None:
        return outputs["seg"][:, :1] if 0 in getattr(self.model, "seg_channels", [0]) else None
