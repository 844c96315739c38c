"""Compiled loops that turn stored bytes into a sample's floats in one pass, where NumPy needs several."""

import numpy as np

from .drawing import compiled


@compiled
def float_window(pixels: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    """A copy of a window as float32, in a third of NumPy's time."""
    out = np.empty((len(pixels), height, width), np.float32)
    for band in range(len(pixels)):
        for row in range(height):
            source, target = pixels[band, top + row, left : left + width], out[band, row]
            for col in range(width):
                target[col] = source[col]
    return out


@compiled
def tangent_field(edge: np.ndarray, angles: np.ndarray, tangents: np.ndarray) -> np.ndarray:
    """2×H×W: on the edge, the one of the 2×256 `tangents` that the angle's byte picks, and 0 elsewhere."""
    field = np.zeros((2, *edge.shape), np.float32)
    for row in range(edge.shape[0]):
        line = edge[row]
        for col in range(len(line)):
            if line[col]:
                field[0, row, col], field[1, row, col] = tangents[0, angles[row, col]], tangents[1, angles[row, col]]
    return field


@compiled
def votes_of_steps(pixels: np.ndarray, angles: np.ndarray, outlines: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How often, from those flat indices, only the first and only the second of 2×2×256 `steps` ends on an outline."""
    (height, width), votes = angles.shape, np.zeros(2, np.int64)
    for pixel in pixels:
        row, col = divmod(pixel, width)
        angle = angles[row, col]
        for sign in (1, -1):
            row0, col0 = row + sign * steps[0, 0, angle], col + sign * steps[0, 1, angle]
            row1, col1 = row + sign * steps[1, 0, angle], col + sign * steps[1, 1, angle]
            is_inside = min(row0, row1, col0, col1) >= 0 and max(row0, row1) < height and max(col0, col1) < width
            if is_inside and outlines[row0, col0] != outlines[row1, col1]:
                votes[int(outlines[row1, col1])] += 1
    return votes
