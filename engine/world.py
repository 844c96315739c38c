"""The processes of a run, and the little that they tell one another beside gradients."""

import atexit
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from engine.devices import take_device
from engine.settings import Settings

T = TypeVar("T")

# Long, so that slow work on one rank never times the others out. torchrun ends them all when one dies.
_PATIENCE = timedelta(days=1)


class World:
    """Joins torchrun's process group if there is one. With a single process, every exchange is free."""

    def __init__(self, settings: Settings) -> None:
        self.device = take_device(settings)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            _join(self.device)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        # Flags and small objects go through gloo, so that agreeing never waits for a GPU.
        self._host_group = _gloo_group(dist.group.WORLD) if self.size > 1 else None

    def max(self, *values: float) -> tuple[float, ...]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._host_group)
        return tuple(tensor.tolist())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def barrier(self) -> None:
        self.max(0)

    def copy_from_rank_zero(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)


def _join(device: torch.device) -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=_PATIENCE))
    # The store outlives a restart, and still holds the dead attempt's addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.PrefixStore(f"attempt-{attempt}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)


@cache
def _gloo_group(everyone: dist.ProcessGroup) -> Any:
    # Gloo's threads need the GIL to free their last tensors, and abort the process if Python has shut down by then.
    atexit.register(time.sleep, 0.5)
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def leave() -> None:
    if dist.is_initialized():
        _gloo_group.cache_clear()
        dist.destroy_process_group()
