"""Runs a list of augmentations on a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import kornia.augmentation as K
import torch
from kornia.augmentation.auto.base import PolicyAugmentBase
from torch import nn

from .checks import check, leaves
from .colour import Recolouring
from .matrices import MatrixWarp
from .resampling import EMPTY, Layers
from .warps import FLIP_AXES, Params, add_matrix, has_matrix, is_warp, trace_warp

if TYPE_CHECKING:
    from imagery import Objects, Preprocessing


class BatchAugmentation(nn.Module):
    """Augments a batch's raw `image` and moves its targets with it. Other keys pass through.

    Where a warp leaves no ground, the image is NaN and the targets are ignored. `inplace` allows overwriting the
    batch, which is quicker, and safe if a DataLoader has just collated it.
    """

    def __init__(self, operations: Sequence[nn.Module], preprocessing: Preprocessing, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace
        every = [leaf for operation in operations for leaf in leaves(operation)]
        for leaf in every:
            check(leaf, len(preprocessing.band_names))
        # Kornia's operations are no submodules: `.to(device)` would move their draws there, and reading those stalls.
        self.operations = list(operations)
        self.custom = nn.ModuleList(leaf for leaf in every if not isinstance(leaf, K.AugmentationBase2D))
        self.recolour = Recolouring(preprocessing.low, preprocessing.high)

    @torch.no_grad()
    def forward(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        layers = _layers(batch)
        with torch.autocast(layers["image"].device.type, enabled=False):
            layers, objects = self._augment(layers, batch.get("objects", []))
        moved = {key: layer[:, 0] if batch[key].ndim == 3 else layer for key, layer in layers.items()}
        return {**batch, **moved, **({"objects": objects} if objects else {})}

    def _augment(self, layers: Layers, objects: list[Objects]) -> tuple[Layers, list[Objects]]:
        original = layers["image"]
        pending = MatrixWarp(original.shape)
        for entry in _in_order(self.operations):
            for operation, params in _draw_policy(entry, pending.shape):
                if type(operation) in FLIP_AXES and not params:
                    pending.flip(FLIP_AXES[type(operation)], _choose(operation, len(original), params))
                elif is_warp(operation) and has_matrix(operation):
                    add_matrix(pending, operation, params or operation.forward_parameters(pending.shape))
                elif objects and is_warp(operation):
                    raise ValueError(
                        f"{type(operation).__name__} bends or mirrors the ground, so boxes and polygons can't follow "
                        "it. Use flips, turns, crops, and affine or perspective warps without reflection padding."
                    )
                elif chosen := _choose(operation, len(original), params):
                    layers, objects = pending(layers, self.inplace), _moved(objects, pending)
                    if is_warp(operation):
                        layers = trace_warp(layers, operation, chosen)
                    else:
                        if layers["image"] is original and not self.inplace:
                            layers = layers | {"image": original.clone()}
                        self.recolour(layers["image"], operation, chosen, params)
                    pending = MatrixWarp(layers["image"].shape)
        return pending(layers, self.inplace), _moved(objects, pending)


def _moved(objects: list[Objects], warp: MatrixWarp) -> list[Objects]:
    return [each.warped(matrix, *warp.shape[2:]) for each, matrix in zip(objects, warp.matrices, strict=False)]


def _layers(batch: Mapping[str, Any]) -> Layers:
    """The maps of a batch, each as N×C×H×W."""
    layers = {key: batch[key] if batch[key].ndim != 3 else batch[key][:, None] for key in EMPTY if key in batch}
    for key, layer in layers.items():
        if layer.ndim != 4 or layer.shape[2:] != layers["image"].shape[2:]:
            raise ValueError(
                f"The batch's {key} has shape {tuple(batch[key].shape)} and its image {tuple(batch['image'].shape)}: "
                "to be augmented together they need the same height and width."
            )
    if not layers["image"].is_floating_point():
        layers["image"] = layers["image"].float()
    return layers


def _in_order(operations: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Opens containers, and lets those with `random_apply` pick their members."""
    for operation in operations:
        if isinstance(operation, K.ImageSequential):
            yield from _in_order([member for _, member in operation.get_forward_sequence()])
        elif isinstance(operation, nn.Sequential) and not isinstance(operation, PolicyAugmentBase):
            yield from _in_order(list(operation))
        else:
            yield operation


def _draw_policy(operation: nn.Module, shape: torch.Size) -> Iterator[tuple[Any, Params | None]]:
    """RandAugment and its kin draw their members' parameters themselves; any other operation stands for itself."""
    if not isinstance(operation, PolicyAugmentBase):
        yield operation, None
        return
    for policy in operation.forward_parameters(shape):
        for member in policy.data:
            yield operation.get_submodule(f"{policy.name}.{member.name}").op, member.data


def _choose(operation: nn.Module, count: int, params: Params | None) -> list[int]:
    """The samples to work on. Kornia itself would compute them all, and then discard those that it hadn't chosen."""
    if params or not isinstance(operation, K.AugmentationBase2D):
        return list(range(count))
    if torch.rand(()) >= operation.p_batch:
        return []
    draws = torch.rand(1 if operation.same_on_batch else count).expand(count)
    return (draws < operation.p).nonzero()[:, 0].tolist()
