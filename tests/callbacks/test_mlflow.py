import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.metadata import Distribution
from unittest import mock
from urllib.request import urlopen

import numpy as np
import pytest
import rasterio
import torch

from callbacks import MLFlowLogger, ModelCheckpoint
from engine import Event, Task, Trainer, on, predict, train
from imagery import write_town

mlflow = pytest.importorskip("mlflow")
PASSWORD = "correct-horse-battery"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, kept | {"MLFLOW_DISABLE_TELEMETRY": "true"}, clear=True):
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real `mlflow server` on loopback: its `url`, its `folder`, and its processes' `group`."""
    folder = tmp_path_factory.mktemp("server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += [
        "--backend-store-uri",
        f"sqlite:///{folder}/mlflow.db",
        "--artifacts-destination",
        str(folder / "files"),
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    process.url, process.folder = f"http://127.0.0.1:{port}", folder
    try:
        for _ in range(3000):
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError), urlopen(f"{process.url}/api/2.0/mlflow/experiments/get?experiment_id=0"):
                break
            time.sleep(0.1)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def fit(folder, *handlers, epochs=3, resume=False, config=None):
    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader([(torch.ones(2) * i, torch.ones(1)) for i in range(4)], batch_size=2)
    trainer = Trainer(
        [*handlers, ModelCheckpoint()], output_dir=folder, max_epochs=epochs, log_every_n_steps=1, config=config
    )
    task = Task(torch.nn.Linear(2, 1), torch.nn.MSELoss())
    state = trainer.fit(task, batches, batches, resume_from=folder / "checkpoints/last.ckpt" if resume else None)
    trainer.test(task, batches)
    return state


def steps(client, run_id, name="step_loss/train"):
    return sorted(metric.step for metric in client.get_metric_history(run_id, name))


def at_step(step, action):
    return on(Event.OPTIMIZER_STEP)(lambda state: action() if state.step == step else None)


