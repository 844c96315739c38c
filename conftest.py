"""What tests and benchmarks share."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("MANSARD_DATA", Path(__file__).parent.parent / "shared" / "data")).resolve()
    if not folder.is_dir():
        pytest.skip("no real data: set MANSARD_DATA to its folder")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
