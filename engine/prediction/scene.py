"""One scene under way: its windows come in, and its files go out."""

import logging
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from callbacks.polygonizers import FrameFieldPolygonizerCallback
from engine.prediction.plan import Job, Order, Report
from engine.prediction.predictor import Answer
from engine.prediction.sheets import SheetWriter
from engine.prediction.spool import Spool
from imagery import DataError
from imagery.mosaic import cropped, extent, touches
from imagery.raster_file import Window
from imagery.tiling import Blender, Block, Tile

log = logging.getLogger(__name__)


class Scene:
    """Give `add` the answer to each of the `tiles`, in order. To give up before the last, call `close`."""

    tiles: list[Tile]

    def __init__(self, job: Job, order: Order, report: Report) -> None:
        self.job, self.order, self.report = job, order, report
        self.mosaic, self.legend, self.ledger, self.area = job.mosaic, order.predictor.legend, order.ledger, order.area
        self.is_closed = False

    def read(self, *window: int) -> np.ndarray:
        if self.area and not self.area.touches(self.mosaic.grid, Window(*window)):
            return np.full((1, 1, 1), np.nan, np.float32)
        return self.mosaic.read(*window)

    def given(self, tile: Tile) -> tuple[Any, ...]:
        """What the network needs beside a window's pixels."""
        return ()

    def add(self, tile: Tile, answer: Answer) -> Any:
        """Return what `as_batch` needs, or something false where there is nothing for handlers to see."""
        raise NotImplementedError

    def as_batch(self, tile: Tile, answer: Answer, finished: Any) -> tuple[dict[str, Any], Any]:
        """The batch and the outputs that handlers see."""
        raise NotImplementedError

    def close(self) -> None:
        self.is_closed = True
        self.report.failed.update({self.mosaic.sheets[i].name: why for i, why in dict(self.mosaic.failures).items()})

    def _batch(self, window: Window, image: np.ndarray, valid: np.ndarray) -> dict[str, Any]:
        return {
            "image": image[None, :, : window.height, : window.width],
            "valid": valid[None],
            "path": [self.job.name],
            "row": [window.row],
            "col": [window.col],
            "grid": [cropped(self.mosaic.grid, window)],
        }

    def _check_inputs(self) -> None:
        if len(self.mosaic.failures) == len(self.mosaic.sheets):
            raise DataError(self.mosaic.failures[0])


