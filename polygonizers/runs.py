"""Cuts an outline into straight runs by dynamic programming.

Points are complex. Costs count in corners: a square corner costs 1, and a sample its weight times its squared
distance from the run's line. A line is a centre and a `spread`, half the weighted sum of the squared offsets from
that centre: its argument is twice the best direction, and turning the line by δ costs |spread| (1 − cos 2δ).
"""

import numpy as np

from .jit import Record, jit
from .samples import FORBIDDEN, FORCED, FREE

OBLIQUE = 0.8
"""What a corner costs extra if it is not square."""
SQUARE_WITHIN = np.sin(np.radians(20))
STEP = 2.1
"""The price of a step from one line to another: two square corners, and a wall without evidence."""

_STARTS, _RECENT = 12, 7
"""The search follows this many starts of the current run, and always the latest few. So its time is linear."""
_ENDING = np.dtype(
    [("total", "f8"), ("before", "i8"), ("opening", "i8"), ("centre", "c16"), ("direction", "c16")], align=True
)
"""The last run of a way along the outline: the way's cost, the endings before it and at its start, and its line."""


@jit
def join(centre: complex, direction: complex, other: complex, other_direction: complex) -> tuple[complex, float]:
    """Return where two lines meet, and the sum of squared distances that going there adds.

    Positions count from the place where the outline passes from one line to the other.
    """
    offset, other_offset = (centre * direction.conjugate()).imag, (other * other_direction.conjugate()).imag
    sine = (other_direction * direction.conjugate()).imag
    if abs(sine) < 1e-9:
        return 0j, np.inf
    meeting = (offset * other_direction - other_offset * direction) * (1 / sine)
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
    run: Record, centre: complex, direction: complex, place: complex, weight: float, price: float
) -> float:
    turn = direction * run.direction.conjugate()
    corner = 1 + OBLIQUE * min(abs(turn.real) / SQUARE_WITHIN, 1.0)
    step = STEP + OBLIQUE * min(abs(turn.imag) / SQUARE_WITHIN, 1.0)
    _, misfit = join(run.centre - place, run.direction, centre - place, direction)
    return min(price * corner + weight * misfit, price * step)


@jit
def _sum_moments(samples: np.ndarray) -> np.ndarray:
    """Return running sums about the first sample: weight and inertia as one number, then both complex moments."""
    sums = np.zeros((len(samples) + 1, 3), np.complex128)
    for i, sample in enumerate(samples):
        point, side = sample.point - samples[0].point, sample.side
        # A sample stands for a whole side of a pixel, so even one alone has a direction.
        sums[i + 1, 0] = sums[i, 0] + sample.weight * complex(1, _norm(point) + _norm(side) / 12)
        sums[i + 1, 1] = sums[i, 1] + sample.weight * point
        sums[i + 1, 2] = sums[i, 2] + sample.weight * (point * point + side * side / 12)
    return sums


@jit
def _line(sums: np.ndarray, start: int, end: int) -> tuple[float, complex, complex, float]:
    """Return the mass, centre, spread and cost of a run."""
    both = sums[end, 0] - sums[start, 0]
    centre = (sums[end, 1] - sums[start, 1]) * (1 / both.real)
    spread = (sums[end, 2] - sums[start, 2] - both.real * centre * centre) * 0.5
    return both.real, centre, spread, (both.imag - both.real * _norm(centre)) / 2 - np.sqrt(_norm(spread))


@jit
def cut_runs(samples: np.ndarray, closed: bool, trust: float, stride: int) -> np.ndarray:
    """Return the indices at which the cheapest runs start, from 0. `trust` scales the samples' weights."""
    count, origin, sums = len(samples), samples[0].point, _sum_moments(samples)
    if not closed and trust * _line(sums, 0, count)[3] < 1:
        return np.zeros(1, np.int64)
    # A corner's cost depends on both its runs, so each place keeps its two best endings, at 2i and 2i + 1.
    endings = np.zeros(2 * count + 2, _ENDING)
    for i in range(1, len(endings)):
        endings[i].total = np.inf
    starts, bounds, alive = np.zeros(_STARTS + 1, np.int64), np.zeros(_STARTS + 1), 1
    for end in range(1, count + 1):
        rule = samples[end].rule if end < count else FORCED
        if rule == FORBIDDEN or (rule == FREE and end % stride):
            continue
        best, second = endings[2 * end], endings[2 * end + 1]
        for slot in range(alive):
            start = starts[slot]
            mass, centre, spread, misfit = _line(sums, start, end)
            bounds[slot] = endings[2 * start].total + trust * misfit + (samples[start].price if start else 0)
            if bounds[slot] >= min(second.total, best.total + STEP):
                continue
            direction = heading_of(spread, samples[end - 1].point - samples[start].point + samples[start].side)
            weight, total, before = trust * mass / (end - start), np.inf if start else 0.0, 0
            for i in range(2 * start, 2 * start + 2 if start else 0):
                if endings[i].total + samples[start].price < total:
                    place, price = place_before(samples, start) - origin, samples[start].price
                    corner = _corner_cost(endings[i], centre, direction, place, weight, price)
                    if endings[i].total + corner < total:
                        total, before = endings[i].total + corner, i
            opening = endings[before].opening or before
            if closed and end == count:
                place, price = place_before(samples, 0) - origin, samples[0].price
                total += _corner_cost(endings[opening], centre, direction, place, weight, price) if start else 2 * STEP
            total += trust * misfit
            if total < second.total:
                ending = best if total < best.total else second
                endings[2 * end + 1] = best
                ending.total, ending.before, ending.opening = total, before, opening
                ending.centre, ending.direction = centre, direction
        alive = 0 if rule == FORCED else _prune(starts, bounds, alive, best.total + STEP)
        starts[alive] = end
        alive += 1

    cuts, first, at = np.empty(count, np.int64), count, 2 * count
    while at:
        at, first = endings[at].before, first - 1
        cuts[first] = at // 2
    return cuts[first:]


@jit
def place_before(samples: np.ndarray, index: int) -> complex:
    return (samples[index - 1].point + samples[index].point) * 0.5


@jit
def _prune(starts: np.ndarray, bounds: np.ndarray, alive: int, limit: float) -> int:
    """Drop the starts that a new corner here would beat, and the worst of the older ones if there are too many."""
    if alive >= _STARTS:
        worst = 0
        for slot in range(alive - _RECENT):
            worst = slot if bounds[slot] > bounds[worst] else worst
        bounds[worst] = np.inf
    kept = 0
    for slot in range(alive):
        if bounds[slot] <= limit:
            starts[kept] = starts[slot]
            kept += 1
    return kept
