"""What the active methods ask of a frame field: where an outline turns a corner, and a stand-in for a missing field."""

import numpy as np
from scipy.ndimage import gaussian_filter

from .maps import Maps


def frame_field(maps: Maps) -> np.ndarray:
    """Return the maps' field, or else right-angled frames that follow the slopes of the interior nearby."""
    if maps.field is not None:
        return maps.field
    down, right = np.gradient(gaussian_filter(maps.interior, 1.0))
    slope = down + 1j * right
    # The fourth power is the same for a wall's normal, for the wall, and for those at right angles to it.
    vote = gaussian_filter(slope**4 / (np.abs(slope) ** 2 + 1e-12), 3.0)
    c0 = -vote / (np.abs(vote) + 1e-12)
    return np.stack([c0.real, c0.imag, *np.zeros((2, *c0.shape), np.float32)])


def frame_corners(field: np.ndarray, nodes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Mark the nodes (x, y) whose edges don't all follow the same direction of the frame there."""
    col, row = np.floor(nodes).astype(np.intp).clip(0, np.subtract(field.shape[:0:-1], 1)).T
    values = field[:, row, col]
    c0, c2 = values[0] + 1j * values[1], values[2] + 1j * values[3]
    # An edge is nearer to ±u than to ±v when its square points along u² − v².
    u2_minus_v2 = np.sqrt(c2 * c2 - 4 * c0)
    x, y = (nodes[edges[:, 1]] - nodes[edges[:, 0]]).T
    follows_u = (((y + 1j * x) ** 2)[:, None] * u2_minus_v2[edges].conj()).real > 0
    along_u, along_v = (np.bincount(edges[which], minlength=len(nodes)) for which in (follows_u, ~follows_u))
    return (along_u > 0) & (along_v > 0)
