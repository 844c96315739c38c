"""Training never sees the ground that scores come from, and a check finds every bad file."""

import logging
import pickle

import numpy as np
import pytest
from affine import Affine
from rasterio.warp import transform

from imagery import DataError, SceneDataset, SegmentationDataset

SHAPE = (60, 80)


def seen(dataset):
    """The pixels whose imagery is in some sample, whether they count or not."""
    pixels = np.zeros(SHAPE, bool)
    for sample in dataset:
        pixels[tuple(sample["image"][:, ~sample["image"][0].isnan()].long().numpy() - 1)] = True
    return pixels


@pytest.fixture
def scene(files):
    return files.image(shape=SHAPE), files.mask("mask.tif", [0, 1] * 8, SHAPE)


@pytest.mark.parametrize("samples", [None, 60])
def test_validation_ground_is_cut_out_of_labels_and_imagery(files, scene, samples):
    train = SceneDataset(*scene, None, 32, samples)
    val = SceneDataset(*scene, area=files.vectors("val.gpkg", [(20, 10, 40, 30)]))
    test = SceneDataset(files.image("other.tif", (10, 10), at=(60, 40), pixel=2), scene[1])
    train.hold_out([val, test])
    expected = np.ones(SHAPE, bool)
    expected[10:30, 20:40] = expected[40:, 60:] = False
    np.testing.assert_array_equal(seen(train), expected)
    assert train.class_counts().sum() == expected.sum()


def test_ground_is_recognised_in_another_crs(files, scene):
    (west, east), (north, south) = transform("EPSG:32631", "EPSG:4326", [500_000, 500_040], [4_000_000, 3_999_940])
    place = Affine((east - west) / 40, 0, west, 0, (south - north) / 60, north)
    val = SceneDataset(files.image("val.tif", (60, 40), crs="EPSG:4326", transform=place), scene[1])
    train = SceneDataset(*scene, crop_size=32)
    train.hold_out([val])
    assert not seen(train)[:, :40].any() and seen(train)[:, 40:].all()


def test_an_empty_remainder_is_an_error_unless_overlap_is_allowed(scene):
    with pytest.raises(DataError, match="allow_overlap"):
        SceneDataset(*scene).hold_out([SceneDataset(*scene)])
    train = SceneDataset(*scene, allow_overlap=True)
    train.hold_out([SceneDataset(*scene)])
    assert seen(train).all()


def test_pictures_without_a_place_share_ground_only_with_themselves(files):
    pictures = [files.raster(f"{name}.png", np.full((8, 8), ord(name), np.uint8)) for name in "abc"]
    mask = files.mask("mask.png", [0, 1], (8, 8))
    train = SceneDataset(pictures, mask, crop_size=8)
    train.hold_out([SceneDataset(pictures[1], mask)])
    assert [chr(int(sample["image"][0, 0, 0])) for sample in train] == ["a", "c"]


