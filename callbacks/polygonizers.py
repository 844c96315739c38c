"""Handlers that turn predictions into polygons while the network goes on."""

import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine

from callbacks.polygon_writer import MapSource, write_polygons
from engine import Event, Handler, State, on
from engine.files import safe_name
from imagery import DataError, Grid, open_raster
from imagery.vector_writer import DRIVERS
from polygonizers import FRAME_FIELD_BANDS, make_method

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TileMaps:
    """One image's maps in memory, read as a raster is."""

    values: np.ndarray
    band_names: Sequence[str]
    grid: Grid

    def read(self, row: int, col: int, height: int, width: int) -> np.ndarray:
        return self.values[:, row : row + height, col : col + width]


class FrameFieldPolygonizerCallback(Handler):
    """Polygonizes in a thread of its own, with at most `queue_size` images waiting.

    Under `Trainer.predict`, each image gives a file in `output_dir` (by default `polygons` in the Trainer's). Where the
    batch has a `path` for each image, that raster names and places it. An image that fails doesn't stop the others.
    `engine.predict` makes its layers through `submit` too, and takes its settings from a handler in its config.
    `write_interval` changes nothing: a file is written as soon as it is ready. Other keywords go to the `method`.
    """

    def __init__(
        self,
        write_interval: str = "batch",
        method: str = "walls",
        file_format: str = "gpkg",
        output_dir: str | None = None,
        queue_size: int = 16,
        **options: Any,
    ) -> None:
        if write_interval not in ("batch", "epoch"):
            raise ValueError(f"write_interval must be 'batch' or 'epoch', not {write_interval!r}")
        if f".{file_format}" not in DRIVERS:
            raise ValueError(f"file_format must be one of {', '.join(s[1:] for s in DRIVERS)}, not {file_format!r}")
        if queue_size < 1:
            raise ValueError(f"queue_size must be at least 1, not {queue_size}")
        if options or method != "walls":
            make_method(method, **options)  # Refuses wrong ones now.
        self.method, self.options, self.suffix, self.output_dir = method, options, f".{file_format}", output_dir
        self._worker = ThreadPoolExecutor(1, "polygons")
        self._places = threading.BoundedSemaphore(queue_size + 1)
        self._started: dict[str, Future[int]] = {}

    def submit(self, maps: MapSource, path: Path, class_names: Mapping[int, str]) -> Future[int]:
        """Queue the polygonizing of a raster of maps, after waiting for a free place. The future gives the count."""
        # Maps of several classes have no interior, and their polygons cover the ground.
        method = make_method(self.method, **self.options) if "interior" in maps.band_names else "classes"
        self._places.acquire()
        future = self._worker.submit(write_polygons, maps, path, method, dict(class_names))
        future.add_done_callback(lambda _: self._places.release())
        return future

    @on(Event.PREDICT_BATCH_END)
    def polygonize_batch(self, state: State) -> None:
        seg, field = state.outputs["seg"], state.outputs.get("crossfield")
        channels = getattr(state.eval_model, "seg_channels", range(seg.shape[1]))
        names = [FRAME_FIELD_BANDS[channel] for channel in channels] + list(FRAME_FIELD_BANDS[3:]) * (field is not None)
        values = np.concatenate([part.detach().float().cpu().numpy() for part in (seg, field) if part is not None], 1)
        batch = state.batch if isinstance(state.batch, Mapping) else {}
        if "valid" in batch:
            np.copyto(values, np.nan, where=~batch["valid"].cpu().numpy()[:, None])
        folder = Path(self.output_dir) if self.output_dir else state.output_dir / "polygons"
        class_name = (getattr(state.task, "class_names", None) or ["building"])[-1]
        for maps, source in zip(values, batch.get("path", [None] * len(values)), strict=True):
            name = self._new_name(source, state)
            try:
                tile = TileMaps(maps, names, _grid_of(source, *maps.shape[1:]))
                self._started[name] = self.submit(tile, folder / f"{name}{self.suffix}", {1: class_name})
            except (ValueError, OSError) as error:
                self._started[name] = Future()
                self._started[name].set_exception(error)

    @on(Event.PREDICT_END)
    def finish(self, state: State) -> None:
        started, self._started = self._started, {}
        if failures := [f"  {name}: {error}" for name, future in started.items() if (error := future.exception())]:
            raise DataError("\n".join([f"{len(failures)} of {len(started)} images gave no polygons:", *failures]))

    @on(Event.EXCEPTION)
    def drop_the_queue(self, state: State) -> None:
        while self._started:
            self._started.popitem()[1].cancel()

    def _new_name(self, source: str | None, state: State) -> str:
        number = f"{len(self._started):06d}" + (f"-rank{state.rank}" if state.world_size > 1 else "")
        stem = safe_name(Path(source).stem) if source else number
        return f"{stem}-{number}" if stem in self._started else stem


class ActiveSkeletonsPolygonizerCallback(FrameFieldPolygonizerCallback):
    """The same, with the method `asm`."""

    def __init__(self, write_interval: str = "batch", **settings: Any) -> None:
        super().__init__(write_interval, method="asm", **settings)


def _grid_of(source: str | None, height: int, width: int) -> Grid:
    return open_raster(source).grid.resized(width, height) if source else Grid(width, height, None, Affine.identity())
