"""The default method."""

import numpy as np

from .chains import ChainMethod
from .maps import Maps


class Walls(ChainMethod):
    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return nodes, np.zeros(len(nodes), bool)
