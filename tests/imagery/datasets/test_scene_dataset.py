import logging
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import rasterio
import shapely
import torch
from rasterio.warp import Resampling, calculate_default_transform, reproject
from torch.utils.data import DataLoader

from imagery import DataError, SceneDataset

HOUSE = (4, 8, 20, 18)
TARGETS = {"gt_polygons_image", "gt_field", "distances", "sizes"}


def painted(*boxes, shape=(32, 32)):
    mask = np.zeros(shape, np.uint8)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = 1
    return mask


@pytest.mark.parametrize("kind", ["vectors", "raster"])
@pytest.mark.parametrize("samples", [None, 3])
def test_samples_have_the_promised_keys_shapes_and_types(files, kind, samples):
    labels = files.vectors("a.gpkg", [HOUSE]) if kind == "vectors" else files.raster("a.tif", painted(HOUSE))
    data = SceneDataset(files.image(), labels, None, 40, samples, area=files.everywhere())
    assert set(data[0]) - {"index"} == {"image", "mask", "valid"}
    data.request(TARGETS)
    sample = data[0]
    for key, channels in {"image": 2, "gt_polygons_image": 3, "gt_field": 2, "distances": 1, "sizes": 1}.items():
        assert (sample[key].shape, sample[key].dtype) == ((channels, 40, 40), torch.float32)
    assert sample["mask"].dtype == torch.uint8 and torch.equal(sample["valid"], sample["mask"] != 255)
    np.testing.assert_array_equal(sample["mask"][:32, :32], painted(HOUSE))
    np.testing.assert_array_equal(sample["gt_polygons_image"][0, :32, :32], painted(HOUSE))
    assert sample["sizes"][0, 10, 10] == pytest.approx(160 / 1600) and sample["distances"][0, 10, 22] == 3 + 40
    assert sample["valid"].sum() == 32 * 32 and torch.equal(sample["image"][0].isnan(), ~sample["valid"])


@pytest.mark.parametrize(("shape", "crop"), [((700, 900), 256), ((33, 70), 32), ((20, 9), 64)])
def test_the_grid_counts_every_pixel_once(files, times_counted, shape, crop):
    data = SceneDataset(files.image(shape=shape), files.mask("mask.tif", [0, 1], shape), crop_size=crop)
    assert (times_counted(data, shape) == 1).all() and data.class_counts().sum() == shape[0] * shape[1]
    assert [int(sample["index"]) for sample in data] == list(range(len(data)))
    assert data[-1]["image"].isnan().any() == (min(shape) < crop)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_vectors_in_another_crs_are_reprojected(files, crs):
    data = SceneDataset(files.image(), files.vectors("a.gpkg", [HOUSE], crs), crop_size=32, area=files.everywhere())
    np.testing.assert_array_equal(data[0]["mask"], painted(HOUSE))


def test_a_class_raster_on_another_grid_is_reprojected_and_ends_at_its_edge(files):
    fine = painted(HOUSE, shape=(32, 24)).repeat(8, 0).repeat(8, 1)
    with rasterio.open(files.raster("fine.tif", fine, pixel=1 / 8)) as source:
        place, width, height = calculate_default_transform(source.crs, "EPSG:4326", 192, 256, *source.bounds)
        warped = np.zeros((height, width), np.uint8)
        reproject(
            rasterio.band(source, 1), warped, dst_transform=place, dst_crs="EPSG:4326", resampling=Resampling.nearest
        )
    labels = files.raster("degrees.tif", warped, crs="EPSG:4326", transform=place)
    mask = SceneDataset(files.image(), labels, crop_size=32)[0]["mask"]
    np.testing.assert_array_equal(mask[:, :24], painted(HOUSE)[:, :24])
    assert (mask[:, 24:] == 255).all()


def test_labels_that_overlap_nothing_are_an_error(files):
    around = files.vectors("around.gpkg", [(-99, -99, -90, -90), (90, 90, 99, 99)])
    for labels in (around, files.mask("far.tif", [0, 1], at=(500, 0))):
        with pytest.raises(DataError, match="overlap"):
            len(SceneDataset(files.image(), labels))


def test_layer_and_where_choose_the_polygons(files):
    path = files.vectors("town.gpkg", [(0, 0, 32, 32)], layer="study_area")
    files.vectors("town.gpkg", [HOUSE, (0, 0, 2, 2), (30, 30, 32, 32)], layer="roofs", use=["home", "shed", "shed"])
    with pytest.raises(DataError, match=r"study_area.*roofs"):
        len(SceneDataset(files.image(), path))
    data = SceneDataset(files.image(), path, crop_size=32, layer="roofs", where="use = 'home'")
    np.testing.assert_array_equal(data[0]["mask"], painted(HOUSE))
    data = SceneDataset(files.image(), path, layer="roofs", area={"path": path, "layer": "study_area"})
    assert data.class_counts().tolist() == [1024 - 168, 168]
    with pytest.raises(DataError, match="where use = 'barn'"):
        len(SceneDataset(files.image(), path, layer="roofs", where="use = 'barn'"))


