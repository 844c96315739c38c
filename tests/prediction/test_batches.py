"""Many inputs: sheets, names, failures, and running again."""

import errno
import os
from dataclasses import replace

import numpy as np
import pytest
import rasterio.shutil
import shapely

from engine import Event, on
from engine.prediction import Products, predict_files
from imagery import RasterWriter

BOXES = [(20, 20, 40, 50), (85, 85, 115, 120), (130, 10, 150, 280), (170, 190, 260, 215), (270, 30, 290, 60)]


def files(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".mansard")


def cut(scene, image, folder="in", side=100):
    places = [(row, col) for row in range(0, image.shape[1], side) for col in range(0, image.shape[2], side)]
    return {(r, c): scene(f"{folder}/{r}-{c}.tif", image[:, r : r + side, c : c + side], r, c) for r, c in places}


def stop_at(row):
    @on(Event.PREDICT_BATCH_END)
    def interrupt(state):
        if state.batch["row"][0] >= row:
            raise KeyboardInterrupt

    return interrupt


@pytest.mark.parametrize("pixel_size", [0.5, 0.8])
def test_a_scene_cut_into_sheets_gives_the_uncut_result(tmp_path, model, scene, houses, band, layer, pixel_size):
    image = houses(300, 300, BOXES)
    predictor = model("field", blur=3, preprocessing=replace(model().preprocessing, pixel_size=pixel_size))
    sheets = cut(scene, image)
    predict_files(predictor, tmp_path / "in", tmp_path / "out", Products(maps=True))
    predict_files(predictor, scene("all.tif", image), tmp_path / "whole", Products(maps=True))
    found, expected = layer(tmp_path / "out/mosaic.gpkg")[0], layer(tmp_path / "whole/all.gpkg")[0]
    assert len(found) == len(BOXES) and shapely.equals_exact(found, expected, 1e-6).all()
    for suffix in ".tif", ".maps.tif":
        whole = band(tmp_path / f"whole/all{suffix}")
        for (row, col), sheet in sheets.items():
            part = band(tmp_path / f"out/{sheet.stem}{suffix}")
            np.testing.assert_allclose(part, whole[row : row + 100, col : col + 100], atol=suffix == ".maps.tif")
    assert len(files(tmp_path / "out")) == 28 and not list((tmp_path / "out/.mansard").glob("*.maps"))


def test_separate_keeps_sheets_apart_and_two_dates_are_two_mosaics(tmp_path, model, scene, houses, layer):
    cut(scene, houses(100, 200, [(20, 80, 40, 120)]), "in/2023")
    cut(scene, houses(100, 200, []), "in/2024")
    predict_files(model("roofs"), tmp_path / "in", tmp_path / "out")
    assert {path.name: len(layer(path)[0]) for path in tmp_path.glob("out/*.gpkg")} == {
        "mosaic.gpkg": 1,
        "mosaic-2.gpkg": 0,
    }
    predict_files(model("roofs"), tmp_path / "in/2023", tmp_path / "apart", Products(separate=True))
    assert {path.name: len(layer(path)[0]) for path in tmp_path.glob("apart/*.gpkg")} == {
        "0-0.gpkg": 1,
        "0-100.gpkg": 1,
    }


def test_inputs_of_one_name_get_distinct_outputs(tmp_path, model, scene, noise, band, brightest):
    names = {"2023/a.tif": "2023_a", "2024/A.tif": "2024_A", "b.tif": "b_tif", "b.tiff": "b_tiff", "c.tif": "c"}
    names["c.maps.tif"] = "c.maps"
    for seed, name in enumerate(names):
        scene(f"in/{name}", noise(20, 20, seed))
    report = predict_files(model(), tmp_path / "in", tmp_path / "out", Products(maps=True))
    assert len(set(report.written)) == len(files(tmp_path / "out")) == 18
    for seed, stem in enumerate({**names, "c.tif": "c.predicted"}.values()):
        np.testing.assert_array_equal(band(tmp_path / f"out/{stem}.tif"), brightest(noise(20, 20, seed)))


