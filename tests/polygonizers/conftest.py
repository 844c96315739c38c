import numpy as np
import pytest
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from scipy.ndimage import distance_transform_edt, gaussian_filter

from polygonizers import stream


@pytest.fixture
def draw():
    def draw(shapes, size=(100, 100), blur=1.0, bands=7):
        """A perfect network's maps of `shapes`, given in pixels. With no blur, they hold only 0 and 1."""
        fine = 4 if blur else 1

        def cover(geometries):
            burnt = rasterize(
                geometries, np.multiply(size, fine).tolist(), transform=Affine.scale(1 / fine), dtype="u1"
            )
            return gaussian_filter(burnt.reshape(size[0], fine, -1, fine).mean(axis=(1, 3)), blur, mode="nearest")

        if bands == 1:
            return cover(shapes)[None].astype(np.float32)
        rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapes)]
        walls = np.concatenate([np.stack([ring[:-1], ring[1:]], axis=1) for ring in rings])
        wall = rasterize(zip(shapely.linestrings(walls), range(1, len(walls) + 1), strict=True), size, dtype="int32")
        nearest = wall[*distance_transform_edt(wall == 0, return_distances=False, return_indices=True)] - 1
        c0 = -np.exp(4j * np.arctan2(*(walls[:, 1] - walls[:, 0]).T))[nearest]
        edge, vertex = shapely.buffer(shapely.boundary(shapes), 1), shapely.buffer(shapely.points(walls[:, 0]), 1.5)
        maps = cover(shapes), cover(edge), cover(vertex), c0.real, c0.imag, np.zeros(size), np.zeros(size)
        return np.stack(maps[:bands]).astype(np.float32)

    return draw


@pytest.fixture
def small_tiles(monkeypatch):
    def use(rows=24, cols=40):
        monkeypatch.setattr(stream, "TILE_ROWS", rows)
        monkeypatch.setattr(stream, "TILE_COLS", cols)

    return use
