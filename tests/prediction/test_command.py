import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from engine import export, predict

ROOT = Path(__file__).parents[2]
# Written by `mansard export` at format version 1, from a 1×1 convolution that picks the brightest band. Never renew it.
EXPORT_V1 = ROOT / "tests/fixtures/export-v1.onnx"
ROOFS = {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 1, "kernel_size": 5, "padding": 2}


def run(*arguments):
    return predict.main(list(map(str, arguments)))


def launch(*arguments, **options):
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, text=True, **options)


def test_an_export_of_format_version_1_still_predicts(tmp_path, scene, noise, band, brightest):
    image = noise(70, 45)
    assert run(EXPORT_V1, scene("a.tif", image), "--output", tmp_path / "out") == 0
    np.testing.assert_array_equal(band(tmp_path / "out/a.tif"), brightest(image))


def test_options_reach_the_run(tmp_path, scene, houses, checkpoint, layer, capsys):
    scene("in/a.tif", houses(40, 60, [(10, 20, 20, 40)]) + np.uint8([[[0]], [[9]], [[0]]]))
    options = "--maps", "--polygons", "roof", "--format", "fgb", "--window", "32", "--overlap", "8", "--tta"
    assert run(checkpoint(), tmp_path / "in/*.tif", "-o", tmp_path / "out", *options) == 0
    assert "ONNX Runtime" in (said := capsys.readouterr().err) and "a.tif, a.preview.png, a.maps.tif, a.fgb" in said
    assert shapely.bounds(layer(tmp_path / "out/a.fgb")[0]).tolist() == [[500010, 3999990, 500020, 3999995]]


