"""Files and settings as people really have them."""

import numpy as np
import pytest
import rasterio

from imagery import DataError, SceneDataset, SegmentationDataset

COLOUR = np.arange(1, 4, dtype=np.uint8)[:, None, None].repeat(64, 1).repeat(64, 2)


def test_validation_has_the_training_sets_nodata(files):
    image, mask = files.raster("a.tif", COLOUR * (np.arange(64, dtype=np.uint8) >= 16)), files.mask("m.tif", [0, 1])
    train, val = SceneDataset(image, mask, nodata=0), SceneDataset(image, mask)
    val.match(train.measure(), train)
    assert val[0]["valid"].sum() == train[0]["valid"].sum() == 32 * 16


@pytest.mark.parametrize("label", ["{name}_{band}", "Resize (Band {band}:{name}.tif)"])
def test_bands_that_are_named_after_their_files_go_by_place(files, label):
    for name in "north", "south":
        with rasterio.open(files.raster(f"images/{name}.tif", COLOUR), "r+") as file:
            file.descriptions = [label.format(name=name, band=band) for band in (1, 2, 3)]
    data = SceneDataset(files.path("images"), files.mask("m.tif", [0, 1]))
    assert [sample["image"][:, 0, 0].tolist() for sample in data] == [[1, 2, 3]] * 2


@pytest.mark.parametrize("band", ["green", 2])
def test_one_band_needs_no_list(files, band):
    data = SceneDataset(files.raster("a.tif", COLOUR), files.mask("m.tif", [0, 1]), selected_bands=band)
    assert data[0]["image"][:, 0, 0].tolist() == [2]


def test_the_mask_of_one_picture_is_not_used_for_the_others(files):
    for name in "abc":
        files.raster(f"images/{name}.png", COLOUR)
    files.mask("masks/a.png", [0, 1], (64, 64))
    with pytest.raises(DataError, match=r"without labels: \S*b\.png, \S*c\.png"):
        SceneDataset(files.path("images"), files.path("masks"))


def test_degrees_are_not_taken_for_the_pixels_of_a_plain_picture(files):
    for name in "ab":
        files.raster(f"images/{name}.png", COLOUR)
        files.vectors(f"labels/{name}.geojson", [(2, 2, 9, 9)], crs="EPSG:4326")
    with pytest.raises(DataError, match="longitude and latitude, but its image has no georeference"):
        SceneDataset(files.path("images"), files.path("labels"))[0]


def test_a_pattern_of_spatialite_files_in_a_folder_with_brackets(files):
    files.vectors("survey [2024]/roofs.sqlite", [(2, 2, 9, 9)])
    data = SceneDataset(files.image(), files.path("survey [2024]/*.sqlite"))
    assert (data[0]["mask"] == 1).sum() == 49


@pytest.mark.parametrize("root", [None, "~"])
def test_an_index_in_the_home_folder(files, monkeypatch, root):
    monkeypatch.setenv("HOME", str(files.folder))
    files.path("index.csv").write_text(f"image,mask\n{files.image().name},{files.mask('m.tif', [0, 1]).name}\n")
    assert SegmentationDataset("~/index.csv", root)[0]["valid"].all()
