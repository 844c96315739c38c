"""Satellite products as they are downloaded."""

from collections.abc import Sequence
from dataclasses import replace

from .bands import Band, bands_of
from .raster_file import RasterFile


def is_sentinel2(path: str) -> bool:
    return False


def sentinel2_bands(path: str) -> list[Band]:
    raise NotImplementedError


def stacked_bands(band_files: Sequence[tuple[str, str]]) -> list[Band]:
    return [replace(bands_of(RasterFile(path))[0], label=name) for name, path in band_files]
