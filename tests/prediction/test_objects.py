"""Object models on whole scenes. The network is a stand-in that finds each patch of one brightness, exactly."""

import numpy as np
import pytest
import rasterio
import shapely
import torch
from affine import Affine
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio import features
from shapely import affinity

from callbacks import FrameFieldPolygonizerCallback, ModPolymapperPolygonizerCallback, drawing
from engine import Event, Task, Trainer, export, on, predict
from engine.card import Card
from engine.prediction import Network, Predictor, Products, predict_files
from engine.prediction.pyfunc import LoggedModel
from engine.prediction.seams import Seams
from imagery import Objects, Preprocessing, VectorWriter, reproject
from imagery.tiling import Tiling

RGB = Preprocessing(("red", "green", "blue"), "uint8", (100.0,) * 3, (50.0,) * 3, (0.0,) * 3, (255.0,) * 3, 0.5)
NAMES = ["background", "house", "tent"]
UTM = rasterio.CRS.from_epsg(32633)


def patches(image, task="instances"):
    """Red is a house and green a tent. A patch's score is its brightness over 250."""
    values = np.nan_to_num(image[:2]).round().astype(np.int32)
    found = [
        (shapely.geometry.shape(shape), label, value / 250)
        for label, band in enumerate(values, 1)
        for shape, value in features.shapes(band, band > 20)
    ]
    polygons, labels, scores = zip(*found, strict=True) if found else ([], [], [])
    return Objects.of([each.envelope for each in polygons] if task == "detection" else polygons, labels, scores)


def finder(task="instances", see=patches, **options):
    seen = []

    def run(images, min_score, boxes=None):
        seen.append(images.shape[2:])
        found = see(images[0], task)
        if boxes is None:
            return [found[found.scores >= min_score]]
        whole = shapely.union_all(found.polygons)
        return [Objects.of([whole & shapely.box(*box) for box in boxes[0]])]

    card = Card(task, {}, RGB.to_dict(), NAMES, [0, 1, 2], 64)
    predictor = Predictor(Network(run, card, NAMES, 96, "NumPy", task), **{"overlap": 32, **options})
    predictor.seen = seen
    return predictor


def painted(height, width, shapes):
    image = np.full((3, height, width), 20, np.uint8)
    brightness = [(shape, 240 - index % 50) for index, shape in enumerate(shapes)]
    features.rasterize(brightness, out=image[0])
    return image


def on_map(shapes):
    return [affinity.affine_transform(shape, [0.5, 0, 0, -0.5, 500000, 4000000]) for shape in shapes]


