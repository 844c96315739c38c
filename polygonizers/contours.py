"""The methods that start from the interior's contours: `simple`, and the active contours (ACM) of Girard et al."""

import numpy as np

from .chains import ChainMethod
from .energy import Energy
from .frames import frame_corners, frame_field
from .maps import Maps


class Simple(ChainMethod):
    """The contours of the interior, simplified. Buildings that touch come out as one."""

    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return nodes, np.zeros(len(nodes), bool)


class ActiveContours(ChainMethod):
    """Contours that gradient descent smooths, and aligns with the frame field."""

    weights = np.tile([0.1, 0.4, 0.5], (500, 1))
    """Data, length and alignment, for each step."""
    rates = np.interp(np.arange(500), [0, 100], [0.001, 0.01])
    alpha = 0.0

    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        field = frame_field(maps)
        energy = Energy.of(maps.interior, field, self.threshold, nodes, edges, free)
        nodes = energy.descend(self.weights, self.rates, self.alpha)
        return nodes, frame_corners(field, nodes, edges)
