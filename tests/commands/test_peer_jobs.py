"""The peer's modes that predict and that build masks."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
import yaml

from engine import cli
from imagery import VectorWriter, read_vectors

CRS = "EPSG:32633"
SHED, HOUSE = (4, 4, 10, 10), (20, 12, 50, 52)  # Top, left, bottom, right.


def peer(name, **arguments):
    return {"_target_": f"pytorch_segmentation_models_trainer.tools.{name}", **arguments}


def on_ground(box, west=0):
    top, left, bottom, right = box
    return shapely.box(5e5 + west + left / 2, 4e6 - bottom / 2, 5e5 + west + right / 2, 4e6 - top / 2)


def mask_of(*boxes):
    mask = np.zeros((64, 64), np.uint8)
    for top, left, bottom, right in boxes:
        mask[top:bottom, left:right] = 1
    return mask


def band(path):
    with rasterio.open(path) as file:
        return file.read(1)


def run(tree, command="train"):
    Path("job.yaml").write_text(yaml.safe_dump(tree))
    return cli.main([command, "job.yaml"])


@pytest.fixture(autouse=True)
def images(folder, tmp_path_factory, monkeypatch):
    """Two towns and an empty field, far apart. The shed is dimmer than the house."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "peer-exports"))
    Path("images/east").mkdir(parents=True)
    town = 255 * mask_of(HOUSE) + 140 * mask_of(SHED)
    for name, west, values in ("a", 0, town), ("east/b", 1000, town), ("field", 2000, mask_of()):
        place = {"crs": CRS, "transform": rasterio.Affine(0.5, 0, 5e5 + west, 0, -0.5, 4e6)}
        with rasterio.open(f"images/{name}.tif", "w", width=64, height=64, count=3, dtype="uint8", **place) as file:
            file.write(np.stack([values] * 3))


@pytest.fixture
def job():
    """The logit is 8 × (red / 255 − 0.5): 4 on the house, and 0.39 on the shed, whose probability is 0.6."""
    weights = {"model.weight": torch.tensor([8.0, 0, 0]).view(1, 3, 1, 1), "model.bias": torch.tensor([-4.0])}
    model = {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 1, "kernel_size": 1}
    config = {"model": model, "train_dataset": {"input_csv_path": "gone.csv"}}
    torch.save({"state_dict": weights, "hyper_parameters": {"cfg": config}}, "peer.ckpt")
    return {
        "mode": "predict",
        "checkpoint_path": "peer.ckpt",
        "inference_image_reader": peer("FolderImageReaderProcessor", folder_name="images"),
        "inference_processor": peer("SingleImageInfereceProcessor", model_input_shape=[48, 48], step_shape=[32, 32]),
        "inference_threshold": 0.5,
    }


def polygonizer(kind="Simple", writer=None, **config):
    writer = writer or peer("VectorFileDataWriter", output_file_path="out/roofs.gpkg")
    return peer(f"{kind}PolygonizerProcessor", config=config, data_writer=writer)


def test_a_config_that_names_no_output_gets_ours(job):
    job |= {"optimizer": {"lr": "???"}, "callbacks": {"bar": {"_target_": "lightning.ProgressBar"}, "off": None}}
    assert run(job) == 0
    assert (band("predictions/b.tif") == mask_of(SHED, HOUSE)).all()
    assert len(read_vectors("predictions/a.gpkg")) == 2


@pytest.mark.parametrize(("threshold", "boxes"), [(0.5, (SHED, HOUSE)), (0.7, (HOUSE,))])
def test_the_threshold_is_a_probability(job, threshold, boxes):
    job["inference_image_reader"] = peer("SingleImageReaderProcessor", file_name="images/a.tif")
    job["export_strategy"] = peer("RasterExportInferenceStrategy", output_file_path="out/mask.tif")
    assert run(job | {"inference_threshold": threshold}) == 0
    assert (band("out/mask.tif") == mask_of(*boxes)).all()


def test_rasters_beside_their_images_are_not_read_again(job):
    job["inference_image_reader"]["recursive"] = False
    job["export_strategy"] = peer("MultipleRasterExportInferenceStrategy", output_folder="images", output_basename="m")
    assert run(job) == run(job) == 0
    names = sorted(path.name for path in Path("images").glob("*.tif"))
    assert names == ["a.tif", "field.tif", "seg_a_m.tif", "seg_field_m.tif"]


def test_one_output_file_loses_neither_a_result_nor_an_image(job, capsys):
    job["export_strategy"] = peer("RasterExportInferenceStrategy", output_file_path="out/m.tif")
    assert run(job) == 0
    assert sorted(path.name for path in Path("out").glob("*.tif")) == ["a_m.tif", "b_m.tif", "field_m.tif"]
    job["inference_image_reader"] = peer("SingleImageReaderProcessor", file_name="images/a.tif")
    job["export_strategy"]["output_file_path"] = "images/a.tif"
    assert run(job) == 2
    assert "is one of the images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "config"),
    [("Simple", {"min_area": 50}), ("ACM", {"seg_threshold": 0.8}), ("ASM", {"data_level": 0.7, "tolerance": 22})],
)
def test_all_images_give_one_layer_with_no_duplicates(job, kind, config):
    """Each setting is enough to drop the shed."""
    job["polygonizer"] = polygonizer(kind, lr=0.001, gamma=0.0001, **config)
    assert run(job) == run(job) == 0
    found = read_vectors("out/roofs.gpkg").polygons
    assert len(found) == 2
    assert (shapely.hausdorff_distance(found, [on_ground(HOUSE), on_ground(HOUSE, 1000)]) < 0.3).all()
    assert [path.name for path in Path("out").glob("*.gpkg")] == ["roofs.gpkg"]


