"""What each band of a scene means, and finding bands by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from .errors import DataError
from .raster_file import RasterFile, spread_windows

RGB = ("red", "green", "blue")
SYNONYMS = {"r": "red", "g": "green", "b": "blue", "nearinfrared": "nir", "nearir": "nir"}
# Many tools write this for "no data" without declaring it.
CUSTOMARY_NODATA = -9999
# A mosaic often keeps its sources' fill values beside the one that it declares.
FILL_VALUES = CUSTOMARY_NODATA, -32767, -32768, -99999, -999999, -(2**31) + 1, -(2**31)


@dataclass(frozen=True)
class Band:
    """One band of one file. Its values are stored × scale + offset."""

    file: RasterFile
    index: int
    label: str | None = None
    colour: str | None = None
    nodata: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    palette: tuple[int, ...] | None = None

    @property
    def dtype(self) -> str:
        return self.file.dtypes[self.index - 1]

    @property
    def name(self) -> str | None:
        return self.label or self.colour

    @property
    def has_own_label(self) -> bool:
        """R and ENVI label a band with its number and its file's name: `ortho_2`, `Resize (Band 2:ortho.tif)`."""
        return bool(self.label) and not re.search(rf"[_.]{self.index}$|\(Band {self.index}:", self.label or "")

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.offset != 0

    def _glimpse(self) -> np.ndarray:
        windows = spread_windows(self.file.grid, per_side=4, side=64)
        return np.concatenate([self.file.read([self.index], window).ravel() for window in windows])

    @cached_property
    def fill_values(self) -> list[int]:
        """The customary ones that stand far from its other values. Among depths or packed values, they are values."""
        values = self._glimpse()
        values = values[~np.isin(values, [*FILL_VALUES, self.nodata or 0]) & np.isfinite(values)]
        # A resampled border leaves a few values near its fill.
        return [fill for fill in FILL_VALUES if ((values < fill / 2) & (values > fill * 2.0)).sum() <= values.size / 50]

    @cached_property
    def top_is_fill(self) -> bool:
        """Whether the largest value of its type stands far from all others. If not, it is merely white."""
        values, top = self._glimpse(), np.iinfo(self.dtype).max
        return not ((values > top // 2) & (values < top)).any()

    @cached_property
    def opacity(self) -> float | None:
        """The share of a sample's non-zero values that mean "opaque" in an alpha band. None if all are zero."""
        values = self._glimpse()
        values = values[values > 0]
        # JPEG compression leaves 255 a little uneven.
        opaque = np.isin(values, [1, *range(250, 256), 2047, 4095, 32767, 65535])
        return float(opaque.mean()) if values.size else None

    @property
    def is_alpha(self) -> bool:
        """GDAL tags any fourth 8-bit band as alpha by default, near infrared too, so the values decide."""
        if self.label:
            return name_key(self.label) == "alpha"
        return self.file.colours[self.index - 1] == "alpha" and (self.opacity is None or self.opacity > 0.5)


def bands_of(file: RasterFile) -> list[Band]:
    if not file.count:
        raise DataError(f"{file.name} has no bands of its own. Name one of its parts: {', '.join(file.parts)}")
    bands = []
    for i, (description, colour, nodata) in enumerate(zip(file.descriptions, file.colours, file.nodata, strict=True)):
        # GDAL's exports of Sentinel-2 have "B4, central wavelength 665 nm".
        label = (description or "").partition(", ")[0].strip()
        if nodata is None and np.can_cast(np.int16, file.dtypes[i]):
            nodata = CUSTOMARY_NODATA
        names = meaningful(label), colour if colour in (*RGB, "nir") else None
        bands.append(Band(file, i + 1, *names, nodata, file.scales[i], file.offsets[i]))
    return bands


def meaningful(label: str) -> str | None:
    """The label, unless it only counts the bands."""
    return None if re.fullmatch(r"((band|layer|channel)[ _-]?)?\d*", label, re.IGNORECASE) else label


def palette_colours(band: Band) -> list[Band]:
    """The red, green and blue that a palette band stands for."""
    palette = band.file.palette()
    return [replace(band, label=None, colour=c, palette=tuple(palette[:, i].tolist())) for i, c in enumerate(RGB)]


@lru_cache(maxsize=1024)
def name_key(name: str) -> str:
    """The same for every spelling of a band's name: B04, b4 and SR_B4; Red and R."""
    key = re.sub(r"[\W_]+", "", name.casefold())
    key = re.sub(r"^(?:s[rt])?b0*(?=\d)", "b", key)
    return SYNONYMS.get(key, key)


def names_of(bands: Sequence[Band]) -> list[str]:
    """A distinct name for each band: its own, or else "band 1", "band 2" and so on."""
    keys = [name_key(band.name or "") for band in bands]
    return [
        band.name if band.name and keys.count(key) == 1 else f"band {number}"
        for number, (band, key) in enumerate(zip(bands, keys, strict=True), 1)
    ]


def find_band(bands: Sequence[Band], name: str) -> int | None:
    """The position of the one band with that label or, failing that, that colour."""
    for names in ([band.label for band in bands], [band.colour for band in bands]):
        found = [i for i, own in enumerate(names) if own and name_key(own) == name_key(name)]
        if len(found) == 1:
            return found[0]
    return None


def choose_bands(bands: Sequence[Band], wanted: Sequence[int | str], scene_name: str) -> list[int]:
    """The positions of the bands that a user asks for by name, or by number from 1."""
    names = names_of(bands)
    positions = []
    for choice in [wanted] if isinstance(wanted, int | str) else wanted:
        if isinstance(choice, str):
            position = names.index(choice) if choice in names else find_band(bands, choice)
        else:
            position = choice - 1 if 1 <= choice <= len(bands) else None
        if position is None:
            raise DataError(
                f"{scene_name} has no band {choice!r}. Its {len(bands)} bands, numbered from 1, are: {', '.join(names)}"
            )
        positions.append(position)
    if not positions:
        raise DataError(f"No band of {scene_name} is chosen: the list of bands is empty")
    return positions
