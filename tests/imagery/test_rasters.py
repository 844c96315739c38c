import functools
import http.server
import logging
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.env import get_gdal_config

from imagery import DataError, Grid, find_rasters, open_raster, redact
from imagery.raster_file import CACHE_MEGABYTES, OPEN_FILES


def noise(count=3, dtype="uint8", shape=(40, 50)):
    return np.random.default_rng(0).integers(1, 120, (count, *shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "int32", "float32", "float64"])
def test_values_come_back_unscaled(write_raster, dtype):
    values = noise(5, dtype)
    raster = open_raster(write_raster("a.tif", values))
    assert (raster.dtype, raster.read().dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(raster.read(), values)


def test_any_window_is_a_slice_of_the_padded_scene(write_raster):
    raster = open_raster(write_raster("a.tif", noise()))
    padded = np.pad(noise().astype(float), ((0, 0), (99, 99), (99, 99)), constant_values=np.nan)

    @given(st.integers(-70, 70), st.integers(-70, 70), st.integers(1, 60), st.integers(1, 60))
    def check(row, col, height, width):
        expected = padded[:, row + 99 :, col + 99 :][:, :height, :width]
        np.testing.assert_array_equal(raster.read(row, col, height, width), expected)

    check()


@pytest.mark.parametrize(
    ("dtype", "fill", "declared"),
    [
        ("uint8", 0, 0),
        ("uint16", 65535, 65535),
        ("int16", -9999, -9999),
        ("int16", -9999, None),
        ("int16", -32767, None),
        ("int16", -9999, -32768),
        ("float32", -32768, np.nan),
        ("float32", np.nan, np.nan),
        ("float32", np.nan, None),
        ("float32", np.inf, None),
        ("float32", 0.1, 0.1),
        ("float32", np.finfo("float32").min, -3.4e38),
        ("float64", np.finfo("float64").min, None),
    ],
)
def test_a_nodata_border_is_nan(write_raster, dtype, fill, declared):
    values = noise(3, dtype)
    values[:, :5] = fill
    image = open_raster(write_raster("a.tif", values, nodata=declared)).read()
    assert np.isnan(image[:, :5]).all()
    np.testing.assert_array_equal(image[:, 5:], values[:, 5:])


@pytest.mark.parametrize(("count", "dtype", "is_data"), [(3, "uint8", True), (6, "uint8", False), (3, "uint16", False)])
def test_one_band_at_nodata_is_a_shadow_only_in_8_bit_colour(write_raster, count, dtype, is_data):
    values = noise(count, dtype)
    values[1, 2, 2] = 0
    pixel = open_raster(write_raster("a.tif", values, nodata=0)).read()[:, 2, 2]
    np.testing.assert_array_equal(pixel, values[:, 2, 2] if is_data else [np.nan] * count)


def test_an_undeclared_border_can_be_named(write_raster):
    path = write_raster("a.tif", np.array([[0, 7]], "uint8"))
    np.testing.assert_array_equal(open_raster(path).read(), [[[0, 7]]])
    np.testing.assert_array_equal(open_raster(path, nodata=0).read(), [[[np.nan, 7]]])


@pytest.mark.parametrize(("bands", "dtype", "opaque"), [(3, "uint8", 255), (1, "uint8", 255), (5, "uint16", 65535)])
def test_alpha_marks_nodata_and_is_no_input(write_raster, bands, dtype, opaque):
    values = noise(bands + 1, dtype)
    values[-1] = opaque
    values[-1, :5] = 0
    colours = ["gray"] + ["undefined"] * (bands - 1) + ["alpha"]
    image = open_raster(write_raster("a.tif", values, colours=colours)).read()
    assert np.isnan(image[:, :5]).all()
    np.testing.assert_array_equal(image[:, 5:], values[:-1, 5:])


def test_near_infrared_tagged_as_alpha_is_a_band(write_raster):
    values = noise(4)
    values[3, :5] = 0
    path = write_raster("a.tif", values, colours=["red", "green", "blue", "alpha"])
    np.testing.assert_array_equal(open_raster(path).read(), values)


@pytest.mark.parametrize("in_the_file", [True, False])
def test_a_mask_band_marks_nodata(write_raster, in_the_file):
    mask = noise(1)[0] > 30
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=in_the_file):
        path = write_raster("a.tif", noise(), mask=mask)
    np.testing.assert_array_equal(np.isnan(open_raster(path).read()[2]), ~mask)


