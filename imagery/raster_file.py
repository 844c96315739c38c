"""One file as GDAL sees it: its header, and windows of its stored values."""

import copy
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.enums import MaskFlags
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps

from .errors import DataError
from .ground import Grid, apply_affine
from .paths import is_virtual
from .redaction import redact
from .small_tiffs import RawPixels, SmallTiff

log = logging.getLogger(__name__)
_known_crs: dict[str, CRS] = {}

OPEN_FILES = 96
KINDS_REMEMBERED = 64
CACHE_MEGABYTES = 256
# Ask for sidecars by name: listing a folder of 10,000 tiles costs more than reading one.
GDAL_OPTIONS = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"}

# That shortcut reads a truncated PNG without complaint.
os.environ.setdefault("GDAL_PNG_WHOLE_IMAGE_OPTIM", "NO")
# Plain pictures are welcome: they are read in pixels.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class Window(NamedTuple):
    row: int
    col: int
    height: int
    width: int

    def clipped(self, grid: Grid) -> "Window":
        row, col = max(self.row, 0), max(self.col, 0)
        bottom, right = min(self.row + self.height, grid.height), min(self.col + self.width, grid.width)
        return Window(row, col, max(bottom - row, 0), max(right - col, 0))

    def lies_in(self, grid: Grid) -> bool:
        return 0 <= self.row <= grid.height - self.height and 0 <= self.col <= grid.width - self.width

    def slices_in(self, outer: "Window") -> tuple[slice, slice]:
        row, col = self.row - outer.row, self.col - outer.col
        return slice(row, row + self.height), slice(col, col + self.width)

    def pieces(self, side: int) -> Iterator["Window"]:
        for row in range(0, self.height, side):
            for col in range(0, self.width, side):
                yield Window(self.row + row, self.col + col, min(side, self.height - row), min(side, self.width - col))

    @property
    def ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.row, self.row + self.height), (self.col, self.col + self.width)


def window_of(grid: Grid, row: int, col: int, height: int | None, width: int | None) -> Window:
    """A window whose missing sizes reach the grid's far edges."""
    height, width = grid.height - row if height is None else height, grid.width - col if width is None else width
    return Window(int(row), int(col), int(height), int(width))


def spread_windows(grid: Grid, per_side: int, side: int) -> list[Window]:
    """Up to `per_side`² windows that don't overlap, spread evenly over a grid. They cover a small one whole."""

    def spans(length: int) -> list[tuple[int, int]]:
        if length <= per_side * side:
            return [(0, length)]
        return [(int((i + 0.5) * length / per_side - side / 2), side) for i in range(per_side)]

    return [Window(row, col, height, width) for row, height in spans(grid.height) for col, width in spans(grid.width)]


class RasterFile:
    """Holds no open file itself, so it can be pickled, and shared by threads and forked workers."""

    def __init__(self, path: str, overview: int | None = None) -> None:
        self.overview = overview
        self.path = path if is_virtual(path) else os.path.abspath(path)
        self.name = redact(path)
        self._raw: RawPixels | None = None
        tiff = SmallTiff.at(self.path) if overview is None else None
        twins = _of_kind(tiff.kind) if tiff else []
        if tiff and twins:
            self._copy_header(twins[0], *tiff.origin)
        else:
            self._read_header()
            if tiff and tiff.origin == (self.grid.transform.c, self.grid.transform.f) and self.grid.is_placed:
                twins.append(copy.copy(self))
        if tiff:
            self._raw = tiff.raw_pixels(self.dtypes[0], self.count, self.grid.height, self.grid.width)

    def _copy_header(self, twin: "RasterFile", x: float, y: float) -> None:
        self.__dict__ = vars(twin) | vars(self)
        a, b, _, d, e, _ = twin.grid.transform[:6]
        self.grid: Grid = replace(twin.grid, transform=Affine(a, b, x, d, e, y))

    def _read_header(self) -> None:
        with self._dataset() as dataset, rasterio.Env(**GDAL_OPTIONS):
            # Only a container, such as a netCDF file or a satellite product, has parts instead of bands.
            self.parts: list[str] = [] if dataset.count else _parts_of(dataset)
            self.grid = _grid_of(dataset, self.name)
            self.dtypes: tuple[str, ...] = dataset.dtypes
            self.nodata: tuple[float | None, ...] = dataset.nodatavals
            self.scales: tuple[float, ...] = dataset.scales
            self.offsets: tuple[float, ...] = dataset.offsets
            self.descriptions: tuple[str | None, ...] = dataset.descriptions
            self.colours = tuple(colour.name for colour in dataset.colorinterp)
            self.block_shape: tuple[int, int] = dataset.block_shapes[0] if dataset.count else (1, 1)
            self.driver: str = dataset.driver
            self.is_compressed = dataset.driver != "GTiff" or dataset.compression is not None
            self.has_mask_band = [MaskFlags.per_dataset] in dataset.mask_flag_enums[:1]
        if any("complex" in dtype for dtype in self.dtypes):
            raise DataError(f"{self.name} holds complex numbers. Convert them to amplitudes first.")

    @property
    def count(self) -> int:
        return len(self.dtypes)

    @property
    def is_slow_to_crop(self) -> bool:
        """Whether a small window decodes millions of pixels that the cache can't keep."""
        rows, cols = self.block_shape
        size = self.grid.width * self.grid.height * self.count * np.dtype(self.dtypes[0]).itemsize
        return self.is_compressed and max(rows, 256) * cols >= 2**20 and size > CACHE_MEGABYTES * 2**20

    def reduced(self, factor: float) -> "RasterFile":
        """The coarsest overview that is at most `factor` times coarser than this file, or else the file itself."""
        if factor < 2:
            return self
        with self._dataset() as dataset:
            levels = [level for level, reduction in enumerate(dataset.overviews(1)) if reduction <= factor]
        overview = RasterFile(self.path, levels[-1]) if levels else self
        return overview if overview.has_mask_band == self.has_mask_band else self

    def read(self, indexes: Sequence[int], window: Window) -> np.ndarray:
        if self._raw and window.lies_in(self.grid):
            with suppress(OSError, ValueError):  # GDAL says what is wrong with the file.
                return self._raw.read(indexes, *window)
        with self._dataset() as dataset:
            return dataset.read(indexes, window=window.ranges)

    def read_mask_band(self, window: Window) -> np.ndarray:
        with self._dataset() as dataset:
            return dataset.read_masks(1, window=window.ranges)

    def tags(self) -> dict[str, str]:
        """The metadata of the file and of its first band."""
        with self._dataset() as dataset:
            return dataset.tags() | dataset.tags(1)

    def files(self) -> list[str]:
        """This file first, then its sidecars and the files that it refers to."""
        with self._dataset() as dataset:
            return dataset.files

    def palette(self) -> np.ndarray:
        """The red, green, blue and alpha of each index."""
        with self._dataset() as dataset:
            return np.array(list(dataset.colormap(1).values()), np.uint8)

    @contextmanager
    def _dataset(self) -> Iterator[DatasetReader]:
        with _naming_failures(self.name):
            dataset, lock = _handle(self)
            with lock:
                yield dataset


