"""Cutting a scene into overlapping windows, and blending what a network makes of them into seamless blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

# Networks shrink their input by up to this factor. Windows that start on its multiples see every pixel as one pass
# over the whole scene would, so they differ from it only near their rims.
STRIDE = 32


class Span(NamedTuple):
    """A window's extent along one axis. The next window begins at `handover`; the last one hands over at `stop`."""

    start: int
    handover: int
    stop: int


class Tile(NamedTuple):
    rows: Span
    cols: Span

    @property
    def window(self) -> tuple[int, int, int, int]:
        """Row, column, height and width."""
        return self.rows.start, self.cols.start, self.rows.stop - self.rows.start, self.cols.stop - self.cols.start


def spans(length: int, size: int, overlap: int) -> list[Span]:
    """The fewest windows of at most `size` that cover `length`, all about as long, and none beyond the rim."""
    if not 0 <= overlap < size:
        raise ValueError(f"the overlap ({overlap}) must be at least 0 and less than the window ({size})")
    if length <= size:
        return [Span(0, length, length)]
    unit = STRIDE if size - overlap >= STRIDE else 1
    units = math.ceil((length - overlap) / unit)
    count = math.ceil(units / ((size - overlap) // unit))
    starts = [index * units // count * unit for index in range(count)]
    inner = [Span(start, handover, handover + overlap) for start, handover in itertools.pairwise(starts)]
    return [*inner, Span(starts[-1], length, length)]


class Tiling:
    """A scene's windows, row by row."""

    def __init__(self, height: int, width: int, size: int, overlap: int) -> None:
        self.rows, self.cols = spans(height, size, overlap), spans(width, size, overlap)

    def __iter__(self) -> Iterator[Tile]:
        return itertools.starmap(Tile, itertools.product(self.rows, self.cols))

    def __len__(self) -> int:
        return len(self.rows) * len(self.cols)


@dataclass(frozen=True)
class Block:
    """Finished maps, C×h×w, of the part of a window that no later window touches."""

    tile: Tile
    # One row and column more where a neighbour follows, so that a block can be interpolated up to its neighbours.
    extended: np.ndarray

    @property
    def row(self) -> int:
        return self.tile.rows.start

    @property
    def col(self) -> int:
        return self.tile.cols.start

    @property
    def maps(self) -> np.ndarray:
        return self.extended[:, : self.tile.rows.handover - self.row, : self.tile.cols.handover - self.col]


class Blender:
    """Fades each window into its left and upper neighbours. Give it windows in a Tiling's order; any may be left out.

    The strips that wait for the next row of windows are kept in a file, so memory doesn't grow with the scene's width.
    """

    def __init__(self, scratch: Path | None = None) -> None:
        self._file = TemporaryFile(dir=scratch)  # noqa: SIM115 (it lives until close)
        self._slots: dict[int, int] = {}
        self._above: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._left: tuple[tuple[int, int], np.ndarray] | None = None

    def add(self, tile: Tile, maps: np.ndarray) -> Block:
        """Blend a window's float32 maps, in place."""
        rows, cols = tile
        height, width = rows.handover - rows.start, cols.handover - cols.start
        if self._left is not None and self._left[0] == (rows.start, cols.start):
            _fade(self._left[1], maps, axis=2)
        self._left = (rows.start, cols.handover), maps[:, :, width:].copy()

        maps = maps[:, :, : width + 1]
        row, shape = self._above.pop(cols.start, (None, ()))
        if row == rows.start:
            self._file.seek(self._slots[cols.start])
            _fade(np.frombuffer(self._file.read(4 * math.prod(shape)), np.float32).reshape(shape), maps, axis=1)
        if (strip := maps[:, height:]).size:
            self._file.seek(self._slots.setdefault(cols.start, self._file.seek(0, 2)))
            self._file.write(strip.tobytes())
            self._above[cols.start] = rows.handover, strip.shape
        return Block(tile, maps[:, : height + 1])

    def close(self) -> None:
        self._file.close()


def _fade(earlier: np.ndarray, maps: np.ndarray, axis: int) -> None:
    """Start `maps` with `earlier`, and turn to its own values along an S-curve: a window is least sure at its rim."""
    ramp = np.linspace(0, 1, earlier.shape[axis], dtype=np.float32)
    weight = ramp * ramp * (3 - 2 * ramp)
    shared = maps[:, : earlier.shape[1], : earlier.shape[2]]
    shared -= earlier
    shared *= weight[:, None] if axis == 1 else weight
    shared += earlier
