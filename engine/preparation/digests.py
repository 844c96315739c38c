"""Telling whether a scene is one that was seen before, and whether a tile would come out as it did then."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine import __version__
from imagery import Grid, Raster, Source
from imagery.classes import Classes
from imagery.fingerprints import BYTES_READ, fingerprint
from imagery.labels import RasterLabels, VectorLabels
from imagery.outlines import grown
from imagery.paths import is_virtual
from imagery.raster_file import Window
from imagery.sites import Site
from imagery.targets import DISTANCE_REACH


def digest(*facts: object) -> str:
    parts = (fact.tobytes() if isinstance(fact, np.ndarray) else repr(fact).encode() for fact in facts)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def address_of(source: Source) -> str:
    return digest(source.path) if is_virtual(source.path) else os.path.realpath(source.path)


class Identity(NamedTuple):
    address: str
    content: str  # The same for a file that was moved or copied.
    version: str  # Changes when its files do.


class Digests:
    """Reads each file once, however many scenes it serves."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, ...], tuple[str, list[int]]] = {}

    def of_image(self, image: Raster) -> Identity:
        source, native = image.source, image.native
        contents, dates = self._of_files(source)
        facts: list[object] = [source.stem, contents, _facts_of(native.grid)]
        if is_virtual(source.path):  # An address may serve anything, and an archive holds many scenes.
            facts += [str(source), native.read(native.height // 2, native.width // 2, 64, 64)]
        return Identity(address_of(source), digest(*facts), digest(contents, dates))

    def of_site(self, site: Site, identity: Identity, *settings: object) -> str:
        """What all the tiles of a site are made from."""
        image, labels = site.image, site.labels
        bands = [(band.label, band.colour, band.nodata, band.scale, band.offset) for band in image.bands]
        facts = [__version__, identity.version, _facts_of(image.grid), bands, *settings]
        if isinstance(labels, RasterLabels):
            raster = labels.raster
            facts += [self._of_files(Source(raster.file.path)), _facts_of(raster.file_grid), raster.nodata]
        return digest(*facts)

    def _of_files(self, source: Source) -> tuple[str, list[int]]:
        if (files := tuple(source.files)) not in self._known:
            stats = [file.stat() for file in files]
            is_sampled = sum(stat.st_size for stat in stats) > BYTES_READ
            self._known[files] = fingerprint(files), [stat.st_mtime_ns for stat in stats if is_sampled]
        return self._known[files]


def tile_key(site_digest: str, site: Site, window: Window, classes: Classes) -> str:
    """Polygons count as they are drawn, so that mending one outline remakes only the tiles around it."""
    reach = grown(window, DISTANCE_REACH)
    shapes = site.labels.shapes(reach, classes) if isinstance(site.labels, VectorLabels) else ()
    outside = site.outside(reach)
    ground = np.packbits(outside) if outside is not None and outside.any() else None
    return digest(site_digest, window, ground, *shapes)


def _facts_of(grid: Grid) -> tuple[object, ...]:
    return grid.width, grid.height, grid.transform[:6], grid.crs and grid.crs.to_wkt()
