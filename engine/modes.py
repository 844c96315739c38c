"""Which parts of a model are frozen, and which are in training mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def start_training(model: nn.Module) -> None:
    """Training mode, except that a frozen norm layer keeps its running statistics."""
    model.train()
    for module in model.modules():
        if isinstance(module, _NormBase) and module.affine and not module.weight.requires_grad:
            module.eval()


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Afterwards each module is as a handler may have left it."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class Modes:
    """Lets a checkpoint keep what handlers have frozen."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        return {
            "frozen": {name for name, parameter in self._model.named_parameters() if not parameter.requires_grad},
            "evaluating": {name for name, module in self._model.named_modules() if not module.training},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name not in saved["frozen"])
        for name, module in self._model.named_modules():
            module.training = name not in saved["evaluating"]
