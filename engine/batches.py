"""Batches of any shape: tensors nested in dicts, lists and tuples."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

SEQUENCES = tuple, list


class Upload:
    """Copies batches to a GPU on a stream of their own. The host runs ahead, so a copy overlaps the step before it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def __call__(self, batch: Any) -> Any:
        computing = torch.cuda.current_stream(self._device)

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor.to(self._device)
            with torch.cuda.stream(self._stream):
                tensor = tensor.to(self._device, non_blocking=True)
            if tensor.layout is torch.strided:
                tensor.record_stream(computing)  # Or the next copy could take its memory while the step reads it.
            return tensor

        batch = tree_map_only(torch.Tensor, copy, batch)
        computing.wait_stream(self._stream)
        return batch


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def sample_count(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 where it has none."""
    if isinstance(batch, SEQUENCES):
        first = batch[0] if batch else None
    elif isinstance(batch, Mapping):
        first = next((value for value in batch.values() if isinstance(value, (torch.Tensor, *SEQUENCES))), None)
    else:
        first = batch
    if isinstance(first, torch.Tensor):
        return (first.shape or [1])[0]
    if isinstance(first, SEQUENCES):
        return len(first)
    return sample_count(first) if isinstance(first, Mapping) else 1


def collate_as_they_come(samples: Iterator[Any], count: int) -> Any:
    """As `default_collate`, but a dict's tensors join the batch while they are still in the processor's cache."""
    sample = next(samples)
    if type(sample) is not dict or not all(_is_plain(value) for value in sample.values()):
        return default_collate([sample, *samples])
    batch = {key: value.new_empty((count, *value.shape)) for key, value in sample.items()}
    for index in range(count):
        sample = next(samples) if index else sample
        for key, stack in batch.items():
            value = torch.as_tensor(sample[key])
            if value.shape != stack.shape[1:]:
                sizes = f"{tuple(stack.shape[1:])} and {tuple(value.shape)}"
                raise ValueError(f"The samples of a batch must be of one size, but their {key!r} has {sizes}.")
            if value.dtype != stack.dtype:
                stack = batch[key] = stack.to(torch.promote_types(stack.dtype, value.dtype))
            stack.numpy()[index] = value.numpy()  # A plain memcpy, which beats torch's kernel.
        sample = value = None  # type: ignore[assignment]  # The next sample takes over this one's memory.
    return batch


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense and value.is_cpu and not value.requires_grad and value.dtype != torch.bfloat16