@pytest.mark.parametrize("output", ["in", "link", "in/out"])
def test_no_file_of_the_users_is_overwritten_or_ours_predicted(tmp_path, model, scene, houses, output):
    scene("in/a.tif", houses(40, 40, [(5, 5, 25, 25)]))
    scene("in/b.png", houses(40, 40, []), row=900)
    (tmp_path / "in/b.gpkg").write_text("the user's labels")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    before = {path: path.read_bytes() for path in (tmp_path / "in").iterdir()}
    first = predict_files(model("roofs"), tmp_path / "in", tmp_path / output)
    again = predict_files(model("roofs"), tmp_path / "in", tmp_path / output)
    assert {path: path.read_bytes() for path in before} == before
    assert first.written[0].name == ("a.tif" if output == "in/out" else "a.predicted.tif")
    assert (again.written, again.failed, again.skipped) == ([], {}, first.written)


def test_an_output_is_skipped_only_while_nothing_has_changed(tmp_path, model, scene, houses, layer):
    source = scene("a.tif", houses(40, 40, [(5, 5, 25, 25)]))

    def redone(products=None, **changes):
        report = predict_files(model("roofs", **changes), source, tmp_path / "out", products)
        assert len(layer(tmp_path / "out/a.gpkg")[0]) == 1
        return [path.name for path in report.written]

    everything = ["a.tif", "a.preview.png", "a.gpkg"]
    assert redone() == everything and redone() == []
    assert redone(Products(overwrite=True)) == everything
    assert redone(Products(maps=True)) == ["a.tif", "a.preview.png", "a.maps.tif"] and redone() == []
    (tmp_path / "out/a.gpkg").unlink()
    assert redone() == ["a.gpkg"]
    for change in {"digest": "two"}, {"threshold": 0.4}, {"tta": True}, {"window": 96}, {"overlap": 0}:
        assert redone(**change) == everything and redone() == everything, change
    os.utime(source, ns=(0, 1))
    assert redone() == everything


def test_a_vrt_is_redone_when_its_source_changes(tmp_path, model, scene, noise):
    rasterio.shutil.copy(scene("a.tif", noise(20, 20)), tmp_path / "v.vrt", driver="VRT")
    assert predict_files(model(), tmp_path / "v.vrt", tmp_path / "out").written
    os.utime(tmp_path / "a.tif", ns=(0, 1))
    assert predict_files(model(), tmp_path / "v.vrt", tmp_path / "out").written


def test_the_source_of_a_vrt_is_not_overwritten(tmp_path, model, scene, noise):
    rasterio.shutil.copy(scene("tiles/a.tif", noise(20, 20)), tmp_path / "a.vrt", driver="VRT")
    assert predict_files(model(), tmp_path / "a.vrt", tmp_path / "tiles").written[0].name == "a.predicted.tif"


@pytest.mark.parametrize("separate", [False, True])
def test_a_file_that_fails_does_not_stop_the_others(tmp_path, model, scene, houses, layer, separate):
    sheets = cut(scene, houses(100, 300, [(20, 20, 40, 50), (20, 220, 40, 250)]))
    os.truncate(sheets[0, 100], 20_000)
    (tmp_path / "in/junk.tif").write_text("no raster")
    inputs = [tmp_path / "in", tmp_path / "missing.tif"]
    for _ in range(2):
        report = predict_files(model("roofs"), inputs, tmp_path / "out", Products(separate=separate))
        assert sorted(os.path.basename(name) for name in report.failed) == ["0-100.tif", "junk.tif", "missing.tif"]
        assert [name for name in files(tmp_path / "out") if ".tif" in name] == ["0-0.tif", "0-200.tif"]
        assert sum(len(layer(path)[0]) for path in tmp_path.glob("out/*.gpkg")) == 2


def test_a_full_disk_leaves_the_earlier_result_and_no_draft(tmp_path, model, scene, houses, monkeypatch):
    def half(writer, path):
        path.write_bytes(b"II*\0")
        raise OSError(errno.ENOSPC, "No space left on device")

    source = scene("a.tif", houses(200, 200, [(5, 5, 25, 25)]))
    before = {path.name: path.read_bytes() for path in predict_files(model("roofs"), source, tmp_path / "out").written}
    with monkeypatch.context() as patch:
        patch.setattr(RasterWriter, "save", half)
        assert "No space" in predict_files(model("roofs", digest="two"), source, tmp_path / "out").failed[str(source)]
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files(tmp_path / "out")} == before
    assert predict_files(model("roofs", digest="two"), source, tmp_path / "out").written


