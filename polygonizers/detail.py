"""Chooses how much detail an outline deserves: little where it wobbles, and much where it truly curves."""

import numpy as np

from .jit import jit
from .runs import cut_runs, heading_of

FIRST_TRUST, LEAST_TRUST = 1 / 10, 1 / 20
"""Shares of the samples' weights: for a rough first cut, and for the wobbliest outlines."""
WOBBLE = 0.043
"""The variance about that first cut, in square pixels, at which the weights are halved. Beyond it they fall fast."""
STAIRS = 0.07
"""The variance that a hard mask's pixels give to any slanting wall."""
OUTLIER, STAIRS_OUTLIER = 0.2, 0.5
"""The most that one sample adds, so that a missed corner doesn't count as noise all round."""

GENTLE = np.radians(3), np.radians(66)
"""The turns between runs that may be part of a curve."""
BEND, LEAST_BEND = 0.7, 0.3
"""On a curve, two runs bend on average, and each at least, by this share of the turn between them."""
HIDDEN_BOW = 0.5
"""How many pixels a run of a hard mask can bow without showing it."""
CURVE_WEIGHT, SMOOTHING = 8.0, 12


@jit
def cut_outline(samples: np.ndarray, closed: bool) -> np.ndarray:
    """Return the indices at which runs start. In place, it adjusts the samples' weights and smooths curves."""
    stairs = blur = 0.0
    for sample in samples:
        stairs += sample.stairs / len(samples)
        blur += sample.blur / len(samples)
    _, _, variance = _describe(samples, cut_runs(samples, closed, FIRST_TRUST, 3))
    trust = max(1 / (1 + (max(variance - stairs * STAIRS, 0.0) / WOBBLE) ** 4), LEAST_TRUST)
    for sample in samples:
        sample.weight *= 1 if sample.curved else trust
    cuts = cut_runs(samples, closed, 1.0, 1 if blur < 1.1 or len(samples) < 40 else 2)
    return (
        cut_runs(samples, closed, 1.0, 1)
        if _smooth_curves(samples, cuts, closed, HIDDEN_BOW * stairs * trust)
        else cuts
    )


@jit
def run_of(samples: np.ndarray, cuts: np.ndarray, index: int) -> np.ndarray:
    return samples[cuts[index] : cuts[index + 1] if index + 1 < len(cuts) else len(samples)]


@jit
def _describe(samples: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Fit a parabola to each run. Return their directions, the angles that they bend, and the variance about them."""
    directions, bends, variance = np.empty(len(cuts), np.complex128), np.zeros(len(cuts)), 0.0
    for k in range(len(cuts)):
        run = run_of(samples, cuts, k)
        centre = spread = 0j
        for sample in run:
            centre += sample.point
        centre /= len(run)
        for sample in run:
            spread += (sample.point - centre) * (sample.point - centre)
        directions[k] = heading_of(spread, run[-1].point - run[0].point)
        back = directions[k].conjugate()
        xx = xxxx = xxy = 0.0
        for sample in run:
            local = (sample.point - centre) * back
            xx += local.real**2 / len(run)
            xxxx += local.real**4
            xxy += local.real**2 * local.imag
        bow = xxy / (xxxx - len(run) * xx * xx + 1e-9) if len(run) > 3 else 0.0
        bends[k] = 2 * bow * np.sqrt(12 * xx)
        for sample in run:
            local = (sample.point - centre) * back
            variance += min(
                (local.imag - bow * (local.real**2 - xx)) ** 2, STAIRS_OUTLIER if sample.stairs else OUTLIER
            )
    return directions, bends, variance / len(samples)


@jit
def _smooth_curves(samples: np.ndarray, cuts: np.ndarray, closed: bool, hidden_bow: float) -> bool:
    """Find three runs or more in a row that bend about as much as they turn from one to the next."""
    directions, bends, _ = _describe(samples, cuts)
    runs, count = len(cuts), len(samples)
    flows = np.zeros(runs, np.int64)  # Into each run from the one before, to the left or right.
    for k in range(0 if closed else 1, runs):
        turn = np.angle(directions[k] * directions[k - 1].conjugate())
        a = bends[k - 1] / turn + 8 * hidden_bow / len(run_of(samples, cuts, (k - 1) % runs)) / abs(turn)
        b = bends[k] / turn + 8 * hidden_bow / len(run_of(samples, cuts, k)) / abs(turn)
        if GENTLE[0] < abs(turn) < GENTLE[1] and min(a, b) > LEAST_BEND and a + b > 2 * BEND:
            flows[k] = 1 if turn > 0 else -1
    reach, rough, found = np.zeros(count, np.int64), np.empty(count, np.complex128), False
    for k in range(runs):
        if flows[k] and flows[k] == flows[(k + 1) % runs]:
            found = True
            for j in ((k - 1) % runs, k, (k + 1) % runs):
                length = len(run_of(samples, cuts, j))
                for i in range(cuts[j], cuts[j] + length):
                    reach[i], rough[i] = min((length + 1) // 2, SMOOTHING), samples[i].point
    for i, sample in enumerate(samples):
        half = 0
        while half < reach[i] and (closed or half < i < count - 1 - half):
            if not (reach[i - half - 1] and reach[(i + half + 1) % count]):
                break
            half += 1
        if reach[i]:
            sample.point, sample.weight, sample.curved = 0, CURVE_WEIGHT, True
            for j in range(-half, half + 1):  # Savitzky and Golay's filter, which shrinks no curve.
                share = 3 * (3 * half**2 + 3 * half - 1 - 5 * j**2) / ((2 * half + 1) * (4 * half**2 + 4 * half - 3))
                sample.point += share * rough[(i + j) % count]
    return found
