"""Objects, from scenes and from JSON, and through augmentation."""

import json
import pickle

import kornia.augmentation as K
import numpy as np
import pytest
import shapely
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.features import rasterize
from shapely import affinity
from torch.utils.data import DataLoader, default_collate

import imagery
from imagery import DataError, Objects

WALL = affinity.rotate(shapely.box(14, 18, 40, 30), 30)
GREY = np.full((3, 32, 48), 100, np.uint8)


def on_the_map(*shapes):
    return [affinity.affine_transform(shape, (0.5, 0, 0, -0.5, 500000, 4000000)) for shape in shapes]


def ready(dataset, train=None):
    dataset.match((train or dataset).measure(), train)
    dataset.request({"objects"})
    return dataset


def listed(sample):
    objects = sample["objects"]
    return sorted(zip(objects.labels.tolist(), objects.boxes.round(6).tolist(), strict=True))


def test_a_scene_gives_cut_objects_and_empty_crops_with_classes_from_an_attribute(write_raster, write_vectors):
    shapes = shapely.box(2, 3, 10, 9), shapely.box(26, 10, 40, 20), shapely.box(20, 22, 33, 30)
    image = write_raster("a.tif", np.ones((1, 32, 96), np.uint8))
    labels = write_vectors("a.gpkg", on_the_map(*shapes), kind=["shed", "house", "house"])
    area = write_vectors("area.gpkg", on_the_map(shapely.box(0, 0, 96, 32)))
    dataset = ready(imagery.SceneDataset(image, labels, crop_size=32, class_field="kind", area=area))
    assert dataset.class_names == ["background", "house", "shed"]
    assert listed(dataset[0]) == [(1, [20, 22, 32, 30]), (1, [26, 10, 32, 20]), (2, [2, 3, 10, 9])]
    assert listed(dataset[1]) == [(1, [0, 10, 8, 20])]  # The other house leaves only a sliver here.
    batch = next(iter(DataLoader(dataset, 3)))
    assert list(map(len, batch["objects"])) == [3, 1, 0] and batch["valid"].all() and not batch["image"].isnan().any()

    only_sheds = imagery.SceneDataset(image, labels, crop_size=32, class_field="kind", area=area, where="kind='shed'")
    assert listed(ready(only_sheds, dataset)[0]) == [(2, [2, 3, 10, 9])]


def test_ground_that_does_not_count_is_neither_seen_nor_labelled(write_raster, write_vectors):
    labels = write_vectors("a.gpkg", on_the_map(shapely.box(4, 4, 20, 12), shapely.box(18, 20, 28, 28)))
    area = write_vectors("area.gpkg", on_the_map(shapely.box(0, 0, 14, 32)))
    sample = ready(imagery.SceneDataset(write_raster("a.tif", GREY), labels, crop_size=32, area=area))[0]
    assert listed(sample) == [(1, [4, 4, 14, 12])]
    assert sample["image"][..., 14:].isnan().all() and not sample["image"][..., :14].isnan().any()


def test_the_patches_of_a_class_raster_are_objects(write_raster):
    mask = np.zeros((32, 48), np.uint8)
    mask[2:9, 3:12], mask[2:9, 12:20], mask[20:30, 30:41] = 1, 2, 1
    sample = ready(imagery.SceneDataset(write_raster("a.tif", GREY), write_raster("m.tif", mask), crop_size=48))[0]
    assert listed(sample) == [(1, [3, 2, 12, 9]), (1, [30, 20, 41, 30]), (2, [12, 2, 20, 9])]


def test_masks_are_gdals_with_holes_parts_and_overlaps():
    yard = shapely.Point(20.2, 20.3).buffer(15).difference(shapely.Point(20, 20).buffer(6))
    shapes = [WALL, yard, shapely.MultiPolygon([shapely.box(1, 1, 5, 5), shapely.box(40, 30, 60, 50)])]
    for mask, shape in zip(Objects.of(shapes).masks(40, 50), shapes, strict=True):
        assert (mask == rasterize([shape], (40, 50))).all()
    assert Objects.of([]).masks(4, 5).shape == (0, 4, 5)


@settings(max_examples=30, deadline=None)
@given(st.integers(3, 90), st.integers(3, 12), st.booleans())
def test_rings_have_one_winding_and_fit_the_limit(corners, limit, backwards):
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)[:: -1 if backwards else 1]
    shape = shapely.Polygon(np.column_stack([np.cos(angles), np.sin(angles)]) * 30)
    (ring,), (count,) = Objects.of([shape.segmentize(9)]).rings(limit)
    assert 3 <= count <= limit and shapely.LinearRing(ring[:count]).is_ccw
    assert count == corners or corners > limit


