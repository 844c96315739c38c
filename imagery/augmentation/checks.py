"""Refuses, before training starts, the operations that would fail or leave the targets behind."""

import copy
from collections.abc import Iterator

import kornia.augmentation as K
import torch
from kornia.augmentation.auto.operations import OperationBase
from torch import Tensor, nn

from .warps import is_warp

_REFUSED = {
    K.MixAugmentationBaseV2: "it mixes pixels that have different targets. For MixUp, set the loss's mixup_alpha",
    (K.AugmentationBase3D, K.VideoSequential): "it is for volumes or videos",
    K.PatchSequential: "it changes patches apart from their targets",
}


def leaves(operation: nn.Module) -> Iterator[nn.Module]:
    """Every operation that this one may run."""
    if not isinstance(operation, nn.Module):
        raise ValueError(f"{operation!r} cannot augment a batch: it is not a kornia augmentation or torch.nn.Module.")
    if (name := type(operation).__name__) in ("Normalize", "Denormalize"):  # Whichever library's.
        raise ValueError(f"Remove {name}: images are normalised after augmentation, by the training data's statistics.")
    for kind, reason in _REFUSED.items():
        if isinstance(operation, kind):
            raise ValueError(f"{name} cannot augment a batch: {reason}.")
    if isinstance(operation, nn.Sequential):
        for child in operation:
            yield from leaves(child)
    else:
        yield operation.op if isinstance(operation, OperationBase) else operation


def check(operation: nn.Module, bands: int) -> None:
    """Tries a copy of the operation on a test pattern, since no attribute tells what it needs or does."""
    if is_warp(operation):
        return
    name, trial = type(operation).__name__, copy.deepcopy(operation)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        if (error := _failure(trial, bands)) is not None:
            if _failure(trial, 3) is None:
                raise ValueError(f"{name} works on 3 bands (RGB), but the imagery has {bands}: {error}")
        elif not isinstance(trial, K.IntensityAugmentationBase2D) and any(_moves(trial, bands) for _ in range(32)):
            raise ValueError(
                f"{name} moves pixels, and the targets could not follow. Use kornia's augmentation of that kind, or "
                "subclass kornia's GeometricAugmentationBase2D (IntensityAugmentationBase2D if nothing moves)."
            )


def _pattern(bands: int) -> Tensor:
    return (torch.randint(2, (1, 1, 96, 96)) * 0.5 + 0.25).repeat(1, bands, 1, 1)


def _failure(operation: nn.Module, bands: int) -> Exception | None:
    if isinstance(operation, K.AugmentationBase2D):
        operation.p = operation.p_batch = 1.0
    try:
        changed = operation(_pattern(bands))
    except Exception as error:  # Libraries refuse a band count with errors of many types.
        return error
    return None if changed.shape[1] == bands else ValueError(f"it returns {changed.shape[1]} bands")


def _moves(operation: nn.Module, bands: int) -> bool:
    """Noise stays correlated with itself through a change of colour or a blur, but not through a move."""
    pattern = _pattern(bands)
    changed = operation(pattern.clone())
    if changed.shape != pattern.shape:
        return True
    pair = torch.stack([pattern[0, 0], changed[0].mean(0)]).flatten(1)
    return bool(pair[1].std() > 1e-6 and torch.corrcoef(pair)[0, 1].abs() < 0.1)
