"""Satellites number their bands differently: B5 is near infrared on Landsat 8, and red edge on Sentinel-2."""

import os
import re
from collections.abc import Iterable, Sequence

from .bands import Band, name_key

SENTINEL_2, ANY_LANDSAT, LANDSAT, OLD_LANDSAT = "Sentinel-2", "Landsat", "Landsat 8 or 9", "Landsat 4 to 7"
_FILE_NAMES = {
    OLD_LANDSAT: r"L[TE]0[457]_L[12]|L[TE][457]\d{13}",
    LANDSAT: r"L[CO]0[89]_L[12]|L[CO]8\d{13}|HLS\.L30\.",
    SENTINEL_2: r"S2[A-D]_MSI|MTD_MSI|T\d\d[A-Z]{3}_\d{8}T|HLS\.S30\.",
}
_SHARED = "b1", "b2", "b3", "b4"  # Coastal, blue, green and red, on Sentinel-2 and on the newer Landsats.


def satellite_of(bands: Sequence[Band]) -> str | None:
    """Whose numbers the bands go by, where the file's name, the bands' names or the pixel size tell."""
    labels, file = [band.label for band in bands if band.label], bands[0].file
    if not any(map(_is_numbered, labels)):
        return None
    if known := next((own for own, name in _FILE_NAMES.items() if re.search(name, os.path.basename(file.path))), None):
        return known
    return satellite_named(labels) or (ANY_LANDSAT if 29 < (file.grid.pixel_size or 0) < 31 else None)


def satellite_named(labels: Iterable[str]) -> str | None:
    names = " ".join(labels).upper()
    if re.search(r"\bS[RT]_B\d", names):
        return ANY_LANDSAT
    return SENTINEL_2 if re.search(r"\bB(0\d|8A|12)\b", names) else None


def unlike_bands(names: Iterable[str], first: str | None, second: str | None) -> list[str]:
    """Those of these names that mean one thing on the first satellite and another on the second."""
    if not first or not second or first.startswith(second) or second.startswith(first):
        return []
    shared = () if OLD_LANDSAT in (first, second) else _SHARED
    return [name for name in names if _is_numbered(name) and name_key(name) not in shared]


def _is_numbered(name: str) -> bool:
    return bool(re.fullmatch(r"b\d+a?", name_key(name)))
