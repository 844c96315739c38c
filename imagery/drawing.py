"""Compiled loops that draw polygons on a grid.

Points are (x, y) = (column, row) in pixels, so the centre of the first pixel is (0.5, 0.5). Polygons come packed:
ring r is points[rings[r]:rings[r + 1]], closed, and polygon p is rings polygons[p] to polygons[p + 1]. They may reach
far beyond the grid. They are never clipped, which is why a window's cut leaves no trace.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np


def compiled(function: Callable[..., Any]) -> Any:
    njit = partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        return njit(cache=True)
    except RuntimeError:  # Neither the install nor the user's cache can be written, as in some containers.
        return njit()


@compiled
def select(boxes: np.ndarray, numbers: np.ndarray, highest: np.ndarray, box: tuple[float, ...]) -> np.ndarray:
    """The numbers of the boxes that meet `box`. They are sorted by least y, and `highest` is their running top."""
    left, low, right, high = box
    found, count = np.empty(len(boxes), np.int64), 0
    for i in range(np.searchsorted(highest, low), len(boxes)):
        if boxes[i, 1] > high:
            break
        if boxes[i, 0] <= right and boxes[i, 2] >= left and boxes[i, 3] >= low:
            found[count] = numbers[i]
            count += 1
    return found[:count]


@compiled
def gather(
    points: np.ndarray, rings: np.ndarray, polygons: np.ndarray, chosen: np.ndarray, affine: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pack the chosen polygons anew, moved by an affine transform."""
    a, b, c, d, e, f = affine
    first, last = polygons[chosen], polygons[chosen + 1]
    new_points = np.empty(((rings[last] - rings[first]).sum(), 2))
    new_rings = np.zeros((last - first).sum() + 1, np.int64)
    new_polygons = np.zeros(len(chosen) + 1, np.int64)
    n_points = n_rings = 0
    for polygon in range(len(chosen)):
        for ring in range(first[polygon], last[polygon]):
            for i in range(rings[ring], rings[ring + 1]):
                x, y = points[i, 0], points[i, 1]
                new_points[n_points, 0] = a * x + b * y + c
                new_points[n_points, 1] = d * x + e * y + f
                n_points += 1
            n_rings += 1
            new_rings[n_rings] = n_points
        new_polygons[polygon + 1] = n_rings
    return new_points, new_rings, new_polygons


@compiled
def _centres(low: float, high: float, size: int) -> tuple[int, int]:
    """The range of pixels whose centres lie in [low, high)."""
    return min(max(math.ceil(low - 0.5), 0), size), min(max(math.ceil(high - 0.5), 0), size)


@compiled
def fill(out: np.ndarray, points: np.ndarray, rings: np.ndarray, polygons: np.ndarray, values: np.ndarray) -> None:
    """Give each polygon's value to the pixels whose centres it holds."""
    height, width = out.shape
    crossings, counts = np.empty((height, 8), np.uint32), np.zeros(height, np.int64)  # Each row's, in order.
    for polygon in range(len(values)):
        top, bottom = height, 0
        for ring in range(polygons[polygon], polygons[polygon + 1]):
            for i in range(rings[ring], rings[ring + 1] - 1):
                # Always downward, so that neighbours round their shared wall alike and leave no gap.
                upper, lower = (i, i + 1) if points[i, 1] < points[i + 1, 1] else (i + 1, i)
                x0, y0, x1, y1 = points[upper, 0], points[upper, 1], points[lower, 0], points[lower, 1]
                first, last = _centres(y0, y1, height)
                if first == last:
                    continue
                top, bottom, slope = min(top, first), max(bottom, last), (x1 - x0) / (y1 - y0)
                if counts[first:last].max() == crossings.shape[1]:
                    crossings = np.concatenate((crossings, crossings), axis=1)
                for row in range(first, last):
                    col, place = _centres(x0 + (row + 0.5 - y0) * slope, 0.0, width)[0], counts[row]
                    while place and crossings[row, place - 1] > col:
                        crossings[row, place] = crossings[row, place - 1]
                        place -= 1
                    crossings[row, place] = col
                    counts[row] += 1
        value = values[polygon]
        for row in range(top, bottom):
            for place in range(0, counts[row], 2):
                for inside in range(crossings[row, place], crossings[row, place + 1]):
                    out[row, inside] = value
            counts[row] = 0


