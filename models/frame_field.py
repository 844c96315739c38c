"""Segmentation and frame-field heads on any smp encoder and decoder."""

from collections.abc import Mapping
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .freezing import set_encoder_trainable, set_trainable
from .shortcuts import can_bypass, can_bypass_3x3, conv3x3

SEG_PARAMS = ("compute_interior", "compute_edge", "compute_vertex")
STARTING_LOGITS = (0.0, -2.0, -4.0)  # About how rare each is, which the first steps would otherwise have to learn.


class FrameFieldModel(nn.Module):
    """Returns `seg` and `seg_logits` (interior, edge, vertex) and `crossfield` (c₀ and c₂), at the input's size.

    `segmentation_model` loses its own heads. Where its decoder's features are smaller than the input, both heads
    run at that size and their outputs are enlarged; `full_size_field` enlarges the field head's input instead.
    """

    def __init__(
        self,
        segmentation_model: nn.Module,
        seg_params: Mapping[str, bool] | None = None,
        compute_seg: bool = True,
        compute_crossfield: bool = True,
        use_batchnorm: bool = True,
        full_size_field: bool = False,
    ) -> None:
        super().__init__()
        seg_params = seg_params or {}
        if unknown := [key for key in seg_params if key not in SEG_PARAMS]:
            raise ValueError(f"seg_params has no key '{unknown[0]}'. It takes {', '.join(SEG_PARAMS)}.")
        # Which channels of `gt_polygons_image` are predicted.
        self.seg_channels = [i for i, key in enumerate(SEG_PARAMS) if compute_seg and seg_params.get(key, True)]
        if not self.seg_channels and not compute_crossfield:
            raise ValueError("FrameFieldModel has nothing to predict: see compute_seg, seg_params, compute_crossfield")
        self.compute_seg, self.compute_crossfield = bool(self.seg_channels), compute_crossfield
        self.full_size_field = full_size_field

        width, maps = _remove_heads(segmentation_model), len(self.seg_channels)
        self.segmentation_model = segmentation_model
        if self.compute_seg:
            self.seg_module = _head(width, width, maps, use_batchnorm)
            with torch.no_grad():
                self.seg_module.get_parameter("3.bias").copy_(torch.tensor(STARTING_LOGITS)[self.seg_channels])
        if compute_crossfield:
            self.crossfield_module = _head(width + maps, width, 4, use_batchnorm)

    @property
    def encoder(self) -> nn.Module:
        return self.segmentation_model.get_submodule("encoder")

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        features = self.segmentation_model(image)
        outputs = {}
        if self.compute_seg:
            logits = self.seg_module(features)
            outputs["seg_logits"] = _enlarged(logits, image)
            outputs["seg"] = outputs["seg_logits"].sigmoid()
        if self.compute_crossfield:
            if self.full_size_field:
                features = _enlarged(features, image)
            seg = _enlarged(logits.detach(), features).sigmoid() if self.compute_seg else None
            outputs["crossfield"] = 2 * _enlarged(self._field_head(features, seg), image).tanh()
        return outputs

    def _field_head(self, features: Tensor, seg: Tensor | None) -> Tensor:
        """`crossfield_module` on features and seg side by side. Joining them costs a copy and an odd channel count."""
        if seg is None:
            return self.crossfield_module(features)
        if not (can_bypass(self.crossfield_module, nn.Sequential) and can_bypass_3x3(self.crossfield_module[0])):
            return self.crossfield_module(torch.cat([features, seg], 1))
        first, *rest = self.crossfield_module
        first = cast(nn.Conv2d, first)
        for_features, for_seg = first.weight.split([features.shape[1], seg.shape[1]], 1)
        hidden = conv3x3(features, for_features, first.bias)
        hidden += F.conv2d(seg, for_seg, padding=1)
        for layer in rest:
            hidden = layer(hidden)
        return hidden

    def set_encoder_trainable(self, trainable: bool = True) -> None:
        set_encoder_trainable(self, trainable)

    def set_all_but_crossfield_trainable(self, trainable: bool = True) -> None:
        if not self.compute_crossfield:
            raise ValueError("With compute_crossfield off, freezing all but the field head leaves nothing to train")
        for name, part in self.named_children():
            if name != "crossfield_module":
                set_trainable(part, trainable, self.training)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in eval mode, so that their BatchNorm statistics stand still too."""
        super().train(mode)
        for part in (self.encoder, *self.children()):
            if not any(parameter.requires_grad for parameter in part.parameters()):
                part.eval()
        return self


def _remove_heads(model: nn.Module) -> int:
    """Make an smp model return its decoder's features, and say how many channels they have."""
    head = getattr(model, "segmentation_head", nn.Identity())
    first = next((layer for layer in head.modules() if isinstance(layer, nn.Conv2d)), None)
    if first is None:
        raise ValueError(f"segmentation_model must be an smp model that still has its head, not {type(model).__name__}")
    model.register_module("segmentation_head", nn.Identity())
    model.classification_head = None  # type: ignore[assignment]
    return first.in_channels


def _head(inputs: int, width: int, outputs: int, use_batchnorm: bool) -> nn.Sequential:
    norm = nn.BatchNorm2d(width) if use_batchnorm else nn.Identity()
    activation = nn.ELU(inplace=True)
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), norm, activation, nn.Conv2d(width, outputs, 1))


def _enlarged(maps: Tensor, like: Tensor) -> Tensor:
    if maps.shape[-2:] == like.shape[-2:]:
        return maps
    return F.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=True)  # As smp's own heads do.
