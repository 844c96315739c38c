"""`torch.compile` for a function of a prediction and a batch, with few graphs and a way back to eager."""

import importlib.util
import logging
import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .batches import Batch

log = logging.getLogger(__name__)

OPTIONS: dict[str, Any] = {}


def can_compile(device: str | torch.device = "cpu") -> bool:
    """Whether the tools that `torch.compile` needs for this device are installed."""
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    kind = torch.device(device).type
    has_backend = kind == "cpu" or (kind == "cuda" and importlib.util.find_spec("triton") is not None)
    return has_backend and shutil.which(compiler) is not None


class Fused:
    """Calls a function compiled, or as it is from the first time that compiling fails."""

    def __init__(self) -> None:
        self.failed = False

    def __call__(self, function: Callable[..., Any], pred: Batch, gt: Batch, *arguments: Any) -> Any:
        if self.failed:
            return function(pred, gt, *arguments)
        try:
            compiled = torch.compile(function, fullgraph=True, options=OPTIONS)
            return compiled(_uniform(pred), _uniform(gt), *arguments)
        except Exception as error:
            result = function(pred, gt, *arguments)  # If the fault is in the input, this raises its plain error.
            log.warning("The loss runs uncompiled, and so more slowly: %s", str(error).strip().partition("\n")[0])
            self.failed = True
            return result


def _uniform(batch: Batch) -> Batch:
    """One memory layout and an open batch size, so that one graph serves channels-last input and short batches."""
    uniform = {
        key: value.contiguous() if isinstance(value, Tensor) and key != "image" else value
        for key, value in batch.items()
    }
    for value in uniform.values():
        if isinstance(value, Tensor) and value.ndim:
            torch._dynamo.maybe_mark_dynamic(value, 0)
    return uniform
