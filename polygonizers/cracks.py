"""Outlines as sets of cracks, which can be found window by window and joined into rings later.

A crack is one side of a pixel, between two regions. It starts at a pixel corner and runs with its region on the
right, as seen on the screen, so a border between two regions has two cracks that run opposite ways: twins.
x counts columns and y rows, and pixel (0, 0) covers 0..1 in both.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .jit import jit

STEP_X, STEP_Y = np.array([1, 0, -1, 0]), np.array([0, 1, 0, -1])
"""By heading. Adding 1 to a heading turns right."""

_HEADING_BITS, _X_BITS = 2, 30
_ROW = 1 << (_X_BITS + _HEADING_BITS)
_KEY_STEP = (STEP_X << _HEADING_BITS) + STEP_Y * _ROW


@dataclass(frozen=True)
class Cracks:
    key: np.ndarray
    """The start and heading in one int64, which sorts by row."""
    inside: np.ndarray
    outside: np.ndarray
    """The regions to the right and to the left; 0 is the background."""
    values: np.ndarray
    """A float32 row for each crack: what the method measured there."""

    @property
    def x(self) -> np.ndarray:
        return (self.key & (_ROW - 1)) >> _HEADING_BITS

    @property
    def y(self) -> np.ndarray:
        return self.key >> (_X_BITS + _HEADING_BITS)

    @property
    def heading(self) -> np.ndarray:
        return self.key & 3

    @property
    def twin_key(self) -> np.ndarray:
        return (self.key + _KEY_STEP[self.heading]) ^ 2

    def at_junction(self, labels: np.ndarray) -> np.ndarray:
        """Whether each starts where three borders or more meet."""
        corner, width = self.y * labels.shape[1] + self.x, labels.shape[1]
        around = [labels.take(corner - step) for step in (0, 1, width + 1, width)]
        return np.sum([around[i] != around[i - 1] for i in range(4)], axis=0) > 2

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, index: np.ndarray) -> Self:
        index = np.flatnonzero(index) if index.dtype == bool else index
        return type(self)(self.key[index], self.inside[index], self.outside[index], self.values.take(index, 0))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        parts = [part for part in parts if len(part)] or parts[:1]  # An empty one may not know its columns.
        return cls(*(np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)))


def find_cracks(labels: np.ndarray, row: int = 0, col: int = 0) -> Cracks:
    """Return the cracks that start at the inner corners of `labels`, whose first pixel lies at (row, col)."""
    key, inside, outside = _find(labels, row * _ROW + (col << _HEADING_BITS))
    return Cracks(key, inside, outside, np.empty((len(key), 0), np.float32))


def shift_keys(keys: np.ndarray, rows: int, cols: int) -> np.ndarray:
    return keys + rows * _ROW + (cols << _HEADING_BITS)


@jit
def _find(labels: np.ndarray, origin: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Room for the worst case costs nothing: pages that are never written are never taken.
    key = np.empty(4 * labels.size, np.int64)
    inside, outside = np.empty(len(key), np.int32), np.empty(len(key), np.int32)
    count = 0
    for y in range(1, labels.shape[0]):
        for x in range(1, labels.shape[1]):
            around = labels[y, x], labels[y, x - 1], labels[y - 1, x - 1], labels[y - 1, x]
            if around[0] == around[1] == around[2] == around[3]:
                continue
            for heading in range(4):
                right, left = around[heading], around[(heading + 3) % 4]
                if right != 0 and right != left:
                    key[count] = origin + y * _ROW + (x << _HEADING_BITS) + heading
                    inside[count], outside[count] = right, left
                    count += 1
    return key[:count].copy(), inside[:count].copy(), outside[:count].copy()


@jit
def link_rings(key: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cracks of all closed rings, in order, and the offset of each ring among them.

    `key` is sorted. Each ring starts at its first key, and a ring with a crack that is not `usable` is left out.
    """
    order, starts = np.empty(len(key), np.int64), np.zeros(len(key) // 4 + 1, np.int64)
    seen = np.zeros(len(key), np.bool_)
    rings = 0
    for first in range(len(key)):
        at, end = first, starts[rings]
        while at >= 0 and usable[at] and not seen[at]:
            seen[at] = True
            order[end] = at
            end += 1
            at = _follow(key, at)
        if at == first and end > starts[rings]:
            rings += 1
            starts[rings] = end
    return order[: starts[rings]], starts[: rings + 1]


@jit
def _follow(key: np.ndarray, at: int) -> int:
    heading = key[at] & 3
    corner = key[at] - heading + _KEY_STEP[heading]
    best, best_turn = -1, 3
    # The next corner of a row is next in the keys too, which spares most searches.
    found = np.searchsorted(key, corner) if heading % 2 else max(at - 7, 0)
    while found < len(key) and key[found] < corner:
        found += 1
    while found < len(key) and key[found] < corner + 4:
        turn = (heading + 1 - key[found]) & 3  # Right comes first: it keeps to the same pixel.
        if turn < best_turn:
            best, best_turn = found, turn
        found += 1
    return best
