"""The same results from a network for less work on the CPU.

`speed_up` gives some layers a subclass with a quicker `forward`. Their parameters, names and hooks stay as they are,
and wherever a shortcut doesn't apply, such as on a GPU, the layer's own code runs.
"""

import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import winograd

Model = TypeVar("Model", bound=nn.Module)


def speed_up(model: Model) -> Model:
    """Let `model` take the shortcuts that fit its layers. Changes it in place, and returns it."""
    if "segmentation_models_pytorch" in sys.modules:  # Otherwise it has no such layer, and importing takes seconds.
        from . import smp_shortcuts  # noqa: F401
    quicker: dict[type, Any] = {shortcut.__bases__[-1]: shortcut for shortcut in Shortcut.__subclasses__()}
    for layer in model.modules():
        if (shortcut := quicker.get(type(layer))) and shortcut.fits(layer):
            layer.__class__ = shortcut
    return model


class Shortcut:
    """Stands in for the last of its base classes."""

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        raise NotImplementedError

    def __prepare_scriptable__(self) -> object:
        """TorchScript can't read the shortcuts, so it gets the plain layer back."""
        self.__class__ = type(self).__bases__[-1]
        return self


class QuickConv2d(Shortcut, nn.Conv2d):
    @staticmethod
    def fits(layer: nn.Module) -> bool:
        plain = {"kernel_size": (3, 3), "stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
        return layer.padding_mode == "zeros" and all(getattr(layer, name) == value for name, value in plain.items())

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight, self.bias)


def conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(maps, weight, bias, padding=1)`, by the quicker way."""
    if runs_on_cpu(maps) and _is_usual(maps, weight):
        trains = torch.is_grad_enabled() and maps.requires_grad and weight.requires_grad
        if winograd.pays(maps, weight, backward=trains):
            return winograd.convolve(maps, weight, bias)
        if trains and max(maps.shape[2:]) <= 2 and min(weight.shape[:2]) >= 128:
            return _as_matrix_product(maps, weight, bias)
    return F.conv2d(maps, weight, bias, padding=1)


def _is_usual(maps: Tensor, weight: Tensor) -> bool:
    """A batch in full precision, for which torch's own result would be channels last, as the shortcuts' is."""
    is_precise = maps.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    is_channels_last = any(each.is_contiguous(memory_format=torch.channels_last) for each in (maps, weight))
    return maps.ndim == 4 and is_precise and is_channels_last


def _as_matrix_product(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the tiny maps at the end of a classifier, torch's own backward pass takes two to five times as long."""
    height, width = maps.shape[2:]
    padded = F.pad(maps, (1, 1, 1, 1)).permute(0, 2, 3, 1)
    patches = torch.cat([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], 3)
    return F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def runs_on_cpu(maps: Tensor) -> bool:
    """Rather than on a GPU, or to record a graph that a compiler or another runtime will run in its own way."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and type(maps) is Tensor and maps.is_cpu
