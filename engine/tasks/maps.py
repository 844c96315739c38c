"""One form for the outputs of every segmentation network."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F


def size_multiple(model: nn.Module) -> int:
    """What an input's height and width must be divisible by. 1 for a network that doesn't say."""
    strides = [getattr(module, "output_stride", None) for module in model.modules()]
    return math.lcm(*(stride for stride in strides if isinstance(stride, int) and stride > 0))


def final_activation(model: nn.Module) -> str | None:
    """The activation of an smp model that gives probabilities in place of logits."""
    heads = [head for head in (getattr(model, "segmentation_head", None),) if isinstance(head, nn.Sequential)]
    activation = getattr(heads[0][-1], "activation", None) if heads else None
    if activation is None or isinstance(activation, nn.Identity | nn.LogSoftmax):
        return None
    name = type(activation).__name__.lower()
    if name not in ("sigmoid", "softmax"):
        raise ValueError(f"The model's activation, {name}, gives neither logits nor probabilities. Remove it.")
    return name


def as_maps(outputs: Any, image: Tensor, activated: bool) -> dict[str, Tensor]:
    """`seg` (probabilities) and, where the network has them, `seg_logits` and `crossfield`, at the image's size."""
    if isinstance(outputs, Mapping) and outputs.keys() & {"seg", "crossfield"}:
        return dict(outputs)
    if isinstance(outputs, Mapping):  # From transformers or torchvision.
        outputs = next(outputs[key] for key in ("seg_logits", "logits", "out") if key in outputs)
    elif isinstance(outputs, tuple):  # From smp, with its auxiliary classifier.
        outputs = outputs[0]
    if outputs.shape[-2:] != image.shape[-2:]:
        outputs = F.interpolate(outputs, image.shape[-2:], mode="bilinear")
    if activated:
        return {"seg": outputs}
    return {"seg_logits": outputs, "seg": outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)}


def padded_maps(model: nn.Module, image: Tensor, multiple: int, activated: bool) -> dict[str, Tensor]:
    """Run the network on a normalised image of any size."""
    height, width = image.shape[-2:]
    if not (height % multiple or width % multiple):
        return as_maps(model(image), image, activated)
    padded = F.pad(image, (0, -width % multiple, 0, -height % multiple))
    return {name: each[..., :height, :width] for name, each in as_maps(model(padded), padded, activated).items()}
