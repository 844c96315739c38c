import json
import logging
import os
import pickle
import random

import numpy as np
import pytest
import shapely
import torch

from imagery import IGNORE, InstanceSegmentationDataset, Normalize, ObjectDetectionDataset, SceneDataset, open_raster

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
A = pytest.importorskip("albumentations")

SIDE = 64
REFLECT = 4
# Its long walls lie at 30° from the row axis.
HOUSE = shapely.affinity.rotate(shapely.box(22, 10, 42, 54), -30)
WARPS = {
    "flips": [A.HorizontalFlip(p=1), A.RandomCrop(50, 40), A.VerticalFlip(p=1), A.Transpose(p=1)],
    "nested": [A.OneOf([A.Compose([A.D4(), A.Rotate(p=1)]), A.Sequential([A.RandomRotate90()], p=1)], p=1)],
    "affine": [A.Affine(scale=(0.8, 1.3), rotate=(-90, 90), shear=(-15, 15), p=1), A.CenterCrop(48, 48)],
    "resize": [A.RandomCrop(56, 56), A.Resize(70, 90)],
    "padding": [A.CenterCrop(40, 40), A.PadIfNeeded(56, 56), A.RandomCrop(60, 60, pad_if_needed=True)],
    "perspective": [A.Perspective(scale=(0.1, 0.15), p=1)],
    "mirror": [A.Affine(scale=0.7, rotate=(20, 70), border_mode=REFLECT, p=1)],
    "elastic": [A.ElasticTransform(alpha=150, sigma=16, p=1)],
    "shuffle": [A.RandomGridShuffle((2, 2), p=1)],
    "by_mask": [A.CropNonEmptyMaskIfExists(40, 40)],
    "by_boxes": [A.HorizontalFlip(), A.RandomSizedBBoxSafeCrop(56, 56)],
}


@pytest.fixture
def scene(files):
    """One house on an image whose pixels hold their own row and column, from 1."""
    labels, area = files.vectors("house.gpkg", [HOUSE]), files.everywhere()
    places = files.image(shape=(SIDE, SIDE))

    def make(transforms, *targets, image=places, **options):
        dataset = SceneDataset(image, labels, crop_size=SIDE, area=area, augmentation_list=transforms, **options)
        dataset.request(targets)
        return dataset

    return make


def distance_to(shape, x, y):
    return shapely.distance(shape, shapely.points(np.nan_to_num(x), np.nan_to_num(y)))


def origins(sample):
    """The (x, y) that each pixel shows, from the image itself."""
    return sample["image"].double().numpy()[::-1] - 0.5


@pytest.mark.parametrize("name", WARPS)
def test_the_image_is_albumentations_own_and_masks_show_its_ground(scene, name):
    dataset = scene(WARPS[name], "objects")
    for seed in range(3):
        torch.manual_seed(seed)
        sample = dataset[0]
        (x, y), valid, mask = origins(sample), sample["valid"].numpy(), sample["mask"].numpy()
        assert np.array_equal(valid, ~np.isnan(x)) and np.array_equal(valid, mask != IGNORE)
        clear = valid & (distance_to(HOUSE.exterior, x, y) > 1.3)
        inside = shapely.contains_xy(HOUSE, x, y)
        assert np.array_equal(mask[clear], inside[clear]) and inside.any()
        assert (sample["objects"].masks(*mask.shape).any(axis=0) == inside)[clear].mean() > 0.995
        if not name.startswith("by_"):
            torch.manual_seed(seed)
            theirs, drawn = A.Compose(WARPS[name]), int(torch.randint(2**62, ()))
            theirs.set_random_state(np.random.default_rng(drawn), random.Random(drawn))
            expected = theirs(image=np.indices((SIDE, SIDE), np.float32).transpose(1, 2, 0) + 1)["image"]
            misses = abs(expected.transpose(2, 0, 1) - sample["image"].numpy())[:, valid]
            assert np.quantile(misses, 0.9) < 0.1


@pytest.mark.parametrize("name", WARPS)
def test_tangents_follow_the_walls_through_any_warp(scene, name):
    sample = scene(WARPS[name], "gt_polygons_image", "gt_field")[0]
    (x, y), (down, across) = origins(sample), sample["gt_field"].numpy()
    corners = distance_to(shapely.multipoints(HOUSE.exterior.coords), x, y)
    on_wall = (sample["gt_polygons_image"][1].numpy() > 0.9) & (corners > 4)
    # A step along the tangent must be a step along a wall on the original ground.
    dy, dx = (np.gradient(each, axis=0) * down + np.gradient(each, axis=1) * across for each in (y, x))
    degrees = np.degrees(np.arctan2(dx, dy))[on_wall]
    assert on_wall.sum() > 20 and np.nanquantile(abs((degrees - 30 + 45) % 90 - 45), 0.8) < 1