@pytest.mark.parametrize("dates", [1, 3])
def test_a_split_shares_no_ground_on_any_date(files, scene, times_counted, dates):
    whole = SceneDataset([files.image(f"{date}.tif", SHAPE) for date in range(dates)], scene[1], None, 32, 100)
    train, val = whole.split(0.25, seed=1)
    scored = times_counted(val, SHAPE)
    assert set(np.unique(scored)) == {0, dates} and (scored > 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(seen(train), scored == 0)
    assert len(train) == 100 and whole.class_counts().sum() == dates * 60 * 80
    assert val.fingerprint() == whole.split(0.25, seed=1)[1].fingerprint() != whole.split(0.25, seed=2)[1].fingerprint()


def test_a_split_keeps_tiles_whole_and_numbers_classes_alike(files):
    for number in range(20):
        files.image(f"images/{number}.tif", (8, 8), at=(8 * number, 0))
        files.mask(f"masks/{number}.tif", [number], (8, 8), at=(8 * number, 0))
    train, val = SceneDataset(files.path("images"), files.path("masks"), crop_size=8).split(0.2, seed=0)
    val.match(train.measure(), train)
    assert (len(train), len(val)) == (16, 4)
    assert sorted(int(sample["mask"].max()) for sample in [*train, *val]) == list(range(20))


def test_a_check_names_every_bad_file_and_tells_the_shares(files, caplog):
    for name in "abcdef":
        files.image(f"images/{name}.tif", (64, 64))
        files.mask(f"masks/{name}.tif", [0, 7] if name in "cd" else [0, 1, 2, 2], (64, 64))
    files.path("images/a.tif").write_text("not a raster")
    files.path("images/c.tif").write_bytes(files.path("images/c.tif").read_bytes()[:9000])
    files.raster("images/e.tif", np.ones((5, 64, 64), np.uint16))
    data = SceneDataset(files.path("images"), files.path("masks"), ["x", "y", "z"])
    with caplog.at_level(logging.INFO):
        problems = data.check()
    bad = ["images/a.tif", "images/c.tif", "masks/c.tif", "masks/d.tif", "images/e.tif"]
    assert len(problems) == 5 and all(any(name in problem for problem in problems) for name in bad), problems
    assert "x 25%, y 25%, z 50%" in caplog.text
    with pytest.raises(DataError, match=r"a\.tif"):
        len(data)


def test_a_check_of_good_data_finds_nothing(scene):
    assert SceneDataset(*scene).check() == []


@pytest.fixture
def many_tiles(files, monkeypatch):
    """More tiles in a row than are opened at the start. Each image holds its tile's number."""
    monkeypatch.setattr("imagery.catalogue.SAMPLED_SITES", 5)
    for number in range(16):
        files.raster(f"images/{number}.tif", np.full((8, 8), number, np.uint8), at=(8 * number, 0))
        files.mask(f"masks/{number}.tif", [0, 1], (8, 8), at=(8 * number, 0))
    files.path("index.csv").write_text("image,mask\n" + "".join(f"images/{n}.tif,masks/{n}.tif\n" for n in range(16)))
    return files.path("images"), files.path("masks")


@pytest.mark.parametrize("held", [3, 15])
def test_tiles_that_are_opened_late_are_cut_like_the_others(files, many_tiles, held):
    train = SceneDataset(*many_tiles, None, 8, 120, ignore=files.vectors("ignore.gpkg", [(0, 0, 200, 2)]))
    train.hold_out([SceneDataset(*many_tiles, area=files.vectors("val.gpkg", [(0, 0, 8 * held, 8)]))])
    samples = list(pickle.loads(pickle.dumps(train)))
    assert {int(sample["image"][0, 0, 0]) for sample in samples} == set(range(held, 16))
    assert all(sample["valid"].sum() == 48 for sample in samples)


def test_a_long_index_gives_each_row_once_and_a_check_opens_them_all(files, many_tiles, caplog):
    data = SegmentationDataset(files.path("index.csv"))
    data.hold_out([SegmentationDataset(files.path("index.csv"), n_first_rows_to_read=9)])
    assert "At least 9 of the 16" in caplog.text
    assert [int(sample["image"][0, 0, 0]) for sample in data] == list(range(16))
    before = data.fingerprint()
    data.match(data.measure(), SegmentationDataset(files.path("index.csv")))
    assert data.fingerprint() == before
    for number in range(16):
        files.mask(f"masks/{number}.tif", [0, 9], (8, 8), at=(8 * number, 0))
    assert len(SegmentationDataset(files.path("index.csv"), n_classes=3).check()) == 16


def test_a_large_scene_among_many_tiles_gets_its_share_of_the_crops(files, many_tiles):
    files.raster("images/big.tif", np.full((32, 96), 99, np.uint8), at=(0, 50))
    files.mask("masks/big.tif", [0, 1], (32, 96), at=(0, 50))
    data = SceneDataset(*many_tiles, None, 8, 150)
    assert np.mean([sample["image"][0, 0, 0] == 99 for sample in data]) == pytest.approx(0.75, abs=0.1)


def test_band_statistics_leave_out_the_ground_that_is_held_out(files, scene):
    train = SceneDataset(*scene)
    train.hold_out([SceneDataset(*scene, area=files.vectors("val.gpkg", [(0, 20, 80, 60)]))])
    assert train.measure().mean == pytest.approx((10.5, 40.5))
    train, _ = SceneDataset(*scene).split(0.3)
    assert train.measure().mean == pytest.approx(np.mean(seen(train).nonzero(), axis=1) + 1)
