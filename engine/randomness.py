"""Seeds that follow from a position in the run, so that resuming needs no replay."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Any

import numpy as np
import torch


class Draw(IntEnum):
    """Keeps the streams apart."""

    ORDER = auto()
    SAMPLE = auto()
    BATCH = auto()
    EVAL = auto()
    EPOCH_START = auto()
    EPOCH_END = auto()
    PROCESS = auto()


def derive(*position: int) -> int:
    # Unlike that of strings, the hash of a tuple of integers is the same in every process.
    return hash(position) & 0xFFFFFFFF


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def private_draws() -> Iterator[None]:
    """Leave the host's generators as they were found, as a worker process would."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


class Generators:
    """One rank's global generators.

    Torch's are seeded for each batch. Python's and NumPy's take too long to seed for that, and are saved instead.
    """

    def __init__(self, seed: int, rank: int, device: torch.device) -> None:
        self._seed, self._rank = seed, rank
        self._torch = [torch.default_generator]
        if device.type == "cuda":
            self._torch.append(torch.cuda.default_generators[device.index])

    def start(self) -> None:
        seed_host(derive(self._seed, self._rank, Draw.PROCESS))
        self.seed(Draw.PROCESS)

    def seed(self, draw: Draw, *position: int) -> None:
        # An evaluation batch draws the same on whichever rank it lands.
        rank = 0 if draw is Draw.EVAL else self._rank
        for generator in self._torch:
            generator.manual_seed(derive(self._seed, rank, draw, *position))

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()
        return {"python": random.getstate(), "numpy": (name, np.asarray(keys).tolist(), *rest)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
