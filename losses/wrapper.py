"""Any loss module as a term of a `MultiLoss`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .base import Loss
from .batches import IGNORE, TINY, Batch, class_indices, valid_pixels
from .conventions import convention_of
from .focal import as_class_logits


class LossWrapper(Loss):
    """Feeds a `loss(prediction, target)` module the tensors that it expects, without the ignored pixels.

    Given tensors in place of dicts, it passes them on as they are. Around a `Loss`, it only changes the name.
    """

    def __init__(self, loss_func: nn.Module, name: str | None = None) -> None:
        if not isinstance(loss_func, nn.Module):
            raise ValueError(f"A loss must be a torch.nn.Module, not {loss_func!r}")
        super().__init__(name or str(getattr(loss_func, "name", type(loss_func).__name__)))
        if getattr(loss_func, "reduction", None) == "none":
            raise ValueError(f"The loss '{self.name}' must give one number, so it can't have reduction: none")
        self.loss_func = loss_func
        self.convention = convention_of(loss_func)

    def forward(self, pred_batch: Any, gt_batch: Any, normalize: bool = True) -> tuple[Tensor, dict[str, Any]]:
        if isinstance(self.loss_func, Loss):
            return self.loss_func(pred_batch, gt_batch, normalize=normalize)
        return super().forward(pred_batch, gt_batch, normalize)

    def _norm_keeper(self) -> Any:
        return self.loss_func if isinstance(self.loss_func, Loss) else super()

    def reset_norm(self) -> None:
        self._norm_keeper().reset_norm()

    def update_norm(self, pred_batch: Any, gt_batch: Any, nums: int) -> None:
        self._norm_keeper().update_norm(pred_batch, gt_batch, nums)

    def sync(self, world_size: int) -> None:
        self._norm_keeper().sync(world_size)

    def check_activation(self, activation: str) -> None:
        if self.convention.scores == "logits":
            raise ValueError(
                f"{type(self.loss_func).__name__} takes logits, but the model has activation: {activation}. "
                "Remove the model's activation."
            )

    def compute(self, pred_batch: Any, gt_batch: Any) -> Tensor:
        if isinstance(pred_batch, Tensor):
            return self.loss_func(pred_batch, gt_batch)
        if "logits" in pred_batch:
            return self._classification(pred_batch["logits"], gt_batch["label"])
        scores = self._scores(pred_batch.get("seg_logits"), pred_batch.get("seg"))
        valid = valid_pixels(gt_batch, scores[:, 0])
        target, valid = self._target(scores, valid, pred_batch, gt_batch)
        # Whatever the loss makes of these pixels, they are constants to it, and no gradient comes back through them.
        scores = scores.where(valid.unsqueeze(1), 0.5)
        if self.convention.masking == "pointwise":
            return self._pointwise(scores, target, valid)
        if self.convention.masking == "gather":
            return self._gathered(scores, target, valid)
        if self.convention.masking == "argument":
            value = self.loss_func(scores, target, valid=valid)
        else:
            value = self._with_ignore_index(scores, target, valid)
        return value.where(valid.any(), 0)

    def _classification(self, logits: Tensor, label: Tensor) -> Tensor:
        scores = self._scores(logits, None)
        takes_one_hot = self.convention.indices is False and label.ndim == 1
        return self.loss_func(scores, _one_hot(label, scores) if takes_one_hot else label)

    def _scores(self, logits: Tensor | None, probabilities: Any) -> Tensor:
        wanted = self.convention.scores or ("probabilities" if logits is None else "logits")
        if wanted == "probabilities" and probabilities is not None:
            if self.convention.indices and probabilities.shape[1] == 1:
                return torch.cat([1 - probabilities, probabilities], 1)
            return probabilities
        if logits is None:
            exclusive = self.convention.indices and probabilities.shape[1] > 1
            logits = (probabilities + TINY).log() if exclusive else probabilities.logit(1e-7)
        if self.convention.indices:
            logits = as_class_logits(logits)
        if wanted == "probabilities":
            return logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        return logits if wanted == "logits" else logits.log_softmax(1)

    def _target(self, scores: Tensor, valid: Tensor, pred: Batch, gt: Batch) -> tuple[Tensor, Tensor]:
        """The target, 0 where it is ignored; and `valid`, less the pixels of the loss's own `ignore_index`."""
        channels, indices = scores.shape[1], self.convention.indices
        if indices and "crossfield" in pred and pred["seg"].shape[1] > 1:
            raise ValueError(f"'{self.name}' is for exclusive classes, but interior, edge and vertex overlap")
        if "gt_polygons_image" in gt and not indices:
            return gt["gt_polygons_image"][:, :channels].to(scores.dtype).where(valid.unsqueeze(1), 0), valid
        if channels > 1 and getattr(self.loss_func, "mode", None) == "binary":
            raise ValueError(f"'{self.name}' has mode: binary, but {channels} channels are predicted")
        labels = class_indices(gt)
        if (ignore_index := getattr(self.loss_func, "ignore_index", None)) is not None:
            valid = valid & (labels != ignore_index)
        labels = labels.where(valid, 0)
        return labels.long() if indices or (indices is None and channels > 1) else _one_hot(labels, scores), valid

    def _pointwise(self, scores: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        class_weights = self.loss_func.weight if isinstance(self.loss_func, nn.CrossEntropyLoss | nn.NLLLoss) else None
        if class_weights is not None and len(class_weights) != scores.shape[1]:
            raise ValueError(f"weight of '{self.name}' has {len(class_weights)} values for {scores.shape[1]} classes")
        values = self._variant(reduction="none")(scores, target)
        if values.ndim == valid.ndim:
            values = values.unsqueeze(1)
        loss = values.where(valid.unsqueeze(1), 0).sum()
        if self.loss_func.reduction == "sum":
            return loss
        if class_weights is not None:
            return loss / (class_weights[target] * valid).sum().clamp_min(TINY)
        return loss / (valid.sum() * values.shape[1]).clamp_min(1)

    def _with_ignore_index(self, scores: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        keep = valid if target.ndim == valid.ndim else valid.unsqueeze(1)
        own: Any = self.loss_func.ignore_index
        # In a float target, an index of 0 or 1 would also hide the other classes' zeros and ones.
        if own is None or (own in (0, 1) and target.is_floating_point()):
            return self._variant(ignore_index=IGNORE)(scores, target.where(keep, IGNORE))
        return self.loss_func(scores, target.where(keep, own))

    def _gathered(self, scores: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        """Score the valid pixels as one image, one pixel wide. Counting them waits for the device."""
        if valid.all():
            return self.loss_func(scores, target)
        if not valid.any():
            return scores[:0].sum()
        if getattr(self.loss_func, "per_image", False) and len(valid) > 1:
            images = zip(scores.split(1), target.split(1), valid.split(1), strict=True)
            return torch.stack([self._gathered(*image) for image in images if image[2].any()]).mean()
        columns = (x[valid] if x.ndim == valid.ndim else x.transpose(0, 1)[:, valid] for x in (scores, target))
        return self.loss_func(*(column[None, ..., None] for column in columns))

    def _variant(self, **settings: Any) -> nn.Module:
        """The loss with other settings and the same buffers. The user's own object stays as it is."""
        variant = copy.copy(self.loss_func)
        vars(variant).update(settings)
        return variant


def _one_hot(labels: Tensor, like: Tensor) -> Tensor:
    if like.shape[1] == 1:
        return labels.unsqueeze(1).to(like.dtype)
    return torch.zeros_like(like).scatter_(1, labels.long().unsqueeze(1), 1)
