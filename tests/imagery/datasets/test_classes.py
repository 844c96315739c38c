"""Label values never change their meaning in silence."""

import numpy as np
import pytest

from imagery import DataError, SceneDataset

FIVE = ["water", "forest", "field", "road", "town"]


def dataset(files, *masks, folder="train", mask_options=None, **options):
    for number, values in enumerate(masks):
        files.image(f"{folder}/images/{number}.tif", at=(100 * number, 0))
        files.mask(f"{folder}/masks/{number}.tif", values, at=(100 * number, 0), **mask_options or {})
    return SceneDataset(files.path(f"{folder}/images"), files.path(f"{folder}/masks"), crop_size=32, **options)


def stripes(sample):
    row = sample["mask"][0].numpy()
    return row[np.append(True, row[1:] != row[:-1])].tolist()


def test_a_tile_with_two_of_five_classes_keeps_their_numbers(files):
    assert stripes(dataset(files, [0, 3], classes=FIVE)[0]) == [0, 3]


def test_a_stray_value_names_the_file_and_the_value(files):
    with pytest.raises(DataError, match=r"1\.tif holds the label value 7\b"):
        dataset(files, [0, 3], [0, 7], classes=FIVE).measure()


@pytest.mark.parametrize("nodata", [None, 0])
@pytest.mark.parametrize("classes", [None, ["roof"], ["ground", "roof"], {255: "roof"}])
def test_masks_of_0_and_255_keep_their_buildings_and_their_background(files, classes, nodata):
    data = dataset(files, [0, 255], [0], classes=classes, mask_options={"nodata": nodata})
    assert stripes(data[0]) == [0, 1] and data.label_values == [0, 1]


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ([[0, 1], [0, 255]], {}, r"1\.tif holds 255, which may mark objects"),
        ([[0, 255]], {"classes": {0: "ground", 1: "roof"}}, "holds 255, which may mark objects"),
        ([[0, 255]], {"mask_options": {"nodata": 255}}, "no pixel of foreground.*declares 255 as nodata"),
        ([[0, 255]], {"ignore_index": 255}, "no pixel of foreground"),
        ([[1]], {}, "no pixel of background"),
    ],
)
def test_labels_that_would_lose_a_class_are_refused(files, masks, options, message):
    with pytest.raises(DataError, match=message):
        dataset(files, *masks, **options).measure()


@pytest.mark.parametrize(
    ("masks", "options", "expected"),
    [
        ([[0, 255], [0, 1, 255]], {}, [0, 255]),
        ([[0, 255], [0, 1]], {"ignore_index": 255}, [0, 255]),
        ([[0, 255], [0, 1]], {"classes": {1: "roof", 255: "roof"}}, [0, 1]),
        ([[0, 255], [1, 2]], {}, [0, 255]),
        ([[0, 1, 255]], {"classes": {0: "a", 1: "b", 255: "c"}}, [0, 1, 2]),
        ([[0, 255]], {"classes": {255: "roof"}, "mask_options": {"nodata": 255}}, [0, 1]),
    ],
)
def test_what_255_means(files, masks, options, expected):
    assert stripes(dataset(files, *masks, **options)[0]) == expected


def test_a_255_that_the_survey_missed_is_not_ignored(files, monkeypatch):
    monkeypatch.setattr("imagery.site_dataset.WINDOWS_FOR_VALUES", 1)
    data = dataset(files, [0, 1], [0, 255])
    with pytest.raises(DataError, match="holds the label value 255"):
        list(data)


def test_a_nodata_of_0_is_ignored_in_land_cover_unless_it_is_named(files):
    tagged = {"mask_options": {"nodata": 0}}
    data = dataset(files, [0, 1, 2, 8], **tagged)
    assert stripes(data[0]) == [255, 0, 1, 2] and data.label_values == [1, 2, 8]
    assert stripes(dataset(files, [0, 1, 2], classes={0: "a", 1: "b", 2: "c"}, **tagged)[0]) == [0, 1, 2]


def test_palette_masks_keep_their_indices(files):
    palette = {0: (0, 0, 0), 1: (255, 0, 0), 2: (9, 9, 9), 3: (0, 0, 255)}
    assert stripes(dataset(files, [3, 1, 0], classes=FIVE, mask_options={"palette": palette})[0]) == [3, 1, 0]


def test_values_share_a_name_or_are_ignored_whatever_their_order_and_spelling(files):
    classes = {"40": "forest", 99: "ignore", 10.0: "water", 41: "forest"}
    data = dataset(files, [41, 10, 40, 99], classes=classes)
    assert stripes(data[0]) == [1, 0, 1, 255]
    assert (data.class_names, data.label_values) == (["water", "forest"], [10, 40])
    assert data.class_counts().tolist() == [8 * 32, 16 * 32]