@pytest.mark.parametrize(("transform", "degrees"), [(A.HorizontalFlip, 150), (A.VerticalFlip, 150), (A.Transpose, 60)])
def test_a_wall_at_30_degrees(scene, transform, degrees):
    down, across = scene([A.OneOf([transform()], p=1)], "gt_field")[0]["gt_field"].numpy()
    angles = np.degrees(np.arctan2(across, down))[np.hypot(down, across) > 0].round() % 180
    assert np.bincount(angles.astype(int)).argmax() == degrees


def test_distances_and_sizes_are_those_of_the_zoomed_crop(scene):
    plain = scene(None, "distances", "sizes")[0]
    zoomed = scene([A.CenterCrop(56, 56), A.Resize(112, 112)], "distances", "sizes")[0]
    assert zoomed["sizes"].min() == pytest.approx(HOUSE.area / 56**2, rel=0.02)
    assert zoomed["distances"].mean() / plain["distances"][:, 4:60, 4:60].mean() == pytest.approx(2, rel=0.01)


def test_empty_corners_are_ignored_even_after_a_crop_and_whatever_the_fill(scene):
    sample = scene([A.CenterCrop(32, 32), A.Rotate((45, 45), fill=9, fill_mask=1, p=1)])[0]
    assert sample["mask"][0, 0] == IGNORE and sample["image"][:, 0, 0].isnan().all()
    assert sample["valid"].float().mean() == pytest.approx(2 * 2**0.5 - 2, abs=0.02)


def test_a_list_of_varying_sizes_gives_one_and_draws_follow_the_seed(scene):
    dataset = scene([A.RandomScale(0.3), A.GaussNoise(p=1)])
    twin, samples = pickle.loads(pickle.dumps(dataset)), []
    for seed, each in (0, dataset), (1, dataset), (0, twin):
        torch.manual_seed(seed)
        samples.append(each[0]["image"].nan_to_num())
    assert torch.equal(samples[0], samples[2]) and not torch.equal(samples[0], samples[1])
    assert samples[0].shape == samples[1].shape


@pytest.mark.parametrize(("dtype", "bands", "top"), [("uint8", 3, 200), ("uint16", 6, 9000), ("float32", 1, 0.5)])
def test_colour_operations_see_their_range_and_nodata_survives(files, scene, dtype, bands, top):
    values = np.random.default_rng(0).uniform(top / 2, top, (bands, SIDE, SIDE)).astype(dtype)
    values[:, :8] = 0
    brighter = A.RandomBrightnessContrast((0.1, 0.1), (0, 0), p=1)
    dataset = scene([brighter], image=files.raster("colour.tif", values, nodata=0))
    preprocessing, image = dataset.measure(), dataset[0]["image"].numpy()
    assert np.isnan(image[:, :8]).all()
    rise = (image - values)[:, 8:] / np.subtract(preprocessing.high, preprocessing.low)[:, None, None]
    assert np.median(rise) == pytest.approx(0.1, abs=0.003) and rise.min() > -1e-6


def test_labels_that_a_dropout_overwrites_are_ignored(scene):
    holes = {"num_holes_range": (8, 8), "hole_height_range": (16, 16), "hole_width_range": (16, 16), "p": 1}
    assert scene([A.CoarseDropout(**holes)])[0]["valid"].all()
    plain, sample = scene(None)[0], scene([A.CoarseDropout(fill_mask=0, **holes)])[0]
    assert not sample["valid"].all() and torch.equal(sample["mask"][sample["valid"]], plain["mask"][sample["valid"]])


@pytest.mark.parametrize(
    "transforms",
    [
        [A.Normalize((0.1, 0.2), (0.3, 0.4)), A.ToTensorV2()],
        [A.ToFloat(), A.ToTensorV2()],
        [A.Compose([A.ToFloat(80), A.Normalize(0.5, 0.25, max_pixel_value=1)]), A.VerticalFlip(p=1), A.ToTensorV2()],
    ],
)
def test_the_network_sees_what_the_list_would_give(scene, transforms):
    dataset = scene(transforms)
    expected = A.Compose(transforms)(image=(np.indices((SIDE, SIDE)) + 1).astype(np.uint16).transpose(1, 2, 0).copy())
    torch.testing.assert_close(Normalize(dataset.measure())(dataset[0]["image"]), expected["image"])


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([A.Normalize(0, 1), A.Normalize(0, 1)], "more than one Normalize"),
        ([A.OneOf([A.Normalize(0, 1)])], "must run on every sample"),
        ([A.Normalize(0, 1, p=0.5)], "must run on every sample"),
        ([A.Normalize(normalization="image")], "prediction can't repeat"),
        ([A.Normalize()], "3 values for `mean`, but the imagery has 2 bands"),
        ([A.OneOf([A.HueSaturationValue()], p=0.001)], "HueSaturationValue fails .* 2 bands"),
        ([A.RandomCrop(65, 65)], "RandomCrop fails on a sample of 64×64"),
        ([A.SelectiveChannelTransform([A.HorizontalFlip()], [0])], "only hold colour operations"),
        ([torch.nn.Identity()], "gpu_augmentation_list"),
    ],
)
def test_lists_that_would_go_wrong_are_refused_at_the_start(scene, transforms, message):
    with pytest.raises(ValueError, match=message):
        scene(transforms).measure()


