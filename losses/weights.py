"""Weights that make rare classes and hard pixels count for more."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .batches import Batch, planes, validity

RAREST = 1e-3  # A share below this is weighted as if it were this.


def class_weights(counts: ArrayLike | Tensor) -> Tensor:
    """Frequency^−½, scaled so that the average pixel has weight 1. A class that was never seen gets 1."""
    pixels = torch.as_tensor(counts, dtype=torch.float64)
    if not pixels.sum() > 0:
        raise ValueError("Class weights can't be worked out: the training labels have no labelled pixel")
    shares = pixels / pixels.sum()
    weights = shares.clamp_min(RAREST).rsqrt()
    return (weights / (weights * shares).sum()).where(pixels > 0, 1).float()


class ComputeSegLossWeights:
    """A pre-process that adds `seg_loss_weights`: (1 / frequency + w0·exp(−d²/σ²)) · (1 + 1 / (r·size)).

    `use_dist` adds the middle term, for narrow gaps between objects, and `use_size` the last, for small objects.
    """

    fusable = True

    def __init__(self, use_dist: bool = False, use_size: bool = False, w0: float = 50, sigma: float = 10) -> None:
        if use_dist and sigma <= 0:
            raise ValueError(f"sigma must be positive, not {sigma}")
        self.use_dist, self.use_size, self.w0, self.sigma = use_dist, use_size, w0, sigma
        wanted = {"gt_polygons_image": True, "distances": use_dist, "sizes": use_size}
        self.targets = frozenset(key for key, used in wanted.items() if used)

    def __call__(self, pred_batch: Batch, gt_batch: Batch) -> tuple[Batch, Batch]:
        first = planes(gt_batch, "gt_polygons_image")[0]
        truth, valid = gt_batch["gt_polygons_image"], validity(gt_batch, first).unsqueeze(1)
        share = ((truth * valid).sum(3).sum(2) / valid.sum(3).sum(2).clamp_min(1))[..., None, None]
        weights = (
            truth * share.clamp_min(RAREST).reciprocal() + (1 - truth) * (1 - share).clamp_min(RAREST).reciprocal()
        )
        if self.use_dist:
            distances = planes(gt_batch, "distances")[0].unsqueeze(1)
            weights = weights + self.w0 * (-((distances / self.sigma) ** 2)).exp()
        if self.use_size:
            pixels = first.shape[1] * first.shape[2]
            sizes = planes(gt_batch, "sizes")[0].unsqueeze(1)
            # A size of 0 is padding or an empty corner, and weighs as background does.
            weights = weights * (1 + 2 / (math.sqrt(pixels) * sizes.where(sizes > 0, 1).clamp_min(1 / pixels)))
        return pred_batch, {**gt_batch, "seg_loss_weights": weights}
