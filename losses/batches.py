"""Reading predictions and targets out of their dicts."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

Batch = dict[str, Any]
T = TypeVar("T")

IGNORE = 255
SHARED = "_shared"  # Where MultiLoss lets its terms keep what they have in common.
TINY = 1e-12


def in_float32(batch: Any) -> Any:
    """A tensor, or a dict of them, without half precision: the sum of one 256 px tile already overflows it."""
    if isinstance(batch, Mapping):
        return {key: in_float32(value) if isinstance(value, Tensor) else value for key, value in batch.items()}
    return batch.float() if isinstance(batch, Tensor) and batch.dtype in (torch.float16, torch.bfloat16) else batch


def device_of(pred: Batch | Tensor) -> torch.device:
    return pred.device if isinstance(pred, Tensor) else next(v for v in pred.values() if isinstance(v, Tensor)).device


def shared(batch: Batch, key: str, make: Callable[[], T]) -> T:
    """`make()`, once for all the terms of a sum, so that its backward pass also runs once."""
    known = batch.get(SHARED, {})
    if key not in known:
        known[key] = make()
    return known[key]


def planes(batch: Batch, key: str, at_least: int = 1) -> tuple[Tensor, ...]:
    """The channels of `batch[key]`, each N×H×W. Terms written on planes all loop over one shape, and so they fuse."""
    if key not in batch:
        raise ValueError(f"The loss needs '{key}', but is given only {[name for name in batch if name != SHARED]}")
    if batch[key].shape[1] < at_least:
        raise ValueError(f"The loss needs {at_least} channels of '{key}', which has {batch[key].shape[1]}")
    return shared(batch, key, lambda: batch[key].unbind(1))


def sigmoid_planes(pred: Batch, at_least: int = 1) -> tuple[Tensor, ...]:
    """The planes of `seg`. Made anew from logits, they have float32's precision and one way back for gradients."""
    if "seg_logits" not in pred:
        return planes(pred, "seg", at_least)
    logits = planes(pred, "seg_logits", at_least)
    return shared(pred, "sigmoid", lambda: tuple(plane.sigmoid() for plane in logits))


def class_indices(gt: Batch) -> Tensor:
    if "mask" not in gt:
        raise ValueError(f"The loss needs 'mask', but the batch has only {list(gt)}")
    return gt["mask"].squeeze(1) if gt["mask"].ndim == 4 else gt["mask"]


def valid_pixels(gt: Batch, like: Tensor) -> Tensor:
    """Which pixels count, as booleans of the N×H×W shape of `like`."""
    if "valid" in gt:
        return gt["valid"].reshape(like.shape).bool()
    return class_indices(gt) != IGNORE if "mask" in gt else torch.ones_like(like, dtype=torch.bool)


def validity(gt: Batch, like: Tensor) -> Tensor:
    """1 on the pixels that count, and 0 elsewhere."""
    return (gt["valid"].reshape(like.shape) if "valid" in gt else valid_pixels(gt, like)).to(like.dtype)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """0 where nothing has weight."""
    return total(values * weights) / total(weights).clamp_min(TINY)


def valid_mean(values: Tensor, gt: Batch) -> Tensor:
    return weighted_mean(values, validity(gt, values))


def per_sample(values: Tensor) -> Tensor:
    """Rows first: they are short enough to be summed in registers, and many enough to share among all cores."""
    return values.sum(2).sum(1)


def total(values: Tensor) -> Tensor:
    """Sample by sample first, as Dice sums: reductions of one shape share a pass over the pixels."""
    return per_sample(values).sum()
