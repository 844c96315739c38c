"""What the files hold, and that datasets read them as they would read the scene."""

import json
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import shapely
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO

import imagery
from engine import prepare as command
from engine import train

COURTYARD = shapely.box(4, 4, 28, 28) - shapely.box(12, 12, 20, 20)
# It crosses the border between two tiles, and its long walls lie 30° from the columns' direction.
SLANTED = shapely.affinity.rotate(shapely.box(20, 38, 56, 50), 30)


def read(path):
    with rasterio.open(path) as file:
        return file.read(1)


def test_masks_have_the_stated_formats(files, prepare, out):
    labels = files.vectors("labels.geojson", [COURTYARD, SLANTED], crs="EPSG:4326")
    prepare(files.image(shape=(64, 64)), labels, tile_size=64)
    polygon, boundary, vertex, angle, distance, size = (
        read(out / f"{name}_masks" / "image_r0c0.tif")
        for name in ("polygon", "boundary", "vertex", "crossfield", "distance", "size")
    )
    rows, cols = np.indices((64, 64)) + 0.5
    assert np.array_equal(polygon, shapely.contains_xy(COURTYARD | SLANTED, cols, rows))
    assert {each.dtype.name for each in (polygon, boundary, vertex, angle)} == {"uint8"}
    assert set(np.unique([boundary, vertex])) == {0, 255}
    assert boundary[12, 16] == vertex[12, 12] == 255  # The hole's.
    assert not angle[boundary == 0].any()
    assert (angle[16, 4], angle[49, 34]) == (0, 255 * 60 / 180)
    assert distance.dtype == size.dtype == np.float32
    to_slanted = np.hypot(rows - 16.5, cols - 16.5)[shapely.contains_xy(SLANTED, cols, rows)].min()
    assert distance[16, 16] == pytest.approx((4 + to_slanted) / 128)
    assert (size[6, 6], size[16, 16]) == (COURTYARD.area / 64**2, 1)


@pytest.mark.parametrize("kind", ["vectors", "raster", "resampled"])
def test_samples_are_the_scenes(files, prepare, out, kind):
    pixels = np.random.default_rng(0).integers(1, 4000, (5, 64, 64)).astype(np.int16)
    pixels[:, 40:, :9] = 0
    image = files.raster("image.tif", pixels, nodata=0)
    with rasterio.open(image, "r+") as file:
        file.scales, file.offsets, file.descriptions = [1e-4] * 5, [-0.1] * 5, ["B2", "B3", "B4", "B8", "B11"]
    labels = files.vectors("labels.gpkg", [COURTYARD, SLANTED, (28, 4, 40, 20)])
    if kind == "raster":
        labels = files.raster("mask.tif", np.uint8(255) * shapely.contains_xy(SLANTED, *np.indices((64, 64))))
    options = {"area": "all", "ignore": files.vectors("ignore.gpkg", [(50, 0, 64, 9)])}
    options |= {"pixel_size": 2} if kind == "resampled" else {}
    prepare(image, labels, **options)

    scene = imagery.SceneDataset(image, labels, crop_size=32, **options)
    tiles = imagery.FrameFieldSegmentationDataset(out / "index.csv")
    for dataset in scene, tiles:
        dataset.request({"gt_polygons_image", "gt_field", "distances", "sizes"})
    assert tiles.measure().band_names == scene.measure().band_names
    for ours, theirs in zip(tiles, scene, strict=True):
        rounding = 0.6e-4 if kind == "resampled" else 0
        torch.testing.assert_close(ours["image"], theirs["image"], equal_nan=True, atol=rounding, rtol=0)
        assert torch.equal(ours["mask"], theirs["mask"])
        torch.testing.assert_close(ours["gt_polygons_image"], theirs["gt_polygons_image"], atol=0.51 / 255, rtol=0)
        alignment = (ours["gt_field"] * theirs["gt_field"]).sum(0).abs()
        assert (alignment[ours["gt_polygons_image"][1] > 0] > np.cos(np.pi / 500)).all()
        for key in "distances", "sizes":
            torch.testing.assert_close(ours[key], theirs[key])


@pytest.mark.parametrize(("name", "channel"), [("polygon", 0), ("boundary", 1), ("vertex", 2)])
def test_an_edited_mask_is_what_training_reads(files, prepare, out, name, channel):
    prepare(files.image(shape=(64, 64)), files.vectors("labels.gpkg", [SLANTED]), tile_size=64)
    with rasterio.open(out / f"{name}_masks/image_r0c0.tif", "r+") as file:
        file.write(np.ones((8, 8), np.uint8), 1, window=((0, 8), (0, 8)))
    targets = imagery.FrameFieldSegmentationDataset(out / "index.csv")[0]["gt_polygons_image"]
    assert targets[:, 4, 4].tolist() == np.eye(3)[channel].tolist()


