"""timm and torchvision classifiers, with a head for the data's classes."""

import logging
from typing import Any

from torch import Tensor, nn

log = logging.getLogger(__name__)


class Classifier(nn.Module):
    """Any timm or torchvision classifier with `num_classes` outputs."""

    def __init__(self, network: nn.Module, num_classes: int | None = None) -> None:
        super().__init__()
        self.network = network if num_classes is None else fit_head(network, num_classes)

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)


def is_library_classifier(module: nn.Module) -> bool:
    from_torchvision = type(module).__module__.rpartition(".")[0] == "torchvision.models"
    has_head = any(hasattr(module, name) for name in ("fc", "classifier", "head", "heads"))
    return hasattr(module, "get_classifier") or (from_torchvision and has_head)


def _network(model: nn.Module) -> Any:
    """The classifier inside any wrappers."""
    return next((module for module in model.modules() if is_library_classifier(module)), model)


def find_head(model: nn.Module) -> list[nn.Module]:
    """The layer that gives the class scores. A distilled network has two, and an unknown one may have none."""
    network = _network(model)
    if hasattr(network, "get_classifier"):
        head = network.get_classifier()
        return list(head) if isinstance(head, tuple) else [head]
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    # SqueezeNet ends in a convolution; in a network that we don't know, that is no sign of a classifier.
    return [layer for layer in layers[-1:] if isinstance(layer, nn.Linear) or is_library_classifier(network)]


def fit_head(model: nn.Module, n_classes: int) -> nn.Module:
    """Give `model` a fresh head if it has another number of classes. Changes it in place, and returns it."""
    if n_classes < 1:
        raise ValueError(f"A classifier needs at least one class, not {n_classes}")
    network, head = _network(model), find_head(model)
    if not head:
        raise ValueError(f"Found no classification head in {type(model).__name__}: it should end in an nn.Linear")
    _drop_auxiliary_heads(network)
    last: Any = head[0]
    current = network.num_classes if hasattr(network, "reset_classifier") else last.weight.shape[0]
    if current == n_classes:
        return model
    log.info("Replacing the head of %s: %d classes become %d", type(network).__name__, current, n_classes)
    like = next(network.parameters())
    if hasattr(network, "reset_classifier"):
        network.reset_classifier(n_classes)
    else:
        name = next(name for name, module in network.named_modules() if module is last)
        inputs = last.weight.shape[1]
        fresh = nn.Linear(inputs, n_classes) if isinstance(last, nn.Linear) else nn.Conv2d(inputs, n_classes, 1)
        network.set_submodule(name, fresh)
    for layer in find_head(model):
        layer.to(like.device, like.dtype)
    return model


def _drop_auxiliary_heads(network: Any) -> None:
    """GoogLeNet and Inception would return a tuple in training, with scores for the old classes."""
    if getattr(network, "aux_logits", False):
        network.aux_logits = False
        for name in ("aux1", "aux2", "AuxLogits"):
            if hasattr(network, name):
                setattr(network, name, None)
