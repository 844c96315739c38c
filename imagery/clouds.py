"""Bands that say where the ground can't be seen, recognised by the names that providers give them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .bands import Band, name_key
from .ground import Grid
from .raster_file import Window
from .resampling import read_nearest


def _is_set(values: np.ndarray) -> np.ndarray:
    return values != 0


HIDDEN: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    # Sentinel-2: no data, defective, cloud shadow, cloud of medium and high probability, cirrus.
    "scl": lambda values: np.isin(values, (0, 1, 3, 8, 9, 10)),
    # Sentinel-2 in Earth Engine: opaque cloud, cirrus.
    "qa60": lambda values: values & (1 << 10 | 1 << 11) != 0,
    # Landsat Collection 2: fill, dilated cloud, cirrus, cloud, cloud shadow.
    "qapixel": lambda values: values & 0b11111 != 0,
    # Harmonized Landsat and Sentinel-2: cloud, next to cloud, cloud shadow.
    "fmask": lambda values: values & 0b1110 != 0,
    **dict.fromkeys(("clm", "cloud", "clouds", "cloudmask"), _is_set),
}


def is_cloud_mask(name: str | None) -> bool:
    return name_key(name or "") in HIDDEN


class Cover(Protocol):
    """Anything that hides pixels of a scene."""

    def hidden(self, grid: Grid, window: Window) -> np.ndarray: ...


@dataclass(frozen=True)
class CloudMask:
    band: Band

    def hidden(self, grid: Grid, window: Window) -> np.ndarray:
        """Which pixels of a window are hidden. Those beyond the mask's edge are not."""
        return read_nearest(self._read, self.band.file.grid, grid, window, fill=False)

    def _read(self, window: Window) -> np.ndarray:
        values = np.nan_to_num(self.band.file.read([self.band.index], window)[0]).astype(np.int32)
        return HIDDEN.get(name_key(self.band.label or ""), _is_set)(values)
