"""Cross-entropy, Dice and focal Tversky, for independent channels or for exclusive classes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Loss
from .batches import TINY, Batch, class_indices, per_sample, planes, total, validity, weighted_mean
from .mixup import target_key

Selector = int | slice | Sequence[int] | Sequence[bool]


class _Channel(NamedTuple):
    probability: Tensor
    truth: Tensor
    cross_entropy: Tensor  # This channel's part of each pixel's cross-entropy.


class SegLoss(Loss):
    """bce_coef × cross-entropy + dice_coef × Dice + tversky_focal_coef × focal Tversky.

    `gt_channel_selector` picks channels of `gt_polygons_image`, and the same ones of a wider prediction. A batch
    without that key, or any with `use_mask`, is scored against its `mask`. `pos_weight` multiplies the positives'
    cross-entropy, by selected channel or by class. `dice_over_batch` pools the samples, which steadies Dice where
    many crops are empty.
    """

    fusable = True

    def __init__(
        self,
        name: str,
        gt_channel_selector: Selector = 0,
        n_classes: int = 2,
        bce_coef: float = 0.5,
        dice_coef: float = 0.5,
        tversky_focal_coef: float = 0,
        use_mixed_precision: bool = False,
        use_mixup: bool = False,
        mixup_alpha: float = 0.5,
        use_label_smooth: bool = False,
        smooth_factor: float = 0.0,
        *,
        pos_weight: Sequence[float] | None = None,
        dice_over_batch: bool = False,
        use_mask: bool = False,
    ) -> None:
        super().__init__(name)
        if not 0 <= smooth_factor < 1:
            raise ValueError(f"smooth_factor of '{name}' must be at least 0 and below 1, not {smooth_factor}")
        if use_mixup and mixup_alpha <= 0:
            raise ValueError(f"mixup_alpha of '{name}' must be positive, not {mixup_alpha}")
        if not (bce_coef or dice_coef or tversky_focal_coef):
            raise ValueError(f"bce_coef, dice_coef and tversky_focal_coef of '{name}' are all 0")
        self.gt_channel_selector = _as_indices(gt_channel_selector)
        self.n_classes = n_classes
        self.bce_coef, self.dice_coef, self.tversky_focal_coef = bce_coef, dice_coef, tversky_focal_coef
        self.use_mixed_precision = use_mixed_precision
        self.use_mixup, self.mixup_alpha = use_mixup, mixup_alpha
        self.smoothing = smooth_factor if use_label_smooth else 0.0
        self.pos_weight = None if pos_weight is None else [float(weight) for weight in pos_weight]
        self.dice_over_batch, self.use_mask = dice_over_batch, use_mask
        if n_classes <= 2 and self.gt_channel_selector != [0]:
            self.targets = frozenset({"gt_polygons_image"})

    def check_activation(self, activation: str) -> None:
        if self.use_mixed_precision:
            raise ValueError(
                f"SegLoss with use_mixed_precision takes logits, but the model has activation: {activation}"
            )

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        if not self.use_mixup or "mixup_y_a" not in gt_batch or "mixup_order" in gt_batch:
            return self._score(pred_batch, gt_batch)
        # The caller mixed the batch without `mix_batch`, so only these keys tell what went into it.
        pred = gt_batch.get("mixup_pred", pred_batch)
        pred = pred if isinstance(pred, dict) else {"seg": pred.float()}
        key = target_key(gt_batch) if gt_batch["mixup_y_a"].ndim == 3 else "gt_polygons_image"
        a, b = (self._score(pred, {**gt_batch, key: gt_batch[y]}) for y in ("mixup_y_a", "mixup_y_b"))
        return gt_batch["mixup_lam"] * a + (1 - gt_batch["mixup_lam"]) * b

    def _score(self, pred: Batch, gt: Batch) -> Tensor:
        if self.use_mask and "mask" in gt:
            gt = {key: value for key, value in gt.items() if key != "gt_polygons_image"}
        from_logits = "seg_logits" in pred or self.use_mixed_precision
        outputs = planes(pred, "seg_logits" if "seg_logits" in pred else "seg")
        mask_only = "gt_polygons_image" not in gt and "crossfield" not in pred and not self.targets
        exclusive = self.n_classes > 2 or (mask_only and len(outputs) > 1)
        channels = (self._classes if exclusive else self._independent)(outputs, from_logits, gt)
        valid = validity(gt, outputs[0])

        cross_entropy = sum((channel.cross_entropy for channel in channels[1:]), channels[0].cross_entropy)
        loss = self.bce_coef / (1 if exclusive else len(channels)) * weighted_mean(cross_entropy, valid)
        if self.dice_coef or self.tversky_focal_coef:
            loss = loss + self._overlap(channels, valid)
        return loss

    def _independent(self, outputs: Sequence[Tensor], from_logits: bool, gt: Batch) -> list[_Channel]:
        has_maps = "gt_polygons_image" in gt or self.targets
        truths = planes(gt, "gt_polygons_image") if has_maps else (class_indices(gt),)
        selected = self._selected(len(truths))
        if len(outputs) != len(selected):
            if len(outputs) <= max(selected):
                raise ValueError(f"'{self.name}' selects channels {selected}, but {len(outputs)} are predicted")
            outputs = [outputs[index] for index in selected]

        channels = []
        for output, index, positives in zip(outputs, selected, self._pos_weights(len(selected)), strict=True):
            truth = truths[index].to(output.dtype)
            probability, log_yes, log_no = _bernoulli(output, from_logits)
            target = self._smoothed(truth, 2)
            cross_entropy = (target - 1) * log_no - positives * target * log_yes
            channels.append(_Channel(probability, truth, _weighted(cross_entropy, gt, index)))
        return channels

    def _classes(self, outputs: Sequence[Tensor], from_logits: bool, gt: Batch) -> list[_Channel]:
        count = len(outputs)
        if self.n_classes not in (2, count):
            raise ValueError(f"'{self.name}' has n_classes: {self.n_classes}, but {count} channels are predicted")
        if "mask" in gt or "gt_polygons_image" not in gt:
            truths = [class_indices(gt)]
        else:
            given = planes(gt, "gt_polygons_image")
            truths = list(given) if len(given) == count else [given[index] for index in self._selected(len(given))]
        if len(truths) == 1:
            truths = [truths[0] == index for index in range(count)]
        logs = torch.stack(list(outputs), 1).log_softmax(1).unbind(1) if from_logits else [_log(p) for p in outputs]
        one_for_two = count == 2 and len(self.pos_weight or ()) == 1  # The second class is the positive one.
        weights = [1.0, *self._pos_weights(1)] if one_for_two else self._pos_weights(count)

        channels = []
        for index, (log_p, truth, weight) in enumerate(zip(logs, truths, weights, strict=True)):
            truth = truth.to(log_p.dtype)
            cross_entropy = -weight * self._smoothed(truth, count) * log_p
            channels.append(_Channel(log_p.exp(), truth, _weighted(cross_entropy, gt, index)))
        return channels

    def _overlap(self, channels: list[_Channel], valid: Tensor) -> Tensor:
        """Dice and focal Tversky, averaged over channels and over the samples that have a valid pixel."""
        sums = [
            torch.stack([per_sample(plane * valid) for plane in (probability * truth, probability, truth)])
            for probability, truth, _ in channels
        ]
        hits, predicted, true = torch.stack(sums, 1)
        counted = per_sample(valid) > 0
        if self.dice_over_batch:
            hits, predicted, true = (x.sum(1, keepdim=True) for x in (hits, predicted, true))
            counted = total(valid) > 0
        loss = self.dice_coef * (1 - (2 * hits + 1) / (predicted + true + 1))
        if self.tversky_focal_coef:
            errors = 0.01 * (predicted - hits) + 0.99 * (true - hits)
            # The root is infinitely steep at 0, which a perfect prediction reaches.
            missed = (errors / (hits + errors).clamp_min(TINY)).clamp_min(TINY)
            loss = loss + self.tversky_focal_coef * missed**0.25
        return (loss.mean(0) * counted).sum() / counted.sum().clamp_min(1)

    def _selected(self, available: int) -> list[int]:
        selector = self.gt_channel_selector
        indices = list(range(available))[selector] if isinstance(selector, slice) else selector
        if not indices or not all(-available <= index < available for index in indices):
            raise ValueError(f"gt_channel_selector of '{self.name}' is {selector}; the truth has {available} channels")
        return [index % available for index in indices]

    def _pos_weights(self, count: int) -> list[float]:
        if self.pos_weight is not None and len(self.pos_weight) != count:
            raise ValueError(f"pos_weight of '{self.name}' has {len(self.pos_weight)} values for {count} channels")
        return self.pos_weight or [1.0] * count

    def _smoothed(self, truth: Tensor, classes: int) -> Tensor:
        return truth * (1 - self.smoothing) + self.smoothing / classes if self.smoothing else truth


def _as_indices(selector: Selector) -> list[int] | slice:
    if isinstance(selector, slice):
        return selector
    items = list(selector) if isinstance(selector, Sequence) else [selector]
    if not all(isinstance(item, int) for item in items):
        raise ValueError(f"gt_channel_selector must be a channel, a list of channels or booleans, not {selector!r}")
    if all(isinstance(item, bool) for item in items):
        return [index for index, chosen in enumerate(items) if chosen]
    return items


def _log(probability: Tensor) -> Tensor:
    return (probability + TINY).log()


def _bernoulli(output: Tensor, from_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
    """p, log p and log(1 − p)."""
    if not from_logits:
        return output, _log(output), _log(1 - output)
    # The likelier side's logarithm is always accurate, and the other differs from it by the logit.
    probability, yes = output.sigmoid(), output > 0
    log_likelier = probability.where(yes, 1 - probability).log()
    return probability, log_likelier + output.where(~yes, 0), log_likelier - output.where(yes, 0)


def _weighted(cross_entropy: Tensor, gt: Batch, channel: int) -> Tensor:
    """Apply `seg_loss_weights`, which has one channel, or one for each of the truth's."""
    if "seg_loss_weights" not in gt:
        return cross_entropy
    weights = gt["seg_loss_weights"]
    return cross_entropy * (weights if weights.ndim == 3 else weights[:, channel if weights.shape[1] > 1 else 0])