def test_the_printed_config_scores_as_the_scene_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    town = imagery.write_town(tmp_path / "town", width=128, train_height=64, val_height=64)
    for image, share in (town.train, "0"), (town.val, "1"):
        capsys.readouterr()
        options = ["--tile-size", "64", "--area", "all", "--validation", share, "--workers", "1"]
        assert command.main([str(image), str(town.buildings), "-o", "tiles", *options]) == 0
    scene = {"_target_": "imagery.SceneDataset", "labels": str(town.buildings), "crop_size": 64, "area": "all"}
    network = {"encoder_name": "tu-test_resnet", "encoder_weights": None, "encoder_depth": 3}
    network |= {"_target_": "segmentation_models_pytorch.Unet", "decoder_channels": [8, 8, 8]}
    common = {"model": {"_target_": "models.FrameFieldModel", "segmentation_model": network}}
    common |= {"trainer": {"max_epochs": 1, "accelerator": "cpu"}, "hyperparameters": {"batch_size": 2}}
    datasets = {
        "on_tiles": yaml.safe_load(capsys.readouterr().out),
        "on_scene": {f"{split}_dataset": {**scene, "images": str(getattr(town, split))} for split in ("train", "val")},
    }
    scores = []
    for name, blocks in datasets.items():
        (tmp_path / "cfg.yaml").write_text(yaml.safe_dump({**common, **blocks, "output_dir": name}))
        assert train.main(["cfg.yaml"]) == 0
        summary = json.loads((tmp_path / name / "summary.json").read_text())
        scores.append([summary[key] for key in ("loss/train", "loss/val", "iou/val")])
    assert scores[0] == pytest.approx(scores[1], rel=5e-3)


def test_each_pixel_with_data_counts_once(files, prepare, rows, out, times_counted):
    pixels = (np.indices((70, 45)) + 1).astype(np.uint16)
    pixels[:, :40, :36] = 0
    prepare(files.raster("image.tif", pixels, nodata=0), files.vectors("labels.gpkg", [SLANTED]))
    assert len(rows()) == 5
    assert np.array_equal(times_counted(imagery.SegmentationDataset(out / "index.csv"), (70, 45)), pixels[0] > 0)


def test_classes_keep_their_values_and_names(files, prepare):
    labels = files.vectors("cover.gpkg", [(0, 0, 8, 32), (8, 0, 20, 32), (20, 0, 30, 32)], code=[10, 300, 70])
    classes = {10: "no", 70: "1e3", 300: 'água, "deep"'}
    report = prepare(files.image(), labels, class_field="code", classes=classes)
    block = yaml.safe_load(report.advice)["train_dataset"]
    assert block.pop("_target_") == "imagery.SegmentationDataset"
    tiles = imagery.SegmentationDataset(**block)
    assert dict(zip(tiles.label_values, tiles.class_names, strict=True)) == classes
    assert tiles[0]["mask"][0].tolist() == [0] * 8 + [2] * 12 + [1] * 10 + [255] * 2
    with pytest.raises(ValueError, match="need one class of objects"):
        prepare(files.image(), labels, class_field="code", masks=["boundary"])


def test_objects_keep_their_holes_in_every_format(files, prepare, out):
    hook = shapely.box(8, 40, 44, 60) - shapely.box(8, 46, 38, 54)  # A tile's border cuts it into two arms.
    labels = files.vectors("labels.gpkg", [COURTYARD, hook, (50, 4, 52, 6)])
    prepare(files.image(shape=(64, 64)), labels, objects=["boxes", "coco"], min_area=5)
    assert json.loads((out / "bounding_boxes/image_r0c0.json").read_text()) == [{"class": 1, "bbox": [4, 4, 24, 24]}]
    areas = [[512], [], [288], [192]]
    for dataset in imagery.InstanceSegmentationDataset(out / "index.csv"), imagery.CocoDataset(out / "index.coco.json"):
        assert [shapely.area(sample["objects"].polygons).tolist() for sample in dataset] == areas
    coco = COCO(out / "index.coco.json")
    assert [coco.annToMask(each).sum() for each in coco.anns.values()] == [512, 288, 192]


def test_tiles_are_copied_only_to_blank_what_a_detector_must_not_learn(files, prepare, rows, out):
    images = [files.image("out/images/=a.tif"), files.image("out/images/b.tif", at=(32, 0))]
    labels, area = files.vectors("labels.gpkg", [COURTYARD]), files.vectors("area.gpkg", [(0, 0, 48, 32)])
    before = [image.read_bytes() for image in images]
    prepare(out, labels, tile_size=None, area=area)
    assert [row["image"] for row in rows()] == ["./images/=a.tif", "./images/b.tif"]
    prepare(out, labels, tile_size=None, area=area, objects=["boxes"])
    assert [row["image"] for row in rows()] == ["./images/=a.tif", "images/images_b.tif"]
    assert imagery.ObjectDetectionDataset(out / "index.csv")[1]["image"].isnan().float().mean() == 0.5
    assert [image.read_bytes() for image in images] == before


def test_the_contact_sheet_shows_outlines_where_they_are(files, prepare):
    report = prepare(files.image(shape=(256, 256)), files.vectors("labels.gpkg", [(50, 20, 150, 60)]), tile_size=256)
    sheet = np.asarray(Image.open(report.contact_sheet))[30:286, 8:264]
    rows, cols = np.nonzero((sheet == (0, 255, 255)).all(axis=2))
    assert (cols.min(), rows.min(), cols.max(), rows.max()) == (50, 20, 149, 59)


def test_torch_is_never_imported(files, out):
    arguments = [
        str(files.image()),
        str(files.vectors("labels.gpkg", [COURTYARD])),
        "-o",
        str(out),
        "--objects",
        "coco",
    ]
    script = f"import sys; from engine.prepare import main; sys.exit(main({arguments}) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tile-size", "0"], "tile size must be from 8"),
        (["--validation", "20"], "from 0 to 1"),
        (["--classes", "1=a", "1=b"], "each value once"),
        (["--index", "index.txt"], "must be a .csv"),
        (["--class-field", "kind"], "kind"),
    ],
)
def test_mistakes_are_named(files, out, capsys, options, message):
    arguments = [str(files.image()), str(files.vectors("labels.gpkg", [COURTYARD])), "-o", str(out)]
    assert command.main([*arguments, *options]) == 2
    assert message in capsys.readouterr().err
