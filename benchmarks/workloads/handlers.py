"""What all the training handlers, pictures aside, add to a step: `python -m benchmarks.workloads.handlers`."""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

import segmentation_models_pytorch as smp
import torch

import callbacks
from engine import Event, Handler, State, Trainer, on
from engine.machine import tune_process
from engine.tasks import SegmentationTask


def all_handlers() -> list[Handler]:
    """At their dearest: MixStyle mixes on every step, and the warm-up, which would save time, is over."""
    return [
        callbacks.EMACallback(),
        callbacks.MixStyleCallback(p=1),
        callbacks.WarmupCallback(0),
        callbacks.FrameFieldOnlyCrossfieldWarmupCallback(0),
        callbacks.ConfusionMatrixCallback(),
        callbacks.ClassificationReportCallback(),
        callbacks.LearningRateMonitor(),
        callbacks.Profiler(skip_steps=0),
    ]


def training_steps(with_handlers: bool, steps: int = 2, samples: int = 8, side: int = 256) -> Callable[[], list[float]]:
    """Trains a U-Net on ResNet-18, and returns the seconds of each step."""
    torch.manual_seed(0)
    task = SegmentationTask(smp.Unet("resnet18", encoder_weights=None))
    optimizer = torch.optim.AdamW(task.parameters(), fused=True)
    batch = {"image": torch.randn(samples, 3, side, side), "mask": torch.randint(2, (samples, side, side))}

    def work() -> list[float]:
        moments = []

        @on(Event.TRAIN_EPOCH_START, Event.CHECKPOINT)
        def stopwatch(state: State) -> None:
            if state.device.type == "cuda":
                torch.cuda.synchronize()
            moments.append(time.perf_counter())

        with tempfile.TemporaryDirectory() as folder:
            handlers = [*(all_handlers() if with_handlers else []), stopwatch]
            trainer = Trainer(handlers, output_dir=folder, max_epochs=1, compile=False)
            trainer.fit(task, [batch] * steps, optimizer=optimizer)
        return [end - start for start, end in pairwise(moments[: steps + 1])]

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="pairs of steps, one with the handlers and one without")
    rounds = parser.parse_args().rounds
    tune_process()
    bare, laden = training_steps(False, 1), training_steps(True, 1)
    # In turns, because a machine's speed drifts by more than the handlers cost. The first pair warms up.
    pairs = [(*bare(), *laden()) for _ in range(rounds + 1)][1:]
    added = sorted(after / before - 1 for before, after in pairs)
    print(f"A step takes {median(before for before, _ in pairs):.3f} s.")
    print(f"The handlers add {median(added):.1%} (median of {rounds} pairs, from {added[0]:.1%} to {added[-1]:.1%}).")


if __name__ == "__main__":
    main()
