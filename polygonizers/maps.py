"""What a polygonizer reads: one window of a network's maps, or of anyone's mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FIELD_BANDS = ("c0_re", "c0_im", "c2_re", "c2_im")
FRAME_FIELD_BANDS = ("interior", "edge", "vertex", *FIELD_BANDS)


@dataclass(frozen=True)
class Maps:
    """Float32 arrays of H×W pixels, which are 0 wherever there is no data."""

    valid: np.ndarray
    interior: np.ndarray
    """The probability of being inside an object; for class maps, that of the pixel's class."""
    edge: np.ndarray | None = None
    vertex: np.ndarray | None = None
    field: np.ndarray | None = None
    """4×H×W, in the order of FIELD_BANDS. A direction's real part is its row component."""
    classes: np.ndarray | None = None
    """Whole numbers, for class maps only."""


def object_maps(values: np.ndarray, band_names: Sequence[str | None]) -> Maps:
    """Sort C×H×W values, NaN where there is no data, by the names of their bands. A lone band is the interior."""
    names = ["interior"] if len(band_names) == 1 else list(band_names)
    if "interior" not in names:
        raise ValueError(
            f"none of the bands {names} is named 'interior': "
            f"give a raster of one band, or name the bands from {', '.join(FRAME_FIELD_BANDS)}"
        )
    missing = [name for name in FIELD_BANDS if name not in names]
    if 0 < len(missing) < len(FIELD_BANDS):
        raise ValueError(f"the frame field lacks the bands {', '.join(missing)}")
    valid, values = _fill(values)
    bands = dict(zip(names, values, strict=True))
    field = None if missing else np.stack([bands[name] for name in FIELD_BANDS])
    return Maps(valid, bands["interior"], bands.get("edge"), bands.get("vertex"), field)


def class_maps(values: np.ndarray) -> Maps:
    """Read one band as the classes themselves, and several as a probability for each class."""
    valid, values = _fill(values)
    if len(values) > 1:
        return Maps(valid, values.max(axis=0), classes=values.argmax(axis=0))
    classes = values[0].astype(np.int64)
    if (classes != values[0]).any():
        raise ValueError(f"classes must be whole numbers, but one is {values[0][classes != values[0]][0]:g}")
    return Maps(valid, valid.astype(np.float32), classes=classes)


def _fill(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    valid = np.isfinite(values).all(axis=0)
    return valid, np.where(valid, values, np.float32(0))
