"""What a polygonizer reads: one window of a network's maps, or of anyone's mask."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

FIELD_BANDS = ("c0_re", "c0_im", "c2_re", "c2_im")
FRAME_FIELD_BANDS = ("interior", "edge", "vertex", *FIELD_BANDS)
FEW_LEVELS = 24
"""A band with no more values than this holds classes, not probabilities."""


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
    """Take over C×H×W values, NaN where there is no data, by their bands' names. A lone band is the interior."""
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
    for name in bands.keys() & FRAME_FIELD_BANDS[:3]:
        if (extreme := max(bands[name].min(), bands[name].max(), key=abs)) > 2 or extreme < -1:
            raise ValueError(f"the band {name!r} holds {extreme:g}, but must be a probability from 0 to 1")
    field = None if missing else values[[names.index(name) for name in FIELD_BANDS]]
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


def find_full_scale(blocks: Iterable[np.ndarray]) -> tuple[float, bool]:
    """Return the value that means "certain" in a lone band, and whether the band holds no other.

    A mask has 0 and one more value. Probabilities run to 1, or in whole numbers to 255.
    """
    low, high, levels = np.inf, -np.inf, np.empty(0)
    for block in blocks:
        values = block[np.isfinite(block)]
        low, high = min(low, values.min(initial=np.inf)), max(high, values.max(initial=-np.inf))
        if len(levels) <= FEW_LEVELS:
            levels = np.union1d(levels, values[(values != low) & (values != high)])
            levels = np.union1d(levels, [low, high]) if len(values) else levels
    if low >= -0.25 and high <= 1.25:  # Resampling overshoots a little.
        return 1.0, low == high == 1
    if low >= 0 and np.count_nonzero(levels) == 1:
        return float(high), low == high
    if low >= 0 and 100 < high <= 255 and len(levels) > FEW_LEVELS:
        return 255.0, False
    holds = ", ".join(f"{level:g}" for level in levels) if len(levels) <= FEW_LEVELS else f"{low:g} to {high:g}"
    raise ValueError(f"it holds the values {holds}, so it is neither a mask nor a probability from 0 to 1 or 255")


def _fill(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    valid = np.isfinite(values.sum(axis=0))
    rows, cols = np.nonzero(~valid)
    values[:, rows, cols] = 0
    return valid, values
