"""Kill a run's processes with SIGKILL at random moments, resume it each time, and compare it with an unbroken run.

    python scripts/kill_and_resume.py [--kills 50] [--ranks 1]

It saves after every step, so that many kills land in the middle of writing a checkpoint. Linux only.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tiny_run import write_tiny_run

CONFIG = """
model: {segmentation_model: {drop_path_rate: 0.2}}
train_dataset:
  samples_per_epoch: 42
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomRotation, degrees: 90.0}
    - {_target_: kornia.augmentation.ColorJitter, brightness: 0.2}
scheduler_list: [{scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, patience: 1}}]
hyperparameters: {warmup_epochs: 1}
trainer: {accumulate_grad_batches: 2, log_every_n_steps: 3, accelerator: cpu, compile: false}
callbacks:
  - {_target_: callbacks.EMACallback, decay: 0.9}
  - {_target_: callbacks.MixStyleCallback, stages: [0]}
  - {_target_: callbacks.WarmupCallback, warmup_epochs: 1}
  - {_target_: callbacks.ModelCheckpoint, every_n_train_steps: 1}
"""


def kill_everything_in(folder: Path) -> None:
    """torchrun gives each rank a process group of its own, so the run's processes are found by their folder."""
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if link.readlink() == folder:
                os.kill(int(link.parent.name), signal.SIGKILL)


def changed(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def main(folder: Path, kills: int, ranks: int, seed: int) -> int:
    write_tiny_run(folder, CONFIG)
    command = [sys.executable, "-m", "engine.train", "cfg.yaml", "--resume", f"trainer.devices={ranks}"]
    command.append(f"trainer.max_epochs={kills * ranks + 2}")
    quiet = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    subprocess.run([*command, "output_dir=whole"], check=True, cwd=folder, stdout=subprocess.DEVNULL)
    whole = torch.load(folder / "whole/checkpoints/last.ckpt", weights_only=True)
    step_seconds = whole["training"]["shared"]["state"]["elapsed"] / whole["step"]
    chance, last, mid_save = random.Random(seed), folder / "broken/checkpoints/last.ckpt", 0
    for kill in range(1, kills + 1):
        run = subprocess.Popen([*command, "output_dir=broken"], **quiet)
        # Most of a short life is spent importing, so four kills in five wait until training is under way.
        awaited = last if kill % 5 else folder / "broken/config.yaml"
        before = changed(awaited)
        while changed(awaited) == before and run.poll() is None:
            time.sleep(0.01)
        # A random moment in the next few steps. The machine may have sped up, so a count of saves bounds it too.
        moment, saves = time.monotonic() + chance.uniform(0, 3 * step_seconds), {changed(last)}
        while time.monotonic() < moment and len(saves) < 5:
            saves.add(changed(last))
            time.sleep(0.002)
        if run.poll() is not None:
            sys.exit(f"The run ended by itself, with status {run.returncode}, before kill {kill}.")
        kill_everything_in(folder)
        run.wait()
        mid_save += any(last.parent.glob(".*.partial"))
        steps = {path.name: torch.load(path, weights_only=True)["step"] for path in last.parent.glob("*.ckpt")}
        print(f"kill {kill}: {steps}", flush=True)
    subprocess.run([*command, "output_dir=broken"], check=True, **quiet)

    broken = torch.load(last, weights_only=True)
    torch.testing.assert_close(broken["state_dict"], whole["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        broken["training"]["shared"]["task"], whole["training"]["shared"]["task"], rtol=0, atol=0
    )
    if (folder / "broken/metrics.csv").read_text() != (folder / "whole/metrics.csv").read_text():
        sys.exit("The weights are identical, but metrics.csv differs.")
    print(
        f"After {kills} kills ({mid_save} while saving) and {broken['step']} steps, weights and metrics are identical."
    )
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in ("--kills", 50), ("--ranks", 1), ("--seed", 0):
        parser.add_argument(option, type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve(), **vars(parser.parse_args())))