@lru_cache(maxsize=KINDS_REMEMBERED)
def _of_kind(kind: object) -> list[RasterFile]:
    """A place for the first small GeoTIFF of a kind, whose header the others share."""
    return []


class _QuickReader(DatasetReader):
    def read_crs(self) -> None:
        """Parsing a CRS is most of the time that opening takes, so only `_grid_of` does."""


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except (RasterioError, CPLE_BaseError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # Not chained, because GDAL's own message may quote a URL's token.
        raise DataError(f"{name} can't be read as a raster; it may be truncated or damaged: {cause}") from None


def limit_cache(megabytes: int) -> None:
    """Bound this process's cache of decoded blocks, unless the user has set GDAL_CACHEMAX."""
    _limit_cache_once()
    if "GDAL_CACHEMAX" not in os.environ:
        set_gdal_config("GDAL_CACHEMAX", megabytes * 2**20)


@cache
def _limit_cache_once() -> None:
    # GDAL's own default is 5% of the machine's memory, in every loader worker.
    if "GDAL_CACHEMAX" not in os.environ:
        set_gdal_config("GDAL_CACHEMAX", min(get_gdal_config("GDAL_CACHEMAX"), CACHE_MEGABYTES * 2**20))


@lru_cache(maxsize=OPEN_FILES)
def _handle(file: RasterFile) -> tuple[DatasetReader, threading.Lock]:
    """The files read last stay open. One that drops out of this cache closes when its last reader is done."""
    _limit_cache_once()
    options = {} if file.overview is None else {"overview_level": file.overview}
    # Only `open` finds the credentials for a remote file.
    reader = rasterio.open if is_virtual(file.path) else _QuickReader
    with rasterio.Env(**GDAL_OPTIONS):
        return reader(file.path, **options), threading.Lock()


# A child would share each file's position with its parent.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_handle.cache_clear)


def _parts_of(dataset: DatasetReader) -> list[str]:
    return [name for key, name in dataset.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]


def _shared(crs: CRS | None) -> CRS | None:
    """One object for the files of one CRS, which then needs no comparing."""
    return crs and _known_crs.setdefault(crs.wkt, crs)


def _grid_of(dataset: DatasetReader, name: str) -> Grid:
    grid = Grid(dataset.width, dataset.height, _shared(DatasetReader.read_crs(dataset) or None), dataset.transform)
    if grid.transform.is_degenerate:
        raise DataError(f"{name} has a georeference whose pixels have no size: {grid.transform[:6]}")
    if not grid.transform.is_identity:
        return grid
    points, crs = dataset.gcps
    if not points:
        if dataset.rpcs:
            log.warning("%s is not orthorectified, so it is read in pixels. `gdalwarp -rpc` puts it on a map.", name)
        return Grid(grid.width, grid.height, None, grid.transform)
    transform = from_gcps(points)
    cols, rows, xs, ys = np.array([(point.col, point.row, point.x, point.y) for point in points]).T
    if transform.is_degenerate or np.abs(np.subtract(apply_affine(~transform, xs, ys), (cols, rows))).max() > 1:
        raise DataError(f"{name} is placed by control points that fit no regular grid. Run gdalwarp on it first.")
    return Grid(grid.width, grid.height, crs or None, transform)