def test_large_codes_and_missing_classes_are_numbered_as_in_training(files):
    wide = {"mask_options": {"dtype": np.int32}}
    train, val = dataset(files, [-3, 111, 367, 70_000], **wide), dataset(files, [70_000, 367], folder="val", **wide)
    val.match(train.measure(), train)
    assert stripes(val[0]) == [3, 2] and val.label_values == train.label_values == [-3, 111, 367, 70_000]


def test_validation_labels_with_other_codes_are_matched_by_name(files):
    train = dataset(files, [1, 2, 3], classes={1: "a", 2: "b", 3: "c"})
    val = dataset(files, [5, 6], folder="val", classes={5: "c", 6: "a"})
    val.match(train.measure(), train)
    assert stripes(val[0]) == [2, 0]
    odd = dataset(files, [5, 6], folder="odd", classes={5: "c", 6: "lava"})
    odd.match(train.measure(), train)
    with pytest.raises(DataError, match="training data has no class lava"):
        odd[0]


def test_validation_masks_of_0_and_255_are_never_erased(files):
    train, val = dataset(files, [0, 1]), dataset(files, [0, 255], folder="val")
    val.match(train.measure(), train)
    assert stripes(val[0]) == [0, 1]
    train = dataset(files, [0, 1, 255], folder="other")
    val.match(train.measure(), train)
    with pytest.raises(DataError, match="holds 255, which may mark objects"):
        val[0]


def test_a_smoothed_mask_is_not_taken_for_many_classes(files):
    mask = files.raster("mask.tif", np.arange(1024).reshape(32, 32).astype(np.uint8))
    with pytest.raises(DataError, match="255 different values"):
        SceneDataset(files.image(), mask).measure()


def test_text_values_are_classes_and_gaps_between_them_are_ignored(files):
    boxes = [(0, 0, 8, 32), (12, 0, 20, 32), (20, 0, 26, 32), (26, 0, 32, 32)]
    labels = files.vectors("cover.gpkg", boxes, kind=["water", "oak ", "pine", None])
    data = SceneDataset(files.image(), labels, crop_size=32, class_field="kind")
    assert data.class_names == ["oak", "pine", "water"] and stripes(data[0]) == [2, 255, 0, 1, 255]
    named = {"oak": "forest", "pine": "forest", "water": "water", 0: "background"}
    data = SceneDataset(files.image(), labels, named, 32, class_field="kind")
    assert data.class_names == ["background", "forest", "water"] and stripes(data[0]) == [2, 0, 1, 255]
    with pytest.raises(DataError, match=r"cover\.gpkg holds the label value 'pine'"):
        SceneDataset(files.image(), labels, {"oak": "forest", "water": "water"}, class_field="kind").measure()


def test_a_pond_drawn_under_its_forest_stays_a_pond(files):
    labels = files.vectors("cover.gpkg", [(8, 0, 16, 8), (0, 0, 32, 32)], code=[2, 1])
    assert stripes(SceneDataset(files.image(), labels, crop_size=32, class_field="code")[0]) == [0, 1, 0]


def test_an_ignored_polygon_has_no_edge(files):
    labels = files.vectors("roofs.gpkg", [(2, 2, 10, 10), (20, 20, 28, 28)], kind=["house", "ruin"])
    classes = {"house": "roof", "ruin": "ignore"}
    data = SceneDataset(files.image(), labels, classes, 32, class_field="kind", area=files.everywhere())
    data.request({"gt_polygons_image"})
    sample = data[0]
    assert sample["mask"].diagonal()[[5, 15, 25]].tolist() == [1, 0, 255]
    assert sample["gt_polygons_image"][1, 2, 5] == 1 and not sample["gt_polygons_image"][:, 14:].any()


def test_several_classes_need_a_field_and_have_no_frame_field(files):
    with pytest.raises(DataError, match="class_field"):
        SceneDataset(files.image(), files.vectors("a.gpkg", [(0, 0, 9, 9)]), FIVE).measure()
    with pytest.raises(DataError, match="need one class of objects"):
        dataset(files, [0, 1, 2]).request({"gt_field"})


@pytest.mark.parametrize("greys", [[0, 128, 255], [0, 2, 253, 255]])
def test_white_among_greys_is_not_ignored_unasked(files, greys):
    with pytest.raises(DataError, match=r"0\.tif holds 255 among .* shades of grey"):
        dataset(files, greys).measure()
    assert stripes(dataset(files, greys, ignore_index=255)[0])[-1] == 255


def test_ignore_and_background_in_any_letter_case(files):
    data = dataset(files, [0, 1, 9], classes={0: "Roof", 1: "Background", 9: "IGNORE"})
    assert data.class_names == ["background", "Roof"] and stripes(data[0]) == [1, 0, 255]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": {0: False, 1: True}}, "in quotes"),
        ({"classes": {True: "roof"}}, "in quotes"),
        ({"ignore_index": [0, 3]}, "one value"),
    ],
)
def test_settings_that_would_be_misread_are_refused(files, options, message):
    with pytest.raises(ValueError, match=message):
        dataset(files, [0, 1], **options)
