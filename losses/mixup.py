"""MixUp: train on blends of two samples, and score the prediction against each one's targets."""

import torch
from torch import Tensor

from .batches import Batch


def target_key(batch: Batch) -> str:
    return next((key for key in ("gt_polygons_image", "label") if key in batch), "mask")


def mix_batch(batch: Batch, alpha: float) -> Batch:
    """Blend each image with another of the batch, in a share drawn from Beta(alpha, alpha)."""
    image, target = batch["image"], batch[target_key(batch)]
    share = torch.distributions.Beta(float(alpha), float(alpha)).sample()
    # A sample stays mostly itself, so that metrics and pictures of the mixed batch still mean something.
    share = torch.maximum(share, 1 - share).to(image.device, non_blocking=True)
    order = torch.randperm(len(image), device=image.device)
    other = image[order]
    # Where one of the two has no data, the other shows alone.
    mixed = share * image.where(~image.isnan(), other) + (1 - share) * other.where(~other.isnan(), image)
    keys = {"mixup_y_a": target, "mixup_y_b": target[order], "mixup_lam": share, "mixup_order": order}
    return {**batch, "image": mixed, **keys}


def partners(batch: Batch) -> Batch:
    """The targets of the samples that were blended in."""
    order = batch["mixup_order"]

    def follows_its_sample(key: str, value: object) -> bool:
        is_target = key != "image" and not key.startswith("mixup_")
        return is_target and isinstance(value, Tensor) and value.shape[:1] == order.shape

    return {key: value[order] if follows_its_sample(key, value) else value for key, value in batch.items()}