def test_awkward_geometries_are_repaired_or_skipped_and_holes_are_kept(files, caplog):
    bow_tie = shapely.Polygon([(0, 20), (12, 30), (12, 20), (0, 30)])
    court = shapely.force_3d(shapely.box(0, 0, 12, 12) - shapely.box(4, 4, 8, 8), 5)
    pair = shapely.multipolygons([shapely.box(20, 0, 24, 4), shapely.box(28, 28, 32, 32)])
    with caplog.at_level(logging.INFO):
        mask = SceneDataset(files.image(), files.vectors("a.gpkg", [bow_tie, None, court, pair]), None, 32)[0]["mask"]
    assert mask[:12, :12].sum() == 144 - 16 and mask[:, 16:].sum() == 32
    assert mask[25, 1] == mask[25, 10] == 1 and mask[20, 6] == 0
    assert "repaired" in caplog.text and "skipped" in caplog.text


def test_ground_beyond_the_labels_extent_is_ignored_and_its_share_is_told(files, times_counted, caplog):
    labels = files.vectors("a.gpkg", [(0, 0, 4, 4), (12, 12, 16, 16)])
    with caplog.at_level(logging.INFO):
        counts = times_counted(SceneDataset(files.image(), labels, crop_size=8), (32, 32))
    np.testing.assert_array_equal(counts, painted((0, 0, 16, 16)))
    assert "75% of" in caplog.text


@pytest.mark.parametrize("samples", [None, 150])
def test_area_and_ignore_decide_what_counts_and_no_crop_is_wasted(files, times_counted, samples):
    shape, patches, hole = (200, 300), [(3, 5, 30, 21), (250, 170, 290, 200)], (10, 0, 14, 40)
    area, ignore = files.vectors("area.gpkg", patches, "EPSG:4326"), files.vectors("hole.gpkg", [hole])
    labels = files.mask("mask.tif", [0, 1], shape)
    data = SceneDataset(files.image(shape=shape), labels, None, 16, samples, area=area, ignore=ignore)
    expected = painted(*patches, shape=shape) > painted(hole, shape=shape)
    np.testing.assert_array_equal(times_counted(data, shape) > 0, expected)
    assert all(sample["valid"].any() for sample in data)


def test_a_stray_value_outside_the_area_is_harmless(files):
    area = files.vectors("area.gpkg", [(0, 0, 16, 32)])
    data = SceneDataset(files.image(), files.mask("mask.tif", [0, 1, 77, 78]), crop_size=32, area=area)
    assert data.label_values == [0, 1] and data[0]["valid"].sum() == 512


def test_crops_avoid_nodata_in_image_and_labels(files):
    image = np.zeros((1, 16, 320), np.uint16)
    image[..., :64] = 9
    labels = files.mask("mask.tif", [9, 1, 2, *[1] * 7], (16, 320), nodata=9)
    data = SceneDataset(files.raster("image.tif", image, nodata=0), labels, None, 16, 40)
    assert all(sample["valid"].any() for sample in data)


def test_crops_cover_borders_fairly_and_scenes_by_their_area(files, times_counted):
    data = SceneDataset(files.image(shape=(64, 64)), files.mask("mask.tif", [0, 1], (64, 64)), None, 16, 1000)
    counts = times_counted(data, (64, 64))
    assert min(counts[0].mean(), counts[-1].mean(), counts[:, 0].mean(), counts[:, -1].mean()) > 0.4 * counts.mean()
    for name, value, width in [("a", 0, 16), ("b", 1, 48)]:
        files.image(f"images/{name}.tif", (16, width))
        files.mask(f"masks/{name}.tif", [value], (16, width))
    data = SceneDataset(files.path("images"), files.path("masks"), None, 8, 400)
    assert np.mean([sample["mask"][0, 0] for sample in data]) == pytest.approx(0.75, abs=0.07)


