import numpy as np
import pytest
from affine import Affine
from rasterio import warp
from rasterio.transform import rowcol, xy

from imagery import NO_LABEL, DataError, open_classes, open_raster


@pytest.fixture
def image(write_raster):
    return open_raster(write_raster("image.tif", np.ones((40, 60), "uint8")))


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32"])
def test_codes_stay_as_they_are(write_raster, dtype):
    labels = open_classes(write_raster("a.tif", np.array([[0, 255, 3110, 9]], dtype), nodata=9))
    assert labels.read(0, -1, 1, 5).tolist() == [[NO_LABEL, 0, 255, 3110, NO_LABEL]]


def test_a_background_declared_as_nodata_can_be_kept(write_raster):
    labels = open_classes(write_raster("a.tif", np.array([[0, 1]], "uint8"), nodata=0), keep_nodata=True)
    assert (labels.nodata, labels.read().tolist()) == (0, [[0, 1]])


def test_pictures_as_masks(write_raster):
    values = np.array([[0, 2]], "uint8")
    palette = {0: (0, 0, 0, 255), 1: (0, 0, 9, 255), 2: (200, 0, 0, 255)}
    assert open_classes(write_raster("palette.png", values, palette=palette)).read().tolist() == [[0, 2]]
    assert open_classes(write_raster("grey.png", np.stack([values] * 3))).read().tolist() == [[0, 2]]
    with pytest.raises(DataError, match=r"colour\.png is a colour picture"):
        open_classes(write_raster("colour.png", np.stack([values, values, values * 2]))).read()


def test_fractions_and_many_bands_are_refused(write_raster):
    with pytest.raises(DataError, match=r"a\.tif holds 0\.5"):
        open_classes(write_raster("a.tif", np.array([[np.nan, 0.5]], "float32"))).read()
    with pytest.raises(DataError, match="5 bands"):
        open_classes(write_raster("b.tif", np.ones((5, 2, 2), "uint8")))


def test_a_coarser_grid_that_covers_a_part(write_raster, image):
    values = np.array([[1, 2], [3, 4]], "uint8")
    labels = open_classes(write_raster("a.tif", values, transform=Affine(5, 0, 500005, 0, -5, 4000000)), image)
    expected = np.full((40, 60), NO_LABEL)
    expected[:20, 10:30] = np.kron(values, np.ones((10, 10)))
    np.testing.assert_array_equal(labels.read(), expected)


def test_another_crs_gives_the_label_under_each_centre(write_raster, image, monkeypatch):
    (west,), (north,) = warp.transform(image.crs, "EPSG:4326", [499990], [4000010])
    transform = Affine(3e-6, 0, west, 0, -3e-6, north)
    values = np.random.default_rng(0).integers(0, 200, (200, 200), "uint8")
    labels = open_classes(write_raster("a.tif", values, crs="EPSG:4326", transform=transform), image)
    centres = xy(image.transform, *np.indices((40, 60)).reshape(2, -1))
    expected = values[rowcol(transform, *warp.transform(image.crs, "EPSG:4326", *centres))].reshape(40, 60)
    np.testing.assert_array_equal(labels.read(), expected)
    monkeypatch.setattr("imagery.resampling.SOURCE_SIDE", 16)
    np.testing.assert_array_equal(labels.read(7, 19, 30, 21), expected[7:37, 19:40])


def test_labels_elsewhere_are_an_error(write_raster, image):
    with pytest.raises(DataError, match=r"a\.tif doesn't overlap .*image\.tif"):
        open_classes(write_raster("a.tif", np.ones((40, 60), "uint8"), crs="EPSG:32634"), image)


def test_a_mask_without_georeference_follows_its_image(write_raster, image):
    values = np.repeat(np.arange(30, dtype="uint8"), 2) * np.ones((40, 1), "uint8")
    path = write_raster("a.png", values, crs=None, transform=None)
    np.testing.assert_array_equal(open_classes(path, image.at_pixel_size(1)).read(), values[::2, ::2])
    with pytest.raises(DataError, match=r"59×40 px .* 60×40 px"):
        open_classes(write_raster("b.png", values[:, 1:], crs=None, transform=None), image)
