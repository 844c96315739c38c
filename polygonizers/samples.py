"""Where the maps put the wall at each crack, and how sharply."""

import numpy as np

from .cracks import STEP_X, STEP_Y, Cracks
from .maps import Maps

OFFSET, BLUR, VERTEX, KIND, JUNCTION, FIELD = range(6)
"""The columns that are kept for each crack until its ring closes. The frame field takes four, if there is one."""
OPEN, SHARED, CUT = range(3)
"""Kinds: beyond the crack lies background, a neighbour, or no data."""
FREE, FORBIDDEN, FORCED = range(3)
"""Rules: whether a wall may start at a sample."""

SAMPLE = np.dtype(
    [
        ("point", "c16"),
        ("side", "c16"),  # Its crack, as a vector.
        ("c0", "c8"),
        ("c2", "c8"),
        ("weight", "f8"),
        ("price", "f4"),  # Of a corner at its start.
        ("blur", "f4"),
        ("kind", "i1"),
        ("rule", "i1"),
        ("junction", "?"),
        ("stairs", "?"),  # Whether it comes from a hard mask, which says no more than where the pixel ends.
        ("curved", "?"),
    ],
    align=True,
)

PEAK_SLOPE = 0.4
"""That of a step blurred by a Gaussian of one pixel."""
SHARPEST, BLURRIEST = PEAK_SLOPE, 4.0
WEIGHT, STAIRS_WEIGHT, BEST_BLUR = 1.1, 0.7, 0.7
"""A sample's weight at a blur of one pixel, and in a hard mask. Sharper than BEST_BLUR is no more exact."""
RIDGE_BLUR = 0.7
"""The share of a ridge's width that is blur: an edge band is drawn a few pixels wide to begin with."""
VERTEX_DISCOUNT = 0.7
"""How much less a corner costs where the vertex band is sure of one."""

# From a crack's start, by heading: the pixel to its right.
_INSIDE_X, _INSIDE_Y = np.array([0, -1, -1, 0]), np.array([0, 0, -1, -1])


def measure_cracks(maps: Maps, ridges: np.ndarray, labels: np.ndarray, cracks: Cracks, threshold: float) -> np.ndarray:
    """Return a row for each crack. Twins get the same wall: an offset counts outwards from the crack's middle."""
    width = maps.interior.shape[1]
    heading, corner = cracks.heading, cracks.y * width + cracks.x
    inside = corner + (_INSIDE_Y * width + _INSIDE_X)[heading]
    along, outwards = (STEP_Y * width + STEP_X)[heading], (STEP_Y - STEP_X * width)[heading]
    outside = inside + outwards
    interior = maps.interior.ravel()

    samples = np.zeros((len(cracks), FIELD + 4 * (maps.field is not None)), np.float32)
    drop = np.maximum(interior[inside] - interior[outside], 1e-3)
    samples[:, OFFSET] = ((interior[inside] - threshold) / drop).clip(0, 1) - 0.5
    sideways = sum(interior[pixel + along] - interior[pixel - along] for pixel in (inside, outside)) / 4
    samples[:, BLUR] = PEAK_SLOPE / np.hypot(drop, sideways)

    shared = np.flatnonzero(cracks.outside)
    samples[shared, OFFSET], samples[shared, BLUR] = _ridge(
        ridges.ravel(), inside[shared], outwards[shared], along[shared]
    )
    samples[shared, KIND] = SHARED
    samples[:, BLUR] = samples[:, BLUR].clip(SHARPEST, BLURRIEST)
    cut = ~maps.valid.ravel()[outside]
    samples[cut, OFFSET], samples[cut, KIND] = 0, CUT

    if maps.vertex is not None:
        samples[:, VERTEX] = sum(maps.vertex.ravel()[corner - step] for step in (0, 1, width, width + 1)) / 4
    if maps.field is not None:
        field = maps.field.reshape(4, -1)
        samples[:, FIELD:] = (field[:, inside] + field[:, outside]).T / 2
    samples[:, JUNCTION] = cracks.at_junction(labels)
    return samples


def make_samples(cracks: Cracks, axes: np.ndarray) -> np.ndarray:
    """Lay measured cracks out in the plane where `axes` are the steps along a row and down a column."""
    values, heading = cracks.values, cracks.heading
    sides, outwards = STEP_X * axes[0] + STEP_Y * axes[1], STEP_Y * axes[0] - STEP_X * axes[1]
    samples = np.zeros(len(cracks), SAMPLE)
    samples["side"] = sides[heading]
    middles = cracks.x * axes[0] + cracks.y * axes[1] + (sides / 2)[heading]
    samples["point"] = middles + values[:, OFFSET] * outwards[heading]
    samples["blur"], samples["kind"], samples["junction"] = values[:, BLUR], values[:, KIND], values[:, JUNCTION]
    samples["stairs"] = stairs = (values[:, BLUR] < 1.01 * SHARPEST) & (values[:, KIND] != SHARED)
    samples["weight"] = np.where(stairs, STAIRS_WEIGHT, WEIGHT / np.maximum(values[:, BLUR], BEST_BLUR) ** 2)
    samples["price"] = 1 - VERTEX_DISCOUNT * values[:, VERTEX].clip(0, 1)
    if values.shape[1] > FIELD:
        samples["c0"], samples["c2"] = values[:, FIELD:].view(np.complex64).T
    return samples


def _ridge(
    height: np.ndarray, inside: np.ndarray, outwards: np.ndarray, along: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of the crest from between two pixels, and its blur."""
    a, b, c, d = (height[inside + step * outwards] for step in (-1, 0, 1, 2))
    rise, fall = c - a, b - d
    bend = np.maximum(rise + fall, 1e-3)
    left, right = ((height[inside + side] + height[inside + outwards + side]) for side in (-along, along))
    bend_along = np.maximum(2 * (b + c) - (left + right), 0)
    return ((rise - fall) / (2 * bend)).clip(-1, 1), RIDGE_BLUR * np.sqrt((b + c) / (bend + bend_along))
