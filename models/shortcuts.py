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


def remove_shortcuts(model: Model) -> Model:
    """Undo `speed_up`, for tools that go by a layer's exact class, as quantizers and FLOP counters do."""
    for layer in model.modules():
        if Shortcut in type(layer).__bases__:
            layer.__class__ = type(layer).__bases__[-1]
    return model


class Shortcut:
    """Stands in for the last of its base classes. It asks `fits` on each call, since a layer may be altered later."""

    def fits(self) -> bool:
        raise NotImplementedError

    def __prepare_scriptable__(self: Any) -> nn.Module:
        """TorchScript can't read the shortcuts, so it gets the plain layer back."""
        return remove_shortcuts(self)


class QuickConv2d(Shortcut, nn.Conv2d):
    def fits(self) -> bool:
        return is_plain_3x3(self)

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight, self.bias) if self.fits() else super().forward(input)


def is_plain_3x3(conv: nn.Conv2d) -> bool:
    is_dense = conv.stride == conv.dilation == (1, 1) and conv.groups == 1
    return is_dense and conv.kernel_size == (3, 3) and conv.padding == (1, 1) and conv.padding_mode == "zeros"


def can_bypass(layer: nn.Module, *kinds: type) -> bool:
    """Whether a shortcut may leave `layer` uncalled: it is just one of these kinds, and no hook is waiting on it."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return type(layer) in kinds and not any(hooks) and "forward" not in layer.__dict__


def can_bypass_3x3(layer: Any) -> bool:
    return can_bypass(layer, nn.Conv2d, QuickConv2d) and is_plain_3x3(layer)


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
    is_precise &= torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # Which torch's convolutions don't follow.  # type: ignore[attr-defined]
    is_channels_last = any(each.is_contiguous(memory_format=torch.channels_last) for each in (maps, weight))
    return maps.ndim == 4 and is_precise and is_channels_last


def _as_matrix_product(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the tiny maps at the end of a classifier, torch's own backward pass takes two to five times as long."""
    height, width = maps.shape[2:]
    padded = F.pad(maps, (1, 1, 1, 1)).permute(0, 2, 3, 1)
    patches = torch.cat([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], 3)
    return F.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)


def runs_on_cpu(maps: Tensor) -> bool:
    """Rather than on a GPU, under `torch.func`, or to record a graph that something else will run in its own way."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    return type(maps) is Tensor and maps.is_cpu