def test_failures_are_listed_at_the_end(tmp_path, scene, noise, capsys):
    scene("in/a.tif", noise(9, 9)[:1])
    scene("in/b.tif", noise(9, 9))
    assert run(EXPORT_V1, tmp_path / "in", "-o", tmp_path / "out") == 2
    *_, heading, line = capsys.readouterr().err.splitlines()
    assert heading == "error: 1 of the inputs failed:" and "a.tif has 1 bands" in line
    assert (tmp_path / "out/b.tif").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("none.ckpt a.tif -o out", "no checkpoint or exported model at none.ckpt"),
        ("a.tif a.tif -o out", "a.tif is"),
        ("junk.onnx a.tif -o out", "junk.onnx is damaged, or is no ONNX model"),
        ("MODEL none.tif -o out", "none.tif"),
        ("MODEL a.tif -o a.tif", "--output must be a folder"),
        ("MODEL a.tif -o out --window 0", "the window (0)"),
        ("MODEL a.tif -o out --device gpu", "auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("MODEL a.tif -o out --runtime torch", "give the checkpoint"),
        ("MODEL a.tif -o out --area none.gpkg", "none.gpkg"),
        ("MODEL a.tif -o out --format shp", "gives with --polygons"),
        ("MODEL a.tif -o out --polygons --method asm", "this model gives classes"),
    ],
)
def test_mistakes_get_a_short_message(tmp_path, monkeypatch, scene, noise, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    scene("a.tif", noise(9, 9))
    Path("junk.onnx").write_text("junk")
    assert run(*[EXPORT_V1 if word == "MODEL" else word for word in arguments.split()]) == 2
    assert message in (said := capsys.readouterr().err) and "Traceback" not in said
    assert not Path("out").exists()


def test_a_config_attaches_handlers_that_see_each_pixel_once(tmp_path, scene, noise, brightest):
    (tmp_path / "counting_handlers.py").write_text("""
import json
from engine import Event, Handler, on

class Count(Handler):
    def __init__(self, file):
        self.file = file

    @on(Event.PREDICT_START)
    def start(self, state):
        self.counts = 0

    @on(Event.PREDICT_BATCH_END, phase="predict")
    def add(self, state):
        assert state.batch["image"].shape == state.outputs["seg"].shape
        self.counts += state.outputs["seg"].argmax(1)[state.batch["valid"]].bincount()

    @on(Event.PREDICT_END)
    def end(self, state):
        (state.output_dir / self.file).write_text(json.dumps(self.counts.tolist()))
""")
    config, image = tmp_path / "handlers.yaml", noise(150, 100)
    for name in "first", "second":  # A changed config is no finished run.
        config.write_text(f"callbacks: [{{_target_: counting_handlers.Count, file: {name}}}]")
        source = tmp_path / "a.tif" if name == "second" else scene("a.tif", image)
        assert run(EXPORT_V1, source, "-o", tmp_path / "out", "--config", config, "--window", 64) == 0
        assert (tmp_path / "out" / name).read_text() == str(np.unique(brightest(image), return_counts=True)[1].tolist())


@pytest.mark.parametrize("exported", [False, True])
def test_a_classifier_writes_a_table(tmp_path, checkpoint, exported):
    import torch

    layers = [{"_target_": "torch.nn.AdaptiveAvgPool2d", "output_size": 1}, {"_target_": "torch.nn.Flatten"}]
    classes = {0: "=red", 1: "green, pale", 2: "blå"}
    model = checkpoint({"_target_": "torch.nn.Sequential", "_args_": layers}, "classification", classes, size=[8, 8])
    if exported:
        assert export.main([str(model), "-o", str(model := tmp_path / "model.onnx")]) == 0
    (tmp_path / "in").mkdir()
    colours = np.random.default_rng(0).integers(0, 256, (40, 3))
    for index, colour in enumerate(colours):
        Image.new("RGB", (10 + index, 20), tuple(colour)).save(tmp_path / f"in/{index:02d}.png")
    (tmp_path / "in/05x.png").write_text("damaged")
    assert run(model, tmp_path / "in", "-o", tmp_path / "out") == 2
    header, *rows = csv.reader((tmp_path / "out/predictions.csv").read_text("utf-8").splitlines())
    assert header == ["file", "class", "score", "score_=red", "score_green, pale", "score_blå"]
    assert [Path(row[0]).stem for row in rows] == [f"{index:02d}" for index in range(40)]
    assert [row[1] for row in rows] == [["'=red", "green, pale", "blå"][best] for best in colours.argmax(1)]
    scores = torch.tensor(colours / 50).softmax(1).numpy()
    np.testing.assert_allclose(np.float64([row[2:] for row in rows]), np.c_[scores.max(1), scores], atol=2e-6)


def test_a_killed_run_leaves_only_whole_files_and_the_next_finishes(tmp_path, scene, noise, band, brightest):
    images = [noise(300, 300, seed) for seed in range(10)]
    for index, image in enumerate(images):
        scene(f"in/{index}.tif", image)
    arguments = EXPORT_V1, tmp_path / "in", "-o", tmp_path / "out", "--maps"
    with launch("-X", "importtime", "-m", "engine.predict", *arguments, stderr=(tmp_path / "log").open("w")) as process:
        while process.poll() is None and not (tmp_path / "out/2.tif").exists():
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
    assert " torch\n" not in (imports := (tmp_path / "log").read_text()) and " onnxruntime\n" in imports
    for path in tmp_path.glob("out/?.tif"):
        np.testing.assert_array_equal(band(path), brightest(images[int(path.stem)]))
    finished = (tmp_path / "out/0.tif").stat().st_mtime_ns
    assert run(*arguments) == 0 and (tmp_path / "out/0.tif").stat().st_mtime_ns == finished
    assert len(os.listdir(tmp_path / "out")) == 31


def test_two_ranks_give_what_one_process_gives(tmp_path, scene, noise, checkpoint, layer):
    model = tmp_path / "roofs.onnx"
    export.main([str(checkpoint(ROOFS, classes={0: "background", 1: "roof"})), "-o", str(model)])
    scene("in/large.tif", noise(20, 20).repeat(15, 1).repeat(15, 2))  # Both ranks work on this one.
    for index in range(3):
        scene(f"in/small{index}.tif", noise(4, 4, index).repeat(15, 1).repeat(15, 2))
    (tmp_path / "in/bad.tif").write_text("no raster")
    arguments = model, tmp_path / "in", "--window", 96, "--overlap", 8, "--maps", "-o"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    ranks = launch(
        *torchrun,
        "--local-addr=127.0.0.1",
        "-m",
        "engine.predict",
        *arguments,
        tmp_path / "two",
        stderr=subprocess.PIPE,
    )
    assert run(*arguments, tmp_path / "one") == 2
    said = ranks.communicate(timeout=300)[1]
    assert ranks.returncode and said.count("1 of the inputs failed") == 1 and "Wrote 16 files" in said, said
    for path in tmp_path.glob("one/*.tif"):
        assert (tmp_path / "two" / path.name).read_bytes() == path.read_bytes()
    for path in tmp_path.glob("one/*.gpkg"):
        assert shapely.equals_exact(layer(tmp_path / "two" / path.name)[0], layer(path)[0], 0).all()
    assert len(layer(tmp_path / "two/large.gpkg")[0]) > 3