@compiled
def _ramp_integral(t: float) -> float:
    """The integral of clip(s, 0, 1) up to t."""
    return t - 0.5 if t > 1 else max(t, 0.0) ** 2 / 2


@compiled
def cover(out: np.ndarray, points: np.ndarray, rings: np.ndarray, polygons: np.ndarray) -> None:
    """Write the exact share of each pixel that polygons cover into zeros. Holes must wind against their shells.

    Each side notes how the cover changes across it, and a running sum down the columns does the rest. The two sides of
    a shared wall cancel, so it leaves no seam.
    """
    height, width = out.shape
    for polygon in range(len(polygons) - 1):
        turning = 0.0
        for i in range(rings[polygons[polygon]], rings[polygons[polygon] + 1] - 1):
            turning += (points[i, 1] + points[i + 1, 1]) * (points[i, 0] - points[i + 1, 0])
        for ring in range(polygons[polygon], polygons[polygon + 1]):
            for i in range(rings[ring], rings[ring + 1] - 1):
                x0, y0, x1, y1 = points[i, 0], points[i, 1], points[i + 1, 0], points[i + 1, 1]
                if x0 == x1:
                    continue
                sign, slope = 1.0 if (x1 > x0) == (turning > 0) else -1.0, (y1 - y0) / (x1 - x0)
                for col in range(max(math.floor(min(x0, x1)), 0), min(math.ceil(max(x0, x1)), width)):
                    enter, leave = max(min(x0, x1), col), min(max(x0, x1), col + 1)
                    ya, yb = y0 + (enter - x0) * slope, y0 + (leave - x0) * slope
                    ya, yb = min(ya, yb), max(ya, yb) + 1e-7
                    before, steepness = 0.0, 1 / (yb - ya)
                    for row in range(max(math.floor(ya), 0), min(max(math.floor(yb) + 2, 1), height)):
                        share = (_ramp_integral(row + 1 - ya) - _ramp_integral(row + 1 - yb)) * steepness
                        share = 1.0 if row >= yb else share
                        out[row, col] += sign * (leave - enter) * (share - before)
                        before = share
    totals, full, haze = np.zeros(width, np.float32), np.float32(1), np.float32(1e-4)
    for row in range(height):
        line = out[row]
        for col in range(width):  # No branch, so that it vectorises.
            totals[col] = total = totals[col] + line[col]
            is_full = np.float32(total > full - haze)
            line[col] = is_full + (full - is_full) * np.float32(total >= haze) * abs(total)


@compiled
def _norm(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)  # Many times quicker than hypot.


@compiled
def _along_border(x0: float, y0: float, x1: float, y1: float, border: tuple[float, ...]) -> bool:
    left, top, right, bottom = border
    return (
        max(x0, x1) < left + 0.5 or max(y0, y1) < top + 0.5 or min(x0, x1) > right - 0.5 or min(y0, y1) > bottom - 0.5
    )


@compiled
def stroke(
    edge: np.ndarray,
    tangent: np.ndarray,
    points: np.ndarray,
    rings: np.ndarray,
    width: float,
    border: tuple[float, ...],
) -> None:
    """Draw antialiased outlines into zeros, with the nearest side's unit direction as (row, column).

    `edge` passes 1 in an outline's middle. Sides that run along `border` are left out: there, labels were cut
    to fit their image.
    """
    reach = width / 2 + 0.5
    for ring in range(len(rings) - 1):
        for i in range(rings[ring], rings[ring + 1] - 1):
            x0, y0, x1, y1 = points[i, 0], points[i, 1], points[i + 1, 0], points[i + 1, 1]
            length = _norm(x1 - x0, y1 - y0)
            if length == 0 or _along_border(x0, y0, x1, y1, border):
                continue
            dx, dy = (x1 - x0) / length, (y1 - y0) / length
            slope, spread = dx / dy, reach / abs(dy)
            for row in range(*_centres(min(y0, y1) - reach, max(y0, y1) + reach, edge.shape[0])):
                y, low, high = row + 0.5 - y0, min(x0, x1) - reach, max(x0, x1) + reach
                if abs(dy) > 1e-6:
                    low, high = max(low, x0 + y * slope - spread), min(high, x0 + y * slope + spread)
                first, last = _centres(low, high, edge.shape[1])
                line = np.uint64(row)  # Unsigned indices need no test for negative ones.
                for col in range(np.uint64(first), np.uint64(last)):
                    x = np.int64(col) + 0.5 - x0
                    along = x * dx + y * dy
                    gap = abs(x * dy - y * dx)
                    if along < 0 or along > length:
                        gap = _norm(gap, max(-along, along - length))
                    if reach - gap > edge[line, col]:
                        edge[line, col], tangent[0, line, col], tangent[1, line, col] = reach - gap, dy, dx


