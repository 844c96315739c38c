"""Which window of which site a sample is, and its tensors."""

from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from . import object_batches  # noqa: F401
from .catalogue import Catalogue
from .class_rasters import IGNORE
from .classes import Classes
from .grid_windows import GridWindows
from .object_samples import OBJECTS, take_objects
from .raster_file import Window
from .sampling import BalancedWindows, RandomTiles, RandomWindows, WeightedTiles, uniform
from .sites import Site
from .survey import Survey
from .targets import FRAME_FIELD, WEIGHTING

WINDOWS_FOR_ANCHORS = 4096  # Of 256 px, read to find each class's pixels.
MOST_DRAWS = 100


@dataclass
class Cutout:
    site: Site
    window: Window
    # The rows and columns that count, where windows of a grid overlap.
    counted: tuple[slice, slice] | None = None
    # The image and the mask, if they were read in order to choose the window.
    pixels: tuple[np.ndarray, np.ndarray] | None = None

    def sample(self, classes: Classes, targets: Set[str], part: Window) -> dict[str, Any]:
        """A part of the window, counted from its corner, with those targets."""
        site, window = self.site, Window(self.window.row + part.row, self.window.col + part.col, *part[2:])
        image, mask = self._read(classes, window)
        # Beside frame-field targets no loss reads the mask, and as int64 it would be a fifth of the sample.
        arrays = {"image": image, "mask": mask if targets >= FRAME_FIELD else mask.astype(np.int64)}
        arrays["valid"] = mask != IGNORE
        for keys, make in ((FRAME_FIELD, site.labels.frame_field), (WEIGHTING, site.labels.weighting)):
            if keys & targets:
                made = make(window, classes, partial(site.mask, classes=classes))
                arrays |= {key: array for key, array in made.items() if key in targets}
        sample: dict[str, Any] = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if OBJECTS in targets:
            sample[OBJECTS] = take_objects(site.labels, window, classes, image, mask)
        return sample

    def _read(self, classes: Classes, window: Window) -> tuple[np.ndarray, np.ndarray]:
        part = window.slices_in(self.window)
        if self.pixels:
            return np.ascontiguousarray(self.pixels[0][:, *part]), np.ascontiguousarray(self.pixels[1][part])
        mask = self.site.mask(window, classes)
        if self.counted:
            uncounted = np.ones(self.window[2:], bool)
            uncounted[self.counted] = False
            np.copyto(mask, IGNORE, where=uncounted[part])
        return self.site.read(window, mask), mask


class Cutouts:
    """An epoch's windows: `count` random ones, or else a grid or a window for each tile."""

    def __init__(
        self,
        sites: Catalogue,
        shape: tuple[int, int],
        classes: Classes,
        count: int | None,
        oversample: float,
        weights: np.ndarray | None,
    ) -> None:
        self.sites, self.shape, self.classes, self.count, self.oversample = sites, shape, classes, count, oversample
        self.grid = GridWindows(sites.sites, shape) if sites.is_whole and not count else None
        self._is_weighted = weights is not None
        self._balanced = oversample and BalancedWindows(Survey(sites, WINDOWS_FOR_ANCHORS).windows, classes, shape)
        if weights is not None:
            self._random: RandomWindows | RandomTiles | WeightedTiles = WeightedTiles(sites, weights, shape)
        elif self.grid is None:
            self._random = RandomWindows(sites.sites, shape) if sites.is_whole else RandomTiles(sites, shape)

    def __len__(self) -> int:
        return self.count or (self.sites.count if self.grid is None else len(self.grid))

    def __getitem__(self, index: int) -> Cutout:
        if self.count:
            return self._draw()
        if self._is_weighted:
            return Cutout(*self._random.draw()[:2])
        if self.grid is not None:
            return Cutout(*self.grid[index])
        tile = self.sites[index]
        return Cutout(*(RandomWindows([tile], self.shape) if tile else self._random).draw()[:2])

    def _draw(self) -> Cutout:
        """A crop with enough labelled ground. Each miss lowers the bar, so that sparse labels are used too."""
        for misses in range(MOST_DRAWS):
            source = self._balanced if self._balanced and uniform(1)[0] < self.oversample else self._random
            site, window, room = source.draw()
            mask, enough = site.mask(window, self.classes), room / 4 / 2**misses
            if np.count_nonzero(mask != IGNORE) > enough:
                image = site.read(window, mask)
                if np.count_nonzero(mask != IGNORE) > enough:
                    return Cutout(site, window, pixels=(image, mask))
        return Cutout(site, window)
