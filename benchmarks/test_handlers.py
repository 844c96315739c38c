"""What the training handlers cost, together and at their dearest points."""

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch

from benchmarks.workloads.handlers import training_steps
from callbacks import EMACallback, drawing
from callbacks.mixstyle import mix_styles
from engine import Event, Task, Trainer


@pytest.mark.benchmark(group="a short fit of a U-Net on ResNet-18")
@pytest.mark.parametrize("with_handlers", [False, True])
def test_training(benchmark, with_handlers):
    benchmark.pedantic(training_steps(with_handlers, side=128), rounds=3, warmup_rounds=1)


def test_ema_update(benchmark, tmp_path):
    trainer = Trainer([EMACallback()], output_dir=tmp_path, max_steps=0)
    state = trainer.fit(Task(smp.Unet("resnet18", encoder_weights=None)), [None])
    benchmark(trainer.events.emit, Event.OPTIMIZER_STEP, state)


def test_mixstyle_forward_and_backward(benchmark):
    features = torch.randn(8, 64, 64, 64).contiguous(memory_format=torch.channels_last).requires_grad_()
    partners, shares = torch.arange(8).roll(1), torch.rand(8)
    benchmark(lambda: torch.autograd.grad(mix_styles(features, partners, shares), features, features))


def test_drawing_a_sample(benchmark):
    image = np.random.default_rng(0).random((3, 256, 256), np.float32)
    benchmark(lambda: drawing.sheet(dict.fromkeys("abcd", drawing.true_colour(image)), [("class", (0, 0, 0))]))