def test_sidecars_give_the_place_nodata_and_scale(write_raster):
    path = write_raster("a.TIF", np.array([[0, 4]], "uint16"), profile="BASELINE", nodata=0, scale=0.5)
    assert path.with_suffix(".TIF.aux.xml").exists()
    raster = open_raster(path)
    assert (raster.crs, raster.transform.c) == ("EPSG:32633", 500000)
    np.testing.assert_array_equal(raster.read(), [[[np.nan, 2]]])


def test_scale_and_offset_apply_once_and_after_nodata(write_raster):
    raster = open_raster(write_raster("a.tif", np.array([[0, 10, 20]], "uint16"), scale=0.5, offset=-5, nodata=0))
    for _ in range(2):
        np.testing.assert_array_equal(raster.read(), [[[np.nan, 0, 5]]])


def test_a_palette_gives_indices_or_colours(write_raster):
    path = write_raster("a.tif", np.array([[0, 1]], "uint8"), palette={0: (9, 8, 7, 255), 1: (1, 2, 3, 255)})
    assert open_raster(path).read().tolist() == [[[0, 1]]]
    assert open_raster(path, expand_palette=True).read()[:, 0].T.tolist() == [[9, 8, 7], [1, 2, 3]]


def test_bands_are_chosen_by_number_or_name(write_raster):
    values = noise(3, "uint16")
    path = write_raster("a.tif", values, names=["B02", "B8A", "Near Infrared"])
    np.testing.assert_array_equal(open_raster(path, ["nir", 1, "b8a", "B2"]).read(), values[[2, 0, 1, 0]])
    for wrong in (0, 4, "B03"):
        with pytest.raises(DataError, match=f"a.tif has no band '?{wrong}.*B02, B8A, Near Infrared"):
            open_raster(path, [wrong])


