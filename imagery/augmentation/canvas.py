"""One sample on its way through a list of augmentations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import shapely
import torch

from ..classes import IGNORE
from ..ground import Zoom
from ..object_samples import OBJECTS
from ..objects import Objects, repaired, traced
from ..raster_file import Window
from .matrices import MatrixWarp
from .resampling import EMPTY, Layers, Resampling, determinant, size_of

Size = tuple[int, int]
Sample = dict[str, Any]
Reader = Callable[[Window], Sample]  # Gives a part of the sample, with targets of its own.
Sieve = Callable[[Objects, Size], Objects]  # Picks among objects that may reach beyond an image of that size.

_UNMOVED = np.eye(3).tolist()


class Canvas:
    """Warps wait until pixels are needed. So several cost one pass, and what a first crop cuts off is never read."""

    def __init__(self, read: Reader, size: Size, sieve: Sieve | None = None) -> None:
        self._read, self._whole, self._sieve = read, size, sieve
        self._pending = MatrixWarp(torch.Size([1, 1, *size]))
        self._sample: Sample = {}
        self._layers: Layers = {}
        self.objects: Objects | None = None
        self._moves: list[tuple[np.ndarray, Size]] = []  # Each warp so far, with the size that it started from.

    @property
    def size(self) -> Size:
        return self._pending.shape[2], self._pending.shape[3]

    @property
    def zoom(self) -> Zoom:
        """How much the middle of the sample has been enlarged, along the rows and the columns that it began with."""
        jacobian = np.eye(2)
        for matrix, (height, width) in self._moves:
            middle = matrix @ ((width - 1) / 2, (height - 1) / 2, 1)
            jacobian = (matrix[:2, :2] - np.outer(middle[:2] / middle[2], matrix[2, :2])) / middle[2] @ jacobian
        across, down = np.hypot(*jacobian).tolist()
        return down, across

    def warp(self, matrix: np.ndarray, size: Size, mode: str = "bilinear") -> None:
        """Move by a 3×3 matrix into an image of that size."""
        corners = _sources(matrix, size)
        if corners.min() < -0.5 or (corners > np.array(self.size[::-1]) - 0.5).any():
            self.layers()  # What it leaves empty must not show the ground that an earlier crop cut off.
        self.warp_within(matrix, size, mode)

    def warp_within(self, matrix: np.ndarray, size: Size, mode: str = "bilinear") -> None:
        """The same for a warp that leaves nothing empty."""
        self._moves.append((matrix, self.size))
        self._pending.add(matrix, size, mode)

    def bend(self, resampling: Resampling) -> None:
        """Move in a way that no matrix describes."""
        self._layers = resampling(self.layers())
        self._pending = MatrixWarp(self._layers["image"].shape)
        areas = determinant(resampling.jacobian).abs()
        scale = float(areas[areas > 0].median().nan_to_num(1)) ** -0.5
        self._moves.append((np.diag([scale, scale, 1]), self.size))
        if self.objects is not None:
            self.objects = _followed(self.objects, resampling.source[0].numpy())

    def ignore(self, pixels: np.ndarray) -> None:
        layers = self.layers()
        layers["mask"][0, 0, pixels], layers["valid"][0, 0, pixels] = IGNORE, False
        if self.objects is not None:
            self.objects = self.objects.cut_to(repaired(traced(~pixels).simplify(1.0)))

    def layers(self) -> Layers:
        """The maps as they are by now, each 1×C×H×W."""
        if not self._layers:
            self._read_what_shows()
        pending = self._pending
        if self.size != size_of(self._layers["image"]) or pending.matrices[0].tolist() != _UNMOVED:
            pending.shape = torch.Size([*self._layers["image"].shape[:2], *self.size])
            self._layers = pending(self._layers, inplace=True)
            self._pending = MatrixWarp(pending.shape)
            if self.objects is not None:
                moved = self._sifted(self.objects.moved(pending.matrices[0]))
                self.objects = moved.cut_to(shapely.box(0, 0, *self.size[::-1]))
        return self._layers

    def sample(self) -> Sample:
        moved: Sample = {key: each[(0,) * (4 - self._sample[key].ndim)] for key, each in self.layers().items()}
        return self._sample | moved | ({} if self.objects is None else {OBJECTS: self._sifted(self.objects)})

    def _sifted(self, objects: Objects) -> Objects:
        return self._sieve(objects, self.size) if self._sieve else objects

    def _read_what_shows(self) -> None:
        # A sieve asks how much of an object is left, so it must see them whole.
        part = Window(0, 0, *self._whole) if self._sieve else self._part_that_shows()
        self._sample = self._read(part)
        self._layers = {key: each.view(1, -1, *part[2:]) for key, each in self._sample.items() if key in EMPTY}
        self.objects = self._sample.get(OBJECTS)
        self._pending.matrices = self._pending.matrices @ shift(part.col, part.row)

    def _part_that_shows(self) -> Window:
        matrix = self._pending.matrices[0]
        only_rearranges = all(value.is_integer() for value in matrix.flat) and abs(matrix[:2, :2]).sum() == 2
        margin, spans = 0 if only_rearranges else 2, []  # Interpolation reads the neighbours too.
        for places, limit in zip(_sources(matrix, self.size).T.tolist()[::-1], self._whole, strict=True):
            first = min(max(round(min(places)) - margin, 0), limit - 1)
            spans.append((first, min(max(round(max(places)) + margin + 1, first + 1), limit) - first))
        (row, height), (col, width) = spans
        return Window(row, col, height, width)


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def _sources(matrix: np.ndarray, size: Size) -> np.ndarray:
    """The (x, y) that the four corner pixels of the output come from."""
    points = np.array([(x, y, 1) for x in (0, size[1] - 1) for y in (0, size[0] - 1)]) @ np.linalg.inv(matrix).T
    return points[:, :2] / points[:, 2:]


def _followed(objects: Objects, source: np.ndarray) -> Objects:
    """Outline the pixels that show each object. The copies that a mirror makes are objects of their own."""
    (x, y), shapes, owners = source + 0.5, [], []
    for number, (polygon, (left, top, right, bottom)) in enumerate(zip(objects.polygons, objects.boxes, strict=True)):
        shown = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        shown[shown] = shapely.intersects_xy(polygon, x[shown], y[shown])
        pieces = shapely.get_parts(repaired(traced(shown).simplify(0.9))) if shown.any() else np.empty(0, object)
        pieces = pieces[shapely.area(pieces) > shapely.length(pieces) / 2]  # Not the crumbs along a seam.
        if 1 < len(pieces) <= shapely.get_num_geometries(polygon):
            pieces = np.array([shapely.multipolygons(pieces)])
        shapes += list(pieces)
        owners += [number] * len(pieces)
    return Objects.of(shapes, objects.labels[owners], objects.scores[owners])
