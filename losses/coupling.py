"""Terms that make the predicted interior, edge and frame field agree with one another."""

import math

import torch
from torch import Tensor

from .base import Loss
from .batches import Batch, in_float32, shared, sigmoid_planes, valid_mean
from .crossfield import misalignment
from .stencils import scharr

SOFTENING = 1e-6  # Added to a gradient's length before dividing by it.


def _gradient(seg: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    row, column = scharr(seg)
    # Without the small constant, the root's derivative is infinite on a flat prediction.
    return row, column, (row * row + column * column + 1e-24).sqrt()


def seg_gradient(pred: Batch, channel: int) -> tuple[Tensor, Tensor, Tensor]:
    """The row component, column component and length of one channel's spatial gradient."""
    seg = sigmoid_planes(pred, channel + 1)[channel]
    if "seg_grads" in pred:
        return pred["seg_grads"][:, channel, 0], pred["seg_grads"][:, channel, 1], pred["seg_grad_norm"][:, channel]
    return shared(pred, f"gradient of {channel}", lambda: _gradient(seg))


class ComputeSegGrads:
    """A pre-process that adds `seg_grads`, `seg_grad_norm` and `seg_grads_normed` to the prediction.

    It runs wherever the prediction is, so `device` is not used. The terms below work without it.
    """

    fusable = True

    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = device

    def __call__(self, pred_batch: Batch, gt_batch: Batch) -> tuple[Batch, Batch]:
        row, column, length = _gradient(in_float32(pred_batch["seg"]))
        gradients = torch.stack([row, column], dim=2)
        pred_batch["seg_grads"] = gradients
        pred_batch["seg_grad_norm"] = length
        pred_batch["seg_grads_normed"] = gradients / (length.unsqueeze(2) + SOFTENING)
        return pred_batch, gt_batch


class SegCrossfieldLoss(Loss):
    """Where a predicted channel changes, it should change along one of the frame's directions."""

    fusable = True

    def __init__(self, name: str, pred_channel: int) -> None:
        super().__init__(name)
        self.pred_channel = pred_channel

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        row, column, length = seg_gradient(pred_batch, self.pred_channel)
        scale = (length + SOFTENING).reciprocal()
        # The length only says where to look. With a gradient through it, blurring the map would pay.
        return valid_mean(misalignment(pred_batch, row * scale, column * scale) * length.detach(), gt_batch)


class SegEdgeInteriorLoss(Loss):
    """The predicted edge should be the interior's gradient, except inside objects, where shared walls lie."""

    fusable = True

    def compute(self, pred_batch: Batch, gt_batch: Batch) -> Tensor:
        interior, edge = sigmoid_planes(pred_batch, 2)[:2]
        length = seg_gradient(pred_batch, 0)[2]
        # max((1 + cos(π·interior)) / 2, (1 − cos(π·length)) / 2), with one cosine, as it falls from 0 to π.
        outside_or_boundary = (1 + (math.pi * torch.minimum(interior, (1 - length).abs())).cos()) * 0.5
        return valid_mean((edge - length).abs() * outside_or_boundary, gt_batch)
