"""Bringing pixels onto another grid, so that a pixel's value doesn't depend on the window that it is read in."""

from collections.abc import Callable

import numpy as np
from affine import Affine

from .ground import Grid, apply_affine, needs_reprojection, transform_points
from .raster_file import Window

Reader = Callable[[Window], np.ndarray]

# The longest side read at once, which bounds memory however fine the source is.
SOURCE_SIDE = 1024
# Coordinates are reprojected exactly at every 16th pixel, and interpolated between.
LATTICE_STEP = 16


def read_smoothly(read: Reader, channels: int, to_source: Affine, window: Window) -> np.ndarray:
    """Resample with a triangle filter, which is bilinear when enlarging and averages when shrinking.

    `read` gives float32 with NaN for no data. A pixel has data if the source has at its centre, and takes no
    part of its value from neighbours that have none. `to_source` only scales and shifts.
    """
    result = np.empty((channels, window.height, window.width), np.float32)
    for piece in window.pieces(max(1, int(SOURCE_SIDE / max(abs(to_source.a), abs(to_source.e), 1)))):
        rows = _Taps(piece.row, piece.height, to_source.e, to_source.f)
        cols = _Taps(piece.col, piece.width, to_source.a, to_source.c)
        source = read(Window(rows.start, cols.start, rows.length, cols.length))
        missing = np.isnan(source[0])
        if missing.any():
            np.copyto(source, 0, where=missing)
            # Written so that it is exactly 1 away from any gap.
            weight = 1 - cols.blend(rows.blend(missing[None].astype(np.float32), 1), 2)
            weight[0, missing[np.ix_(rows.nearest, cols.nearest)]] = np.nan
        else:
            weight = np.ones(1, np.float32)
        np.divide(cols.blend(rows.blend(source, 1), 2), weight, out=result[:, *piece.slices_in(window)])
    return result


class _Taps:
    """Along one axis, the source pixels behind each of `count` new ones, and their weights."""

    def __init__(self, first: int, count: int, scale: float, shift: float) -> None:
        centres = (np.arange(first, first + count) + 0.5) * scale + shift
        radius = max(abs(scale), 1)
        indices = np.floor(centres - radius + 0.5).astype(int) + np.arange(int(np.ceil(2 * radius)))[:, None]
        weights = np.maximum(1 - np.abs(indices + 0.5 - centres) / radius, 0)
        self.start = int(indices.min())
        self.length = int(indices.max()) + 1 - self.start
        self.indices = indices - self.start
        self.nearest = np.floor(centres).astype(int) - self.start
        self.weights = (weights / weights.sum(axis=0)).astype(np.float32)

    def blend(self, values: np.ndarray, axis: int) -> np.ndarray:
        total = None
        for indices, weights in zip(self.indices, self.weights, strict=True):
            term = values.take(indices, axis, mode="clip")
            term *= weights[:, None] if axis == 1 else weights
            total = term if total is None else np.add(total, term, out=total)
        assert total is not None
        return total


def read_nearest(read: Reader, source: Grid, target: Grid, window: Window, fill: int) -> np.ndarray:
    """The source's value at the centre of each target pixel, in any CRS. `read` gives rows × columns."""
    # The nudge keeps a centre that lies exactly on a source pixel's edge from falling either way by rounding.
    cols, rows = (np.floor(axis + 1e-6) for axis in _source_positions(source, target, window))
    inside = (rows >= 0) & (rows < source.height) & (cols >= 0) & (cols < source.width)
    result = np.full(inside.shape, fill)
    if not inside.any():
        return result
    rows, cols = rows[inside].astype(int), cols[inside].astype(int)
    needed = Window(int(rows.min()), int(cols.min()), int(np.ptp(rows)) + 1, int(np.ptp(cols)) + 1)
    if max(needed.height, needed.width) > SOURCE_SIDE:
        for piece in window.pieces((max(window.height, window.width) + 1) // 2):
            result[piece.slices_in(window)] = read_nearest(read, source, target, piece, fill)
    else:
        result[inside] = read(needed)[rows - needed.row, cols - needed.col]
    return result


def _source_positions(source: Grid, target: Grid, window: Window) -> tuple[np.ndarray, np.ndarray]:
    rows, cols = (np.arange(*span) + 0.5 for span in window.ranges)
    if not needs_reprojection(target.crs, source.crs):
        return apply_affine(target.pixels_to(source), cols, rows[:, None])
    (lattice_rows, row, row_share), (lattice_cols, col, col_share) = _lattice(rows), _lattice(cols)
    xs, ys = apply_affine(target.transform, lattice_cols, lattice_rows[:, None])
    points = transform_points(target.crs, source.crs, xs.ravel(), ys.ravel())
    known = np.reshape(apply_affine(~source.transform, *points), (2, *xs.shape))
    known = known[:, :, col] + np.diff(known, axis=2)[:, :, col] * col_share
    source_cols, source_rows = known[:, row] + np.diff(known, axis=1)[:, row] * row_share[:, None]
    return source_cols, source_rows


def _lattice(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lattice points around the positions; and for each position, the point before it and how far past it is."""
    cells, shares = np.divmod(positions / LATTICE_STEP, 1)
    return np.arange(cells[0], cells[-1] + 2) * LATTICE_STEP, (cells - cells[0]).astype(int), shares
