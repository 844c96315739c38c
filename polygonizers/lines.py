"""From the samples of rings to a table of walls, each ring on its own. Costs are as in runs.py."""

import numpy as np

from .jit import jit
from .runs import FORBIDDEN, FORCED, FREE, cut_runs, heading_of
from .samples import BLUR, CUT, FIELD, JUNCTION, KIND, SHARED, VERTEX

WALL = np.dtype(
    [
        ("ring", np.int64),
        ("row", np.int64),  # The last row that it depends on.
        ("start", np.complex128),  # Where the outline comes onto it.
        ("centre", np.complex128),
        ("spread", np.complex128),
        ("direction", np.complex128),
        ("mass", np.float64),
        ("length", np.float64),  # In samples.
        ("blur", np.float64),
        ("fixed", np.bool_),  # Whether it may no longer turn.
    ],
    align=True,
)

LOOSE_END = 3
"""Within this many samples of a junction, each of two neighbours may have a corner of its own."""


@jit
def fit_walls(
    points: np.ndarray,
    sides: np.ndarray,
    weights: np.ndarray,
    samples: np.ndarray,
    starts: np.ndarray,
    axes: np.ndarray,
    walls: np.ndarray,
    P,
) -> tuple[int, np.ndarray]:
    """Fill `walls` ring by ring. Return their number, and each sample's wall. `axes` are a column and a row step."""
    wall_of, count = np.empty(len(points), np.int64), 0
    for ring in range(len(starts) - 1):
        order = _from_a_corner(points, starts[ring], starts[ring + 1])
        ring_points, ring_sides, ring_weights, ring_samples = points[order], sides[order], weights[order], samples[order]
        prices = np.empty(len(order))
        for i in range(len(order)):
            prices[i] = 1 - P[3] * ring_samples[i, VERTEX]
        rules = _agree_with_neighbours(ring_points, ring_sides, ring_weights, prices, ring_samples, P)
        cuts = cut_runs(ring_points, ring_sides, ring_weights, prices, rules, True, P)
        for k in range(len(cuts)):
            first, last = cuts[k], cuts[k + 1] if k + 1 < len(cuts) else len(order)
            run = slice(first, last)
            wall = walls[count + k]
            wall.ring, wall.start = ring, (ring_points[first - 1] + ring_points[first]) / 2
            _fit_line(wall, ring_points[run], ring_sides[run], ring_weights[run], ring_samples[run], axes, P)
            for i in range(first, last):
                wall_of[order[i]] = count + k
        count += len(cuts)
    return count, wall_of


@jit
def _from_a_corner(points: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return a ring's indices from its outermost place, where a corner is all but certain."""
    count, middle = stop - start, 0j
    for i in range(start, stop):
        middle += points[i] - points[start]
    middle = points[start] + middle / count
    best, reach = 0, 0.0
    for i in range(count):
        distance = abs(points[start + i] + points[start + (i - 1) % count] - 2 * middle)
        if distance > reach + 1e-6:
            best, reach = i, distance
    order = np.empty(count, np.int64)
    for i in range(count):
        order[i] = start + (best + i) % count
    return order


@jit
def _agree_with_neighbours(
    points: np.ndarray, sides: np.ndarray, weights: np.ndarray, prices: np.ndarray, samples: np.ndarray, P
) -> np.ndarray:
    """Return the rules for a ring. Each border with a neighbour is cut on its own, so that both get the same cuts."""
    count = len(points)
    rules = np.full(count, FREE, np.int8)
    stride = int(P[9])
    for i in range(count):
        if i % stride and samples[i, BLUR] > P[10]:
            rules[i] = FORBIDDEN
    for first in range(count):
        if samples[first, KIND] != SHARED or not samples[first, JUNCTION]:
            continue
        length = 1
        while not samples[(first + length) % count, JUNCTION]:
            length += 1
        if length <= 2 * LOOSE_END:
            continue
        chord = points[(first + length - 1) % count] - points[first]
        way = 1 if (chord.real, chord.imag) > (0, 0) else -1
        # Both neighbours walk the border the same way. A cut lies at a crack's start, which backwards is its end.
        chain, cut_at = np.empty(length, np.int64), np.empty(length, np.int64)
        for i in range(length):
            chain[i] = (first + (i if way > 0 else length - 1 - i)) % count
            cut_at[i] = (chain[i] + (way < 0)) % count
            if LOOSE_END < i < length - LOOSE_END:
                rules[cut_at[i]] = FORBIDDEN
        free = np.full(length, FREE, np.int8)
        for cut in cut_runs(points[chain], way * sides[chain], weights[chain], prices[cut_at], free, False, P):
            if LOOSE_END < cut < length - LOOSE_END:
                rules[cut_at[cut]] = FORCED
    return rules


@jit
def _fit_line(
    wall: np.record, points: np.ndarray, sides: np.ndarray, weights: np.ndarray, samples: np.ndarray, axes: np.ndarray, P
) -> None:
    count, blur, cut = len(points), 0.0, 0
    for i in range(count):
        blur += samples[i, BLUR] / count
        cut += samples[i, KIND] == CUT
    # Blur rounds the corners, so the ends say little. Where the data ends, the wall follows its edge alone.
    trim, along_edge = min(int(P[4] * blur), count // 3), 2 * cut > count
    mass, first, second, c0, c2 = 0.0, 0j, 0j, 0j, 0j
    for i in range(count):
        if samples[i, KIND] == CUT if along_edge else trim <= i < count - trim:
            offset = points[i] - points[count // 2]
            mass += weights[i]
            first += weights[i] * offset
            second += weights[i] * (offset * offset + sides[i] * sides[i] / 12)
            if samples.shape[1] > FIELD:
                c0 += weights[i] * complex(samples[i, FIELD], samples[i, FIELD + 1])
                c2 += weights[i] * complex(samples[i, FIELD + 2], samples[i, FIELD + 3])
    wall.centre, wall.spread = points[count // 2] + first / mass, (second - first * first / mass) / 2
    wall.mass, wall.length, wall.blur = mass, count, blur
    chord = points[-1] - points[0] + sides[0]
    wall.direction = heading_of(wall.spread, chord)
    # A wall that runs dead along the pixels' sides needs no advice.
    wall.fixed = along_edge or min(abs((wall.spread / axes[0] ** 2).imag), abs((wall.spread / axes[1] ** 2).imag)) < 1e-9 and count > 2
    if c0 and not wall.fixed:
        frame = _nearest_frame_direction(c0 / mass, c2 / mass, wall.direction, axes)
        pull = P[5] * mass * blur ** P[6] * min(abs(c0) / mass, 1.0)
        # The field is ignored where the outline plainly disagrees with it.
        if abs(wall.spread) - (wall.spread / frame**2).real < P[7]:
            wall.spread += pull * frame**2
            wall.direction = heading_of(wall.spread, chord)


@jit
def _nearest_frame_direction(c0: complex, c2: complex, direction: complex, axes: np.ndarray) -> complex:
    root = np.sqrt(c2 * c2 - 4 * c0)
    best = 0j
    for square in ((root - c2) / 2, (-root - c2) / 2):
        row_and_col = heading_of(square, 1 + 0j)
        frame = row_and_col.imag * axes[0] + row_and_col.real * axes[1]
        frame /= abs(frame)
        if abs((frame / direction).real) >= abs((best / direction).real):
            best = frame
    return best
