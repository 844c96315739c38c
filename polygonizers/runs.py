"""Cuts an outline into straight runs by dynamic programming.

Points are complex. Costs count in corners: a square corner costs 1, and a sample its weight times its squared
distance from the run's line. A line is a centre and a `spread`, half the weighted sum of the squared offsets from
that centre: its argument is twice the best direction, and turning the line by δ costs |spread| (1 − cos 2δ).
"""

import numpy as np

from .jit import jit

FREE, FORBIDDEN, FORCED = range(3)
"""Whether a run may start at a sample."""

OBLIQUE = 0.5
"""What a corner costs extra if it is not square."""
SQUARE_WITHIN = np.sin(np.radians(20))
STEP = 2.1
"""The price of a step from one line to another: two square corners, and a wall without evidence."""

_STARTS, _RECENT, _ENDINGS = 20, 10, 3
"""The search follows this many starts of the current run, always the latest few, and so many runs that end alike."""


@jit
def join(centre: complex, direction: complex, other: complex, other_direction: complex) -> tuple[complex, float]:
    """Return where two lines meet, and the sum of squared distances that going there adds.

    Positions count from the place where the outline passes from one line to the other.
    """
    offset, other_offset = (centre / direction).imag, (other / other_direction).imag
    sine = (other_direction * direction.conjugate()).imag
    if abs(sine) < 1e-9:
        return 0j, np.inf
    meeting = (offset * other_direction - other_offset * direction) / sine
    gap = offset * direction - other_offset * other_direction
    return meeting, _norm(gap) * np.sqrt(_norm(meeting)) / 3


@jit
def _norm(z: complex) -> float:
    return z.real * z.real + z.imag * z.imag


@jit
def heading_of(spread: complex, chord: complex) -> complex:
    """Return the unit direction of a line, pointing the way of `chord`."""
    size = np.sqrt(_norm(spread))
    root = size + spread if spread.real > 0 else 1j * (size - spread)
    if size == 0:
        root = chord if chord else 1 + 0j
    return root * ((1.0 if (root * chord.conjugate()).real >= 0 else -1.0) / np.sqrt(_norm(root)))


@jit
def _corner_cost(
    centre: complex, direction: complex, other: complex, other_direction: complex, weight: float, price: float, P
) -> float:
    turn = other_direction * direction.conjugate()
    corner = 1 + P[0] * min(abs(turn.real) / P[1], 1.0)
    step = P[2] + P[0] * min(abs(turn.imag) / P[1], 1.0)
    return min(price * corner + weight * join(centre, direction, other, other_direction)[1], price * step)


@jit
def cut_runs(
    points: np.ndarray, sides: np.ndarray, weights: np.ndarray, prices: np.ndarray, rules: np.ndarray, closed: bool, P
) -> np.ndarray:
    """Return the samples at which the cheapest runs start, from 0. `sides` are the samples' own cracks."""
    count = len(points)
    points = points - points[0]
    mass, first, second = np.zeros(count + 1), np.zeros(count + 1, np.complex128), np.zeros(count + 1, np.complex128)
    inertia = np.zeros(count + 1)
    for i in range(count):
        mass[i + 1] = mass[i] + weights[i]
        first[i + 1] = first[i] + weights[i] * points[i]
        second[i + 1] = second[i] + weights[i] * (points[i] ** 2 + sides[i] ** 2 / 12)
        inertia[i + 1] = inertia[i] + weights[i] * (_norm(points[i]) + _norm(sides[i]) / 12)

    # A corner's cost depends on both its runs, so each sample keeps its few best endings, cheapest first.
    total = np.full((count + 1, _ENDINGS), np.inf)
    back, opening = np.zeros((count + 1, _ENDINGS), np.int32), np.zeros((count + 1, _ENDINGS), np.int32)
    centres, directions = np.zeros(total.shape, np.complex128), np.zeros(total.shape, np.complex128)
    total[0, 0] = 0
    starts, bounds, alive = np.zeros(_STARTS + 1, np.int64), np.zeros(_STARTS + 1), 1
    for end in range(1, count + 1):
        if end < count and rules[end] == FORBIDDEN:
            continue
        for slot in range(alive):
            start = starts[slot]
            weight = mass[end] - mass[start]
            centre = (first[end] - first[start]) * (1 / weight)
            spread = second[end] - second[start] - weight * centre * centre
            misfit = (inertia[end] - inertia[start] - weight * _norm(centre) - np.sqrt(_norm(spread))) / 2
            bounds[slot] = total[start, 0] + misfit + (prices[start] if start else 0)
            if bounds[slot] >= min(total[end, -1], total[end, 0] + STEP):
                continue
            direction = heading_of(spread, points[end - 1] - points[start] + sides[start])
            weight /= end - start
            cost, before = (np.inf, 0) if start else (0.0, 0)
            here = (points[start - 1] + points[start]) / 2
            for k in range(_ENDINGS if start else 0):
                if total[start, k] + prices[start] < cost:
                    line = centres[start, k] - here, directions[start, k]
                    tried = total[start, k] + _corner_cost(*line, centre - here, direction, weight, prices[start], P)
                    if tried < cost:
                        cost, before = tried, k
            opener = opening[start, before] if opening[start, before] else start * _ENDINGS + before
            if closed and end == count:
                here, (row, k) = points[-1] / 2, divmod(opener, _ENDINGS)
                line = centres[row, k] - here, directions[row, k]
                cost += _corner_cost(centre - here, direction, *line, weight, prices[0], P) if start else 2 * STEP
            cost += misfit
            k = _ENDINGS
            while k and cost < total[end, k - 1]:
                k -= 1
                if k + 1 < _ENDINGS:
                    total[end, k + 1], back[end, k + 1], opening[end, k + 1] = total[end, k], back[end, k], opening[end, k]
                    centres[end, k + 1], directions[end, k + 1] = centres[end, k], directions[end, k]
            if k < _ENDINGS:
                total[end, k], back[end, k], opening[end, k] = cost, start * _ENDINGS + before, opener
                centres[end, k], directions[end, k] = centre, direction
        if end < count:
            alive = 0 if rules[end] == FORCED else _prune(starts, bounds, alive, total[end, 0] + STEP)
            starts[alive] = end
            alive += 1

    cuts, found, state = np.empty(count, np.int64), 0, count * _ENDINGS
    while state:
        state = back[state // _ENDINGS, state % _ENDINGS]
        cuts[found] = state // _ENDINGS
        found += 1
    return cuts[:found][::-1].copy()


@jit
def _prune(starts: np.ndarray, bounds: np.ndarray, alive: int, limit: float) -> int:
    """Drop the starts that a new corner here would beat, and the worst of the older ones if there are too many."""
    if alive >= _STARTS:
        bounds[np.argmax(bounds[: alive - _RECENT])] = np.inf
    kept = 0
    for slot in range(alive):
        if bounds[slot] <= limit:
            starts[kept] = starts[slot]
            kept += 1
    return kept
