"""Handlers that turn predictions into polygons while the network goes on."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from filelock import FileLock

from callbacks.polygon_writer import FIELDS, MapSource, write_polygons
from engine import Event, Handler, State, on
from engine.files import safe_name
from imagery import DataError, Grid, is_table, open_raster
from imagery.postgis import SceneKey, open_table
from imagery.vector_writer import DRIVERS
from polygonizers import FRAME_FIELD_BANDS, make_method

log = logging.getLogger(__name__)

NOTES = ".mansard"


@dataclass(frozen=True)
class TileMaps:
    """One image's maps in memory, read as a raster is."""

    values: np.ndarray
    band_names: Sequence[str]
    grid: Grid

    def read(self, row: int, col: int, height: int, width: int) -> np.ndarray:
        return self.values[:, row : row + height, col : col + width]


class PolygonizerCallback(Handler):
    """Polygonizes in a thread of its own, with at most `queue_size` images waiting.

    Under `Trainer.predict`, each image gives a file in `output_dir` (by default `polygons` in the Trainer's). Where the
    batch has a `path` for each image, that raster names and places it. An image that fails doesn't stop the others.
    `engine.predict` makes its layers through such a handler too, and takes its settings from one in its config.
    At the end, the files are copied into the PostGIS `table`, if there is one.
    `write_interval` changes nothing: a file is written as soon as it is ready.
    """

    # All that the polygons depend on.
    method: str
    options: dict[str, Any]

    def __init__(
        self, write_interval: str, file_format: str, output_dir: str | None, queue_size: int, table: str | None = None
    ) -> None:
        if write_interval not in ("batch", "epoch"):
            raise ValueError(f"write_interval must be 'batch' or 'epoch', not {write_interval!r}")
        if f".{file_format}" not in DRIVERS:
            raise ValueError(f"file_format must be one of {', '.join(s[1:] for s in DRIVERS)}, not {file_format!r}")
        if queue_size < 1:
            raise ValueError(f"queue_size must be at least 1, not {queue_size}")
        if is_table(output_dir):
            raise ValueError("output_dir is a folder. Give a PostGIS address as `table`.")
        self.suffix, self.output_dir, self.table = f".{file_format}", output_dir, table
        self._worker = ThreadPoolExecutor(1, "polygons")
        self._places = threading.BoundedSemaphore(queue_size + 1)
        self._started: dict[str, Future[int]] = {}
        self._scenes: dict[str, tuple[Path, str | None]] = {}

    def check_table(self, address: str) -> None:
        if self.suffix != ".gpkg":
            raise ValueError(f"a table is filled from GeoPackages, so the format can't be {self.suffix[1:]}")
        with open_table(address) as table:
            table.check(FIELDS)

    def split(self, state: State) -> Sequence[Any]:
        """The batch's outputs, image by image."""
        raise NotImplementedError

    def submit_image(self, state: State, output: Any, source: str | None, path: Path) -> Future[int]:
        raise NotImplementedError

    def enqueue(self, write: Callable[..., int], *arguments: Any) -> Future[int]:
        """Wait for a free place in the queue. The future gives the count of polygons."""
        self._places.acquire()
        future = self._worker.submit(write, *arguments)
        future.add_done_callback(lambda _: self._places.release())
        return future

    @on(Event.PREDICT_START)
    def start(self, state: State) -> None:
        if self.table:
            self.check_table(self.table)

    @on(Event.PREDICT_BATCH_END)
    def polygonize_batch(self, state: State) -> None:
        outputs, batch = self.split(state), state.batch if isinstance(state.batch, Mapping) else {}
        folder = Path(self.output_dir) if self.output_dir else state.output_dir / "polygons"
        for output, source in zip(outputs, batch.get("path", [None] * len(outputs)), strict=True):
            name = self._new_name(source, state, folder)
            path = folder / f"{name}{self.suffix}"
            self._scenes[name] = path, source
            try:
                with self._alone(path) if source and state.world_size > 1 else nullcontext():
                    self._started[name] = self.submit_image(state, output, source, path)
            except (ValueError, OSError) as error:
                self._started[name] = Future()
                self._started[name].set_exception(error)

    @on(Event.PREDICT_END)
    def finish(self, state: State) -> None:
        started, scenes, self._started, self._scenes = self._started, self._scenes, {}, {}
        finished = [scenes[name] for name, future in started.items() if not future.exception()]
        if self.table:
            with open_table(self.table) as table:
                for path, source in finished:
                    scene = SceneKey.of(open_raster(source)) if source else SceneKey(SceneKey.of(path).name)
                    table.replace(path, {scene: None})
        if failures := [f"  {name}: {error}" for name, future in started.items() if (error := future.exception())]:
            raise DataError("\n".join([f"{len(failures)} of {len(started)} images gave no polygons:", *failures]))

    @on(Event.EXCEPTION)
    def drop_the_queue(self, state: State) -> None:
        while self._started:
            self._started.popitem()[1].cancel()

    @contextmanager
    def _alone(self, path: Path) -> Iterator[None]:
        """What is queued here has the file to itself, because a sampler may give one image to two ranks."""
        lock = FileLock(path.parent / NOTES / f"{path.name}.lock")
        self._worker.submit(lock.acquire)
        try:
            yield
        finally:
            self._worker.submit(lock.release)

    def _new_name(self, source: str | None, state: State, folder: Path) -> str:
        number = f"{len(self._started):06d}" + (f"-rank{state.rank}" if state.world_size > 1 else "")
        stem = safe_name(Path(source).stem) if source else number
        if source and state.world_size > 1:
            names = (f"{stem}-{count}" if count > 1 else stem for count in itertools.count(1))
            return _claim((name for name in names if name not in self._started), source, folder / NOTES)
        return f"{stem}-{number}" if stem in self._started else stem


