import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import from_origin

import imagery
from engine import cli
from engine.config import Run, interpolation, load_config, yaml_file
from engine.config.data import Datasets
from engine.starter.findings import Because
from engine.starter.hardware import GB, Hardware
from engine.starter.layout import look_at
from engine.starter.recipes import make_config
from engine.starter.writing import ConfigText

CRS = "EPSG:32631"


def write_raster(path, pixels, size=10, **profile):
    pixels = np.atleast_3d(pixels.T).T
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    count, height, width = pixels.shape
    grid = {"crs": CRS, "transform": from_origin(500_000, 5_000_000, size, size)}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **grid, **profile) as file:
        file.write(pixels)


def write_layer(path, shapes, size=10, layer=None, **fields):
    """`shapes` are in the pixels of `write_raster`."""
    shapes = shapely.transform(shapes, lambda xy: xy * (size, -size) + (500_000, 5_000_000))
    columns = [np.array(column, object if isinstance(column[0], str) else None) for column in fields.values()]
    pyogrio.raw.write(
        path, shapely.to_wkb(shapes), columns, list(fields), layer=layer, crs=CRS, geometry_type="Polygon"
    )


def noise(side=96, bands=3):
    return np.random.default_rng(0).integers(1, 255, (bands, side, side), np.uint8)


def stripes(*values, side=96):
    return np.tile(np.resize(np.array(values, np.uint8).repeat(4), side), (side, 1))


STRIPS = [shapely.box(12 * n, 0, 12 * n + 12, 96) for n in range(8)]


@pytest.fixture
def init(folder, capsys):
    """Runs the command, and gives the datasets of its config as training would build them."""

    def run(*arguments):
        assert cli.main(["init", *map(str, arguments)]) == 0, capsys.readouterr().err
        run.said = capsys.readouterr().out
        run.train, run.predict = (shlex.split(line) for line in run.said.splitlines()[-2:])
        run.config = Run(load_config(run.train[-1])).config  # Which checks every target and argument.
        run.block = run.config.train_dataset.target
        return Datasets(run.config, None)

    return run


@pytest.fixture
def refusal(folder, capsys):
    def run(*arguments):
        assert cli.main(["init", *arguments]) == 2 and not list(folder.glob("*.yaml"))
        return capsys.readouterr().err

    return run


def test_square_polygons_are_buildings(init, town):
    data = init(town.train, town.buildings)
    assert init.config.model["_target_"] == "models.FrameFieldModel" and "square corners" in init.said
    assert data.class_names == ["background", "building"] and len(data.val) > 0
    assert init.predict[:4] == ["mansard", "predict", "runs/buildings/checkpoints/best.ckpt", str(town.train)]