def test_oversampling_shows_a_rare_class_more(files):
    mask = np.zeros((300, 300), np.uint8)
    mask[:, 150:], mask[280:283, 10:13] = 1, 2
    paths = files.image(shape=mask.shape), files.raster("mask.tif", mask)
    plain, more = (
        np.mean([(sample["mask"] == 2).any() for sample in SceneDataset(*paths, None, 16, 200, oversample=share)])
        for share in (0, 0.9)
    )
    assert plain < 0.03 and more == pytest.approx(0.3, abs=0.09)


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", 0), ("int16", -9999), ("float32", np.nan)])
def test_values_stay_raw_and_a_nodata_border_changes_nothing(files, dtype, nodata):
    values = np.random.default_rng(0).integers(300, 9000, (4, 32, 32)).astype(dtype)
    framed = files.raster(
        "framed.tif", np.pad(values, [(0, 0), (8, 8), (8, 8)], constant_values=nodata), (-8, -8), nodata=nodata
    )
    labels = files.raster("mask.tif", np.pad(painted(HOUSE), 8), (-8, -8))
    plain, bordered = (SceneDataset(image, labels, crop_size=48) for image in (files.raster("a.tif", values), framed))
    np.testing.assert_array_equal(plain[0]["image"][:, :32, :32], values)
    np.testing.assert_allclose(bordered.measure().mean, values.mean((1, 2)), rtol=1e-6)
    assert bordered.class_counts().tolist() == plain.class_counts().tolist() == [1024 - 160, 160]
    assert bordered[0]["valid"].sum() == 1024


def test_pixel_sizes_are_brought_to_one_but_near_ones_are_left_alone(files):
    images = [files.image(f"{n}.tif", (s, s), pixel=p) for n, (s, p) in enumerate([(32, 1), (32, 1.02), (64, 0.5)])]
    data = SceneDataset(images, files.vectors("a.gpkg", [HOUSE]), crop_size=32, area=files.everywhere())
    assert len(data) == 3 and torch.equal(data[1]["image"], data[0]["image"])
    np.testing.assert_array_equal(data[2]["mask"], painted(HOUSE))
    coarse = SceneDataset(images[0], files.raster("mask.tif", painted(HOUSE)), crop_size=16, pixel_size=2)
    assert coarse.measure().pixel_size == 2
    np.testing.assert_array_equal(coarse[0]["mask"], painted(HOUSE)[::2, ::2])


def test_validation_reads_the_bands_that_training_selected(files):
    image = files.raster("image.tif", np.arange(1, 6, dtype=np.uint16)[:, None, None] + painted(HOUSE))
    labels = files.mask("mask.tif", [0, 1])
    train, val = SceneDataset(image, labels, selected_bands=[5, 2]), SceneDataset(image, labels)
    val.match(train.measure(), train)
    assert train[0]["image"][:, 0, 0].tolist() == val[0]["image"][:, 0, 0].tolist() == [5, 2]
    other = SceneDataset(image, labels, selected_bands=[1, 2])
    other.match(train.measure(), train)
    with pytest.raises(DataError, match="selected_bands"):
        len(other)


def test_unpaired_files_are_named(files):
    for image, mask in zip("abc", "acd", strict=True):
        files.image(f"images/{image}.tif")
        files.mask(f"masks/{mask}.tif", [0, 1])
    with pytest.raises(DataError, match=r"without labels: \S*b\.tif\. Labels without an image: \S*d\.tif"):
        SceneDataset(files.path("images"), files.path("masks"))


@pytest.mark.parametrize(
    ("image", "mask", "images", "labels"),
    [
        ("i/img_{}.png", "m/{}_Mask.png", "i", "m"),
        ("i/{}/a.tif", "m/{}/a.tif", "i", "m"),
        ("all/t{}_rgb.tif", "all/t{}_label.tif", "all/*_rgb.tif", "all"),
    ],
)
def test_files_are_paired_by_what_tells_them_apart(files, image, mask, images, labels):
    for number in (1, 10, 2):
        files.raster(image.format(number), np.full((8, 8), number, np.uint8))
        files.mask(mask.format(number), [number], (8, 8))
    data = SceneDataset(files.path(images), files.path(labels), crop_size=8)
    assert [data.label_values[s["mask"][0, 0]] for s in data] == [s["image"][0, 0, 0] for s in data] != []


def test_a_tile_with_its_own_vector_file_is_labelled_all_over_even_if_that_is_empty(files):
    for name, left, shapes in [("a", 0, [HOUSE]), ("b", 32, [])]:
        files.image(f"images/{name}.tif", at=(left, 0))
        files.vectors(f"labels/{name}.geojson", shapes, "EPSG:4326")
    data = SceneDataset(files.path("images"), files.path("labels"))
    assert data.class_counts().tolist() == [2048 - 160, 160]