def assert_same(found, expected, tolerance=1e-6):
    assert len(found) == len(expected) and shapely.is_valid(found).all()
    distances = shapely.hausdorff_distance(np.array(found)[:, None], np.array(expected)[None])
    assert distances.min(0).max() <= tolerance and distances.min(1).max() <= tolerance


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([(96, 32), (64, 8), (50, 20), (96, 64)]), st.booleans())
def test_windows_give_the_objects_of_the_whole_image(seed, sizes, are_boxes):
    """Neighbours share walls, and many are longer than the overlap or than a window."""
    rng = np.random.default_rng(seed)
    xs, ys = (np.unique([0, *rng.integers(1, side // 4, 3) * 4, side]) for side in (200, 150))
    cells = [shapely.box(xs[i], ys[j], xs[i + 1], ys[j + 1]) for i in range(len(xs) - 1) for j in range(len(ys) - 1)]
    truth = cells[:1] + [cell for cell in cells[1:] if rng.random() < 0.8]
    predictor = finder("detection" if are_boxes else "instances", window=sizes[0], overlap=sizes[1])
    assert_same(predictor.objects(painted(150, 200, truth)).polygons, truth)


@pytest.mark.parametrize("task", ["detection", "instances"])
@pytest.mark.parametrize(
    "shape",
    [
        affinity.rotate(shapely.box(20, 100, 200, 112), 35),
        shapely.box(10, 10, 150, 50) - shapely.box(0, 20, 130, 40),  # The first window sees two arms.
        shapely.box(20, 20, 200, 200) - shapely.box(50, 50, 170, 170),
    ],
)
def test_an_awkward_shape_across_many_windows_is_one_object(task, shape):
    image = painted(220, 220, [shape])
    assert_same(finder(task).objects(image).polygons, patches(image, task).polygons, tolerance=1)


def test_the_window_with_most_room_decides_class_score_and_shape():
    def objects(left, right):
        seams, (first, second) = Seams(32, are_boxes=True), Tiling(50, 160, 96, 32)
        parts = [seams.add(first, Objects.of(*left)), seams.add(second, Objects.of(*right)), seams.settle()]
        return [each for part in parts for each in zip(part.boxes.tolist(), part.labels, part.scores, strict=True)]

    near_the_rim, roomy = ([shapely.box(75, 11, 94, 31)], [2], [0.9]), ([shapely.box(76, 10, 95, 30)], [1], [0.6])
    assert objects(near_the_rim, roomy) == [([76, 10, 95, 30], 1, 0.6)]
    assert objects(near_the_rim, ([],)) == [([75, 11, 94, 31], 2, 0.9)]
    # A network stops a little short of the rim that cuts an object. The pieces vote by area: 520 against 260.
    left, right = ([shapely.box(42, 10, 94, 20)], [1], [0.6]), ([shapely.box(66, 10, 131, 14)], [2], [0.9])
    assert objects(left, right) == [([42, 10, 131, 20], 1, pytest.approx(0.7))]
    # Of two boxes that one window has for an object, only the better fit is joined, and the other isn't repeated.
    twice = [shapely.box(42, 10, 96, 20), shapely.box(20, 14, 96, 25)], [1, 1], [0.5, 0.9]
    assert objects(twice, ([shapely.box(64, 10, 131, 20)], [1], [0.5])) == [([42, 10, 131, 20], 1, 0.5)]
    # The second window's sliver of a house isn't an object, even if it fits nothing.
    assert objects(([],), ([shapely.box(64, 10, 70, 30)],)) == []


def test_a_polymapper_gives_one_ring_for_a_roof():
    """The second repeats the first. The third repeats only the second, and the last is of another class."""
    rings = [shapely.box(x, 0, x + 20, 20) for x in (0, 8, 16, 0)]
    answer = Objects.of(rings, [1, 1, 1, 2], [0.9, 0.8, 0.7, 0.6])[::-1]
    found = finder("polymapper", see=lambda *_: answer).objects(np.ones((3, 40, 40)))
    assert found.scores.tolist() == [0.9, 0.7, 0.6]


def test_what_waits_doesnt_grow_with_the_scene():
    seams, held, given_out = Seams(32, are_boxes=True), [], 0
    for tile in Tiling(64 * 30 + 32, 160, 96, 32):
        row, col, height, width = tile.window
        corners = [(x, y) for x in range(col, col + width, 16) for y in range(row, row + height, 16)]
        given_out += len(seams.add(tile, Objects.of([shapely.box(x + 2, y + 2, x + 14, y + 14) for x, y in corners])))
        held.append(sum(map(len, seams._views)))
    assert given_out + len(seams.settle()) == 122 * 10 and max(held) == max(held[:6])


def test_a_scene_gives_a_layer_in_its_crs_and_a_preview(tmp_path, scene, layer):
    image = painted(150, 200, [shapely.box(20, 10, 40, 20)])
    image[1, 60:100, 50:140], image[1, 120:130, 10:20] = 200, 100
    path = scene("a.tif", image)
    report = predict_files(finder(), path, tmp_path / "out")
    assert [each.name for each in report.written] == ["a.gpkg", "a.preview.png"]
    polygons, columns = layer(tmp_path / "out/a.gpkg")
    assert polygons[0].bounds == (500010, 3999990, 500020, 3999995) and polygons[1].area == 40 * 90 / 4
    assert columns["class"].tolist() == ["house", "tent"] and columns["score"].tolist() == [0.96, 0.8]
    assert Image.open(tmp_path / "out/a.preview.png").getpixel((8 + 30, 30 + 10)) == drawing.class_colours(3)[1]

    assert predict_files(finder(), path, tmp_path / "out").skipped == report.written
    predict_files(finder(threshold=0.3), path, tmp_path / "out", Products(polygons=["tent"]))
    assert sorted(layer(tmp_path / "out/a.gpkg")[1]["score"]) == [0.4, 0.8]


def test_sheets_give_the_objects_of_the_uncut_scene(tmp_path, scene, layer):
    truth = [shapely.box(30, 30, 120, 70), shapely.box(95, 95, 105, 105)]
    image = painted(150, 150, truth)
    for row, col in np.ndindex(3, 3):
        scene(f"in/{row}{col}.tif", image[:, 50 * row :, 50 * col :][:, :50, :50], 50 * row, 50 * col)
    predict_files(finder(), tmp_path / "in", tmp_path / "out")
    assert_same(layer(tmp_path / "out/mosaic.gpkg")[0], on_map(truth))


def test_finer_pixels_reach_the_network_at_the_size_of_training(tmp_path, scene, layer):
    def see(image, task):
        return patches(np.where(image > 130, 240, 0), task)

    path = scene(
        "a.tif", painted(80, 120, [shapely.box(40, 20, 80, 40)]), transform=Affine(0.25, 0, 500000, 0, -0.25, 4000000)
    )
    predict_files(predictor := finder(see=see), path, tmp_path / "map")
    assert predictor.seen == [(40, 60)]
    assert layer(tmp_path / "map/a.gpkg")[0][0].bounds == (500010, 3999990, 500020, 3999995)
    predict_files(predictor, path, tmp_path / "pixels", handlers=[ModPolymapperPolygonizerCallback(False)])
    assert layer(tmp_path / "pixels/a.gpkg")[0][0].bounds == (40, 20, 80, 40)


def test_nodata_is_not_run_and_holds_no_object(tmp_path, scene, layer):
    image = np.full((3, 60, 224), 20, np.uint8)
    image[:, :, 50:] = 0
    everywhere = Objects.of([shapely.box(-5, 10, 20, 20), shapely.box(45, 10, 70, 20), shapely.box(9, 9, 9, 9)])
    predictor = finder(see=lambda *_: everywhere)
    predict_files(predictor, scene("a.tif", image, nodata=0), tmp_path / "out")
    assert len(predictor.seen) == 1
    assert_same(layer(tmp_path / "out/a.gpkg")[0], on_map([shapely.box(0, 10, 20, 20)]))
    predict_files(predictor, scene("b.tif", 0 * image, nodata=0), tmp_path / "out")
    assert len(layer(tmp_path / "out/b.gpkg")[0]) == 0 and (tmp_path / "out/b.preview.png").exists()


def save(path, shapes, crs=UTM, **columns):
    with VectorWriter(path, crs, {name: type(values[0]) for name, values in columns.items()}) as writer:
        writer.write(reproject(np.array(on_map(shapes)), UTM, rasterio.CRS.from_user_input(crs)), columns)
    return path


def test_an_area_keeps_whole_the_objects_whose_middle_it_holds(tmp_path, scene, layer):
    truth = [shapely.box(10, 10, 36, 20), shapely.box(25, 30, 50, 40), shapely.box(200, 10, 220, 20)]
    products = Products(area=save(tmp_path / "area.gpkg", [shapely.box(0, 0, 30, 60)]))
    predict_files(predictor := finder(), scene("a.tif", painted(60, 224, truth)), tmp_path / "out", products)
    assert_same(layer(tmp_path / "out/a.gpkg")[0], on_map(truth[:1]))
    assert len(predictor.seen) == 1


def test_a_truncated_input_fails_alone_and_leaves_nothing(tmp_path, scene):
    image = painted(300, 100, [shapely.box(10, 10, 20, 20)])
    good, bad = scene("good.tif", image), scene("bad.tif", image, 1000)
    bad.write_bytes(bad.read_bytes()[:60000])
    report = predict_files(finder(), [good, bad], tmp_path / "out")
    assert list(report.failed) == [str(bad)]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".mansard", "good.gpkg", "good.preview.png"]


def test_boxes_in_another_crs_become_polygons_with_their_class_and_score(tmp_path, scene, layer, caplog):
    truth = [shapely.box(x, 20, x + 60, 60) - shapely.box(x, 20, x + 20, 40) for x in (5, 70, 150)]
    too_long, elsewhere = shapely.box(10, 100, 200, 110), shapely.box(900, 0, 910, 10)
    boxes = [elsewhere, *(shape.envelope for shape in truth), too_long]
    columns = {"class": ["x", "école", "=1+1", None, "road"], "score": [1.0, 0.1, 0.7, np.nan, 0.5]}
    products = Products(boxes=save(tmp_path / "boxes.geojson", boxes, "EPSG:4326", **columns))
    predict_files(finder("polygon_rnn"), scene("a.tif", painted(120, 220, truth)), tmp_path / "out", products)
    polygons, kept = layer(tmp_path / "out/a.gpkg")
    assert_same(polygons, on_map([*truth, too_long]), tolerance=1e-4)
    assert kept["class"].tolist() == ["école", "=1+1", "object", "road"]
    assert kept["score"] == pytest.approx(columns["score"][1:], nan_ok=True)
    assert "1 boxes are longer than a window" in caplog.text


def test_a_box_on_the_border_is_cut_and_one_on_nodata_is_counted(caplog):
    image = painted(40, 60, [shapely.box(0, 10, 8, 30)]).astype(float)
    image[:, :, 40:] = np.nan
    boxes = Objects.of([shapely.box(-30, 5, 10, 35), shapely.box(45, 5, 55, 15)], [2, 1], [0.3, 0.4])
    with caplog.at_level("INFO", "engine"):
        found = finder("polygon_rnn").objects(image, boxes)
    assert (found.boxes.tolist(), found.labels.tolist(), found.scores.tolist()) == ([[0, 10, 8, 30]], [2], [0.3])
    assert "1 boxes gave no polygon" in caplog.text


def test_a_detectors_layer_is_not_overwritten_by_its_outlines(tmp_path, scene, layer):
    truth = [shapely.box(10, 10, 50, 50) - shapely.box(10, 10, 30, 30)]
    path, out = scene("a.tif", painted(60, 60, truth)), tmp_path / "out"
    predict_files(finder("detection"), path, out)
    outline = lambda: predict_files(finder("polygon_rnn"), path, out, Products(boxes=out / "a.gpkg"))  # noqa: E731
    assert outline().written == outline().skipped
    assert_same(layer(out / "a.gpkg")[0], on_map([truth[0].envelope]))
    assert_same(layer(out / "a.predicted.gpkg")[0], on_map(truth))
    save(out / "a.gpkg", [shapely.box(30, 30, 50, 50)])
    assert outline().written and layer(out / "a.predicted.gpkg")[0][0].area == 100


class Patches(Task):
    class_names = NAMES

    def __init__(self):
        super().__init__(torch.nn.Identity(), torch.nn.MSELoss())

    def predict(self, model, batch):
        return [patches(image.numpy()) for image in batch["image"]]


@pytest.mark.parametrize("on_the_map", [True, False])
def test_the_trainer_and_the_command_write_the_same_layer(tmp_path, scene, layer, on_the_map):
    truth = [shapely.box(20, 10, 40, 20)]
    image = painted(40, 60, truth)
    image[1, 25:35, 5:15] = 150
    path, handler = scene("a.tif", image), ModPolymapperPolygonizerCallback(on_the_map, "batch", threshold=0.7)
    batch = {"image": torch.tensor(image)[None].float(), "path": [str(path)]}
    Trainer([handler], output_dir=tmp_path).predict(Patches(), [batch])
    predict_files(finder(), path, tmp_path / "out", handlers=[handler])
    for name in "polygons/a.gpkg", "out/a.gpkg":
        polygons, columns = layer(tmp_path / name)
        assert_same(polygons, on_map(truth) if on_the_map else truth)
        assert (columns["class"].tolist(), columns["score"].tolist()) == (["house"], [0.96])
    with pytest.raises(ValueError, match="For objects: ModPolymapperPolygonizerCallback"):
        Trainer([FrameFieldPolygonizerCallback()], output_dir=tmp_path).predict(Patches(), [batch])


def test_handlers_see_each_window_and_can_stop_the_run(tmp_path, scene):
    seen = []

    @on(Event.PREDICT_BATCH_END)
    def watch(state):
        seen.append((state.batch["col"], state.batch["image"].shape, state.outputs[0].boxes.tolist()))
        if len(seen) == 2:
            state.stop("enough")

    path = scene("a.tif", painted(40, 224, [shapely.box(100, 10, 110, 20)]))
    assert predict_files(finder(), path, tmp_path / "out", handlers=[watch]).stopped == "enough"
    assert seen == [([0], (1, 3, 40, 96), []), ([64], (1, 3, 40, 96), [[36, 10, 46, 20]])]
    assert [each.name for each in (tmp_path / "out").iterdir()] == [".mansard"]


def test_a_model_logged_to_mlflow_gives_records():
    image = painted(20, 20, [shapely.box(2, 2, 8, 6)])
    [record] = LoggedModel(finder()).predict(np.stack([0 * image, image]))
    assert shapely.from_wkt(record.pop("polygon")).equals(shapely.box(2, 2, 8, 6))
    assert record == {"image": 1, "class": "house", "score": 0.96}


BACKBONE = {"backbone": "test_resnet", "pretrained": False}
DETECTOR = BACKBONE | {"strides": [4, 8], "channels": 8, "num_classes": 2}
OUTLINER = {"grid_size": 6, "hidden_channels": [4, 4], "max_vertices": 5}
MODELS = {
    "detection": {"_target_": "models.FasterRCNN", **DETECTOR},
    "instances": {"_target_": "models.MaskRCNN", **DETECTOR},
    "polymapper": {"_target_": "models.ModPolyMapper", "polygon_channels": 8, **DETECTOR, **OUTLINER},
    "polygon_rnn": {"_target_": "models.PolygonRNN", "crop_size": 16, "channels": 8, **BACKBONE, **OUTLINER},
}


@pytest.fixture
def untrained(checkpoint):
    return lambda task: str(checkpoint(MODELS[task], task, {0: "background", 1: "house"}))


@pytest.mark.parametrize("task", MODELS)
def test_the_command_gives_valid_polygons_even_from_an_untrained_model(tmp_path, scene, noise, layer, untrained, task):
    options = ["--threshold", "0.1", "--window", "40", "--overlap", "8"]
    if task == "polygon_rnn":
        options = ["--boxes", str(save(tmp_path / "boxes.shp", [shapely.box(5, 5, 25, 20)], "EPSG:3857"))]
    inputs = map(str, [scene("a.tif", noise(30, 60)), scene("empty.tif", noise(4, 4), 900)])
    assert predict.main([untrained(task), *inputs, "-o", str(tmp_path / "out"), "--format", "fgb", *options]) == 0
    polygons, columns = layer(tmp_path / "out/a.fgb")
    assert set(shapely.get_type_id(polygons)) == {shapely.GeometryType.POLYGON} and shapely.is_valid(polygons).all()
    assert on_map([shapely.box(0, 0, 60, 30)])[0].covers(shapely.union_all(polygons))
    assert set(columns["class"]) == {"house"} and columns["score"].min() >= 0.1


def test_a_real_detector_loses_none_of_a_window_with_more_objects_than_torchvisions_limits(tmp_path, checkpoint):
    """Its weights are set so that every anchor is an object: 36 × 36 of them, where the RPN would pass 1,000."""
    config = MODELS["detection"] | {"strides": [16, 32], "anchor_sizes": [[6], [6]], "aspect_ratios": [1.0]}
    path = checkpoint(config, "detection", {0: "background", 1: "house"})
    content = torch.load(path)
    for name, weights in content["state_dict"].items():
        if name.startswith("heads."):
            weights.zero_()
    content["state_dict"]["heads.roi_heads.box_predictor.cls_score.bias"][1] = 5
    torch.save(content, tmp_path / "crowd.ckpt")
    found = Predictor(tmp_path / "crowd.ckpt").objects(np.full((3, 576, 576), 100))
    corners = {tuple(box[2:]) for box in found.boxes.tolist()}
    assert len(found) == 1296 and corners == {(x + 3, y + 3) for x in range(0, 576, 16) for y in range(0, 576, 16)}


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("detection", ["--tta"], "tta averages maps"),
        ("detection", ["--maps"], "--maps and --no-polygons don't apply"),
        ("detection", ["--no-polygons"], "--maps and --no-polygons don't apply"),
        ("detection", ["--method", "asm"], "gives its own outlines"),
        ("detection", ["--overlap", "0"], "8 px or more"),
        ("detection", ["--runtime", "onnx"], "can't be exported to ONNX"),
        ("detection", ["--boxes", "a.gpkg"], "boxes are for a PolygonRNN"),
        ("detection", ["--polygons", "hose"], "outlines house, not 'hose'"),
        ("polygon_rnn", [], "--boxes LAYER"),
        ("polygon_rnn", ["--boxes", "gone.gpkg"], "gone.gpkg"),
        ("polygon_rnn", ["--threshold", "0.3"], "no score for a threshold"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, scene, noise, untrained, capsys, task, options, message):
    assert predict.main([untrained(task), str(scene("a.tif", noise(8, 8))), "-o", str(tmp_path / "out"), *options]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_export_says_what_to_do_instead(tmp_path, untrained, capsys):
    assert export.main([untrained("polymapper"), "-o", str(tmp_path / "a.onnx")]) == 2
    assert "`mansard predict` runs its checkpoint" in capsys.readouterr().err