@pytest.mark.parametrize("polygons", [True, False])
def test_an_interrupted_mosaic_goes_on_where_it_stopped(tmp_path, model, scene, houses, band, layer, polygons):
    cut(scene, houses(700, 200, [(top, 80, top + 70, 120) for top in range(15, 620, 85)]))
    products, unbroken, resumed = Products(maps=True, polygons=polygons), model("field", blur=5), model("field", blur=5)
    predict_files(unbroken, tmp_path / "in", tmp_path / "whole", products)
    with pytest.raises(KeyboardInterrupt):
        predict_files(model("field", blur=5), tmp_path / "in", tmp_path / "out", products, [stop_at(450)])
    done = files(tmp_path / "out")
    assert "300-100.tif" in done and "mosaic.gpkg" not in done and not any(name.startswith(".") for name in done)

    report = predict_files(resumed, tmp_path / "in", tmp_path / "out", products, [stop_at(9999)])
    assert sorted(path.name for path in report.skipped) == done and len(resumed.seen) < 0.6 * len(unbroken.seen)
    assert files(tmp_path / "out") == files(tmp_path / "whole")
    for path in tmp_path.glob("whole/*.tif"):
        np.testing.assert_array_equal(band(tmp_path / "out" / path.name), band(path))
    if polygons:
        found, expected = (layer(tmp_path / folder / "mosaic.gpkg")[0] for folder in ("out", "whole"))
        assert len(found) == 8 and shapely.equals_exact(found, expected, 0).all()


def test_a_picture_is_still_an_input_beside_its_map(tmp_path, model, scene, noise):
    scene("a.png", noise(20, 20))
    for digest in "one", "two":
        assert predict_files(model(digest=digest), tmp_path, tmp_path).written[0].name == "a.predicted.tif"


def test_replacing_a_file_is_said(tmp_path, model, scene, noise, caplog):
    source = scene("a.tif", noise(20, 20))
    for _ in range(2):
        predict_files(model(), source, tmp_path / "out")
    assert "Replacing" not in caplog.text
    predict_files(model(digest="two"), source, tmp_path / "out")
    assert f"Replacing {tmp_path / 'out/a.tif'} and 1 more" in caplog.text


def test_a_users_file_and_an_edited_layer_survive(tmp_path, model, scene, noise):
    source, out = scene("a.tif", noise(20, 20)), tmp_path / "out"
    out.mkdir()
    (out / "a.tif").write_text("labels")
    predict_files(model(), source, out, Products(polygons=True))
    layer = out / "a.predicted.gpkg"
    layer.write_text("hours of editing")
    os.utime(layer, (layer.stat().st_mtime + 60,) * 2)
    predict_files(model(digest="two"), source, out, Products(polygons=True))
    assert (out / "a.tif").read_text() == "labels"
    assert [path.read_text() for path in out.glob("*.edited-*")] == ["hours of editing"]


def test_a_second_job_in_the_folder_keeps_the_first_ones_results(tmp_path, model, scene, houses, layer):
    def predict(inputs, **products):
        report = predict_files(model("roofs"), tmp_path / inputs, tmp_path / "out", Products(**products))
        return sorted(path.name for path in report.written if path.suffix != ".png")

    cut(scene, houses(100, 200, [(20, 80, 40, 120)]), "north")
    cut(scene, houses(100, 200, []), "south")
    assert predict("north") == ["0-0.tif", "0-100.tif", "mosaic.gpkg"]
    second = ["0-0-2.tif", "0-100-2.tif", "mosaic-2.gpkg"]
    assert predict("south") == second and predict("south", overwrite=True) == second
    assert predict("north") == predict("south") == []
    assert len(layer(tmp_path / "out/mosaic.gpkg")[0]) == 1

    (tmp_path / "north").rename(tmp_path / "moved")
    assert predict("moved") == []
    third = scene("moved/0-200.tif", houses(100, 100, []), 0, 200)
    assert "mosaic.gpkg" in predict("moved")
    third.unlink()
    assert "mosaic-3.gpkg" in predict("moved")


def test_a_name_is_used_again_once_its_files_are_taken_away(tmp_path, model, scene, noise):
    for folder in "one", "two":
        written = predict_files(model(), scene(f"{folder}/a.tif", noise(20, 20)), tmp_path / "out").written
        assert written[0].name == "a.tif"
        for path in written:
            path.unlink()


def test_a_ledger_that_a_crash_cut_short_only_costs_time(tmp_path, model, scene, noise):
    source = scene("a.tif", noise(20, 20))
    written = predict_files(model(), source, tmp_path / "out").written
    for name in "a.tif.json", "origins.jsonl":
        os.truncate(tmp_path / "out/.mansard" / name, 9)
    assert predict_files(model(), source, tmp_path / "out").written == written
