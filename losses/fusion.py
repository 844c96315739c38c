"""`torch.compile` for a function of a prediction and a batch, with few graphs and a way back to eager."""

import importlib.util
import itertools
import logging
import os
import shutil
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

from .batches import Batch, device_of

log = logging.getLogger(__name__)

OPTIONS: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}  # Fused multiply-add.
BACKWARD_OPTIONS = {
    "activation_memory_budget": 0.0,  # Working a plane out again is quicker than storing it and reading it back.
    "force_non_lazy_backward_lowering": True,  # So that a failure shows while there is still a way back to eager.
}

_copies = itertools.count()


def can_compile(device: str | torch.device = "cpu") -> bool:
    """Whether the tools that `torch.compile` needs for this device are installed."""
    compiler = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    kind = torch.device(device).type
    has_backend = kind == "cpu" or (kind == "cuda" and importlib.util.find_spec("triton") is not None)
    return has_backend and shutil.which(compiler) is not None


class Fused:
    """Calls a function compiled, or as it is from the first time that compiling fails."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.compiled: Callable[..., Any] | None = None
        self.failed = False

    def __call__(self, pred: Batch, gt: Batch, *arguments: Any) -> Any:
        if self.failed:
            return self.function(pred, gt, *arguments)
        try:
            if self.compiled is None:
                if not can_compile(device_of(pred)):
                    raise OSError(f"found no compiler for {device_of(pred)}")
                remove_unfinished_libraries()
                self.compiled = torch.compile(_copy_of(self.function), fullgraph=True, options=OPTIONS)
            with torch._functorch.config.patch(BACKWARD_OPTIONS):
                return self.compiled(_uniform(pred), _uniform(gt), *arguments)
        except Exception as error:
            result = self.function(pred, gt, *arguments)  # If the fault is in the input, this raises its plain error.
            log.warning("The loss runs uncompiled, and so more slowly: %s", str(error).strip().partition("\n")[0])
            self.failed = True
            return result


def remove_unfinished_libraries() -> None:
    """A run that is killed while linking leaves a library with no header, which inductor would never build again."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    from torch.utils._filelock import FileLock

    def is_unfinished(library: Path) -> bool:
        try:
            with library.open("rb") as file:
                return not any(file.read(4))
        except FileNotFoundError:  # Another rank has removed it.
            return False

    cache = Path(cache_dir())
    for library in filter(is_unfinished, cache.glob("*/*.so")):
        # Whoever is still linking it holds this lock.
        with FileLock(cache / "locks" / f"{library.name.partition('.')[0]}.lock"):
            if is_unfinished(library):
                library.unlink()


def _copy_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile keeps its limit on graphs, and the sizes that it has seen vary, by code object and name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return types.FunctionType(code, function.__globals__)


def _uniform(batch: Batch) -> Batch:
    """One memory layout and an open batch size, so that one graph serves channels-last input and short batches."""
    uniform = dict(batch)
    for key, value in batch.items():
        if isinstance(value, Tensor) and value.ndim and key != "image":
            # Compiled code would read booleans one by one.
            uniform[key] = (value.float() if key == "valid" else value).contiguous()
            torch._dynamo.maybe_mark_dynamic(uniform[key], 0)
    return uniform
