"""The object models of the recipes in configs/: a training step, finding objects, and decoding polygons."""

from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.data import default_collate

import imagery
from engine.config import targets
from engine.tasks import OBJECT_TASKS

CONFIGS = Path(__file__).parents[1] / "configs"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    return imagery.write_town(tmp_path_factory.mktemp("town"), width=384, train_height=256, val_height=64)


def scene(town, crop_size):
    dataset = imagery.SceneDataset(town.train, town.buildings, crop_size=crop_size, samples_per_epoch=64)
    dataset.request({"objects"})
    return dataset


def prepared(recipe, town, device):
    """A recipe's task, with random weights, and one of its training batches."""
    torch.manual_seed(0)
    config = yaml.safe_load((CONFIGS / f"{recipe}.yaml").read_text())
    model = targets.build(config["model"] | {"pretrained": False}, "model").to(memory_format=torch.channels_last)
    dataset = scene(town, config["train_dataset"]["crop_size"])
    task = OBJECT_TASKS[model.kind](model, preprocessing=dataset.measure()).to(device)
    batch = default_collate([dataset[index] for index in range(config["hyperparameters"]["batch_size"])])
    return task, batch | {"image": batch["image"].to(device)}


def timed(benchmark, work, device):
    def run():
        work()
        if device == "cuda":
            torch.cuda.synchronize()

    benchmark(run)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["detection", "instances", "polygon-rnn", "mod-polymapper"])
def test_training_step(benchmark, town, recipe, device):
    task, batch = prepared(recipe, town, device)
    optimizer = torch.optim.AdamW(task.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        task.step(task.model, task.prepare(batch, "train")).loss.backward()
        optimizer.step()

    benchmark.group = f"object training step {device}"
    timed(benchmark, step, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 32, 256])
def test_decoding_polygons_of_four_vertices(benchmark, town, count, device):
    head = prepared("polygon-rnn", town, device)[0].model.outliner.head.eval()
    head.max_vertices = 4  # Then every ring takes the same three steps, whatever the weights.
    features = torch.randn(count, head.fuse[0][0].in_channels - 2, head.grid_size, head.grid_size, device=device)
    benchmark.group = f"polygon decoding {device}"
    with torch.no_grad():
        timed(benchmark, lambda: head(features), device)


@pytest.mark.parametrize("device", DEVICES)
def test_detecting_in_256_pixels_with_every_proposal_kept(benchmark, town, device):
    task = prepared("detection", town, device)[0].eval()
    batch = task.prepare({"image": scene(town, 256)[0]["image"][None].to(device)}, "predict")
    with torch.no_grad():
        timed(benchmark, lambda: task.predict(task.model, batch), device)


def test_samples_with_objects(benchmark, town):
    dataset = scene(town, 256)
    benchmark(lambda: [dataset[index] for index in range(32)])
