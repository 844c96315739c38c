"""Any timm network as a feature extractor, and a feature pyramid on it."""

from collections.abc import Sequence
from typing import Any

import timm
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation


class Stages(nn.Module):
    """A timm network's last feature map at each of these strides. Deeper layers are left out."""

    def __init__(self, name: str, in_channels: int, pretrained: bool, strides: Sequence[int]) -> None:
        super().__init__()
        # With a prefix, timm would fetch a configuration of the name's choosing.
        if ":" in name or not timm.is_model(name):
            raise ValueError(f"backbone: timm has no network {name!r}. timm.list_models() names them.")
        options: dict[str, Any] = {"features_only": True, "in_chans": in_channels}
        found = timm.create_model(name, **options).feature_info.get("reduction", None)
        stages = {stride: index for index, stride in enumerate(found) if stride in strides}
        if not stages:
            raise ValueError(f"backbone: {name} has features at the strides {found}, and none at {list(strides)}.")
        self.network = timm.create_model(name, pretrained=pretrained, out_indices=tuple(stages.values()), **options)
        self.strides, self.channels = list(stages), list(self.network.feature_info.channels())
        self._channels_last = getattr(self.network, "output_fmt", None) == "NHWC"

    def forward(self, image: Tensor) -> list[Tensor]:
        return [each.permute(0, 3, 1, 2) if self._channels_last else each for each in self.network(image)]


class Pyramid(nn.Module):
    """An FPN. Its BatchNorm lets a short run use a high learning rate, which torchvision's plain one does not."""

    def __init__(self, in_channels: Sequence[int], out_channels: int) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.lateral = nn.ModuleList(
            Conv2dNormActivation(channels, out_channels, 1, activation_layer=None) for channels in in_channels
        )
        self.smooth = nn.ModuleList(Conv2dNormActivation(out_channels, out_channels, 3) for _ in in_channels)

    def forward(self, stages: Sequence[Tensor]) -> dict[str, Tensor]:
        levels = [lateral(stage) for lateral, stage in zip(self.lateral, stages, strict=True)]
        for index in reversed(range(len(levels) - 1)):
            levels[index] = levels[index] + F.interpolate(levels[index + 1], levels[index].shape[-2:])
        return {str(index): smooth(levels[index]) for index, smooth in enumerate(self.smooth)}
