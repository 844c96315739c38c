import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from affine import Affine

from imagery import DataError, Normalize, Preprocessing, open_raster

RGB = np.random.default_rng(0).integers(1, 200, (3, 30, 40)).astype("uint8")
WIDE = np.random.default_rng(1).integers(100, 5000, (5, 30, 40)).astype("uint16")


@pytest.mark.parametrize(("dtype", "fill"), [("uint16", 0), ("int16", -9999), ("float32", np.nan)])
def test_statistics_ignore_a_nodata_border(write_raster, dtype, fill):
    bordered = np.pad(WIDE.astype(dtype), ((0, 0), (9, 9), (9, 9)), constant_values=fill)
    measured = Preprocessing.measure([write_raster("a.tif", bordered, nodata=fill)])
    np.testing.assert_allclose(measured.mean, WIDE.mean(axis=(1, 2)))
    np.testing.assert_allclose(measured.std, WIDE.std(axis=(1, 2)))
    np.testing.assert_allclose([measured.low, measured.high], np.percentile(WIDE, [0.1, 99.9], (1, 2)), rtol=1e-5)
    assert Preprocessing.from_dict(json.loads(json.dumps(measured.to_dict(), allow_nan=False))) == measured


def test_scenes_are_measured_in_the_first_ones_band_order_and_the_median_pixel_size(write_raster):
    paths = [
        write_raster("a.tif", RGB, transform=Affine(2, 0, 500000, 0, -2, 4000000)),
        write_raster("b.tif", RGB[::-1], colours=["blue", "green", "red"]),
        write_raster("c.tif", RGB),
    ]
    measured = Preprocessing.measure(paths)
    np.testing.assert_allclose(measured.mean, RGB.mean(axis=(1, 2)))
    assert (measured.low, measured.high) == ((0, 0, 0), (255, 255, 255))
    assert measured.pixel_size == pytest.approx(0.5, rel=1e-3)
    assert (measured.open(paths[0]).width, measured.open(paths[0], resample=False).width) == (160, 40)


def test_measuring_many_tiles_opens_few(write_raster):
    raster, asked = open_raster(write_raster("a.tif", RGB)), []

    class Tiles:
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            asked.append(index)
            return raster

    Preprocessing.measure(Tiles())
    assert (len(asked), asked[0], asked[-1]) == (128, 0, 9999)


def test_a_large_file_in_compressed_strips_gets_advice(write_raster, monkeypatch, caplog):
    monkeypatch.setattr("imagery.raster_file.CACHE_MEGABYTES", 0.1)
    monkeypatch.setenv("GDAL_CACHEMAX", "256")
    Preprocessing.measure([write_raster("tiles.tif", np.ones((32, 4096), "uint8"), compress="lzw", tiled=True)])
    assert not caplog.text
    Preprocessing.measure([write_raster("strips.tif", np.ones((32, 4096), "uint8"), compress="lzw")])
    assert "strips.tif decode slowly" in caplog.text


def test_constant_and_empty_data(write_raster):
    flat = np.full((4, 4), 7, "uint16")
    measured = Preprocessing.measure([write_raster("a.tif", flat)])
    assert (measured.std, measured.low, measured.high) == ((1,), (7,), (8,))
    with pytest.raises(DataError, match="nothing but nodata"):
        Preprocessing.measure([write_raster("b.tif", flat, nodata=7)])


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ([2, 1, 0], {"colours": ["blue", "green", "red"]}),
        ([2, 1, 0, 0], {"names": ["Blue", "Green", "Red", "NIR"]}),
        ([0, 1, 2], {"photometric": "minisblack"}),
        ([0, 1, 2], {"names": ["Band 1", "Band 2", "Band 3"]}),
    ],
)
def test_bands_are_matched_by_name_or_else_by_place(write_raster, order, options):
    measured = Preprocessing.measure([write_raster("train.tif", RGB)])
    np.testing.assert_array_equal(measured.open(write_raster("a.tif", RGB[order], **options)).read(), RGB)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (RGB[:1], {}, "has 1 band.*takes 3"),
        (WIDE.astype("uint8"), {}, "has 5 bands.*takes 3"),
        (RGB.astype("uint16"), {}, "uint16 values.*trained on uint8"),
        (RGB / np.float32(255), {}, "float32 values.*trained on uint8"),
        (RGB, {"names": ["nir", "red", "green"]}, "nir, red, green.*blue"),
    ],
)
def test_other_imagery_is_refused(write_raster, values, options, message):
    measured = Preprocessing.measure([write_raster("train.tif", RGB)])
    with pytest.raises(DataError, match=f"a.tif.*{message}"):
        measured.open(write_raster("a.tif", values, **options))