def test_vector_files_that_are_not_named_like_the_images_are_one_layer(files):
    halves = [files.vectors("north.gpkg", [(0, 0, 32, 4)]), files.vectors("south.gpkg", [(0, 30, 32, 32)])]
    assert SceneDataset(files.image(), halves).class_counts()[1] == 6 * 32


def test_outlines_are_whole_and_in_the_windows_pixels(files):
    data = SceneDataset(files.image(), files.vectors("a.gpkg", [HOUSE]), crop_size=16, area=files.everywhere())
    assert data.has_outlines and data.outlines(3)[0].equals(shapely.box(-12, -8, 4, 2))


@pytest.mark.parametrize("start", ["fork", "pickle"])
def test_workers_read_the_same_samples(files, start):
    data = SceneDataset(files.image(), files.vectors("a.gpkg", [HOUSE]), crop_size=16, area=files.everywhere())
    data.request(TARGETS)
    here = list(data)
    there = DataLoader(data, None, num_workers=1) if start == "fork" else pickle.loads(pickle.dumps(data))
    torch.testing.assert_close(list(there), here, rtol=0, atol=0)


def test_crops_are_the_same_from_memory_and_from_the_file(files, monkeypatch):
    paths = files.image(nodata=3), files.mask("mask.tif", [0, 1])
    held = SceneDataset(*paths, None, 8, 20)
    held[0]["image"].zero_()
    monkeypatch.setattr("imagery.catalogue.BYTES_READ_AHEAD", 0)
    first, second = (torch.manual_seed(0) and list(data) for data in (held, SceneDataset(*paths, None, 8, 20)))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def test_crops_follow_from_torchs_seed_alone(files):
    data = SceneDataset(files.image(), files.mask("mask.tif", [0, 1]), None, 8, 4, oversample=0.5)
    first, again, other = (torch.manual_seed(seed) and data[0]["image"] for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_huge_scene_takes_little_memory(files):
    place = rasterio.open(files.image()).profile | {"width": 20_000, "height": 20_000, "tiled": True, "sparse_ok": True}
    rasterio.open(files.path("huge.tif"), "w", **place | {"blockxsize": 256, "blockysize": 256}).close()
    data = SceneDataset(files.path("huge.tif"), files.vectors("a.gpkg", [HOUSE, (9, 9, 20_000, 20_000)]), None, 64, 9)
    SceneDataset(files.image(), files.path("a.gpkg"))[0]  # Compiling is not to be measured.
    tracemalloc.start()
    data.measure(), data[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # One byte for each pixel would be twice that.


def test_the_fingerprint_follows_the_data_and_not_its_folder(files):
    files.image("here/image.tif")
    files.mask("here/mask.tif", [0, 1])
    shutil.copytree(files.path("here"), files.path("there"))

    def fingerprint(folder, **options):
        return SceneDataset(
            files.path(f"{folder}/image.tif"), files.path(f"{folder}/mask.tif"), **options
        ).fingerprint()

    assert fingerprint("here") == fingerprint("there") != fingerprint("here", selected_bands=[1])
    assert fingerprint("here") != fingerprint("here", area=files.vectors("a.gpkg", [HOUSE]))
    files.mask("there/mask.tif", [1, 0])
    assert fingerprint("here") != fingerprint("there")


@pytest.mark.parametrize(
    "options",
    [{"crop_size": 0}, {"samples_per_epoch": 2.5}, {"oversample": 2}, {"class_field": "kind"}, {"area": {"file": "a"}}],
)
def test_a_bad_argument_is_named(files, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SceneDataset(files.image(), files.mask("mask.tif", [0, 1]), **options)


def test_land_use_as_polygons_agrees_with_its_raster_on_every_date(real_data):
    folder = real_data / "slovenia"
    raster = SceneDataset(folder / "scene_*.tif", folder / "lulc.tif", crop_size=128)
    vector = SceneDataset(
        folder / "scene_*.tif", folder / "LULC.gpkg", None, 128, class_field="LULC_ID", ignore_index=0
    )
    assert len(raster) == 3 and raster.label_values == vector.label_values == [1, 2, 3, 4, 8]
    assert raster[2]["image"].shape[0] == 13 and (raster[2]["mask"] == vector[0]["mask"]).float().mean() > 0.99


def test_raleigh_keeps_its_labels_under_another_epsg_code(real_data):
    image, labels = real_data / "raleigh" / "landsat7_2000.tif", real_data / "raleigh" / "landcover_1996.tif"
    with rasterio.open(image) as bands, rasterio.open(labels) as classes:
        expected = np.bincount(classes.read(1)[bands.read().all(axis=0)])[1:]
    np.testing.assert_array_equal(SceneDataset(image, labels).class_counts(), expected)