@pytest.mark.parametrize("metres", [0.2, 0.37, 0.8, 1, 2.3])
def test_resampling_agrees_with_pillow_in_any_window(write_raster, monkeypatch, metres):
    values = noise(1, "float32")
    raster = open_raster(write_raster("a.tif", values), pixel_size=metres)
    assert (raster.width, raster.height) == (round(25.01 / metres), round(20.008 / metres))
    assert raster.grid.bounds == pytest.approx(raster.native.grid.bounds)
    whole = raster.read()
    expected = Image.fromarray(values[0]).resize((raster.width, raster.height), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(whole[0], expected, rtol=1e-5)
    monkeypatch.setattr("imagery.resampling.SOURCE_SIDE", 16)
    np.testing.assert_array_equal(raster.read(), whole)
    np.testing.assert_array_equal(raster.read(3, 2, 4, 5), whole[:, 3:7, 2:7])


@pytest.mark.parametrize("metres", [0.25, 1])
def test_nodata_does_not_bleed_when_resampled(write_raster, metres):
    values = np.full((40, 40), 100, "int16")
    values[:, :10] = -9999
    image = open_raster(write_raster("a.tif", values, nodata=-9999), pixel_size=metres).read()[0]
    assert np.isnan(image[:, : int(5 / metres)]).all()
    np.testing.assert_allclose(image[:, int(5 / metres) :], 100, rtol=1e-6)


def test_overviews_serve_only_much_coarser_pixels(write_raster):
    mask = np.ones((256, 256), bool)
    mask[:64] = False
    path = write_raster("a.tif", np.full((256, 256), 10, "uint8"), mask=mask)
    with rasterio.open(path, "r+") as file:
        file.build_overviews([2, 4, 8])
        # The overviews keep the old value, which shows what is read.
        file.write(np.full((1, 256, 256), 20, "uint8"))
    for metres, value in ((1, 20), (8, 10)):
        image = open_raster(path, pixel_size=metres).read()[0]
        assert np.isnan(image[: 32 // metres]).all()
        np.testing.assert_allclose(image[32 // metres :], value, rtol=1e-6)


def test_pixel_sizes_that_are_near_unknown_or_hopeless(write_raster):
    placed = write_raster("a.tif", noise())
    np.testing.assert_array_equal(open_raster(placed, pixel_size=0.52).read(), noise())
    plain = open_raster(write_raster("a.png", noise(), crs=None, transform=None), pixel_size=3)
    assert (plain.pixel_size, plain.crs, plain.width) == (None, None, 50)
    with pytest.raises(DataError, match=r"a.tif has pixels of 0.5 m.*0.01 m"):
        open_raster(placed, pixel_size=0.01)


def test_a_south_up_file_can_be_read_on_a_north_up_grid(write_raster):
    north_up = open_raster(write_raster("a.tif", noise()))
    south_up = open_raster(write_raster("b.tif", noise()[:, ::-1], transform=Affine(0.5, 0, 500000, 0, 0.5, 3999980)))
    assert south_up.grid.bounds == north_up.grid.bounds
    np.testing.assert_array_equal(south_up.on(north_up.grid).read(), noise())
    with pytest.raises(DataError, match="rotation"):
        south_up.on(Grid(9, 9, south_up.crs, Affine.rotation(30))).read()


def test_control_points_place_a_file_if_they_fit_a_grid(write_raster):
    corners = [(0, 0), (0, 50), (40, 0), (40, 50)]
    points = [GroundControlPoint(row, col, 500000 + 2 * col, 4000000 - 2 * row) for row, col in corners]
    raster = open_raster(write_raster("a.tif", noise(), transform=None, gcps=points))
    assert raster.crs == "EPSG:32633"
    assert raster.grid.bounds == pytest.approx((500000, 3999920, 500100, 4000000))
    points[3].x += 40
    with pytest.raises(DataError, match="gdalwarp"):
        open_raster(write_raster("b.tif", noise(), transform=None, gcps=points))


@pytest.mark.parametrize("name", ["Zürich [2023] 50%/a b!c#d?.TIF", "a.jp2", "a.img", "a.png", "x:y.tif"])
def test_formats_and_odd_paths(write_raster, name):
    np.testing.assert_array_equal(open_raster(write_raster(name, noise())).read(), noise())


def test_one_bit_and_complex_files(write_raster):
    bits = noise(1) % 2
    np.testing.assert_array_equal(open_raster(write_raster("a.tif", bits, nbits=1)).read(), bits)
    with pytest.raises(DataError, match="complex"):
        open_raster(write_raster("b.tif", noise(1, "complex64")))


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png", "a.jp2"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_file_is_named(write_raster, name, kept):
    path = write_raster(name, noise(shape=(200, 200)))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(DataError, match=f"{name}.*truncated"):
        open_raster(path).read()


def test_a_vrt_whose_part_is_gone_names_it(write_raster, tmp_path):
    part = write_raster("part.tif", noise())
    rasterio.shutil.copy(part, tmp_path / "all.vrt", driver="VRT")
    part.unlink()
    with pytest.raises(DataError, match=r"all\.vrt.*part\.tif"):
        open_raster(tmp_path / "all.vrt").read()


def test_a_rewritten_file_is_read_afresh(write_raster):
    for value in (1, 2):
        assert open_raster(write_raster("a.tif", np.full((2, 2), value, "uint8"))).read().max() == value


WINDOWS = [(row, col, 16, 16) for row in range(0, 240, 24) for col in (0, 130)]


@pytest.mark.parametrize("method", ["fork", "spawn", "threads"])
def test_workers_read_the_same_bytes(write_raster, method):
    values = noise(shape=(256, 256))
    raster = open_raster(write_raster("a.tif", values, compress="deflate"))
    raster.read(0, 0, 1, 1)
    if method == "threads":
        with ThreadPoolExecutor(4) as pool:
            images = list(pool.map(raster.read, *zip(*WINDOWS, strict=True)))
    else:
        with multiprocessing.get_context(method).Pool(2) as pool:
            images = pool.starmap(raster.read, WINDOWS)
    np.testing.assert_array_equal(images, [values[:, row : row + 16, col : col + 16] for row, col, _, _ in WINDOWS])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(raster)).read(), values)


@pytest.mark.skipif(sys.platform != "linux", reason="counts files in /proc")
def test_open_files_and_the_cache_stay_bounded(write_raster):
    path = write_raster("a.tif", noise())
    before = len(os.listdir("/proc/self/fd"))
    rasters = [open_raster(path) for _ in range(2 * OPEN_FILES)]
    assert all(raster.read(0, 0, 1, 1)[0] == noise()[0, 0, 0] for raster in rasters)
    assert len(os.listdir("/proc/self/fd")) <= before + OPEN_FILES + 2
    assert "GDAL_CACHEMAX" in os.environ or get_gdal_config("GDAL_CACHEMAX") <= CACHE_MEGABYTES * 2**20


def test_reading_needs_no_torch():
    names = "open_raster, open_classes, read_vectors, VectorWriter, Preprocessing, read_picture"
    code = f"import sys; from imagery import {names}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_redact_keeps_the_rest_of_a_message():
    text = "'https://me:p@ss@host/a.tif?sig=x&t=y': 403, as for /vsicurl?url=z. Why?"
    assert redact(text) == "'https://***@host/a.tif?***': 403, as for /vsicurl?***. Why?"


def test_a_url_that_fails_keeps_its_secrets(tmp_path, caplog, capfd, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    caplog.set_level(logging.INFO)

    class Refusing(http.server.BaseHTTPRequestHandler):
        do_GET = do_HEAD = functools.partialmethod(http.server.BaseHTTPRequestHandler.send_error, 403)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/a.tif?token=hunter2"
        with pytest.raises(DataError, match=r"a\.tif.*403") as caught:
            open_raster(url)
        server.shutdown()
    assert find_rasters(url)[0].stem == "a"
    assert "hunter2" not in f"{caught.value} {caplog.text} {capfd.readouterr()} {find_rasters(url)}"


@pytest.mark.parametrize(
    ("name", "bands", "share_of_nodata", "metres"),
    [
        ("awkward/RGBA.uint16.tif", 3, 0.51, 1.38),
        ("awkward/all-nodata.tif", 4, 1, 3),
        ("awkward/alpha.tif", 3, 0.98, 3.08),
        ("awkward/float_nan.tif", 1, 0.17, None),
        ("awkward/goes.tif", 3, 0.22, 20055),
        ("awkward/rotated.tif", 1, 0, None),
        ("awkward/world.byte.tif", 1, 0, 13868),
        ("awkward/worldfile.png", 3, 0, None),
        ("banepa/raw-tiles/OAM-386690-220241-19.tif", 3, 0, 0.132),
        ("raleigh/landsat7_2000.tif", 6, 0.38, 28.5),
        ("slovenia/scene_2.tif", 13, 0, 10),
    ],
)
def test_real_files(real_data, name, bands, share_of_nodata, metres):
    raster = open_raster(real_data / name)
    assert (raster.count, raster.grid.is_placed) == (bands, True)
    assert raster.pixel_size == (metres and pytest.approx(metres, rel=0.01))
    assert np.isnan(raster.read()).mean() == pytest.approx(share_of_nodata, abs=0.01)


def test_a_fill_value_among_its_like_is_a_value(write_raster):
    depths = np.arange(-10_400, -9_600, dtype="int16").reshape(1, 20, 40)
    depths[0, 0, :2] = -32768, -32767
    image = open_raster(write_raster("a.tif", depths, nodata=-32768)).read()
    assert np.isnan(image).sum() == 2 and (image == -9999).any()
