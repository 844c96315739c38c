"""One scene under way with an object model: its windows come in, and its layer and preview go out."""

import logging
from functools import cached_property
from typing import Any

import numpy as np

from callbacks.object_polygonizer import ModPolymapperPolygonizerCallback, ObjectWriter
from engine.prediction.object_preview import ObjectPreview
from engine.prediction.object_search import Detecting, Outlining, Search, centres_of
from engine.prediction.plan import Job, Order, Report
from engine.prediction.predictor import Answer
from engine.prediction.scene import Scene
from engine.scoring.layers import from_pixels
from imagery import Mosaic, Objects, redact
from imagery.mosaic import extent, touches
from imagery.raster_file import Window
from imagery.tiling import Tile

log = logging.getLogger(__name__)


class ObjectSceneRun(Scene):
    def __init__(self, job: Job, order: Order, report: Report) -> None:
        super().__init__(job, order, report)
        assert isinstance(order.polygonizer, ModPolymapperPolygonizerCallback)
        self._handler, self._paths, predictor, grid = order.polygonizer, job.sheets[0], order.predictor, job.mosaic.grid
        self._search: Search
        if order.boxes:
            boxes = self._in_area(order.boxes.on(grid))
            self._search = Outlining(boxes, grid.height, grid.width, predictor.window)
            self._names, self.tiles = order.boxes.names, self._search.tiles
            if not len(boxes):
                log.warning("No box of %s lies on %s.", redact(str(order.boxes.path)), job.name)
        else:
            self._search = Detecting(predictor, grid.height, grid.width, self._handler.threshold)
            self._names = predictor.network.card.class_names
            extents = np.array([extent(sheet.grid, grid) for sheet in self.mosaic.sheets])
            self.tiles = [tile for tile in self._search.tiles if touches(extents, Window(*tile.window)).any()]
        self._has_data = False

    @cached_property
    def _layer(self) -> ObjectWriter:
        self.ledger.forget(self._paths)
        return self._handler.open(self._paths[0], self.mosaic.grid, Mosaic(self.mosaic.sheets).grid, self._names)

    @cached_property
    def _preview(self) -> ObjectPreview:
        return ObjectPreview(self.mosaic.grid, self.order.predictor.preprocessing.band_names, self._names)

    def given(self, tile: Tile) -> tuple[Any, ...]:
        return self._search.given(tile)

    def add(self, tile: Tile, answer: Answer) -> bool:
        self._check_inputs()
        image, found = answer
        if found is not None:
            self._has_data = True
            self._preview.add_window(tile, image)
            self._write(self._search.add(tile, image, found))
        if tile == self.tiles[-1]:
            self._finish()
            self.close()
        return found is not None

    def as_batch(self, tile: Tile, answer: Answer, finished: Any) -> tuple[dict[str, Any], Any]:
        """A whole window, with all that the network found in it, in its pixels."""
        return self._batch(Window(*tile.window), answer.image, ~np.isnan(answer.image[0])), [answer.maps]

    def _in_area(self, objects: Objects) -> Objects:
        if self.area is None:
            return objects
        grid = self.mosaic.grid
        return objects[self.area.holds(from_pixels(centres_of(objects), grid, grid.crs), grid.crs)]

    def _write(self, objects: Objects) -> None:
        if not self.order.boxes:
            objects = self._in_area(objects[np.isin(objects.labels, list(self.order.outlined))])
        self._layer.add(objects)
        self._preview.add_objects(objects)

    def _finish(self) -> None:
        self._write(self._search.finish())
        self._layer.close()
        self._preview.save(self._paths[1])
        self.report.written += self._paths
        if self.mosaic.failures:
            log.warning("%s lacks the objects of the sheets that couldn't be read.", self._paths[0])
        else:
            self.ledger.finish(self._paths, self.job.key)
        if not self._has_data:
            log.warning("%s has no data to predict from, so its layer is empty.", self.job.name)

    def close(self) -> None:
        super().close()
        # A run holds all of its scenes to the end.
        vars(self).pop("_preview", None)
        if layer := vars(self).pop("_layer", None):
            layer.abort()