@compiled
def dot_corners(
    out: np.ndarray, points: np.ndarray, rings: np.ndarray, radius: float, turn: float, border: tuple[float, ...]
) -> None:
    """Draw an antialiased disc wherever an outline turns by more than `turn` radians."""
    reach, straight = radius + 0.5, math.cos(turn)
    for ring in range(len(rings) - 1):
        for i in range(rings[ring], rings[ring + 1] - 1):
            before = i - 1 if i > rings[ring] else rings[ring + 1] - 2
            x0, y0, x, y = points[before, 0], points[before, 1], points[i, 0], points[i, 1]
            x1, y1 = points[i + 1, 0], points[i + 1, 1]
            lengths = _norm(x - x0, y - y0) * _norm(x1 - x, y1 - y)
            if (x - x0) * (x1 - x) + (y - y0) * (y1 - y) >= straight * lengths:
                continue
            if _along_border(x0, y0, x, y, border) or _along_border(x, y, x1, y1, border):
                continue
            for row in range(*_centres(y - reach, y + reach, out.shape[0])):
                for col in range(*_centres(x - reach, x + reach, out.shape[1])):
                    nearness = reach - _norm(col + 0.5 - x, row + 0.5 - y)
                    out[row, col] = max(out[row, col], min(nearness, 1.0))


@compiled
def _offer(best: tuple[int, int, int, int], distance: int, name: int) -> tuple[int, int, int, int]:
    """Update the (distance, name, distance, name) of the two nearest distinct objects."""
    first, first_name, second, _ = best
    if distance >= second:
        return best
    if name == first_name:
        return min(first, distance), name, second, best[3]
    return (distance, name, first, first_name) if distance < first else (first, first_name, distance, name)


@compiled
def two_nearest(objects: np.ndarray, reach: int) -> np.ndarray:
    """Sum the distances, each at most `reach`, to the two nearest numbered objects, inside a margin of `reach` pixels.

    An object that is among a pixel's nearest two is also among the nearest two within one column, as seen from that
    pixel's row. So one pass finds each column's two, and another searches along the row.
    """
    height, width = objects.shape
    columns = np.empty((height, width, 4), np.int32)
    for col in range(width):
        best = (reach, 0, reach, 0)
        for sweep in range(2 * height):  # Down, then up again with what was found on the way down.
            row = sweep if sweep < height else 2 * height - 1 - sweep
            best, found = (min(best[0] + 1, reach), best[1], min(best[2] + 1, reach), best[3]), columns[row, col]
            if sweep >= height:
                best = _offer(
                    _offer(best, np.int64(found[0]), np.int64(found[1])), np.int64(found[2]), np.int64(found[3])
                )
            elif objects[row, col]:
                best = _offer(best, 0, np.int64(objects[row, col]))
            found[0], found[1], found[2], found[3] = best
    out = np.empty((height - 2 * reach, width - 2 * reach), np.float32)
    for row in range(reach, height - reach):
        line = columns[row]
        for col in range(reach, width - reach):
            best, step = (reach**2, 0, reach**2, 0), 0
            while step**2 < best[2]:
                for other in (col - step, col + step):
                    best = _offer(best, np.int64(line[other, 0]) ** 2 + step**2, np.int64(line[other, 1]))
                    best = _offer(best, np.int64(line[other, 2]) ** 2 + step**2, np.int64(line[other, 3]))
                step += 1
            out[row - reach, col - reach] = math.sqrt(best[0]) + math.sqrt(best[2])
    return out
