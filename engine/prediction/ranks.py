"""Sharing the work among torchrun's processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Run = Callable[..., Any]


class Ranks:
    """A lone process needs no torch, and gets none."""

    def __init__(self) -> None:
        self.rank, self.size, self._world = 0, 1, None
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from engine.settings import Settings
            from engine.world import World

            # Only arrays in host memory travel, whatever device the networks are on.
            self._world = World(Settings(accelerator="cpu"))
            self.rank, self.size = self._world.rank, self._world.size

    def gather(self, value: T) -> list[T]:
        return self._world.gather(value) if self._world else [value]

    def deal(self, sizes: Sequence[int], smallest_to_share: int) -> tuple[list[int], list[int]]:
        """The indices of the jobs that all ranks work on together, and of those that are this rank's alone."""
        limit = max(sum(sizes) / (2 * self.size), smallest_to_share) if self.size > 1 else np.inf
        loads, own = [0] * self.size, []
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            if sizes[index] <= limit:
                idlest = loads.index(min(loads))
                loads[idlest] += sizes[index]
                own += [index] * (idlest == self.rank)
        return [index for index, size in enumerate(sizes) if size > limit], sorted(own)

    @contextmanager
    def pooled(self, run: Run) -> Iterator[Run]:
        """On rank 0: a `run` for many threads, which hands each window to whichever rank is free. The others `serve`.

        Rank 0 alone reads, blends and writes, in one order, so the result is that of a single process.
        """
        free: SimpleQueue[int] = SimpleQueue()
        for rank in range(self.size):
            free.put(rank)

        def run_anywhere(*inputs: Any) -> Any:
            rank = free.get()
            try:
                if rank == 0:
                    return run(*inputs)
                _send(inputs, rank)
                answer = _receive(rank)
            finally:
                free.put(rank)
            if isinstance(answer, str):
                raise ValueError(answer)
            return answer

        yield run_anywhere
        for rank in range(1, self.size):
            _send(None, rank)

    def serve(self, run: Run) -> None:
        while (inputs := _receive(0)) is not None:
            try:
                answer: Any = run(*inputs)
            except ValueError as error:  # It concerns one scene, which rank 0 reports.
                answer = str(error)
            _send(answer, 0)


def _send(value: Any, rank: int) -> None:
    import torch.distributed as dist

    dist.send_object_list([value], rank)


def _receive(rank: int) -> Any:
    import torch.distributed as dist

    box = [None]
    dist.recv_object_list(box, rank)
    return box[0]