class SceneRun(Scene):
    """With a model that gives maps."""

    def __init__(self, job: Job, order: Order, report: Report) -> None:
        super().__init__(job, order, report)
        self._tiling = order.predictor.tiling(self.mosaic.grid.height, self.mosaic.grid.width)
        # A sheet's first pixels may be interpolated from those before them.
        self._extents = np.array([extent(sheet.grid, self.mosaic.grid) for sheet in self.mosaic.sheets])
        self._extents += (-1, -1, 1, 1)
        self._unfinished = np.isin(np.arange(len(self._extents)), list(job.sheets))
        self._writers: dict[int, SheetWriter] = {}
        self._blender: Blender | None = None
        self._spool: Spool | None = None
        self._polygonizing: Future[int] | None = None
        # Only a mosaic's maps are kept for a later run: its finished sheets are needed again for its one layer.
        self._keeps_maps = len(self.mosaic.sheets) > 1
        self._spools = order.ledger.folder / f"{job.polygons.name}.maps" if job.polygons else None
        self._first_row = self._first_row_to_spool()
        self.tiles = list(self._needed_tiles())

    def _first_row_to_spool(self) -> int:
        if self._spools is None:
            return self.mosaic.grid.height
        kept = Spool.rows_kept(self._spools / self.job.key) if self._keeps_maps else 0
        row = self._extents[self._unfinished, 0].min(initial=kept)
        return max(span.start for span in self._tiling.rows if span.start <= max(row, 0))

    def _needed_tiles(self) -> Iterator[Tile]:
        for tile in self._tiling:
            touched = touches(self._extents, Window(*tile.window))
            if (touched if tile.rows.stop > self._first_row else touched & self._unfinished).any():
                yield tile

    def _start(self) -> None:
        job = self.job
        self._blender = Blender(self.ledger.folder)
        for paths in job.sheets.values():
            self.ledger.forget(paths)
        if job.polygons and self._spools:
            self.ledger.forget([job.polygons])
            if not self._first_row:
                shutil.rmtree(self._spools, ignore_errors=True)
            spool = Spool(self._spools / job.key, self.mosaic.grid, self._tiling, self.legend, self._keeps_maps)
            self._spool = spool
            assert isinstance(self.order.polygonizer, FrameFieldPolygonizerCallback)
            self._polygonizing = self.order.polygonizer.submit(
                spool, job.polygons, self.order.outlined, self.legend.finds_objects
            )
            self._polygonizing.add_done_callback(lambda _: spool.abandon())

    def add(self, tile: Tile, answer: Answer) -> tuple[Block, np.ndarray] | None:
        """Return the finished block, and which of its pixels have data, unless none has."""
        self._check_inputs()
        if self._blender is None:
            self._start()
        assert self._blender is not None
        if self._spool and self._polygonizing:
            self._spool.advance(tile.rows.start)
            if self._polygonizing.done():
                self._polygonizing.result()  # It can only have failed.
        core = Window(*tile.window[:2], tile.rows.handover - tile.rows.start, tile.cols.handover - tile.cols.start)
        sheets = np.flatnonzero(touches(self._extents, core) & self._unfinished).tolist()
        finished = None
        if answer.maps is not None:
            valid = ~np.isnan(answer.image[0, : core.height, : core.width])
            valid &= self.area.mask(self.mosaic.grid, core) if self.area else True
            finished = self._blender.add(tile, answer.maps), valid
            self._write(*finished, sheets)
        ends = np.minimum(self._extents[sheets, 2:], (self.mosaic.grid.height, self.mosaic.grid.width))
        for index, (bottom, right) in zip(sheets, ends, strict=True):
            if bottom <= tile.rows.handover and right <= tile.cols.handover:
                self._publish(index)
        if tile == self.tiles[-1]:
            self._finish()
            self.close()
        return finished

    def as_batch(self, tile: Tile, answer: Answer, finished: Any) -> tuple[dict[str, Any], Any]:
        """The finished block as a batch of one, so that each pixel of the scene comes by once."""
        block, valid = finished
        batch, maps = self._batch(Window(block.row, block.col, *valid.shape), answer.image, valid), block.maps[None]
        return batch, {"seg": maps[:, :-4], "crossfield": maps[:, -4:]} if self.legend.has_field else {"seg": maps}

    def _write(self, block: Block, valid: np.ndarray, sheets: list[int]) -> None:
        if self._spool and block.row >= self._first_row:
            self._spool.put(block, valid)
        is_the_scene = len(self.mosaic.sheets) == 1 and not self.mosaic.is_resampled
        for index in sheets:
            try:
                if index not in self.mosaic.failures:
                    self._writer(index).add(block, valid if is_the_scene else None)
            except DataError as error:
                self.mosaic.failures[index] = str(error)

    def _writer(self, index: int) -> SheetWriter:
        if index not in self._writers:
            sheet, paths = self.mosaic.sheets[index], self.job.sheets[index]
            self._writers[index] = SheetWriter(sheet, self.mosaic.grid, paths, self.legend, self.area)
        return self._writers[index]

    def _publish(self, index: int) -> None:
        if index not in self.mosaic.failures:
            writer = self._writer(index)
            writer.publish()
            del self._writers[index]
            self.ledger.finish(writer.paths, self.job.key)
            self.report.written += writer.paths
            self._unfinished[index] = False
            if writer.is_empty:
                log.warning("%s has no data to predict from, so its map is empty.", writer.sheet.name)

    def _finish(self) -> None:
        if self._spool and self._polygonizing and self.job.polygons:
            self._spool.advance(self.mosaic.grid.height)
            self._polygonizing.result()
            self._keeps_maps = False
            self.report.written.append(self.job.polygons)
            if self.mosaic.failures:
                log.warning("%s lacks the polygons of the sheets that couldn't be read.", self.job.polygons)
            else:
                self.ledger.finish([self.job.polygons], self.job.polygons_key)

    def close(self) -> None:
        super().close()
        if self._spool and self._polygonizing:
            self._spool.abandon()
            wait([self._polygonizing])
        if self._spools and not self._keeps_maps:
            shutil.rmtree(self._spools, ignore_errors=True)
        while self._writers:
            self._writers.popitem()[1].discard()
        if self._blender:
            self._blender.close()
