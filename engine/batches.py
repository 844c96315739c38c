"""Batches of any shape: tensors nested in dicts, lists and tuples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def sample_count(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 where it has none."""
    if isinstance(batch, torch.Tensor):
        return batch.shape[0] if batch.ndim else 1
    if isinstance(batch, tuple | list):
        first = next(iter(batch), None)
    elif isinstance(batch, Mapping):
        first = next((value for value in batch.values() if isinstance(value, torch.Tensor | list | tuple)), None)
    else:
        return 1
    return len(first) if isinstance(first, tuple | list) else sample_count(first)
