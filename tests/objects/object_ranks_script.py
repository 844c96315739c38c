"""Trains each object model on however many ranks it is given, and saves what each rank ends with."""

import runpy
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import callbacks
from engine import Trainer, world

builders = runpy.run_path(str(Path(__file__).with_name("conftest.py")))
make_task, make_tiles = builders["make_task"], builders["make_tiles"]


def validate(task, trainer=None):
    return (trainer or Trainer(accelerator="cpu")).validate(task, DataLoader(make_tiles(3, empty=[2]), 1))


if __name__ == "__main__":
    seen = {}
    for name in "FasterRCNN", "MaskRCNN", "PolygonRNN", "ModPolyMapper":
        task, handlers = make_task(name), [callbacks.EMACallback(0.5), callbacks.WarmupCallback(1)]
        trainer = Trainer(handlers, accelerator="cpu", max_epochs=2, accumulate_grad_batches=2)
        # The second rank meets no object in the whole epoch.
        state = trainer.fit(task, DataLoader(make_tiles(8, empty=[2, 3, 6, 7]), 2))
        seen[name] = {
            "parameters": [parameter.detach() for parameter in task.parameters()],
            "scores": validate(task, trainer),
            "average": state.eval_model.state_dict(),
        }
    torch.save(seen, Path(sys.argv[1]) / f"{state.rank}.pt")
    world.leave()
