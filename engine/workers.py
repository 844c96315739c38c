"""A copy of a user's DataLoader that reads the batches it is told to, each sample under its own seed."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate, get_worker_info

from engine.batches import collate_as_they_come
from engine.randomness import private_draws, seed_host

Key = tuple[Any, int]  # A dataset's index, and the seed of that sample.
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1


class _Seeded(Dataset[Any]):
    """Maps a batch's keys to the collated batch."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate
        self.draws = type(dataset) not in (TensorDataset, list, tuple)

    def __getitem__(self, keys: list[Key]) -> Any:
        if not self.draws:
            return self.collate([self.dataset[index] for index, _ in keys])
        samples = (self._read(*key) for key in keys)
        if get_worker_info() is not None:  # There, default_collate writes straight to shared memory.
            return self.collate(list(samples))
        with private_draws():
            if self.collate is default_collate:
                return collate_as_they_come(samples, len(keys))
            return self.collate(list(samples))

    def _read(self, index: Any, seed: int) -> Any:
        seed_host(seed)
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        # A user's worker_init_fn reaches its dataset through this wrapper.
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class Reader:
    def __init__(self, loader: DataLoader[Any], collate: Callable[[list[Any]], Any]) -> None:
        self._keys: list[list[Key]] = []
        self._loader = DataLoader(
            _Seeded(loader.dataset, collate),
            sampler=self._keys,
            batch_size=None,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Starting a loader would otherwise draw from the global one.
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
            multiprocessing_context=loader.multiprocessing_context,
        )

    def read(self, batches: list[list[Key]]) -> Iterator[Any]:
        self._keys[:] = batches
        if not (self._loader.num_workers and hasattr(signal, "sigwaitinfo")):
            return iter(self._loader)
        # Workers inherit the block, so no signal can kill one before it has set itself up.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_obey_only_the_parent, daemon=True).start()
    if users_init:
        users_init(worker)


def _obey_only_the_parent() -> None:
    """A scheduler signals the whole job, but the parent needs its workers until it has saved."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
