import threading
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import torch

from callbacks import ActiveSkeletonsPolygonizerCallback, FrameFieldPolygonizerCallback, polygonizers
from engine import Event, Task, Trainer, on
from engine.prediction import predict_files
from engine.tasks import SegmentationTask
from imagery import read_vectors

HOUSE = [(10, 20, 20, 40)]
BOUNDS = 500010, 3999990, 500020, 3999995


class Roofs(Task):
    def __init__(self):
        super().__init__(torch.nn.Identity(), torch.nn.MSELoss())

    def predict(self, model, batch):
        red = batch["image"][:, :1] / 260
        return {"seg": red, "crossfield": torch.cat([0 * red - 1, 0 * red, 0 * red, 0 * red], 1)}


@pytest.mark.parametrize("handler", [FrameFieldPolygonizerCallback, ActiveSkeletonsPolygonizerCallback])
def test_the_trainer_and_the_command_give_the_same_polygons(tmp_path, model, scene, houses, layer, handler):
    image = houses(40, 60, HOUSE)
    batch = {"image": torch.tensor(image)[None].float(), "path": [str(scene("a.tif", image))]}
    Trainer([handler(write_interval="batch")], output_dir=tmp_path).predict(
        Roofs(), [batch, batch, {"image": batch["image"]}]
    )
    predict_files(model("field"), tmp_path / "a.tif", tmp_path / "out", handlers=[handler()])
    for path in "polygons/a.gpkg", "polygons/a-000001.gpkg", "out/a.gpkg":
        assert shapely.bounds(layer(tmp_path / path)[0]).tolist() == [pytest.approx(BOUNDS, abs=0.15)]
    assert shapely.bounds(layer(tmp_path / "polygons/000002.gpkg")[0][0]) == pytest.approx((20, 10, 40, 20), abs=0.3)


def test_images_that_fail_are_listed_after_the_rest_are_written(tmp_path, scene, houses):
    image = houses(40, 60, HOUSE)
    batch = {
        "image": torch.tensor(image).float().expand(2, -1, -1, -1),
        "path": ["gone.tif", str(scene("a.tif", image))],
    }
    with pytest.raises(ValueError, match=r"1 of 2 images gave no polygons:\n  gone: "):
        Trainer([FrameFieldPolygonizerCallback()], output_dir=tmp_path).predict(Roofs(), [batch])
    assert (tmp_path / "polygons/a.gpkg").exists()


def test_the_network_runs_ahead_but_only_as_far_as_the_queue(tmp_path, monkeypatch):
    written, leads, queue_is_full = [], [], threading.Event()
    monkeypatch.setattr(polygonizers, "write_polygons", lambda *_: written.append(queue_is_full.wait(60)))

    @on(Event.PREDICT_BATCH_END)
    def watch(state):
        leads.append(state.eval_batch_index + 1 - len(written))
        if leads[-1] == 3:
            queue_is_full.set()

    handlers = [FrameFieldPolygonizerCallback(queue_size=2), watch]
    Trainer(handlers, output_dir=tmp_path).predict(Roofs(), [{"image": torch.zeros(1, 3, 4, 4)}] * 30)
    assert written == [True] * 30 and max(leads) == 3


@pytest.mark.parametrize(
    "wrong", [{"write_interval": "step"}, {"method": "wall"}, {"file_format": "kml"}, {"queue_size": 0}]
)
def test_wrong_settings_are_refused_at_once(wrong):
    with pytest.raises(ValueError, match=str(*wrong.values())):
        FrameFieldPolygonizerCallback(**wrong)


@pytest.mark.parametrize(
    ("names", "areas"),
    [(["background", "pool"], {"pool": 200}), (["grass", "pool", "road"], {"grass": 2200, "pool": 200})],
)
def test_a_softmax_gives_its_classes_not_its_first_channel(tmp_path, layer, names, areas):
    logits = torch.zeros(1, len(names), 40, 60)
    logits[:, 0], logits[:, 1, 10:20, 20:40] = 10, 20
    task = SegmentationTask(torch.nn.Identity(), torch.nn.CrossEntropyLoss(), class_names=names)
    Trainer([FrameFieldPolygonizerCallback()], output_dir=tmp_path).predict(task, [{"image": logits}])
    polygons, columns = layer(tmp_path / "polygons/000000.gpkg")
    assert dict(zip(columns["class"], shapely.area(polygons), strict=True)) == pytest.approx(areas, rel=0.02)


def test_ranks_give_images_of_one_name_files_of_their_own(scene, tmp_path):
    for year in "2023", "2024":
        (tmp_path / year).mkdir()
    paths = [str(scene(f"{year}/a.tif", np.zeros((3, 32, 32), np.uint8))) for year in ("2023", "2024")]

    def predict(*shares):
        """Each year's house has a width of its own."""
        ranks = [(FrameFieldPolygonizerCallback(method="simple"), rank) for rank in range(2)]
        for (handler, rank), share in zip(ranks, shares, strict=True):
            state = SimpleNamespace(rank=rank, world_size=2, output_dir=tmp_path, task=None, eval_model=None)
            for year in share:
                seg = torch.zeros(1, 1, 32, 32)
                seg[..., 5:25, 5 : 15 + 10 * year] = 1
                state.batch, state.outputs = {"path": [paths[year]]}, {"seg": seg}
                handler.polygonize_batch(state)
        for handler, _ in ranks:
            handler.finish(state)
        return {path.name: read_vectors(path).polygons[0].area for path in (tmp_path / "polygons").glob("*.gpkg")}

    areas = predict([0], [1])
    assert areas.keys() == {"a.gpkg", "a-2.gpkg"} and areas["a-2.gpkg"] == pytest.approx(2 * areas["a.gpkg"], 0.05)
    assert predict([1, 0], [0]) == areas