def test_polygons_of_other_images_are_kept(job):
    writer = peer("VectorFileDataWriter", output_file_folder="out", output_file_name="roofs", driver="ESRI Shapefile")
    job["polygonizer"] = polygonizer(writer=writer)
    for name in "a", "east/b":
        assert (
            run(job | {"inference_image_reader": peer("SingleImageReaderProcessor", file_name=f"images/{name}.tif")})
            == 0
        )
    [earlier] = Path("out").glob("roofs.before-*.shp")
    assert read_vectors(earlier).extent[0] < 500100 < read_vectors("out/roofs.shp").extent[0]


def test_a_batch_takes_its_images_from_a_dataset(job):
    Path("index.csv").write_text("picture,mask\n/a.tif,\n/east/b.tif,\n/field.tif,\n")
    del job["inference_image_reader"]
    job["val_dataset"] = {"input_csv_path": "index.csv", "root_dir": "images", "image_key": "picture"}
    job["inference_processor"] |= {"group_output_by_image_basename": True, "output_probs_dir": "chances"}
    job["polygonizer"] = polygonizer(writer=peer("VectorFileDataWriter", output_file_folder="out"))
    assert run(job | {"mode": "predict-from-batch"}) == 0
    counts = {path.parent.name: len(read_vectors(path)) for path in Path("out").glob("*/output.geojson")}
    assert counts == {"a": 2, "b": 2, "field": 0}
    assert band("chances/b.maps.tif")[5, 5] / 254 == pytest.approx(0.597, abs=0.003)


def test_a_checkpoint_of_ours_works_and_a_broken_image_stops_no_other(job, capsys):
    Path("images/broken.tif").write_text("no raster")
    job["checkpoint_path"] = str(Path(__file__).parents[1] / "fixtures/checkpoint-v1.ckpt")
    job["export_strategy"] = peer("MultipleRasterExportInferenceStrategy", output_folder="out", output_basename="m.tif")
    assert run(job) == 2
    assert "broken.tif" in capsys.readouterr().err
    assert band("out/seg_b_m.tif").shape == (64, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inference_image_reader": peer("CloudReader")}, "CloudReader is not supported. The nearest"),
        ({"inference_image_reader": peer("FolderImageReaderProcessor")}, "reader.folder_name: this key is required"),
        ({"inference_image_reader": None}, "`mode: predict` needs this block"),
        ({"inference_threshold": 5}, "inference_threshold: it should be less than 1"),
        ({"export_stratgy": {}}, "Did you mean 'export_strategy'"),
    ],
)
def test_mistakes_are_named(job, capsys, change, message):
    assert run(job | change) == 2
    assert message in capsys.readouterr().err


def converted(tree, capsys):
    assert run(tree, "convert") == 0
    return shlex.split(capsys.readouterr().out, comments=True)[1:]


def test_the_converted_command_predicts_the_same(job, capsys):
    job |= {"polygonizer": polygonizer(), "inference_threshold": 0.7}
    assert cli.main(converted(job, capsys)) == run(job) == 0
    assert shapely.equals(read_vectors("out/a.gpkg").polygons, read_vectors("out/roofs.gpkg").polygons[:1]).all()


@pytest.fixture
def builder():
    with VectorWriter("roofs.geojson", CRS) as labels:  # In longitude and latitude.
        labels.write([on_ground(SHED), on_ground(HOUSE), on_ground(HOUSE, 1000)])
    source = peer("FileGeoDF", file_name="roofs.geojson")
    return peer("MaskBuilder", geo_df=source, root_dir=".", output_csv_path="lists", dataset_name="towns")


@pytest.mark.parametrize("convert", [False, True])
def test_masks_are_built_for_every_image(builder, capsys, convert):
    builder |= {"build_size_mask": False, "build_bounding_box_list": True, "min_polygon_area": 50}
    tree = {"mode": "build-mask", "mask_builder": builder}
    assert (cli.main(converted(tree, capsys)) if convert else run(tree)) == 0
    rows = {Path(row["image"]).stem: row for row in csv.DictReader(Path("lists/towns.csv").read_text().splitlines())}
    assert rows.keys() == {"a", "b", "field"}
    assert "distance_mask" in rows["a"] and "size_mask" not in rows["a"]
    assert ((band(rows["a"]["polygon_mask"]) > 0) == mask_of(HOUSE)).all()
    assert not band(rows["field"]["polygon_mask"]).any()
    [box] = json.loads(Path(rows["a"]["bounding_boxes"]).read_text())
    assert box["bbox"] == pytest.approx([12, 20, 40, 30], abs=0.01)


def test_databases_become_tables_and_their_passwords_stay_out_of_commands(job, builder, capsys):
    login = {"user": "ann", "password": "open-sesame", "database": "maps"}
    builder["geo_df"] = peer("PostgisGeoDF", sql="SELECT id, geom FROM City.Roofs WHERE year > 2000;", **login)
    prepare = converted({"mode": "build-mask", "mask_builder": builder}, capsys)
    assert "table=city.roofs" in prepare[2] and prepare[-2:] == ["--where", "year > 2000"]
    job["polygonizer"] = polygonizer(writer=peer("VectorDatabaseDataWriter", table_name="found", **login))
    predict = converted(job, capsys)
    assert "table=found" in predict[predict.index("--table") + 1]
    assert "sesame" not in str(prepare + predict)
    builder["geo_df"]["sql"] = "select st_buffer(geom, 1) from roofs"
    assert run({"mode": "build-mask", "mask_builder": builder}) == 2
    assert "make a view" in capsys.readouterr().err
