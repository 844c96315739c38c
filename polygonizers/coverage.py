"""Class maps as polygons that cover the ground with no gap or overlap."""

from collections.abc import Sequence

import numpy as np

from .chains import ChainMethod
from .maps import Maps, class_maps


class Coverage(ChainMethod):
    min_area = 0.0
    may_overlap = False

    def __init__(self) -> None:
        super().__init__(tolerance=0)

    def read(self, values: np.ndarray, band_names: Sequence[str | None]) -> Maps:
        return class_maps(values)

    def regions(self, maps: Maps) -> np.ndarray:
        assert maps.classes is not None
        return maps.classes + (maps.classes >= 0)

    def move(self, maps: Maps, nodes: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return nodes, np.zeros(len(nodes), bool)