def test_round_polygons_are_one_class_whatever_their_other_fields(init):
    write_raster("a.tif", noise(), size=1)
    ponds = [shapely.Point(12 + 24 * (n % 4), 12 + 24 * (n // 4)).buffer(6) for n in range(16)]
    write_layer("ponds.gpkg", ponds, size=1, source=["survey", "photo"] * 8)
    assert init("a.tif", "ponds.gpkg").class_names == ["background", "foreground"]
    assert init.config.model["_target_"].endswith("Unet")


def test_a_field_of_codes_gets_its_names_from_the_field_that_spells_them(init):
    write_raster("a.tif", noise(bands=5).astype(np.uint16))
    names = ["no", "${oc.env:HOME,a}", 'a: "b"\n# c', ""] * 2
    dates = ["2020-01-01"] * 3 + ["2021-01-01"] * 5
    write_layer("a.gpkg", STRIPS, fid_=list(range(8)), cover=names, cover_id=[3, 5, 300, 9] * 2, type_date=dates)
    data = init("a.tif", "a.gpkg")
    assert (data.class_names, data.train.label_values) == (names[:3], [3, 5, 300])
    assert init.block["classes"][9] == "ignore"

    small = "model={encoder_name: tu-test_resnet, encoder_weights: null, encoder_depth: 3, decoder_channels: [8, 8, 8]}"
    assert cli.main([*init.train[1:], small, "trainer.max_steps=1"]) == 0
    assert load_config("runs/land-cover/config.yaml").train_dataset.target["classes"][5] == names[1]
    assert cli.main([*init.predict[1:], "--runtime", "torch"]) == 0
    found = set(imagery.read_vectors("maps/land-cover/a.gpkg", field="class").values)
    assert found and found <= set(names)


def test_a_doubt_names_the_option_that_settles_it(init, refusal):
    write_raster("a.tif", noise())
    write_layer("a.gpkg", STRIPS, layer="one", crop_2020=["rye", "oat"] * 4, crop_2021=["rye"] * 3 + ["oat"] * 5)
    write_layer("a.gpkg", STRIPS, layer="two")
    assert "--layer" in refusal("a.tif", "a.gpkg")
    assert all(word in refusal("a.tif", "a.gpkg", "--layer", "one") for word in ("--class-field", "crop_2021 (oat"))
    assert "images first" in refusal("a.gpkg", "a.tif")
    write_raster("grey.tif", stripes(0, 128, 255))
    assert "--ignore-index" in refusal("a.tif", "grey.tif")
    assert "differ in their bands" in refusal(".", "a.gpkg", "--layer", "one", "--class-field", "crop_2020")
    assert init("a.tif", "a.gpkg", "--layer", "one", "--class-field", "CROP_2021").class_names == ["oat", "rye"]
    assert init("a.tif", "grey.tif", "--classes", "0=a", "128=b", "255=c").class_names == ["a", "b", "c"]


def test_a_mask_beside_its_image_with_a_black_border(init):
    image = noise()
    image[:, :, :32] = 0
    write_raster("data/a.tif", image)
    write_raster("data/truth.tif", stripes(10, 20, 30, 255))
    data = init("data", "data/truth.tif")
    assert init.block["classes"] == {10: "10", 20: "20", 30: "30", 255: "ignore"} and init.block["crop_size"] == 32
    assert data.class_counts.sum() + data.val.class_counts().sum() == 96 * 64 * 3 / 4
    assert "data/a.tif" in init.predict


def test_the_split_leaves_a_rare_class_to_train_on(init):
    write_raster("a.tif", noise())
    write_raster("b.tif", labels := stripes(1, 2))
    held_out = imagery.SceneDataset("a.tif", "b.tif", crop_size=96).split(0.2, seed=0)[1][0]["valid"].numpy()
    labels[tuple(np.argwhere(held_out)[:20].T)] = 3
    write_raster("c.tif", labels)
    assert init("a.tif", "c.tif").class_counts[2] == 20 and init.block["oversample"]


def test_very_fine_imagery_is_coarsened(init):
    write_raster("a.tif", noise(512), size=0.05)
    write_layer("a.gpkg", [shapely.box(0, 0, 200, 200), shapely.box(312, 312, 512, 512)], size=0.05)
    assert init("a.tif", "a.gpkg").preprocessing.pixel_size == pytest.approx(10 / 48, rel=0.02)


def test_a_folder_of_splits_is_used_as_it_is_split(init, refusal):
    for split, shade in ("train", 0), ("val", 1), ("test", 2):
        for name in "ab":
            Path("pictures", split, name).mkdir(parents=True)
            Image.new("RGB", (8, 8), (shade, ord(name), 9)).save(f"pictures/{split}/{name}/1.png")
            Path("tiles", split, "images").mkdir(parents=True, exist_ok=True)
            Image.fromarray(noise(32).T).save(f"tiles/{split}/images/{name}.png")
            if split != "test":
                Path("tiles", split, "masks").mkdir(exist_ok=True)
                Image.fromarray(stripes(0, 255, side=32)).save(f"tiles/{split}/masks/{name}.png")
    assert "needs LABELS" in refusal("tiles/test")
    data = init("pictures")
    assert (data.class_names, len(data.val), len(data.tests[""])) == (["a", "b"], 2, 2)
    data = init("tiles")
    assert (data.class_names, len(data.val), data.tests) == (["background", "foreground"], 2, {})
    assert "tiles/test" in init.predict


def test_an_index_and_a_coco_file(init):
    write_raster("a.tif", noise())
    write_raster("m.tif", stripes(0, 1))
    Path("masks.csv").write_text("image,mask\na.tif,m.tif\n")
    assert type(init("masks.csv").train) is imagery.SegmentationDataset
    assert type(init("masks.csv", "--task", "buildings").train) is imagery.FrameFieldSegmentationDataset
    box = {"image_id": 1, "category_id": 7, "bbox": [4, 4, 20, 20]}
    coco = {"images": [{"id": 1, "file_name": "a.tif"}], "categories": [{"id": 7, "name": "car"}]}
    for outline, model in ([], "models.FasterRCNN"), ([[4, 4, 24, 4, 24, 24]], "models.MaskRCNN"):
        Path("coco.json").write_text(json.dumps(coco | {"annotations": [box | {"segmentation": outline}]}))
        assert init(".", "coco.json").class_names == ["background", "car"] and init.config.model["_target_"] == model


def test_a_prepared_folder_keeps_its_class_names(init, capsys):
    write_raster("a.tif", noise())
    write_layer("a.gpkg", STRIPS, crop=["rye", "oat"] * 4)
    prepare = ["prepare", "a.tif", "a.gpkg", "--tile-size", "32", "--workers", "1"]
    assert cli.main([*prepare, "-o", "cover"]) == 2  # All the ground would be one object.
    assert "--class-field" in capsys.readouterr().err
    for options, names in (["-o", "cover"], []), (["-o", "fields", "--objects", "boxes"], ["background"]):
        assert cli.main([*prepare, "--class-field", "crop", *options]) == 0
        hint = next(line for line in capsys.readouterr().err.splitlines() if "mansard init" in line)
        assert init(*shlex.split(hint.partition("mansard init")[2])).class_names == [*names, "oat", "rye"]
    assert init.config.model["_target_"] == "models.FasterRCNN"


def test_held_out_scenes_have_the_same_nodata(init):
    image = noise()
    image[:, :, :32] = 0
    for split in "train", "val":
        Path(split, "images").mkdir(parents=True)
        Path(split, "masks").mkdir()
        Image.fromarray(image.transpose(1, 2, 0)).save(f"{split}/images/a.png")
        Image.fromarray(stripes(1, 2, 3)).save(f"{split}/masks/a.png")
    assert init(".").val.class_counts().sum() == 96 * 64


def test_nothing_is_replaced(init, town, capsys):
    Path("buildings.yaml").write_text("mine")
    Path("runs/buildings-2").mkdir(parents=True)
    init(town.train, town.buildings)
    assert (init.train[-1], init.config.output_dir) == ("buildings-3.yaml", Path("runs/buildings-3"))
    assert cli.main(["init", str(town.train), str(town.buildings), "-o", "buildings.yaml"]) == 2
    assert "exists" in capsys.readouterr().err and Path("buildings.yaml").read_text() == "mine"


def test_the_config_follows_the_machine_and_the_amount_of_data(town):
    data = look_at([str(town.train), str(town.buildings)], None, {})

    def plan(*hardware):
        tree = yaml_file.parse(ConfigText([], make_config(data, Hardware(*hardware))).text, "")
        batch, trainer = tree["hyperparameters"]["batch_size"], tree["trainer"]
        steps = trainer["max_epochs"] * tree["train_dataset"]["samples_per_epoch"] // batch
        return tree["train_dataset"]["crop_size"], batch, steps, "limit_val_batches" in trainer

    assert plan(64, 64 * GB) == (64, 8, 300, False)
    data.pixels, data.side = 4e8, 20_000
    assert plan(2, 16 * GB) == (128, 8, 1500, True) and plan(8, 16 * GB)[2] == 6000
    assert plan(8, 24 * GB, 1) == (256, 16, 20_000, False) and plan(8, 4 * GB, 1)[1] == 6


@given(st.text(st.sampled_from("${}\\:#'\"\n\t ,[]-1e.n~é\x85"), max_size=8) | st.text(max_size=8))
@example("1e4")
@example("\\${a}")
@example("null")
@example("trailing ")
def test_any_name_stays_text(name):
    tree = {"a": Because(name, name), "b": {name: [name]}, "c": {name: Because({1: name}, name)}}
    read = interpolation.resolve(yaml_file.parse(ConfigText([name], tree).text.encode(), ""), None)
    assert read == {"a": name, "b": {name: [name]}, "c": {name: {1: name}}}


def test_init_imports_no_torch_without_a_gpu(folder, town):
    script = f"""
import sys
from engine import cli, machine
machine.has_cuda_driver = lambda: False
assert cli.main(["init", r"{town.train}", r"{town.buildings}"]) == 0 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
