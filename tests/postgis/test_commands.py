import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import torch
from rasterio.windows import Window

from callbacks import FrameFieldPolygonizerCallback
from engine import Task, Trainer, evaluate, init, polygonize, predict, prepare
from engine.prediction import Products, predict_files
from imagery import open_raster, read_vectors
from imagery.postgis.reading import Table
from tests.prediction.conftest import scene  # noqa: F401
from tests.prediction.test_objects import assert_same, finder, on_map, painted


@pytest.fixture
def labels(db, town):
    houses = read_vectors(town.buildings, "EPSG:4326")
    return db.load("houses", houses.polygons, 4326)


def assert_no_password(folder, printed):
    assert "hunter" not in printed
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.name != "cfg.yaml":
            is_zip = zipfile.is_zipfile(path)
            parts = map((archive := zipfile.ZipFile(path)).read, archive.namelist()) if is_zip else [path.read_bytes()]
            assert not any(b"hunter" in part or b"w#rd" in part for part in parts), path


def test_labels_from_a_table_train_a_model_whose_polygons_go_back(db, labels, town, config, train, folder, capfd):
    config["train_dataset"]["labels"] = config["val_dataset"]["labels"] = labels
    assert train("trainer.max_epochs=1") == 0
    assert train("--resume") == 0
    assert "table=houses" in Path("run/config.yaml").read_text()

    # Sheets that adjoin, whose names come again in another year.
    with rasterio.open(town.val) as whole:
        for year, name, left in ("2023", "a", 0), ("2023", "b", 96), ("2024", "a", 0):
            window = Window(left, 0, 96, 64)
            profile = whole.profile | {"width": 96, "transform": whole.window_transform(window)}
            Path(year).mkdir(exist_ok=True)
            with rasterio.open(f"{year}/{name}.tif", "w", **profile) as sheet:
                sheet.write(whole.read(window=window) | (year == "2024"))
    srid = open_raster(town.val).crs.to_epsg()
    left, bottom, _, top = open_raster(town.val).grid.bounds
    # So low a threshold makes each patch of the area a polygon, however little the model has learnt.
    patches = [shapely.box(left + x, bottom + 2, left + x + 10, top - 2) for x in (3, 36)]
    options = ["--runtime", "torch", "--method", "simple", "--threshold", "0.01"]
    options += ["--area", db.load("area", patches, srid), "--table", db("found")]

    def run(*arguments):
        assert predict.main(["run/checkpoints/last.ckpt", *options, *arguments]) == 0
        return [str(Path(path).relative_to(folder)) for [path] in db.sql("SELECT mansard_scene FROM found ORDER BY 1")]

    assert run("2023", "-o", "map") == ["2023/a.tif", "2023/b.tif"]
    assert list(db.shapes("found")) == list(read_vectors("map/mosaic.gpkg").polygons)
    db.sql("DROP TABLE found")
    assert run("2023", "-o", "map") == ["2023/a.tif", "2023/b.tif"]
    assert run("2023/a.tif", "-o", "other") == ["2023/a.tif", "2023/b.tif"]
    assert run("2024", "-o", "map") == ["2023/a.tif", "2023/b.tif", "2024/a.tif"]
    district = db.load("district", [shapely.box(left + 17, bottom + 2, left + 25, top - 2)], srid)
    assert run("2024", "-o", "map", "--area", district) == ["2023/a.tif", "2023/b.tif", "2024/a.tif", "2024/a.tif"]
    Path("2023").rename("old")
    assert run(str(folder / "old"), "-o", "map") == ["2024/a.tif", "2024/a.tif", "old/a.tif", "old/b.tif"]
    assert predict.main(["run/checkpoints/last.ckpt", "2024", "-o", "map", *options[:-1], db("area")]) == 2

    db.sql("UPDATE houses SET geom = ST_Translate(geom, 1e-6, 0)")
    assert train("--resume", "trainer.max_epochs=3") == 2
    printed = "".join(capfd.readouterr())
    assert "Skipped" in printed and "also an input" in printed
    assert_no_password(folder, printed)


def test_polygonize_and_evaluate(db, labels, town, folder, capfd):
    grid, houses = open_raster(town.val).grid, read_vectors(town.buildings).polygons
    mask = rasterio.features.rasterize(houses, (grid.height, grid.width), transform=grid.transform, dtype="uint8")
    with rasterio.open("mask.tif", "w", "GTiff", grid.width, grid.height, 1, grid.crs, grid.transform, "uint8") as file:
        file.write(mask, 1)
    for output in "found.gpkg", db("found"), db("found"):
        assert polygonize.main(["mask.tif", "-o", output, "--method", "simple"]) == 0
    assert list(db.shapes("found")) == list(read_vectors("found.gpkg").polygons) != []
    printed = "".join(capfd.readouterr())

    def scores(*arguments):
        assert evaluate.main([*map(str, arguments), "--json"]) == 0
        return {k: v for k, v in json.loads(capfd.readouterr().out).items() if isinstance(v, int | float)}

    area = db.load("area", [grid.footprint()], grid.crs.to_epsg())
    for ground in ["--grid", town.val], ["--area", area]:
        expected = scores(town.buildings, "found.gpkg", *ground, "--changes", "changes.gpkg")
        assert scores(labels, db("found"), *ground, "--changes", db("changes")) == pytest.approx(expected, abs=1e-4)
        assert len(read_vectors("changes.gpkg")) == len(db.shapes("changes")) > 0
        db.sql("DROP TABLE changes")
    assert scores(labels, "mask.tif") == pytest.approx(scores(town.buildings, "mask.tif"))

    assert evaluate.main([labels, db("found"), "--changes", db("public.found")]) == 2
    db.sql("UPDATE houses SET geom = ST_Translate(geom, 0.1, 0)")
    assert evaluate.main([labels, "mask.tif"]) == 2
    printed += "".join(capfd.readouterr())
    assert "would overwrite the input" in printed and "doesn't overlap mask.tif" in printed
    assert_no_password(folder, printed)