def test_the_registered_model_gives_the_commands_map_in_a_new_process(tmp_path, server, monkeypatch, capfd):
    town = write_town(tmp_path, width=128, train_height=96, val_height=64)
    data = {"_target_": "imagery.SceneDataset", "labels": str(town.buildings), "crop_size": 32}
    config = {
        "output_dir": "run",
        "model": {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 1, "kernel_size": 3, "padding": 1},
        "train_dataset": {**data, "images": str(town.train), "samples_per_epoch": 16},
        "val_dataset": {**data, "images": str(town.val)},
        "trainer": {"max_epochs": 2},
        "callbacks": [{"_target_": "callbacks.ImageSegmentationResultCallback", "n_samples": 1}],
        "logger": {
            "_target_": "callbacks.MLFlowLogger",
            "experiment_name": "roofs",
            "tracking_uri": server.url.replace("//", f"//ann:{PASSWORD}@"),
            "tags": {"site": "town", "api_key": PASSWORD},
            "log_model": True,
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    assert train.main(["config.yaml"]) == 0 and train.main(["config.yaml", "--resume"]) == 0

    client = mlflow.MlflowClient(server.url, server.url)
    experiment = client.get_experiment_by_name("roofs").experiment_id
    [run], [model] = client.search_runs([experiment]), client.search_logged_models([experiment])
    assert (run.info.status, run.data.params["model.kernel_size"], run.data.tags["site"]) == ("FINISHED", "3", "town")
    assert run.data.metrics["iou/val"] == json.loads((tmp_path / "run/summary.json").read_text())["iou/val"]
    assert len(list(server.folder.glob(f"files/{experiment}/{run.info.run_id}/artifacts/pictures/**/*.png"))) == 2
    assert model.source_run_id == run.info.run_id
    [listed] = server.folder.glob("files/**/requirements.txt")
    [ours] = [line for line in listed.read_text().splitlines() if "mansard" in line]
    [wheel] = Distribution.discover(path=[str(listed.parent / ours)])
    assert ours.startswith("./") and "engine/prediction/pyfunc.py" in map(str, wheel.files)
    assert any(each.startswith("onnxruntime") for each in wheel.requires)

    script = f"""
import mlflow, numpy, rasterio
mlflow.register_model("runs:/{run.info.run_id}/model", "roofs")
model = mlflow.pyfunc.load_model("models:/roofs/latest")
pixels = rasterio.open(r"{town.val}").read()
numpy.savez("answers", labels=model.predict(pixels), maps=model.predict(pixels[None].astype(float), {{"maps": True}}))
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "MLFLOW_TRACKING_URI": server.url}, check=True)
    assert predict.main(["run/checkpoints/best.ckpt", str(town.val), "-o", "out", "--no-polygons"]) == 0
    with rasterio.open(f"out/{town.val.stem}.tif") as made, np.load("answers.npz") as answers:
        assert len(np.unique(answers["labels"])) == 2
        np.testing.assert_array_equal(answers["labels"], made.read(1))
        np.testing.assert_array_equal(answers["maps"][0] > 0.5, made.read())

    written = [path for path in (*server.folder.rglob("*"), *tmp_path.glob("run/**/*")) if path.is_file()]
    assert not [path for path in written if PASSWORD.encode() in path.read_bytes()]
    assert PASSWORD not in "".join(capfd.readouterr())


def test_odd_names_many_parameters_and_a_resumed_run(tmp_path, server, monkeypatch, caplog):
    names = ["iou/water (deep)", "iou/water [deep]", "iou/water _deep_", "iou/../x", "iou//é?", "x" * 300, "x" * 301]

    @on(Event.EVAL_END, phase="val")
    def log_classes(state):
        for value, name in enumerate(names):
            state.log(name, value)

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    config = {"many": {f"p({index})": index for index in range(150)}, "long": "y" * 9000, "epochs": 3}
    first, second = MLFlowLogger("odd"), MLFlowLogger("odd")
    first.log_hyperparams({"lr": 0.1})
    with pytest.raises(ZeroDivisionError):  # After the checkpoint of step 4, and after step 5 was logged.
        fit(tmp_path, first, log_classes, at_step(6, lambda: 1 / 0), config=config)
    client = mlflow.MlflowClient(server.url)
    assert client.get_run(first.run_id).info.status == "FAILED" and steps(client, first.run_id)[-1] == 5

    fit(tmp_path, second, log_classes, epochs=4, resume=True, config=config | {"epochs": 4})
    run = client.get_run(first.run_id)
    assert second.run_id == first.run_id and run.info.status == "FINISHED" and "loss/test" in run.data.metrics
    assert steps(client, first.run_id) == list(range(1, 9)) and steps(client, first.run_id, "loss/val") == [2, 4, 6, 8]
    assert sorted(value for name, value in run.data.metrics.items() if "loss" not in name) == list(range(len(names)))
    assert len(run.data.params) == 153 and (run.data.params["epochs"], run.data.tags["changed.epochs"]) == ("3", "4")
    assert not warnings_in(caplog)


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and r.name.startswith("callbacks")]


def test_the_default_store_is_in_the_run_and_moves_with_it(tmp_path, caplog):
    picture = on(Event.TRAIN_EPOCH_END)(lambda state: state.log_image("a/../b", np.zeros((4, 4, 3), np.uint8)))
    logger = MLFlowLogger()
    fit(tmp_path / "a run", logger, picture, epochs=1)
    shutil.copytree(tmp_path / "a run", tmp_path / "copy")
    mlflow.tracking._tracking_service.utils._artifact_repos_cache.clear()  # As in a new process.
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "a run").rglob("*")}
    fit(tmp_path / "copy", MLFlowLogger(), picture, epochs=2, resume=True)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "a run").rglob("*")} == before
    assert steps(mlflow.MlflowClient(f"sqlite:///{tmp_path}/copy/mlflow/mlflow.db"), logger.run_id) == [1, 2, 3, 4]
    assert len(list(tmp_path.glob("copy/mlflow/artifacts/*/artifacts/pictures/**/*.png"))) == 2

    for uri in "copy/mlflow", (tmp_path / "copy/mlflow").as_uri():  # A bare folder holds a SQLite store.
        fit(tmp_path / "other", other := MLFlowLogger(tracking_uri=uri), epochs=1)
        assert steps(mlflow.MlflowClient(f"sqlite:///{tmp_path}/copy/mlflow/mlflow.db"), other.run_id) == [1, 2]
    assert sorted(os.listdir(tmp_path)) == ["a run", "copy", "other"] and not warnings_in(caplog)


def test_a_server_that_hangs_and_then_dies_costs_one_warning_each(tmp_path, server, monkeypatch, caplog):
    """This one comes last, as it ends the server."""
    url = server.url.replace("//", f"//ann:{PASSWORD}@")

    def hang():
        monkeypatch.setattr(logger, "_patience", 0.2)
        os.killpg(server.pid, signal.SIGSTOP)

    logger = MLFlowLogger(tracking_uri=url)
    assert fit(tmp_path / "hung", logger, at_step(2, hang)).step == 6
    assert len(warnings_in(caplog)) == 1
    os.killpg(server.pid, signal.SIGCONT)
    assert logger._courier.wait(None)
    assert steps(mlflow.MlflowClient(server.url), logger.run_id) == list(range(1, 7))

    for name, handlers in ("gone", [at_step(2, lambda: os.killpg(server.pid, signal.SIGKILL))]), ("never there", []):
        caplog.clear()
        assert fit(tmp_path / name, MLFlowLogger(tracking_uri=url, log_model=True), *handlers).step == 6
        [warning] = warnings_in(caplog)
        assert "can't be reached" in warning and PASSWORD not in caplog.text
        assert (tmp_path / name / "checkpoints/best.ckpt").exists()