@pytest.mark.parametrize(
    "operations",
    [
        lambda: [K.RandomHorizontalFlip(), K.RandomVerticalFlip(), K.RandomRotation90((1, 3))],
        lambda: [K.RandomRotation(180.0, p=1), K.RandomGaussianNoise(std=1e-4, p=1), K.RandomCrop((30, 36))],
        lambda: [K.RandomAffine(40, (0.4, 0.4), (0.7, 1.5), 10, p=1), K.RandomHorizontalFlip()],
        lambda: [K.RandomPerspective(0.4, p=1)],
        lambda: [K.Resize((90, 70))],
    ],
)
def test_objects_move_with_the_image(operations):
    torch.manual_seed(0)
    objects = Objects.of([WALL], [2])
    fine = Objects.of([affinity.scale(WALL, 8, 8, origin=(0, 0))]).masks(384, 384)
    image = torch.nn.functional.avg_pool2d(torch.from_numpy(fine).float(), 8)
    batch = default_collate([{"image": image, "objects": objects}] * 8)
    bands = imagery.Preprocessing(("a",), "float32", (0,), (1,), (0,), (1,))
    moved = imagery.BatchAugmentation(operations(), bands)(batch)
    assert batch["objects"][0] is objects and objects.polygons[0] == WALL
    for picture, found in zip(moved["image"][:, 0].nan_to_num().numpy(), moved["objects"], strict=True):
        (shape,), (rows, cols) = found.polygons, np.indices(picture.shape) + 0.5
        centre = shapely.Point(np.average(cols, weights=picture), np.average(rows, weights=picture))
        assert shape.centroid.distance(centre) < 0.15 and shape.area == pytest.approx(picture.sum(), rel=0.03)
        assert found.boxes.tolist() == [list(shape.bounds)] and found.labels.tolist() == [2]


def test_a_warp_that_objects_cannot_follow_is_refused():
    bands = imagery.Preprocessing(("a",), "float32", (0,), (1,), (0,), (1,))
    with pytest.raises(ValueError, match="RandomElasticTransform bends"):
        imagery.BatchAugmentation([K.RandomElasticTransform(p=0)], bands)(
            {"image": torch.zeros(1, 1, 48, 48), "objects": [Objects.of([WALL])]}
        )


@pytest.fixture
def coco(write_raster, tmp_path):
    def write(annotations, name="train.json", encoding="utf-8", **changes):
        for image in "ab":
            write_raster(f"images/{image}.png", GREY, crs=None, transform=None)
        content = {
            "images": [
                {"id": i, "file_name": f"images/{n}.png", "width": 48, "height": 32} for i, n in enumerate("ab")
            ],
            "categories": [{"id": 7, "name": "shed"}, {"id": 0, "name": "cafe\u0301"}],
            "annotations": [{"id": i, "image_id": 0, "category_id": 7, **each} for i, each in enumerate(annotations)],
        }
        text = json.dumps(content | changes, indent=1, ensure_ascii=False).replace("\n", "\r\n")
        (tmp_path / name).write_bytes(text.encode(encoding))
        return imagery.CocoDataset(tmp_path / name)

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco_boxes_polygons_and_crowds(coco, encoding):
    two_parts = [[20, 2, 30, 2, 30, 8], [34, 2, 40, 2, 40, 12, 34, 12]]
    annotations = [
        {"bbox": [2, 3, 10, 6], "segmentation": [], "category_id": 0},
        {"segmentation": two_parts},
        {"bbox": [0, 20, 24, 12], "iscrowd": 1},
        {"bbox": [4, 22, 6, 6]},
        {"bbox": [5, 5, 0, 4]},
    ]
    dataset = pickle.loads(pickle.dumps(ready(coco(annotations, encoding=encoding))))
    assert dataset.class_names == ["background", "café", "shed"] and dataset.check() == []
    assert listed(dataset[0]) == [(1, [2, 3, 12, 9]), (2, [4, 22, 10, 28]), (2, [20, 2, 40, 12])]
    assert dataset[0]["objects"].polygons[1].area == 30 + 60
    assert dataset[0]["image"][0].isnan().sum() == 24 * 12 - 36
    assert listed(dataset[1]) == []


def test_coco_run_lengths_are_those_of_pycocotools(coco):
    codec = pytest.importorskip("pycocotools.mask")
    mask = rasterize([WALL.difference(shapely.Point(27, 24).buffer(3))], (32, 48), dtype="uint8")
    packed = {"size": [32, 48], "counts": codec.encode(np.asfortranarray(mask))["counts"].decode()}
    dataset = ready(coco([{"segmentation": packed}, {"segmentation": {"size": [32, 48], "counts": [33, 3, 1500]}}]))
    first, second = dataset[0]["objects"].masks(32, 48)
    assert (first == mask).all() and np.argwhere(second).tolist() == [[1, 1], [2, 1], [3, 1]]


