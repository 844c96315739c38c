import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from affine import Affine
from shapely import box
from sklearn import metrics

from engine.evaluate import main
from engine.scoring import pixels
from imagery import reproject

UTM = "EPSG:32633"
X, Y = 500_000, 6_650_000  # Latitude 60°.
HALF_METRE = Affine(0.5, 0, X, 0, -0.5, Y)


@pytest.fixture
def raster(tmp_path):
    def write(name, values, transform=HALF_METRE, crs=UTM, nodata=None, dtype="uint8", names=None):
        values = np.array(values, dtype, ndmin=2)
        height, width = values.shape
        with rasterio.open(tmp_path / name, "w", "GTiff", width, height, 1, crs, transform, dtype, nodata) as file:
            file.write(values, 1)
            file.update_tags(**{f"CLASS_{value}": text for value, text in (names or {}).items()})
        return tmp_path / name

    return write


@pytest.fixture
def layer(tmp_path):
    def write(name, shapes, crs=UTM, layer=None, **columns):
        """The shapes are in metres east and south of the rasters' corner."""
        shapes = shapely.transform(np.array(shapes, object), lambda xy: xy * [1, -1] + [X, Y])
        wkb = shapely.to_wkb(reproject(shapes, UTM, crs))
        values = [np.array(column, object if isinstance(column[0], str) else None) for column in columns.values()]
        pyogrio.raw.write(tmp_path / name, wkb, values, list(columns), layer=layer, crs=crs, geometry_type="Unknown")
        return tmp_path / name

    return write


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0
        out, run.warnings = capsys.readouterr()
        return json.loads(out)

    return run


@pytest.fixture
def refused(capsys):
    def refused(*arguments):
        assert main(list(map(str, arguments))) == 2
        return capsys.readouterr().err

    return refused


def by_class(scores, name):
    return {row["value"]: row[name] for row in scores["classes"]}


def test_windows_add_up_to_what_scikit_learn_gives(raster, run, monkeypatch):
    monkeypatch.setattr(pixels, "WINDOW", 16)
    truth, found = np.random.default_rng(0).choice([-9999, 0, 3, 300, 1000], (2, 45, 37))
    scores = run(*(raster(f"{i}.tif", values, dtype="int16", nodata=-9999) for i, values in enumerate((truth, found))))
    both = (truth != -9999) & (found != -9999)
    assert scores["confusion"] == metrics.confusion_matrix(truth[both], found[both]).tolist()
    for name, score in {"iou": metrics.jaccard_score, "f1": metrics.f1_score, "recall": metrics.recall_score}.items():
        assert list(by_class(scores, name).values()) == pytest.approx(score(truth[both], found[both], average=None))
    assert scores["iou"] == pytest.approx(metrics.jaccard_score(truth[both], found[both], average="macro"))
    assert scores["unpredicted_pixels"] == ((truth != -9999) & (found == -9999)).sum()
    assert "no data on" in run.warnings


def test_a_map_ten_times_larger_needs_no_more_memory(raster, run, monkeypatch):
    monkeypatch.setattr(pixels, "WINDOW", 256)

    def peak(width):
        path = raster(f"{width}.tif", np.random.default_rng(0).integers(1, 4, (512, width)))
        tracemalloc.start()
        try:
            assert run(path, path)["iou"] == 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(256)  # Imports count too.
    assert peak(5120) < 1.2 * peak(512)


def test_two_perfect_classes_of_five(raster, run, capsys):
    names = {0: "bare", 1: "water [deep]", 2: "road", 3: "forest", 4: "town"}
    files = raster("t.tif", [0, 3, 3]), raster("p.tif", [0, 3, 3], names=names)
    scores = run(*files)
    assert scores["iou"] == 1
    assert by_class(scores, "iou") == {0: 1, 1: None, 2: None, 3: 1, 4: None}
    assert main(list(map(str, files))) == 0
    assert any("water [deep]" in line and "absent" in line for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("truth", "true_nodata", "found", "found_nodata"),
    [
        ([0, 255, 255, 0], None, [0, 1, 0, 0], None),
        ([0, 1, 1, 0], None, [0, 255, 0, 0], None),
        ([0, 255, 255, 0], None, [0, 255, 0, 0], None),
        ([0, 255, 255, 0, 0], 0, [0, 1, 0, 0, 255], 255),
        ([0, 1, 1, 0, 255, 0], None, [0, 1, 0, 0, 1, 255], 255),
        ([0, 1, 1, 0, 255], None, [0, 255, 0, 0, 255], None),
    ],
)
def test_masks_as_people_save_them(truth, true_nodata, found, found_nodata, raster, run):
    scores = run(raster("t.tif", truth, nodata=true_nodata), raster("p.tif", found, nodata=found_nodata))
    assert (scores["confusion"], scores["iou"]) == ([[2, 0], [1, 1]], 0.5)


