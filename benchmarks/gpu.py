"""Run the CUDA tests and benchmarks, and print a table of times with the card's name: `python -m benchmarks.gpu`."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

import imagery
from benchmarks.compare import median_seconds
from benchmarks.workloads.losses import frame_field_loss
from benchmarks.workloads.training import scene_step_seconds
from engine import machine

STEPS = {
    "fp32": {"precision": "32", "tf32": False},
    "TF32, the default": {"precision": "32"},
    "fp16": {"precision": "16"},
    "bf16": {"precision": "bf16"},
    "bf16, compiled network": {"precision": "bf16", "compile_model": True},
}


def rows(device: str, side: int = 256, steps: int = 90, variants=STEPS, fused: bool = True) -> Iterator[str]:
    def row(work: str, seconds: float) -> str:
        return f"| {work} | {seconds * 1000:,.2f} ms |"

    for compiled in {False, fused}:
        seconds = median_seconds(frame_field_loss(side=side, compiled=compiled, device=device), steps)
        yield row(f"Seven loss terms, 8×{side}×{side}, {'fused' if compiled else 'eager'}", seconds)
    workers = min(machine.cores() - 1, 8)
    with tempfile.TemporaryDirectory() as folder:
        town = imagery.write_town(folder, width=4 * side, train_height=4 * side, val_height=side)
        for name, settings in variants.items():
            seconds = scene_step_seconds(
                town.train, town.buildings, steps, side, fused, workers, accelerator=device, **settings
            )
            yield row(f"A training step, 8×{side}×{side}, {name}", seconds)


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU.")
    status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests", "benchmarks"]).returncode
    print(f"\n| Work | {torch.cuda.get_device_name()}, torch {torch.__version__} |\n|---|---|")
    for row in rows("cuda"):
        print(row, flush=True)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
