"""A whole training step, and the cost of the loop around it."""

import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from engine import Event, Task, Trainer, on

LOOP_STEPS = 2000


def step_seconds(data: Path, **options) -> float:
    return scene_step_seconds(data / "banepa/train.tif", data / "banepa/buildings.geojson", **options)


def scene_step_seconds(
    image: Path, labels: Path, steps: int = 9, crop_size: int = 256, compile: bool = True, workers: int = 0, **settings
) -> float:
    """The median step of a U-Net on ResNet-18: reading, augmentation, all seven terms, AdamW and metrics."""
    import segmentation_models_pytorch as smp
    from kornia import augmentation

    import imagery
    import losses
    import models
    from engine import machine
    from engine.tasks import FrameFieldTask

    machine.tune_process()
    scene = imagery.SceneDataset(image, labels, crop_size=crop_size, samples_per_epoch=8 * steps)
    preprocessing = scene.measure()
    scene.match(preprocessing)
    terms = "crossfield_align", "crossfield_align90", "crossfield_smooth", "seg_interior_crossfield"
    loss = losses.weighted_frame_field_loss(
        dict.fromkeys(("seg", *terms, "seg_edge_crossfield", "seg_edge_interior"), 1)
    )
    scene.request(loss.targets)
    operations = [
        augmentation.RandomHorizontalFlip(),
        augmentation.RandomVerticalFlip(),
        augmentation.ColorJitter(brightness=0.2, contrast=0.2, p=0.5),
    ]
    task = FrameFieldTask(
        models.FrameFieldModel(smp.Unet("tu-resnet18", encoder_weights=None)),
        loss,
        preprocessing=preprocessing,
        augmentation={"train": imagery.BatchAugmentation(operations, preprocessing, inplace=True)},
    )
    ends, stride = [], max(steps // 9, 1)  # Reading the clock after every step would keep a GPU's queue empty.

    @on(Event.OPTIMIZER_STEP, every=stride)
    def clock(state):
        state.loss.item()  # Waits for a GPU.
        ends.append(time.perf_counter())

    trainer = Trainer([clock], max_epochs=1, compile=compile, **settings)
    device = trainer.world.device
    loader = torch.utils.data.DataLoader(scene, 8, num_workers=workers, pin_memory=device.type == "cuda")
    trainer.fit(task, loader, optimizer=torch.optim.AdamW(task.to(device).parameters(), fused=True))
    return statistics.median(b - a for a, b in pairwise(ends[1:])) / stride


def loop(runner: str):
    """Steps of a one-weight model under `runner`: "bare", "mansard" or "ignite". Its cost is what it adds to "bare"."""
    model, loss = nn.Linear(1, 1), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    batches = [(torch.ones(1, 1), torch.zeros(1, 1))] * LOOP_STEPS

    def bare():
        for inputs, targets in batches:
            for parameter in parameters:
                parameter.grad = None
            loss(model(inputs), targets).backward()
            optimizer.step()

    def mansard():
        Trainer(max_epochs=1, accelerator="cpu").fit(Task(model, loss), batches, optimizer=optimizer)

    def ignite():
        from ignite.engine import create_supervised_trainer

        create_supervised_trainer(model, optimizer, loss).run(batches)

    parameters = list(model.parameters())
    return {"bare": bare, "mansard": mansard, "ignite": ignite}[runner]


def loop_costs(rounds: int = 9) -> dict[str, float]:
    """Microseconds a step over the bare loop. Runs take turns, and each counts its best."""
    runners = {name: loop(name) for name in ("bare", "mansard", "ignite")}
    best = dict.fromkeys(runners, float("inf"))
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], 1e6 * (time.perf_counter() - start) / LOOP_STEPS)
    return {name: best[name] - best["bare"] for name in ("mansard", "ignite")}
