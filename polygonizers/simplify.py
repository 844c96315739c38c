"""From a ring with a point for each pixel to its few corners. A wall that two rings share comes out the same in both.

Points are complex numbers, and `kept` are the indices of those that are vertices.
"""

import heapq

import numpy as np

from .jit import jit

ROUNDING = 3.0
"""How far from a corner, in pixels, contouring, blur and the length term may have bent its walls."""


@jit
def simplify_ring(
    points: np.ndarray, anchors: np.ndarray, corners: np.ndarray, fixed: np.ndarray, tolerance: float
) -> np.ndarray:
    """Split a ring at its `corners`, simplify each part, and put the vertices where the walls' lines meet.

    A line runs the way of its points, and through their `anchors`. Corners that are `fixed` stay as they are.
    """
    kept = _drop_teeth(points, _douglas_peucker(points, corners, tolerance), fixed, tolerance)
    return _sharpen(points, anchors, kept, fixed)


@jit
def _douglas_peucker(points: np.ndarray, corners: np.ndarray, tolerance: float) -> np.ndarray:
    kept = corners.copy()
    if not kept.any():  # The point farthest from any other is a corner.
        kept[np.abs(points - points[0]).argmax()] = True
    pins = np.flatnonzero(kept)
    spans = [(pins[i - 1], pins[i]) for i in range(len(pins))]
    while spans:
        first, last = spans.pop()
        run = _run(points, first, last)
        start, chord = points[run[0]], points[run[-1]] - points[run[0]]
        middle, farthest = -1, tolerance**2
        for i in run:
            offset = points[i] - start
            along = min(max((offset * np.conj(chord)).real / max(_norm(chord), 1e-12), 0.0), 1.0)
            if _norm(offset - along * chord) > farthest:
                middle, farthest = i, _norm(offset - along * chord)
        if middle >= 0:
            kept[middle] = True
            spans += [(first, middle), (middle, last)]
    return np.flatnonzero(kept)


@jit
def _drop_teeth(points: np.ndarray, kept: np.ndarray, fixed: np.ndarray, tolerance: float) -> np.ndarray:
    """Remove each vertex whose two walls one line can replace, the least missed first. `fixed` points stay."""
    count = len(kept)
    before, after = np.roll(np.arange(count), 1), np.roll(np.arange(count), -1)
    cost = np.zeros(count)
    queue = [(0.0, 0.0, 0.0, 0) for _ in range(0)]
    stale = list(range(count))
    while True:
        for k in stale:
            cost[k] = np.inf if fixed[kept[k]] else _misfit(points, kept[before[k]], kept[k], kept[after[k]])
            if cost[k] <= tolerance:
                heapq.heappush(queue, (cost[k], points[kept[k]].real, points[kept[k]].imag, k))
        while queue and queue[0][0] != cost[queue[0][3]]:
            heapq.heappop(queue)
        if not queue or count <= 3:
            return kept[cost >= 0]
        k = queue[0][3]
        after[before[k]], before[after[k]] = after[k], before[k]
        cost[k], count, stale = -1.0, count - 1, [before[k], after[k]]


@jit
def _sharpen(points: np.ndarray, anchors: np.ndarray, kept: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    corners = points[kept]
    centres, normals = np.empty_like(corners), np.empty_like(corners)
    for k in range(len(kept)):
        centres[k], normals[k] = _fit_line(points, anchors, kept[k], kept[(k + 1) % len(kept)])
    for k in range(len(kept)):
        if not fixed[kept[k]]:
            before, after = centres[k - 1] - corners[k], centres[k] - corners[k]
            move = _meeting(before, normals[k - 1], after, normals[k], 1e-6)
            if abs(move) > ROUNDING:  # The lines are nearly parallel.
                move = _meeting(before, normals[k - 1], after, normals[k], 0.2)
            corners[k] += move
    return corners


@jit
def _run(points: np.ndarray, first: int, last: int) -> np.ndarray:
    """The indices from `first` around to `last`, in an order that doesn't depend on the way that the ring runs."""
    run = (first + np.arange((last - first - 1) % len(points) + 2)) % len(points)
    a, b = points[first], points[last]
    return run if (a.real, a.imag) < (b.real, b.imag) else run[::-1].copy()


@jit
def _fit_line(points: np.ndarray, anchors: np.ndarray, first: int, last: int) -> tuple[complex, complex]:
    """Return a point on the line, and its normal. Points near the two ends count for little."""
    run = _run(points, first, last)
    start, chord = points[run[0]], points[run[-1]] - points[run[0]]
    total, mean, square, centre = 0.0, 0j, 0j, 0j
    for i in run:
        offset = points[i] - start
        weight = min(_norm(offset), _norm(offset - chord), ROUNDING**2) ** 4 + 1e-9
        total, mean, square = total + weight, mean + weight * offset, square + weight * offset * offset
        centre += weight * (anchors[i] - start)
    # A short wall has little but its middle to go by, and then keeps the direction of its chord.
    spread = square / total - (mean / total) ** 2 + 1e-3 * chord * chord
    return start + centre / total, 1j * np.exp(0.5j * np.angle(spread))


@jit
def _misfit(points: np.ndarray, first: int, middle: int, last: int) -> float:
    """How far the points stray from one line, but for those that a corner at either end may have bent."""
    run = _run(points, first, last)
    start, chord = points[run[0]], points[run[-1]] - points[run[0]]
    # This alone keeps the corners of a building that is too small to have any other points.
    worst = abs(((points[middle] - start) * np.conj(chord)).imag) / abs(chord) / 2 if chord else np.inf
    centre, normal = _fit_line(points, points, first, last)
    for i in run:
        if min(_norm(points[i] - start), _norm(points[i] - start - chord)) > ROUNDING**2:
            worst = max(worst, abs(((points[i] - centre) * np.conj(normal)).real))
    return round(worst, 6)  # Equal teeth must tie, wherever they lie.


@jit
def _meeting(point_a: complex, normal_a: complex, point_b: complex, normal_b: complex, spring: float) -> complex:
    """Return the place with the least squared distance to two lines and, weighted by `spring`, to the origin."""
    force = normal_a * (point_a / normal_a).real + normal_b * (point_b / normal_b).real
    even, odd = 1 + spring, (normal_a * normal_a + normal_b * normal_b) / 2
    return (even * force - odd * np.conj(force)) / (even * even - _norm(odd))


@jit
def _norm(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag
