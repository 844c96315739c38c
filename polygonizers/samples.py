"""Where the maps put the wall at each crack, and how sharply."""

import numpy as np

from .cracks import STEP_X, STEP_Y, Cracks
from .maps import Maps

OFFSET, BLUR, VERTEX, KIND, JUNCTION, FIELD = range(6)
"""The columns of a sample. The frame field takes four, if there is one."""
OPEN, SHARED, CUT = range(3)
"""Kinds: beyond the crack lies background, a neighbour, or no data."""

PEAK_SLOPE = 0.4
"""That of a step blurred by a Gaussian of one pixel."""
SHARPEST, BLURRIEST = PEAK_SLOPE, 4.0

# From a crack's start, by heading: the pixel to its right.
_INSIDE_X, _INSIDE_Y = np.array([0, -1, -1, 0]), np.array([0, 0, -1, -1])


def take_samples(maps: Maps, ridges: np.ndarray, cracks: Cracks, threshold: float) -> np.ndarray:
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
    samples[:, JUNCTION] = cracks.at_junction()
    return samples


def _ridge(
    height: np.ndarray, inside: np.ndarray, outwards: np.ndarray, along: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of the crest from between two pixels, and its width."""
    a, b, c, d = (height[inside + step * outwards] for step in (-1, 0, 1, 2))
    rise, fall = c - a, b - d
    bend = np.maximum(rise + fall, 1e-3)
    left, right = ((height[inside + side] + height[inside + outwards + side]) for side in (-along, along))
    bend_along = np.maximum(2 * (b + c) - (left + right), 0)
    return ((rise - fall) / (2 * bend)).clip(-1, 1), np.sqrt((b + c) / (bend + bend_along))