def test_buildings_tagged_as_nodata_are_not_erased_in_silence(raster, run):
    run(raster("t.tif", [0, 255], nodata=255), raster("p.tif", [0, 1]))
    assert "t.tif holds only 0 and its nodata value" in run.warnings


def test_land_cover_keeps_its_nodata_and_ignores_on_request(raster, run):
    files = raster("t.tif", [0, 1, 2, 7], nodata=0), raster("p.tif", [1, 1, 2, 2])
    assert run(*files)["pixels"] == 3
    assert run(*files, "--ignore", 7)["confusion"] == [[1, 0], [0, 1]]


def test_truth_on_another_grid_and_crs(raster, run):
    # The same projection but for a false easting 1,000 m larger, with pixels twice the size, and a column short.
    crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=501000 +datum=WGS84"
    truth = np.array([[1, 2], [3, 4]])
    found = np.pad(np.kron(truth, np.ones((2, 2))), [(0, 0), (0, 2)], "edge")
    scores = run(raster("t.tif", truth, Affine(1, 0, X + 1000, 0, -1, Y), crs), raster("p.tif", found))
    assert scores["confusion"] == (4 * np.eye(4)).tolist()


def test_vectors_against_a_raster_both_ways_and_on_part_of_the_ground(raster, layer, run, monkeypatch):
    monkeypatch.setattr(pixels, "WINDOW", 16)
    mask = np.zeros((40, 60))
    mask[10:20, 20:40] = 255
    houses, found = layer("t.geojson", [box(10, 5, 25, 10), None], "EPSG:4326"), raster("p.tif", mask)
    assert run(houses, found)["confusion"] == [[2100, 0], [100, 200]]
    assert run(found, houses)["confusion"] == [[2100, 100], [0, 200]]
    left = [[1100, 0], [0, 100]]
    assert run(houses, found, "--area", layer("area.gpkg", [box(-5, -5, 15, 50)]))["confusion"] == left
    coarse = raster("grid.tif", np.zeros((4, 3)), Affine(5, 0, X, 0, -5, Y))
    assert run(houses, found, "--grid", coarse)["confusion"] == left


def test_classes_from_a_field(raster, layer, run, refused):
    found = raster("p.tif", [10, 10, 30, 30, 30, 30], names={10: "town", 30: "road"})
    shapes = [box(0, 0, 1.5, 1), box(1.5, 0, 2, 1), box(2, 0, 2.5, 1)]
    truth = layer("t.gpkg", shapes, name_=["town", "road", None], code=[10, 30, np.nan], other=["town", "sea", "sea"])
    for field in ("name_", "code"):
        assert run(truth, found, "--class-field", field)["confusion"] == [[2, 1], [0, 1]]
    assert "--class-field" in refused(truth, found)
    assert "has the classes sea" in refused(truth, found, "--class-field", "other")


TRUE_HOUSES = [box(2, 2, 12, 12), box(20, 2, 30, 12), box(200, 2, 210, 12)]
FOUND_HOUSES = [box(3, 2, 13, 12), box(2, 20, 12, 30)]


def test_polygons_on_a_grid_and_their_changes(raster, layer, run, tmp_path):
    truth, found = layer("t.gpkg", TRUE_HOUSES, "EPSG:4326"), layer("p.gpkg", FOUND_HOUSES, SCORE=[0.5, 0.9])
    scores = run(truth, found, "--grid", raster("g.tif", np.zeros((80, 80))), "--changes", tmp_path / "c.gpkg")
    expected = {"true": 2, "predicted": 2, "quality": 9 / 11 / 2, "polis": 1, "unit": "px", "ap_50": 0.5 * 51 / 101}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    meta, _, wkb, (status, iou, true_fid, predicted_fid) = pyogrio.raw.read(tmp_path / "c.gpkg")
    assert list(zip(status, true_fid, predicted_fid, strict=True)) == [
        ("matched", 1, 1),
        ("missed", 2, -1),
        ("new", -1, 2),
    ]
    assert iou == pytest.approx([9 / 11, np.nan, np.nan], nan_ok=True)
    missed = reproject(shapely.from_wkb(wkb[1]), meta["crs"], UTM)
    assert missed.bounds == pytest.approx((X + 20, Y - 12, X + 30, Y - 2), abs=1e-4)


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:3857", "+proj=utm +zone=33 +datum=WGS84 +units=ft"])
def test_without_a_grid_distances_are_metres_on_the_ground(crs, layer, run):
    truth, found = layer("t.gpkg", TRUE_HOUSES, crs), layer("p.fgb", [*FOUND_HOUSES, box(2, 25, 12, 35)], "EPSG:3857")
    scores = run(truth, found)
    assert (scores["true"], scores["unit"]) == (3, "m")
    assert (scores["polis"], scores["overlap"]) == pytest.approx((0.5 / 0.9996, 50 / 0.9996**2), rel=1e-4)
    assert run(truth, found, "--area", layer("a.geojson", [box(0, 0, 50, 50)], "EPSG:4326"))["true"] == 2


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("name", ["p.shp", "p.geojson"])
def test_a_layer_with_no_crs_takes_the_others(name, layer, run):
    bare = layer(name, TRUE_HOUSES, None)
    assert run(layer("t.gpkg", TRUE_HOUSES), bare).items() >= {("quality", 1), ("unit", "m")}
    assert f"{name} names no CRS" in run.warnings
    assert run(bare, bare).items() >= {("quality", 1), ("unit", "units")}


