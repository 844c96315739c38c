"""Reading windows, band statistics and polygons, and writing polygons."""

import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine

from imagery import Preprocessing, VectorWriter, open_raster, read_vectors

CRS = "EPSG:32633"
SIDE = 2048
POLYGONS = 20_000
LAYOUTS = {
    "tiles.tif": {"tiled": True, "compress": "deflate", "zlevel": 1},
    "strips.tif": {"compress": "deflate", "zlevel": 1},
    "nodata.tif": {"tiled": True, "nodata": 0},
    "photo.jpg": {},
}
VECTOR_FORMATS = [".gpkg", ".fgb", ".shp", ".geojson"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    values = np.random.default_rng(0).integers(0, 32, (3, SIDE, SIDE), "uint8")
    place = {"crs": CRS, "transform": Affine(0.5, 0, 500000, 0, -0.5, 4000000)}
    for name, layout in LAYOUTS.items():
        with rasterio.open(folder / name, "w", width=SIDE, height=SIDE, count=3, dtype="uint8", **place, **layout) as f:
            f.write(values)
    return folder


def write_houses(path):
    row, col = np.divmod(np.arange(POLYGONS), 200)
    x, y = 500000 + 20 * col, 4000000 + 20 * row
    with VectorWriter(path, CRS, {"score": float}) as writer:
        for batch in np.array_split(shapely.box(x, y, x + 10, y + 12), 40):
            writer.write(batch, {"score": 0.9})


@pytest.mark.parametrize(("name", "pixel_size"), [*((name, None) for name in LAYOUTS), ("tiles.tif", 1.0)])
def test_100_random_windows(benchmark, folder, name, pixel_size):
    raster = open_raster(folder / name, pixel_size=pixel_size)
    corners = np.random.default_rng(0).integers(0, raster.width - 256, (100, 2))
    assert benchmark(lambda: sum(raster.read(row, col, 256, 256).size for row, col in corners)) == 300 * 256**2


def test_statistics_of_10000_scenes(benchmark, folder):
    measured = benchmark(Preprocessing.measure, [folder / "tiles.tif"] * 10_000)
    assert measured.mean == pytest.approx([15.5] * 3, abs=0.3)


@pytest.mark.parametrize("suffix", VECTOR_FORMATS)
def test_write_polygons(benchmark, tmp_path, suffix):
    benchmark(write_houses, tmp_path / f"houses{suffix}")
    assert (tmp_path / f"houses{suffix}").exists()


@pytest.mark.parametrize("suffix", VECTOR_FORMATS)
def test_read_polygons_in_another_crs(benchmark, tmp_path, suffix):
    write_houses(tmp_path / f"houses{suffix}")
    assert len(benchmark(read_vectors, tmp_path / f"houses{suffix}", "EPSG:3857")) == POLYGONS
