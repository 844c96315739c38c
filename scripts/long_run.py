"""Train a tiny model for 200 epochs with every handler on, and check that memory and open files stay flat.

    python scripts/long_run.py [--epochs 200]

Linux only.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tiny_run import write_tiny_run

from engine import Event, on, train

CONFIG = """
train_dataset: {samples_per_epoch: 8}
trainer: {enable_progress_bar: false}
logger: {_target_: callbacks.MLFlowLogger, experiment_name: long-run}
callbacks:
  - {_target_: callbacks.EMACallback}
  - {_target_: callbacks.MixStyleCallback, stages: [0]}
  - {_target_: callbacks.WarmupCallback}
  - {_target_: callbacks.FrameFieldOnlyCrossfieldWarmupCallback}
  - {_target_: callbacks.ComputeWeightNormLossesCallback}
  - {_target_: callbacks.ConfusionMatrixCallback, log_every_n_epochs: 1, figsize: [3, 3]}
  - {_target_: callbacks.ClassificationReportCallback, log_every_n_epochs: 1}
  - {_target_: callbacks.ImageSegmentationResultCallback, n_samples: 1}
  - {_target_: callbacks.FrameFieldResultCallback, n_samples: 1}
  - {_target_: callbacks.FrameFieldOverlayedResultCallback, n_samples: 1}
  - {_target_: callbacks.PolygonScores}
  - {_target_: callbacks.LearningRateMonitor}
  - {_target_: callbacks.Profiler}
  - {_target_: callbacks.EarlyStopping, patience: 1000}
  - {_target_: callbacks.ModelCheckpoint, save_top_k: 3}
  - {_target_: __main__.measure}
"""
samples: list[tuple[float, int]] = []


@on(Event.TRAIN_EPOCH_END)
def measure(state):
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    samples.append((pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir("/proc/self/fd"))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=200)
    epochs = parser.parse_args().epochs
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_tiny_run(Path(scratch), CONFIG)
        if status := train.main(["cfg.yaml", f"trainer.max_epochs={epochs}"]):
            sys.exit(status)
    quarters = [samples[epochs * part // 4 : epochs * (part + 1) // 4] for part in range(4)]
    peaks = [tuple(map(max, zip(*quarter, strict=True))) for quarter in quarters]
    print("Peaks in each quarter:", "; ".join(f"{memory:.0f} MB and {files} files" for memory, files in peaks))
    if peaks[3][0] > 1.03 * peaks[1][0] or peaks[3][1] > peaks[1][1] + 4:
        sys.exit("That is not flat.")
