"""The device that a process works on, and the arithmetic that it uses there."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from engine.errors import ConfigError
from engine.settings import Settings


def uses_cuda(settings: Settings) -> bool:
    if settings.accelerator in ("cuda", "gpu") and not torch.cuda.is_available():
        raise ConfigError(f"trainer.accelerator is {settings.accelerator!r}, but torch sees no GPU.")
    return settings.accelerator != "cpu" and torch.cuda.is_available()


def take_device(settings: Settings) -> torch.device:
    """The CPU, or this process's own GPU, which becomes the current one."""
    if not uses_cuda(settings):
        return torch.device("cpu")
    present = range(torch.cuda.device_count())
    wanted = settings.devices if isinstance(settings.devices, list) else present
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= len(wanted) or wanted[local_rank] not in present:
        raise ConfigError(f"Process {local_rank} has no GPU: devices is {settings.devices}, of {len(present)} here.")
    torch.cuda.set_device(wanted[local_rank])
    return torch.device("cuda", wanted[local_rank])


def set_arithmetic(settings: Settings, device: torch.device) -> None:
    """Replace `precision: auto` with what suits the device, and set CUDA's flags, which hold for the whole process."""
    if settings.precision == "auto":
        settings.precision = "bf16" if _has_bf16(device) else "32"
    if device.type == "cuda":
        # These also set `fp32_precision`. Setting only that would make code that reads the older flags raise.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings.tf32
        torch.backends.cudnn.benchmark |= settings.benchmark


def autocast(settings: Settings, device: torch.device) -> AbstractContextManager[Any]:
    if settings.precision == "32":
        return nullcontext()
    return torch.autocast(device.type, torch.float16 if settings.precision == "16" else torch.bfloat16)


def _has_bf16(device: torch.device) -> bool:
    """In hardware. Torch emulates it elsewhere, many times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()  # As every processor with AMX does.