def test_invalid_empty_and_filtered_layers(layer, run, capsys):
    truth = layer("t.gpkg", TRUE_HOUSES, kind=["house", "house", "shed"])
    bow_tie = shapely.Polygon([(2, 2), (12, 12), (12, 2), (2, 12)])
    assert run(truth, layer("p.gpkg", [bow_tie]), "--truth-where", "kind = 'house'").items() >= {
        ("invalid", 1),
        ("predicted", 2),
        ("true", 2),
    }
    nothing = layer("none.gpkg", [])
    assert run(truth, nothing).items() >= {("quality", 0), ("missed", 3), ("polis", None)}
    assert "none.gpkg has no polygon" in run.warnings
    assert main([str(truth), str(nothing)]) == 0
    assert "3 missed" in capsys.readouterr().out


def test_mistakes_are_named(raster, layer, refused, tmp_path):
    truth, mask = layer("t.gpkg", TRUE_HOUSES), raster("m.tif", np.eye(20))
    far = raster("far.tif", np.eye(20), Affine(1, 0, X + 9000, 0, -1, Y))
    assert "doesn't overlap" in refused(truth, truth, "--grid", far)
    assert "doesn't overlap" in refused(truth, far)
    assert "doesn't overlap" in refused(mask, far)
    assert "far.tif leaves no ground" in refused(mask, mask, "--grid", far)
    assert "holds lines" in refused(truth, layer("l.gpkg", [box(0, 0, 5, 5).boundary]))
    assert "would overwrite" in refused(truth, truth, "--changes", truth)
    assert "--changes needs polygons" in refused(truth, mask, "--changes", tmp_path / "c.gpkg")
    assert "no field 'sure'" in refused(truth, truth, "--score-field", "sure")
    assert "threshold" in refused(mask, raster("soft.tif", np.arange(400).reshape(20, 20) % 250))
    assert "missing.gpkg" in refused(truth, tmp_path / "missing.gpkg")
    layer("t.gpkg", [box(0, 0, 300, 50)], layer="study area")
    assert "study area" in refused(truth, mask)


def test_the_command_never_imports_torch(layer, raster):
    files = str(layer("t.gpkg", TRUE_HOUSES)), str(raster("m.tif", np.eye(20)))
    script = "import sys; from engine.evaluate import main; t, m = sys.argv[1:]; "
    script += "sys.exit(main([t, t]) or main([t, m]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *files], check=True, capture_output=True)


def test_real_vectors_match_the_raster_that_was_drawn_from_them(real_data, run):
    folder = real_data / "slovenia"
    scores = run(folder / "LULC.gpkg", folder / "lulc.tif", "--class-field", "LULC_ID", "--ignore", 0)
    assert scores["accuracy"] > 0.99


def test_saved_probabilities_are_not_taken_for_classes(tmp_path, capsys):
    grid = {"width": 2, "height": 1, "crs": "EPSG:32631", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 5e6)}
    for name, scale in ("truth.tif", 1), ("a.maps.tif", 1 / 254):
        with rasterio.open(tmp_path / name, "w", count=1, dtype="uint8", **grid) as raster:
            raster.write(np.array([[[0, 1]]], "uint8"))
            raster.scales = [scale]
    assert main([str(tmp_path / "truth.tif"), str(tmp_path / "a.maps.tif")]) == 2
    assert "probabilities, not classes" in capsys.readouterr().err
