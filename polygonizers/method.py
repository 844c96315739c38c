"""The three steps in which the methods differ. The rest is shared: see stream.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .maps import Maps, object_maps

if TYPE_CHECKING:
    from .cracks import Cracks

METHODS = {
    "walls": "polygonizers.walls:Walls",
    "asm": "polygonizers.skeletons:ActiveSkeletons",
    "acm": "polygonizers.contours:ActiveContours",
    "simple": "polygonizers.contours:Simple",
    "classes": "polygonizers.coverage:Coverage",
}


@dataclass(frozen=True)
class Rings:
    """Closed outlines on the scene's grid. Ring i is `cracks[starts[i] : starts[i + 1]]`."""

    cracks: "Cracks"
    starts: np.ndarray
    ids: np.ndarray
    bottoms: np.ndarray
    """The last row that each ring reaches."""


class Outline(NamedTuple):
    """A fitted ring."""

    ring_id: int
    corners: np.ndarray
    """n×2 (x, y) in the scene's pixels, without a closing point. Fewer than three drop the ring."""
    row: int
    """The last row that it depends on. Where polygons overlap, the one that was settled first keeps the ground."""


def make_outlines(ids: np.ndarray, corners: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> list[Outline]:
    """Ring i has `corners[offsets[i] : offsets[i + 1]]`."""
    parts = (corners[start:stop] for start, stop in pairwise(offsets.tolist()))
    return list(map(Outline, ids.tolist(), parts, rows.tolist()))


class Method(ABC):
    """A way from maps to outlines. One object serves one scene.

    `fit` and `keeps` may run in one thread while the steps before them go on in another.
    """

    reach = 32
    """How far, in pixels, `regions` and `measure` look. Windows carry this margin."""
    min_area = 2.0
    """In square metres. Smaller polygons and holes are dropped."""
    finds_objects = True
    """If so, it reads probabilities, and its outlines are checked for overlap. If not, it covers a class map."""
    ground = np.eye(2)
    """Set by the Polygonizer: the matrix that turns a step of (x, y) pixels into metres."""

    def __init__(self, threshold: float = 0.5) -> None:
        if not 0 < threshold < 1:
            raise ValueError(f"the threshold must lie between 0 and 1, not {threshold}")
        self.threshold = threshold

    def read(self, values: np.ndarray, band_names: Sequence[str | None]) -> Maps:
        return object_maps(values, band_names)

    def regions(self, maps: Maps) -> np.ndarray:
        """Label a window's pixels, with 0 for background. Pixels of one label that share a side are one polygon."""
        return maps.interior > self.threshold

    @abstractmethod
    def measure(self, maps: Maps, labels: np.ndarray, cracks: "Cracks") -> np.ndarray:
        """Return a float32 row for each crack of a window, with all that `fit` needs: the maps are gone by then."""

    @abstractmethod
    def fit(self, rings: Rings) -> list[Outline]:
        """Turn rings into corners. A ring may be held back for a later call, while a neighbour of it is missing."""

    def keeps(self, area: np.ndarray, score: np.ndarray, peak: np.ndarray) -> np.ndarray:
        """Say which regions become polygons, from their square metres and their mean and highest probability."""
        return area >= self.min_area


def make_method(name: str, **options: Any) -> Method:
    if name not in METHODS:
        raise ValueError(f"there is no method {name!r}: choose from {', '.join(METHODS)}")
    return resolve_name(METHODS[name])(**options)
