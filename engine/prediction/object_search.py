"""Going over a scene for its objects: which windows the network gets, and what becomes of its answers."""

import logging
from collections import defaultdict
from contextlib import closing
from typing import Any, Protocol

import numpy as np
import shapely

from engine.prediction.predictor import Predictor, Reader, answers
from engine.prediction.seams import Seams, concatenated
from imagery.objects import Objects
from imagery.tiling import Span, Tile
from models.rings import MARGIN

log = logging.getLogger(__name__)


class Search(Protocol):
    """Objects come from the network in a window's pixels, and leave in the scene's."""

    tiles: list[Tile]

    def given(self, tile: Tile) -> tuple[Any, ...]:
        """What the network needs beside the window's pixels."""

    def add(self, tile: Tile, image: np.ndarray, found: Objects) -> Objects:
        """Take the answer to a tile, in their order, and return the objects that are now final."""

    def finish(self) -> Objects: ...


class Detecting:
    """The network goes over the whole scene, and each object that reaches `threshold` is given once."""

    def __init__(self, predictor: Predictor, height: int, width: int, threshold: float) -> None:
        self.tiles, self._threshold = list(predictor.tiling(height, width)), threshold
        self._task = predictor.network.card.task
        self._seams = Seams(predictor.overlap, are_boxes=self._task == "detection")

    def given(self, tile: Tile) -> tuple[Any, ...]:
        return (self._threshold,)

    def add(self, tile: Tile, image: np.ndarray, found: Objects) -> Objects:
        found = _placed(found, tile, image)
        return self._seams.add(tile, _without_repeats(found) if self._task == "polymapper" else found)

    def finish(self) -> Objects:
        return self._seams.settle()


class Outlining:
    """Each box, or its part in the scene, is outlined once, in a window that holds all of it."""

    def __init__(self, boxes: Objects, height: int, width: int, window: int) -> None:
        self._boxes = boxes = boxes.cut_to(shapely.box(0, 0, width, height))
        corners = boxes.boxes
        sizes = corners[:, 2:] - corners[:, :2]
        self._fits, self._outlined = sizes.max(1) <= window, 0
        cells = defaultdict(list)
        for index in np.flatnonzero(self._fits):
            cells[tuple(corners[index, 1::-1] // window)].append(index)
        # The network looks a little beyond a box, and interpolates.
        starts = (corners[:, :2] - MARGIN * sizes - 2).clip(0).astype(int)
        stops = np.ceil(corners[:, 2:] + MARGIN * sizes + 2).clip(0, (width, height)).astype(int)
        self._members: dict[Tile, list[int]] = defaultdict(list)
        for _, members in sorted(cells.items()):
            (left, top), (right, bottom) = starts[members].min(0).tolist(), stops[members].max(0).tolist()
            self._members[Tile(Span(top, bottom, bottom), Span(left, right, right))] += map(int, members)
        # A scene with no box still has its one turn, in which its empty layer is written.
        self.tiles = list(self._members) or [Tile(Span(0, 1, 1), Span(0, 1, 1))]

    def given(self, tile: Tile) -> tuple[Any, ...]:
        return 0.0, [self._boxes.boxes[self._members[tile]] - (tile.cols.start, tile.rows.start) * 2]

    def add(self, tile: Tile, image: np.ndarray, found: Objects) -> Objects:
        boxes = self._boxes[self._members[tile]]
        outlines = _placed(Objects.of(found.polygons, boxes.labels, boxes.scores), tile, image)
        self._outlined += len(outlines)
        return outlines

    def finish(self) -> Objects:
        if lost := self._fits.sum() - self._outlined:
            log.info("%d boxes gave no polygon: they lie on nodata, or are slivers at the border.", lost)
        if len(large := self._boxes[~self._fits]):
            log.warning("%d boxes are longer than a window, and stay boxes: raise --window.", len(large))
        return Objects.of(shapely.box(*large.boxes.T), large.labels, large.scores)


def search(predictor: Predictor, read: Reader, height: int, width: int, boxes: Objects | None) -> Objects:
    """All of a scene's objects at once."""
    plan: Search = (
        Detecting(predictor, height, width, predictor.legend.threshold)
        if boxes is None
        else Outlining(boxes, height, width, predictor.window)
    )
    with closing(answers(((tile, read, tile, plan.given(tile)) for tile in plan.tiles), predictor.run)) as stream:
        answered = ((tile, *future.result()) for tile, future in stream)
        parts = [plan.add(tile, image, found) for tile, image, found in answered if found is not None]
    return concatenated([*parts, plan.finish()])


def centres_of(objects: Objects) -> np.ndarray:
    """A point inside each."""
    return shapely.point_on_surface(objects.polygons)


def _without_repeats(found: Objects) -> Objects:
    """Boxes that differ enough to pass the detector's suppression often get a ring around the same roof."""
    found = found[np.argsort(-found.scores, kind="stable")]
    pairs = shapely.STRtree(found.polygons).query(found.polygons, "intersects")
    pairs = pairs[:, (pairs[0] < pairs[1]) & (found.labels[pairs[0]] == found.labels[pairs[1]])]
    common = shapely.area(shapely.intersection(*found.polygons[pairs]))
    kept = np.ones(len(found), bool)
    for surer, other in sorted(pairs.T[common > shapely.area(found.polygons)[pairs].min(0) / 2].tolist()):
        kept[other] &= ~kept[surer]
    return found[kept]


def _placed(found: Objects, tile: Tile, image: np.ndarray) -> Objects:
    """In the scene's pixels, without what lies outside the window or on nodata."""
    row, col, height, width = tile.window
    found = found[shapely.area(found.polygons) > 0].cut_to(shapely.box(0, 0, width, height))
    cols, rows = shapely.get_coordinates(centres_of(found)).clip(0, (width - 1, height - 1)).astype(int).T
    found = found[~np.isnan(image[0, rows, cols])]
    moved = shapely.transform(found.polygons, lambda points: np.add(points, (col, row)))
    return Objects.of(moved, found.labels, found.scores)
