import csv

import pytest

from engine import preparation
from tests.imagery.datasets.conftest import files, times_counted  # noqa: F401


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(out):
    """With tiles of 32 px, in this process, and with all the ground labelled unless `area` says otherwise."""

    def run(images, labels, output=out, workers=1, index="index.csv", **recipe):
        recipe = preparation.Recipe(**{"tile_size": 32, "area": "all", **recipe})
        return preparation.prepare(images, labels, output, recipe, workers=workers, index=index)

    return run


@pytest.fixture
def rows(out):
    return lambda name="index.csv": list(csv.DictReader((out / name).read_text(encoding="utf-8").splitlines()))
