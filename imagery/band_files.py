"""Recognising the files that are bands of one scene, among files that are scenes of their own."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from .bands import name_key
from .clouds import is_cloud_mask
from .errors import DataError
from .paths import natural_order
from .raster_file import RasterFile

# From short waves to long, which is the order that numbered bands have too.
SPECTRUM = ("coastal", "blue", "green", "yellow", "red", "rededge", "nir", "swir", "lwir")
# Sentinel-2 spreads one scene's bands over these.
SIZE_FOLDERS = ("R10m", "R20m", "R60m")
_FILE_NAME = re.compile(
    r"""(?P<before>.*?)(?:S[RT]_)?
    (?P<band>B\d{1,2}A?|band[_ -]?\d{1,3}|(?<![a-z])(?:
        (?:coastal|blue|green|yellow|red[_ -]?edge|red|nir|swir|lwir)\d{0,2}
        |SCL|QA60|QA_PIXEL|Fmask|CLM|cloud[_ -]?mask|clouds?
    ))(?![a-z\d])(?:_(?P<metres>\d+)m)?""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class BandFile:
    path: str
    band: str
    # What the files of one scene share: their folder, and their names on either side of the band's.
    scene: tuple[str, str, str]
    metres: int


def scene_folder(path: str) -> str:
    folder = os.path.dirname(path)
    return os.path.dirname(folder) if os.path.basename(folder) in SIZE_FOLDERS else folder


def parse_band_file(path: str) -> BandFile | None:
    stem = PurePath(path).stem
    if not (matches := list(_FILE_NAME.finditer(stem))):
        return None
    match = matches[-1]
    scene = scene_folder(path), stem[: match.end("before")], stem[match.end() :]
    return BandFile(path, match["band"], scene, int(match["metres"] or 0))


def find_stacks(paths: Iterable[str]) -> list[list[BandFile]]:
    """Each scene's bands, in spectral order. A band that comes in several pixel sizes is taken at its finest."""
    scenes: dict[object, dict[str, BandFile]] = {}
    for file in sorted(filter(None, map(parse_band_file, paths)), key=lambda file: file.metres):
        scenes.setdefault(file.scene, {}).setdefault(name_key(file.band), file)
    stacks = (sorted(bands.values(), key=_spectral_order) for bands in scenes.values())
    return [stack for stack in stacks if len(stack) > 1 and _lie_on_each_other(stack[0].path, stack[1].path)]


def _spectral_order(file: BandFile) -> tuple[object, ...]:
    key = name_key(file.band)
    word = key.rstrip("0123456789")
    return is_cloud_mask(key), SPECTRUM.index(word) if word in SPECTRUM else -1, natural_order(key)


def _lie_on_each_other(*paths: str) -> bool:
    """Names are not enough: map sheets are called B1 and B2 too."""
    try:
        first, second = files = [RasterFile(path) for path in paths]
    except DataError:
        # Opening the scene will name the bad file, without stopping the search for others.
        return True
    if any(file.count != 1 for file in files) or first.grid.crs != second.grid.crs:
        return False
    if not (first.grid.is_placed and second.grid.is_placed):
        return False
    pixel = max(abs(file.grid.transform.determinant) ** 0.5 for file in files)
    return np.allclose(first.grid.bounds, second.grid.bounds, rtol=0, atol=pixel)
