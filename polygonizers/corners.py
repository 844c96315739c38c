"""Squares the walls of a ring where the evidence allows it, and puts corners where they meet."""

import numpy as np

from .jit import jit
from .runs import join

WINDOW = 12
"""A wall is squared with at most this many on each side: far parts of a huge outline have nothing in common."""


@jit
def square(walls: np.ndarray, starts: np.ndarray, budget: float, P) -> None:
    """Turn walls parallel or square to the strongest ones of their ring, where that costs less than `budget`."""
    for ring in range(len(starts) - 1):
        _square_ring(walls[starts[ring] : starts[ring + 1]], budget, P)


@jit
def _square_ring(walls: np.ndarray, budget: float, P) -> None:
    count = len(walls)
    strength = np.empty(count)
    for i, wall in enumerate(walls):
        strength[i] = -abs(wall.spread) * (1e6 if wall.fixed else 1)
    family = np.full(count, -1)
    for leader in np.argsort(strength):
        if family[leader] >= 0:
            continue
        family[leader] = leader
        axis, pooled = walls[leader].direction, walls[leader].spread
        near = range(leader - min(WINDOW, count // 2), leader + min(WINDOW, (count - 1) // 2) + 1)
        for i in near:
            wall = walls[i % count]
            turn = (wall.direction / axis) ** 2
            spread = wall.spread if turn.real > 0 else -wall.spread
            cost = abs(spread) * (1 - abs(turn.real))
            if family[i % count] < 0 and not wall.fixed and cost < budget and (abs(turn.real) > P[15] or wall.length < P[16] * wall.blur):
                family[i % count] = leader
                pooled += spread
        if not walls[leader].fixed:
            axis = np.sqrt(pooled / abs(pooled))
        for i in near:
            wall = walls[i % count]
            if family[i % count] == leader and not wall.fixed:
                turn = wall.direction / axis
                quarter = np.sign(turn.real) + 0j if abs(turn.real) > abs(turn.imag) else 1j * np.sign(turn.imag)
                wall.direction = axis * quarter
                wall.spread = abs(wall.spread) * wall.direction**2


@jit
def place_corners(walls: np.ndarray, starts: np.ndarray, P) -> tuple[np.ndarray, np.ndarray]:
    """Return the corners of all rings, and the offset of each ring among them."""
    corners, offsets = np.empty(2 * len(walls), np.complex128), np.zeros(len(starts), np.int64)
    for ring in range(len(starts) - 1):
        found = _ring_corners(walls[starts[ring] : starts[ring + 1]], corners[offsets[ring] :], P)
        offsets[ring + 1] = offsets[ring] + found
    return corners[: offsets[-1]], offsets


@jit
def _ring_corners(walls: np.ndarray, corners: np.ndarray, P) -> int:
    kept = np.arange(len(walls))
    count = len(kept)
    passes = np.empty(count, np.complex128)  # Where the outline comes onto each wall.
    for i, wall in enumerate(walls):
        passes[i] = wall.start
    ends, begins = np.empty_like(passes), np.empty_like(passes)
    while count > 1:
        for i in range(count):
            ends[(i - 1) % count], begins[i] = _meet(walls[kept[(i - 1) % count]], walls[kept[i]], passes[kept[i]], P)
        # A wall whose corners have passed each other goes, and its neighbours meet instead.
        left, dropped = 0, False
        for i in range(count):
            wall, following = walls[kept[i]], kept[(i + 1) % count]
            length = ((ends[i] - begins[i]) / wall.direction).real
            same_line = wall.centre == walls[following].centre and wall.direction == walls[following].direction
            dropped = not dropped and (same_line or length < P[17])
            if dropped:
                passes[following] = passes[kept[i]] if same_line else (passes[kept[i]] + passes[following]) / 2
            else:
                kept[left] = kept[i]
                left += 1
        if left == count:
            break
        count = left
    found = 0
    for i in range(count if count > 1 else 0):
        corners[found] = begins[i]
        found += 1
        if ends[i] != begins[(i + 1) % count]:
            corners[found] = ends[i]
            found += 1
    return found


@jit
def _meet(a: np.record, b: np.record, place: complex, P) -> tuple[complex, complex]:
    """Return the end of wall `a` and the start of `b`: one corner, or two if the outline has to step across."""
    meeting, misfit = join(a.centre - place, a.direction, b.centre - place, b.direction)
    if misfit * (a.mass + b.mass) / (a.length + b.length) < P[18] and abs(meeting) < P[19]:
        return place + meeting, place + meeting
    end, begin = _foot(a, place), _foot(b, place)
    if abs(end - begin) < P[20] and not (a.fixed and b.fixed):
        corner = end if a.fixed else begin if b.fixed else (end + begin) / 2
        return corner, corner
    return end, begin


@jit
def _foot(wall: np.record, point: complex) -> complex:
    return wall.centre + ((point - wall.centre) / wall.direction).real * wall.direction
