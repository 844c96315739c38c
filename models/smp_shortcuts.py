"""smp's decoders enlarge maps, join them, and then convolve. Convolving each at its own size gives the same sum."""

import torch
from segmentation_models_pytorch.base.modules import Attention, Conv2dReLU
from segmentation_models_pytorch.decoders.segformer.decoder import MLP, SegformerDecoder
from segmentation_models_pytorch.decoders.unet.decoder import UnetDecoderBlock
from torch import Tensor, nn
from torch.nn import functional as F

from .shortcuts import Shortcut, can_bypass, can_bypass_3x3, conv3x3, runs_on_cpu

FEWEST_PIXELS = 1024  # With fewer, merging the kernels costs more than it saves.


class QuickUnetBlock(Shortcut, UnetDecoderBlock):
    """Doubling a map and then a 3×3 kernel is a transposed convolution with a 4×4 one: 4 multiplications, not 9."""

    def fits(self) -> bool:
        return (
            self.interpolation_mode == "nearest"
            and can_bypass(self.attention1, Attention)
            and can_bypass(self.attention1.attention, nn.Identity)
            and can_bypass(self.conv1, Conv2dReLU)
            and can_bypass_3x3(self.conv1[0])
        )

    def forward(
        self, feature_map: Tensor, target_height: int, target_width: int, skip_connection: Tensor | None = None
    ) -> Tensor:
        if not (
            runs_on_cpu(feature_map)
            and (target_height, target_width) == (2 * feature_map.shape[2], 2 * feature_map.shape[3])
            and feature_map[:, 0].numel() >= FEWEST_PIXELS
            and self.fits()
        ):
            return super().forward(feature_map, target_height, target_width, skip_connection)
        conv, *rest = self.conv1
        channels = feature_map.shape[1]
        for_doubled, for_skip = conv.weight.split([channels, conv.in_channels - channels], 1)
        maps = F.conv_transpose2d(feature_map, _merged(for_doubled), conv.bias, stride=2, padding=1)
        if skip_connection is not None and for_skip.numel():
            maps += conv3x3(skip_connection, for_skip.contiguous(memory_format=torch.channels_last))
        for layer in (*rest, self.conv2, self.attention2):
            maps = layer(maps)
        return maps


def _merged(weight: Tensor) -> Tensor:
    """A small pixel becomes 2×2 equal ones, so what it adds to each of 4×4 outputs is a sum of 2×2 taps."""
    taps = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    merged = torch.kron(taps, taps) @ weight.permute(2, 3, 1, 0).flatten(2).flatten(0, 1)
    return merged.view(4, 4, weight.shape[1], -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


class QuickSegformerDecoder(Shortcut, SegformerDecoder):
    """Projecting a stage, resizing it and its share of the fusing are all linear, so two matrices become one."""

    def fits(self) -> bool:
        return (
            all(can_bypass(stage, MLP) and can_bypass(stage.linear, nn.Linear) for stage in self.mlp_stage)
            and can_bypass(self.fuse_stage, Conv2dReLU)
            and can_bypass(self.fuse_stage[0], nn.Conv2d)
            and self.fuse_stage[0].bias is None
        )

    def forward(self, features: list[Tensor]) -> Tensor:
        if not (features[0].is_cpu and self.fits()):
            return super().forward(features)
        fuse, *rest = self.fuse_stage
        size = [side // 4 for side in features[0].shape[2:]]
        shares = fuse.weight.flatten(1).chunk(len(self.mlp_stage), 1)
        terms = []
        for stage, share, maps in zip(self.mlp_stage, shares, reversed(features), strict=False):
            if maps.shape[2] > size[0]:
                maps = _resized(maps, size)
            weight, bias = share @ stage.linear.weight, share @ stage.linear.bias
            terms.append(_resized(F.conv2d(maps, weight[..., None, None], bias), size))
        total = sum(terms[1:], terms[0])
        for layer in rest:
            total = layer(total)
        return total


def _resized(maps: Tensor, size: list[int]) -> Tensor:
    if runs_on_cpu(maps) and list(maps.shape[2:]) == size:
        return maps
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)
