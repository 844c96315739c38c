"""A window of a site as the tensors that a network learns from."""

from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from . import object_batches  # noqa: F401
from .class_rasters import IGNORE
from .classes import Classes
from .object_samples import OBJECTS, take_objects
from .raster_file import Window
from .sites import Site
from .targets import FRAME_FIELD, WEIGHTING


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