def test_bands_chosen_by_number_are_chosen_again(write_raster):
    path = write_raster("a.tif", WIDE)
    measured = Preprocessing.measure([open_raster(path, [4, 3, 2])])
    for source in (path, write_raster("chosen.tif", WIDE[[3, 2, 1]])):
        np.testing.assert_array_equal(measured.open(source).read(), WIDE[[3, 2, 1]])
    with pytest.raises(DataError, match="has 4 bands"):
        measured.open(write_raster("four.tif", WIDE[:4]))


def test_an_empty_tile_of_four_bands_is_not_taken_for_three(write_raster):
    four = WIDE[:4].astype("uint8")
    measured = Preprocessing.measure([write_raster("train.tif", four)])
    assert measured.open(write_raster("empty.tif", four * 0)).count == 4
    four[3] = 255
    with pytest.raises(DataError, match="has 3 bands"):
        measured.open(write_raster("rgba.tif", four))


def test_what_counts_is_the_values_not_their_storage(write_raster):
    measured = Preprocessing.measure([write_raster("train.tif", WIDE)])
    for path in (write_raster("a.tif", WIDE + 1000, offset=-1000), write_raster("b.tif", WIDE.astype("float32"))):
        np.testing.assert_array_equal(measured.open(path).read(), WIDE)
    reflectance = write_raster("c.tif", WIDE / np.float32(10000))
    with pytest.raises(DataError, match=r"values of about 0\.29.*about 2\.9.e\+03"):
        measured.open(reflectance)
    assert "c.tif" in measured.doubt(open_raster(reflectance))


def test_the_users_nodata_is_repeated_in_prediction(write_raster):
    path = write_raster("a.tif", np.array([[0, 7]], "uint8"))
    measured = Preprocessing.measure([open_raster(path, nodata=0)])
    np.testing.assert_array_equal(measured.open(path).read(), [[[np.nan, 7]]])


def test_normalize():
    normalize = Normalize(Preprocessing(("a", "b"), "uint16", (10, 1000), (2, 500), (0, 0), (1, 1)))
    assert normalize(torch.tensor([[[[14, np.nan]], [[0, np.nan]]]])).tolist() == [[[[2, 0]], [[-2, 0]]]]
    assert not normalize.state_dict()


def test_the_largest_16_bit_value_is_a_fill_only_far_from_all_others(write_raster):
    values = np.random.default_rng(0).integers(100, 4000, (3, 32, 32)).astype(np.uint16)
    white = values * 16
    values[:, :8] = white[:, :8] = 65535
    assert Preprocessing.measure([write_raster("a.tif", values)]).mean == pytest.approx(values[:, 8:].mean((1, 2)))
    assert Preprocessing.measure([write_raster("b.tif", white)]).mean == pytest.approx(white.mean((1, 2)))


@pytest.mark.parametrize(
    ("file", "names", "metres", "is_refused"),
    [
        ("a.tif", ("SR_B4", "SR_B5"), 10, True),
        ("LC08_L2SP_190027_20220301.tif", ("B4", "B5"), 10, True),
        ("a.tif", ("B4", "B5"), 30, True),
        ("a.tif", ("B4", "B5"), 10, False),
        ("a.tif", ("B04", "B05"), 30, False),
    ],
)
def test_landsats_band_numbers_are_not_sentinel_2s(write_raster, file, names, metres, is_refused):
    values = np.ones((2, 8, 8), np.uint16)
    model = Preprocessing.measure([write_raster("s.tif", values, names=("B04", "B05"))])
    scene = write_raster(file, values, names=names, transform=Affine(metres, 0, 500000, 0, -metres, 4000000))
    with pytest.raises(DataError, match=r"Landsat.* B05 are other") if is_refused else nullcontext():
        assert model.open(scene, resample=False).band_names == names
