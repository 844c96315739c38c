"""Scoring polygons and class rasters."""

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine

from engine.scoring import evaluate
from imagery import VectorWriter
from polygonizers import score_polygons

PLOT = 40


def houses(count, seed):
    """Turned rectangles on a lattice, in pixels. The seed moves their corners by a pixel or two."""
    side = int(np.ceil(count**0.5))
    centres = PLOT * (np.arange(count) % side + 0.5 + 1j * (np.arange(count) // side + 0.5))
    corners = centres[:, None] + np.exp(1j * np.arange(count))[:, None] * [-14 - 9j, 14 - 9j, 14 + 9j, -14 + 9j]
    xy = np.stack([corners.real, corners.imag], axis=-1)
    return shapely.polygons(xy + np.random.default_rng(seed).normal(0, 1, xy.shape))


@pytest.mark.parametrize("count", [500, 10_000])
def test_polygon_scores(benchmark, count):
    scores = benchmark(score_polygons, houses(count, 0), houses(count, 1))
    assert scores["matched"] == count


@pytest.mark.parametrize("size", [1000, 4000])
@pytest.mark.parametrize("truth", ["truth.tif", "truth.gpkg"])
def test_pixel_scores(benchmark, tmp_path, size, truth):
    for seed, name in enumerate(("truth.tif", "prediction.tif")):
        classes = np.random.default_rng(seed).integers(0, 2, (size // 20, size // 20), np.uint8)
        profile = {"crs": "EPSG:32631", "transform": Affine(1, 0, 0, 0, -1, size), "dtype": "uint8", "tiled": True}
        with rasterio.open(tmp_path / name, "w", "GTiff", size, size, 1, **profile) as file:
            file.write(classes.repeat(20, axis=0).repeat(20, axis=1), 1)
    with VectorWriter(tmp_path / "truth.gpkg", "EPSG:32631") as writer:
        writer.write(houses((size // PLOT) ** 2, 0))
    assert benchmark(evaluate, tmp_path / truth, tmp_path / "prediction.tif")["pixels"] == size**2