def test_prepare_and_init(db, labels, town, folder, capfd):
    for output, source in ("ours", labels), ("theirs", str(town.buildings)):
        options = "--tile-size", "128", "--masks", "polygon", "--validation", "0", "--workers", "1"
        assert prepare.main([str(town.train), source, "-o", output, *options]) == 0
    ours, theirs = (
        [open_raster(path).read() for path in sorted(Path(output, "polygon_masks").rglob("*.tif"))]
        for output in ("ours", "theirs")
    )
    assert theirs[0].any()
    np.testing.assert_equal(ours, theirs)
    assert init.main([str(town.train), labels, "-o", "first.yaml"]) == 0
    assert "table=houses" in Path("first.yaml").read_text()
    assert_no_password(folder, "".join(capfd.readouterr()))


def test_a_detectors_table_gives_the_boxes_to_outline(db, scene, folder):  # noqa: F811
    truth = [shapely.box(10, 10, 50, 50) - shapely.box(10, 10, 30, 30)]
    path = scene("a.tif", painted(60, 60, truth))
    predict_files(finder("detection"), path, "boxes", Products(table=db("boxes")))
    predict_files(finder("polygon_rnn"), path, "roofs", Products(boxes=db("boxes"), table=db("roofs")))
    assert_same(db.shapes("roofs"), on_map(truth))
    assert db.sql("SELECT class, score FROM roofs") == db.sql("SELECT class, score FROM boxes")


def test_predict_fetches_and_minds_only_the_rows_near_its_inputs(db, scene, folder, monkeypatch):  # noqa: F811
    truth = [shapely.box(10, 10, 50, 50)]
    path = scene("a.tif", painted(60, 60, truth))
    grid, fetched, fetch = open_raster(path).grid, [], Table._fetch
    monkeypatch.setattr(Table, "_fetch", lambda *given: fetched.append(fetch(*given)) or fetched[-1])
    table = db.load("t", on_map([*truth, shapely.box(9000, 0, 9040, 40)]), grid.crs.to_epsg())

    def redone():
        return bool(predict_files(finder("polygon_rnn"), path, "out", Products(area=table, boxes=table)).written)

    monkeypatch.setattr("engine.prediction.predictor.Predictor.settings", ())
    assert redone() and {len(columns[0]) for columns in fetched} == {1}
    for row in 2, 1:
        db.sql("UPDATE t SET geom = ST_Translate(geom, 1, 0) WHERE id = %s", row)
        assert redone() == (row == 1)


def test_a_mask_that_moves_or_changes_adds_no_duplicates(db, town, folder):
    def rows_after(path, houses=None):
        if houses:
            grid, mask = open_raster(town.val).grid, np.zeros((1, 20, 60), np.uint8)
            mask[0, 5:15, : 20 * houses] = np.arange(20 * houses) % 20 > 9
            with rasterio.open(path, "w", "GTiff", 60, 20, 1, grid.crs, grid.transform, "uint8") as file:
                file.write(mask)
        assert polygonize.main([str(path), "-o", db("found"), "--method", "simple"]) == 0
        return [Path(name).name for [name] in db.sql("SELECT mansard_scene FROM found ORDER BY fid")]

    assert rows_after("a.tif", houses=1) == rows_after(folder / "a.tif") == ["a.tif"]
    assert rows_after(Path("a.tif").rename("b.tif")) == ["b.tif"]
    assert rows_after("b.tif", houses=2) == ["b.tif"] * 2
    assert rows_after(Path("b.tif").rename("c.tif")) == ["c.tif"] * 2
    assert rows_after("a.tif", houses=1) == ["c.tif", "c.tif", "a.tif"]


def test_a_handler_under_the_trainer(db, town, folder):
    class Given(Task):
        def predict(self, model, batch):
            return {"seg": batch["image"]}

    maps = np.zeros((1, 64, 192), np.float32)
    maps[:, 10:30, 20:60] = 1
    shutil.copy(town.val, "copy.tif")
    with rasterio.open(shutil.copy(town.val, "later.tif"), "r+") as later:
        later.update_tags(year=2024)
    samples = [{"image": maps, "path": str(path)} for path in (town.val, "copy.tif", "later.tif")]
    handler = FrameFieldPolygonizerCallback(method="simple", table=db("found"))
    for _ in range(2):
        task = Given(torch.nn.Linear(1, 1))
        Trainer([handler], output_dir="run", accelerator="cpu").predict(task, torch.utils.data.DataLoader(samples, 2))
        assert shapely.area(db.shapes("found")) == pytest.approx(
            [800 * open_raster(town.val).transform.a ** 2] * 2, 0.02
        )


def test_an_address_is_not_taken_for_a_folder(folder, capsys):
    with pytest.raises(SystemExit):
        predict.main(["a.ckpt", "a.tif", "-o", "postgresql://me:hunter@db.invalid/gis?table=t"])
    assert "after --table" in (printed := capsys.readouterr().err) and "hunter" not in printed