def test_coco_validation_classes_are_matched_by_name(coco):
    train = ready(coco([{"bbox": [2, 3, 10, 6]}]))
    val = coco([{"bbox": [2, 3, 10, 6], "category_id": 1}], "val.json", categories=[{"id": 1, "name": "shed"}])
    assert listed(ready(val, train)[0]) == listed(train[0]) == [(2, [2, 3, 12, 9])]


@pytest.mark.parametrize(
    ("annotation", "changes", "message"),
    [
        ({}, {}, "annotation 0 of images/a.png has no 'bbox'"),
        ({"bbox": [1, 2, 3]}, {}, "annotation 0 of images/a.png is not of the expected form"),
        ({"bbox": [1, 2, None, 4]}, {}, "no number"),
        ({"bbox": [9, 9, -3, 4]}, {}, r"\[x, y, width, height\]"),
        ({"bbox": [500000, 4000000, 5, 5]}, {}, "must be the image's pixels"),
        ({"bbox": [1, 2, 3, 4], "image_id": 9}, {}, "the image 9, which is not listed"),
        ({"bbox": [1, 2, 3, 4], "category_id": 9}, {}, "label value 9"),
        ({"segmentation": {"size": [32, 48], "counts": [5, 5]}}, {}, "cover 10 pixels"),
        (
            {"bbox": [1, 2, 3, 4]},
            {"images": [{"id": 0, "file_name": "images/a.png", "width": 96, "height": 64}]},
            "96, 64",
        ),
        ({"bbox": [1, 2, 3, 4]}, {"images": [{"id": 0, "file_name": "images/a.png"}] * 2}, "the same id"),
    ],
)
def test_bad_coco_is_named(coco, annotation, changes, message):
    with pytest.raises(DataError, match=message):
        ready(coco([annotation], **changes))


@pytest.fixture
def index(write_raster, tmp_path):
    mask = np.zeros((32, 48), np.uint8)
    mask[3:9, 2:12], mask[6:9, 2:6], mask[10:20, 20:30] = 255, 0, 255
    write_raster("a.tif", GREY), write_raster("m.tif", mask)
    triangle = [[2, 3], [12, 3], [12, 9]]
    files = {
        "boxes": [{"class": 0, "bbox": [2, 3, 10, 6]}, {"class": 4, "bbox": [20, 10, 10, 10]}],
        "polygons": {"imgWidth": 48, "imgHeight": 32, "objects": [{"class": "house", "polygon": triangle}]},
        "one": {"polygon": triangle},
        "none": [],
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content), "utf-8-sig")

    def write(*lines):
        (tmp_path / "index.csv").write_text("\n".join(lines))
        return tmp_path / "index.csv"

    return write


def test_indexed_boxes_where_0_is_a_class(index):
    path = index("bounding_boxes,image,polygon_lists", "boxes.json,a.tif,", "none.json,a.tif,")
    dataset = ready(imagery.ObjectDetectionDataset(path, bbox_params={"format": "coco"}))
    assert dataset.class_names == ["background", "0", "4"]
    assert [listed(dataset[0]), listed(dataset[1])] == [[(1, [2, 3, 12, 9]), (2, [20, 10, 30, 20])], []]


def test_indexed_instances_come_from_polygons_or_from_the_mask_in_each_box(index):
    path = index("image,polygon_mask,bounding_boxes,polygon_lists", "a.tif,m.tif,boxes.json,", "a.tif,,,polygons.json")
    dataset = ready(imagery.InstanceSegmentationDataset(path))
    assert [shapely.area(dataset[row]["objects"].polygons).tolist() for row in (0, 1)] == [[48, 100], [30]]
    with pytest.raises(DataError, match="needs `polygon_lists`, or `bounding_boxes` and a mask"):
        imagery.InstanceSegmentationDataset(index("image,bounding_boxes", "a.tif,boxes.json")).measure()


def test_indexed_crops_of_one_polygon(index, tmp_path):
    path = index("image,mask,scale_h,original_polygon_wkt", 'a.tif,one.json,1.5,"POLYGON ((0 0, 1 0, 1 1, 0 0))"')
    dataset = ready(imagery.PolygonRNNDataset(path, sequence_length=60, dataset_type="train"))
    assert listed(dataset[0]) == [(1, [2, 3, 12, 9])]
    (tmp_path / "one.json").write_text('{"polygon": [[2, 3],')
    assert any("one.json is not JSON" in problem for problem in imagery.PolygonRNNDataset(path).check())
