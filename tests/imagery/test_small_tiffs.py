"""Small GeoTIFFs share headers and skip GDAL's reader. Whatever the layout, they must read as rasterio reads them."""

import numpy as np
import pytest
import rasterio
from affine import Affine

from imagery import DataError, open_raster, raster_file
from imagery.raster_file import RasterFile, Window

LAYOUTS = [
    {},
    {"count": 1},
    {"count": 4, "dtype": "uint16", "nodata": 7},
    {"dtype": "float32", "interleave": "band", "blockysize": 3},
    {"dtype": "int16", "blockysize": 40},
    {"dtype": "uint16", "endianness": "big"},
    {"dtype": "uint16", "nbits": 12},
    {"dtype": "float32", "nbits": 16},
    {"count": 4, "photometric": "cmyk"},
    {"count": 1, "photometric": "miniswhite"},
    {"sparse_ok": True},
    {"compress": "deflate"},
    {"tiled": True, "blockxsize": 16, "blockysize": 16},
    {"bigtiff": "yes"},
]


def write(path, x=0.0, tags=None, **profile):
    profile = {"count": 3, "dtype": "uint8", "crs": "EPSG:32631", "blockysize": 8} | profile
    values = np.random.default_rng(int(x)).integers(0, 250, (profile["count"], 40, 30))
    values[:, 8:24] = 0  # GDAL writes empty strips last, or not at all.
    with rasterio.open(path, "w", "GTiff", 30, 40, transform=Affine(0.5, 0, 5e5 + x, 0, -0.5, 4e6), **profile) as file:
        file.update_tags(**tags or {})
        file.write(values.astype(profile["dtype"]))
    return str(path)


def assert_as_rasterio(path):
    ours = RasterFile(path)
    with rasterio.open(path) as file:
        assert (ours.grid.crs, ours.grid.transform, ours.nodata) == (file.crs, file.transform, file.nodatavals)
        for indexes, window in (file.indexes, Window(0, 0, 40, 30)), ([file.count, 1], Window(5, 7, 31, 11)):
            read = ours.read(indexes, window)
            assert read.flags.writeable and read.flags.c_contiguous
            np.testing.assert_array_equal(read, file.read(indexes, window=window.ranges), strict=True)


@pytest.mark.parametrize("layout", [*LAYOUTS, {"tags": {"AREA_OR_POINT": "Point"}}], ids=str)
def test_layouts(tmp_path, layout):
    for x, crs in (0, 32631), (15, 32631), (15, 32632):
        assert_as_rasterio(write(tmp_path / f"{x}-{crs}.tif", x, crs=f"EPSG:{crs}", **layout))


def test_gdal_opens_only_the_first_of_a_kind(tmp_path, monkeypatch):
    RasterFile(write(tmp_path / "a.tif"))
    monkeypatch.setattr(raster_file, "_handle", None)
    assert_as_rasterio(write(tmp_path / "b.tif", 15))


def test_sidecars_and_masks_still_count(tmp_path):
    RasterFile(write(tmp_path / "a.tif"))
    (tmp_path / "b.tif.aux.xml").write_text("<PAMDataset><GeoTransform>9, 2, 0, 9, 0, -2</GeoTransform></PAMDataset>")
    assert RasterFile(write(tmp_path / "c.tif")).grid.transform.a == 0.5
    (tmp_path / "c.tif").rename(tmp_path / "b.tif")
    assert RasterFile(str(tmp_path / "b.tif")).grid.transform.a == 2
    for is_inside in True, False:
        path = write(tmp_path / f"{is_inside}.tif")
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_inside), rasterio.open(path, "r+") as file:
            file.write_mask(np.zeros((40, 30), bool))
        assert np.isnan(open_raster(path).read()).all()


def test_a_file_cut_short_is_named(tmp_path):
    RasterFile(write(tmp_path / "a.tif"))
    whole = (tmp_path / "a.tif").read_bytes()
    for size in 5, 100, 2000:
        (tmp_path / "cut.tif").write_bytes(whole[:size])
        with pytest.raises(DataError, match=r"cut\.tif"):
            open_raster(tmp_path / "cut.tif").read()
