"""Polygonizing: each method on real maps, and the shapes that strain the streaming."""

import numpy as np
import pytest
from scipy.ndimage import zoom

from benchmarks.workloads.polygons import polygonize
from polygonizers import polygonize as polygonize_array


@pytest.mark.parametrize("method", ["walls", "simple", "acm", "asm"])
def test_a_networks_maps(benchmark, real_data, method):
    assert len(benchmark(polygonize(method))) > 100


@pytest.mark.parametrize("side", [512, 2048])
def test_one_region_with_many_holes(benchmark, side):
    y, x = np.indices((side, side)) % 32 - 16
    mask = np.abs(2 * x + y) + np.abs(x - 2 * y) > 24
    (found,) = benchmark(polygonize_array, mask).geometries
    assert len(found.interiors) == (side // 32) ** 2


def test_land_cover(benchmark):
    classes = zoom(np.random.default_rng(0).random((5, 64, 64)), (1, 16, 16), order=1).argmax(axis=0)
    assert len(benchmark(polygonize_array, classes, method="classes")) > 1000
