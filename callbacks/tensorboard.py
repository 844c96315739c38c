"""Metrics and pictures for TensorBoard."""

import io
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from callbacks.loggers import Logger
from engine import Event, State, on

_PATTERN = "events.out.tfevents.*.mansard"


class TensorBoardLogger(Logger):
    """Writes to `save_dir`, by default `output_dir/tensorboard`.

    Records go straight to the file. So a checkpoint knows how much of it to keep, and a resumed run has one value
    for each step, which SummaryWriter's background thread can't promise.
    """

    def __init__(self, save_dir: str | None = None) -> None:
        self.save_dir = save_dir
        self._path: Path | None = None
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    @on(Event.FIT_START, rank_zero=True)
    def _drop_records_past_the_checkpoint(self, state: State) -> None:
        if not state.resumed_from:
            self._sizes = {}
        # A folder that the user chose may hold other runs, so there only our own files are touched.
        for path in self._folder(state).glob(_PATTERN):
            if path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            elif not self.save_dir:
                path.unlink()
        self._path = None
        self._open(state)

    @on(Event.EVAL_START, rank_zero=True)
    def _open(self, state: State) -> None:
        if self._path is None:
            self._folder(state).mkdir(parents=True, exist_ok=True)
            self._path = self._folder(state) / _PATTERN.replace("*", f"{time.time():.6f}")
            self._append(file_version="brain.Event:2")

    def _folder(self, state: State) -> Path:
        return Path(self.save_dir) if self.save_dir else state.output_dir / "tensorboard"

    def log_metrics(self, metrics: Mapping[str, float], state: State) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items() if not math.isnan(value)]
        self._append(step=state.step, summary=summary_pb2.Summary(value=values))

    def log_image(self, name: str, image: np.ndarray, step: int) -> None:
        png = io.BytesIO()
        Image.fromarray(image).save(png, "png", compress_level=3)
        height, width, channels = image.shape
        picture = {"height": height, "width": width, "colorspace": channels, "encoded_image_string": png.getvalue()}
        self._append(step=step, summary=summary_pb2.Summary(value=[{"tag": name, "image": picture}]))

    def _append(self, **fields: Any) -> None:
        if self._path is not None:
            with self._lock, self._path.open("ab") as file:
                RecordWriter(file).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
                self._sizes[self._path.name] = file.tell()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {"sizes": dict(self._sizes)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._sizes = saved["sizes"]
