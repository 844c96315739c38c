"""Preparing a dataset: making every tile, and finding that none needs to be made."""

import pytest

from benchmarks.workloads.preparation import INPUTS
from engine.preparation import prepare


@pytest.fixture(scope="module")
def prepared(real_data, tmp_path_factory):
    return prepare(*INPUTS, tmp_path_factory.mktemp("tiles")).index.parent


@pytest.mark.parametrize(("overwrite", "made"), [(True, 8), (False, 0)], ids=["every tile", "up to date"])
def test_banepa(benchmark, prepared, overwrite, made):
    assert benchmark(prepare, *INPUTS, prepared, overwrite=overwrite).made == made
