import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from engine import Task


@pytest.fixture
def line():
    """A small regression problem: `line(samples, batch_size)` gives a fresh task and its loader."""

    def make(samples=16, batch_size=4, model=None, **loader):
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(samples, 3, generator=generator)
        targets = inputs @ torch.tensor([[1.0], [-2.0], [0.5]]) + 0.3
        torch.manual_seed(0)
        task = Task(model() if model else nn.Linear(3, 1), nn.MSELoss())
        return task, DataLoader(TensorDataset(inputs, targets), batch_size=batch_size, **loader)

    return make


@pytest.fixture(scope="session")
def torchrun():
    def run(ranks, *arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
        command += [f"--nproc-per-node={ranks}", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run
