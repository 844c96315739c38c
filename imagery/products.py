"""Satellite products as they are downloaded, with the scale and offset that their metadata gives."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from .archives import is_archive, members, read_bytes
from .band_files import parse_band_file
from .bands import Band, bands_of, meaningful, name_key
from .errors import DataError
from .raster_file import RasterFile

log = logging.getLogger(__name__)

SENTINEL2_METADATA = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml")
# In the order of the metadata's band_id.
SENTINEL2_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
SENTINEL2_COLOURS = {"b2": "blue", "b3": "green", "b4": "red", "b8": "nir"}

# A scale and an offset, by a band's name key.
Calibration = dict[str, tuple[float, float]]


def sentinel2_metadata(path: str) -> str | None:
    """The main metadata file, if the path is a Sentinel-2 product's folder, its zip, or that file."""
    if os.path.isdir(path):
        candidates = [file for name in SENTINEL2_METADATA if os.path.isfile(file := os.path.join(path, name))]
    else:
        candidates = members(path) if is_archive(path) else [path]
    found = [file for file in candidates if os.path.basename(file) in SENTINEL2_METADATA]
    if len(found) > 1:
        raise DataError(f"{path} holds {len(found)} Sentinel-2 products. Unpack it first.")
    return found[0] if found else None


def is_product_archive(path: str) -> bool:
    return any(name.endswith((*SENTINEL2_METADATA, "_MTL.txt")) for name in members(path))


def sentinel2_bands(metadata: str) -> list[Band]:
    """Every spectral band at its finest pixel size, then the scene classification."""
    found: dict[str, Band] = {}
    # GDAL lists a part for each pixel size, finest first, and a preview.
    for part in RasterFile(metadata).parts:
        if re.search(r":\d+m:EPSG_\d+$", part):
            file = RasterFile(part)
            # It reads a band whose file is missing as zeros.
            present = {name_key(named.band) for path in file.files() if (named := parse_band_file(path))}
            for band in bands_of(file):
                if (key := name_key(band.label or "")) in present:
                    found.setdefault(key, band)
    bands = [
        replace(found[name_key(name)], label=name) for name in (*SENTINEL2_BANDS, "SCL") if name_key(name) in found
    ]
    if not bands:
        raise DataError(f"{metadata} describes a product whose image files are missing. Download it again.")
    return _as_sentinel2(bands, metadata)


def stacked_bands(band_files: Sequence[tuple[str, str]]) -> list[Band]:
    """The bands of one scene's files. A file of one band takes the name that it is listed under."""
    bands: list[Band] = []
    for name, path in band_files:
        own = bands_of(RasterFile(path))
        bands += [replace(own[0], label=meaningful(name) or own[0].label)] if len(own) == 1 else own
        first, last = bands[0].file, bands[-1].file
        if first.grid.crs != last.grid.crs or not first.grid.overlaps(last.grid):
            raise DataError(f"{first.name} and {last.name} are bands of one scene, but differ in CRS or place")

    path = bands[0].file.path
    # Band files lie up to GRANULE/<tile>/IMG_DATA/R10m below a product's metadata.
    for folder in Path(path).parents[: 5 if "IMG_DATA" in path else 1]:
        if metadata := sentinel2_metadata(str(folder)):
            return _as_sentinel2(bands, metadata)
    if text := read_bytes(re.sub(r"(_S[RT])?_B\d+\.\w+$|$", "_MTL.txt", path, count=1)):
        return _calibrated(bands, _landsat_calibration(text.decode("latin-1")))
    if re.search(r"T\d\d[A-Z]{3}_\d{8}T\d{6}_B\w+\.jp2$", path) and not bands[0].offset:
        log.warning("%s: no MTD_MSIL*.xml lies beside it, so the product's scale and offset are not applied", path)
    return bands


def _as_sentinel2(bands: list[Band], metadata: str) -> list[Band]:
    coloured = [replace(band, colour=SENTINEL2_COLOURS.get(name_key(band.label or ""))) for band in bands]
    return _calibrated(coloured, _sentinel2_calibration(metadata))


def _calibrated(bands: list[Band], calibration: Calibration) -> list[Band]:
    """A band whose file declares a scale or an offset keeps it, so that none is applied twice."""

    def calibrate(band: Band) -> Band:
        if band.is_scaled or (key := name_key(band.label or "")) not in calibration:
            return band
        scale, offset = calibration[key]
        return replace(band, scale=scale, offset=offset, nodata=0)

    return [calibrate(band) for band in bands]


def _sentinel2_calibration(metadata: str) -> Calibration:
    """Reflectance is (stored + offset) / quantification. Products before baseline 04.00 list no offsets."""
    quantification, offsets = 10_000.0, {}
    try:
        for element in ElementTree.fromstring(read_bytes(metadata) or b"").iter():
            if re.fullmatch(r"((L2A_)?BOA_)?QUANTIFICATION_VALUE", element.tag):
                quantification = float(element.text or "")
            elif element.tag in ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET"):
                offsets[int(element.get("band_id", ""))] = float(element.text or "")
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{metadata} is damaged: {error}") from None
    return {
        name_key(name): (1 / quantification, offsets.get(i, 0) / quantification)
        for i, name in enumerate(SENTINEL2_BANDS)
    }


def _landsat_calibration(text: str) -> Calibration:
    # A level-2 product lists its own factors first, then those of the level-1 product that it was made from.
    entries = re.findall(r"(?:REFLECTANCE|TEMPERATURE)_(MULT|ADD)_BAND_(?:ST_B)?(\d+) = ([-+.\dEe]+)", text)
    factors = {(kind, number): float(value) for kind, number, value in reversed(entries)}
    return {f"b{n}": (value, factors.get(("ADD", n), 0)) for (kind, n), value in factors.items() if kind == "MULT"}