def test_validation_must_normalise_as_training_does(scene):
    train = scene([A.Normalize(0.5, 0.5)])
    scene([A.ToTensorV2()]).match(train.measure(), train)
    with pytest.raises(ValueError, match="with mean 0, 0 and std 255, 255, but training does with mean 127"):
        scene([A.Normalize(0, 1)]).match(train.measure(), train)


@pytest.mark.parametrize("listed", [None, [A.Resize(32, 16)], [A.CenterCrop(40, 40)], [A.Resize(128, 128)]])
def test_validation_and_prediction_see_the_scale_of_a_resize(scene, files, listed, caplog):
    train, val = scene([A.Resize(32, 16)]), scene(listed)
    preprocessing = train.measure()
    train.match(preprocessing)
    val.match(preprocessing, train)
    predicted = preprocessing.open(files.path("image.tif")).read()
    assert predicted.shape == (2, 32, 16) and train.crop_size == 32
    for dataset in train, val:
        np.testing.assert_allclose(dataset[0]["image"][:, 2:30, 2:14], predicted[:, 2:30, 2:14], atol=1e-3)
    warned = any(record.levelno == logging.WARNING for record in caplog.records)
    assert warned == (listed is not None and listed[0].height != 32)


def test_a_validation_list_that_loses_its_resize_keeps_its_size(scene):
    train, val = scene([A.RandomCrop(32, 32)]), scene([A.Resize(32, 32)])
    val.match(train.measure(), train)
    assert [val[number]["valid"].sum() for number in range(len(val))] == [32 * 32] * 4


def test_a_colour_operation_after_normalize_runs_before_it(scene, caplog):
    gamma, normalize = A.RandomGamma((150, 150), p=1), A.Normalize(0.5, 0.2)
    torch.testing.assert_close(scene([normalize, gamma])[0]["image"], scene([gamma, normalize])[0]["image"])
    assert "RandomGamma comes after Normalize" in caplog.text


@pytest.mark.parametrize("name", ["coco", "pascal_voc", "yolo", "albumentations"])
def test_box_files_are_read_as_usual_or_in_the_declared_format(files, name):
    image = files.image()
    shape, boxes = open_raster(image).read().shape[1:], np.array([[2.0, 3, 12, 14], [20, 18, 30, 29]])
    files.path("index.csv").write_text(f"image,bounding_boxes\n{image.name},boxes.json")
    for saved_as in name, "coco":
        saved = shares = boxes / (shape[::-1] * 2)
        if saved_as != "albumentations":
            saved = A.core.bbox_utils.convert_bboxes_from_albumentations(shares, saved_as, shape)
        files.path("boxes.json").write_text(json.dumps([{"class": 1, "bbox": box} for box in saved.tolist()]))
        dataset = ObjectDetectionDataset(files.path("index.csv"), bbox_params=A.BboxParams(name))
        np.testing.assert_allclose(dataset[0]["objects"].boxes, boxes, atol=1e-4)


def test_bbox_params_drop_what_a_crop_leaves_too_little_of(files):
    boxes = [(2, 2, 12, 12), (12, 20, 32, 28), (4, 14, 8, 18)]
    listed = [{"class": 1, "polygon": list(shapely.box(*box).exterior.coords)} for box in boxes]
    files.path("objects.json").write_text(json.dumps({"objects": listed}))
    files.path("index.csv").write_text(f"image,polygon_lists\n{files.image().name},objects.json")

    def left(limits):
        transforms = [A.Crop(0, 0, 16, 32), A.HorizontalFlip(p=1)]
        dataset = InstanceSegmentationDataset(files.path("index.csv"), augmentation_list=transforms, bbox_params=limits)
        return dataset[0]["objects"].boxes.tolist()

    assert left(None) == [[4, 2, 14, 12], [0, 20, 4, 28], [8, 14, 12, 18]]
    assert left({"min_visibility": 0.3}) == [[4, 2, 14, 12], [8, 14, 12, 18]]
    assert left(A.BboxParams("coco", ["labels"], min_area=20)) == [[4, 2, 14, 12], [0, 20, 4, 28]]