def _claim(names: Iterator[str], source: str, notes: Path) -> str:
    """The first name that no other image has. Ranks may have unequal numbers of batches, so they agree by files."""
    notes.mkdir(parents=True, exist_ok=True)
    place = os.fsencode(SceneKey.of(source).name)
    with FileLock(notes / "names.lock"):
        for name in names:
            if not (note := notes / f"{name.casefold()}.source").exists():
                note.write_bytes(place)
            if note.read_bytes() == place:
                return name
    raise AssertionError("the numbers never end")


class FrameFieldPolygonizerCallback(PolygonizerCallback):
    """Outlines the buildings in maps. Other keywords go to the `method`."""

    def __init__(
        self,
        write_interval: str = "batch",
        method: str = "walls",
        file_format: str = "gpkg",
        output_dir: str | None = None,
        queue_size: int = 16,
        table: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(write_interval, file_format, output_dir, queue_size, table)
        if options or method != "walls":
            make_method(method, **options)  # Refuses wrong ones now.
        self.method, self.options = method, options

    def submit(self, maps: MapSource, path: Path, class_names: Mapping[int, str], are_objects: bool) -> Future[int]:
        # The polygons of several classes cover the ground.
        method = make_method(self.method, **self.options) if are_objects else "classes"
        return self.enqueue(write_polygons, maps, path, method, dict(class_names))

    def split(self, state: State) -> Sequence[Any]:
        if not isinstance(state.outputs, Mapping):
            raise ValueError(f"{type(self).__name__} needs maps. For objects: ModPolymapperPolygonizerCallback.")
        seg, field = state.outputs["seg"], state.outputs.get("crossfield")
        classes = list(getattr(state.task, "class_names", None) or ["building"])
        is_softmax = getattr(state.task, "kind", None) == "segmentation" and seg.shape[1] > 1
        are_objects = not is_softmax or classes[:-1] == ["background"]
        if is_softmax:
            names = ["background", "interior"] if are_objects else classes
        else:
            channels = getattr(state.eval_model, "seg_channels", range(seg.shape[1]))
            names = [FRAME_FIELD_BANDS[channel] for channel in channels]
        names = names + list(FRAME_FIELD_BANDS[3:]) * (field is not None)
        values = np.concatenate([part.detach().float().cpu().numpy() for part in (seg, field) if part is not None], 1)
        if isinstance(state.batch, Mapping) and "valid" in state.batch:
            np.copyto(values, np.nan, where=~state.batch["valid"].cpu().numpy()[:, None])
        return [(maps, names, dict(enumerate(classes)), are_objects) for maps in values]

    def submit_image(self, state: State, output: Any, source: str | None, path: Path) -> Future[int]:
        maps, names, class_names, are_objects = output
        height, width = maps.shape[1:]
        tile = TileMaps(maps, names, original_grid(source, height, width).resized(width, height))
        return self.submit(tile, path, class_names, are_objects)


class ActiveSkeletonsPolygonizerCallback(FrameFieldPolygonizerCallback):
    """The same, with the method `asm`."""

    def __init__(self, write_interval: str = "batch", **settings: Any) -> None:
        super().__init__(write_interval, method="asm", **settings)


def original_grid(source: str | None, height: int, width: int) -> Grid:
    return open_raster(source).grid if source else Grid(width, height, None, Affine.identity())
