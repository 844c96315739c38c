"""Imagery as windows of float32 values, with NaN wherever there is no data."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from affine import Affine
from rasterio.crs import CRS

from .bands import CUSTOMARY_NODATA, Band, choose_bands, names_of
from .errors import DataError
from .ground import Grid, needs_reprojection
from .raster_file import Window, window_of
from .resampling import read_smoothly
from .scenes import Scene, open_scene
from .sources import Source, SourceLike

# Past this, a network sees only blur, and the work grows with its square.
MAX_ENLARGEMENT = 10
# Fill values such as -3.4e38 often go undeclared, or are declared with too few digits to match.
LARGEST_VALUE = 1e30


def open_raster(
    source: SourceLike,
    bands: Sequence[int | str] | None = None,
    pixel_size: float | None = None,
    *,
    nodata: float | None = None,
    cloud_mask: bool | str | os.PathLike[str] = True,
    expand_palette: bool = False,
) -> "Raster":
    """Open one scene: a file, a satellite product, or one file a band.

    Args:
        bands: names, or numbers from 1. By default all but alpha and cloud masks.
        pixel_size: metres on the ground to resample to.
        nodata: the stored value that means "no data", in place of what the file declares.
        cloud_mask: whether the scene's own cloud mask marks no data; or a raster that is non-zero under clouds.
        expand_palette: read a palette's red, green and blue instead of its indices.
    """
    scene = open_scene(source, nodata, cloud_mask, expand_palette)
    positions = range(scene.image_band_count) if bands is None else choose_bands(scene.bands, bands, scene.name)
    return Raster.of(scene, positions).at_pixel_size(pixel_size)


@dataclass(frozen=True, eq=False)
class Raster:
    """Some of a scene's bands on one grid. It is picklable, and safe in threads and forked workers."""

    scene: Scene
    positions: tuple[int, ...]
    grid: Grid

    @classmethod
    def of(cls, scene: Scene, positions: Sequence[int]) -> "Raster":
        """Those bands, on the grid of the finest."""
        grids = [scene.bands[position].file.grid for position in positions]
        return cls(scene, tuple(positions), max(grids, key=lambda grid: grid.width))

    @property
    def source(self) -> Source:
        return self.scene.source

    @property
    def name(self) -> str:
        return self.scene.name

    @property
    def width(self) -> int:
        return self.grid.width

    @property
    def height(self) -> int:
        return self.grid.height

    @property
    def crs(self) -> CRS | None:
        return self.grid.crs

    @property
    def transform(self) -> Affine:
        return self.grid.transform

    @property
    def pixel_size(self) -> float | None:
        return self.grid.pixel_size

    @property
    def bands(self) -> list[Band]:
        return [self.scene.bands[position] for position in self.positions]

    @property
    def band_names(self) -> tuple[str, ...]:
        names = names_of(self.scene.bands)
        return tuple(names[position] for position in self.positions)

    @property
    def count(self) -> int:
        return len(self.positions)

    @property
    def dtype(self) -> str:
        """The type that the values are stored in."""
        return np.result_type(*(band.dtype for band in self.bands)).name

    @property
    def native(self) -> "Raster":
        return Raster.of(self.scene, self.positions)

    def at_pixel_size(self, metres: float | None) -> "Raster":
        if metres is None:
            return self
        if not metres > 0:
            raise ValueError(f"pixel_size must be a positive number of metres, not {metres}")
        native = self.native
        if native.pixel_size and native.pixel_size > MAX_ENLARGEMENT * metres:
            raise DataError(
                f"{self.name} has pixels of {native.pixel_size:.3g} m on the ground, more than {MAX_ENLARGEMENT} times "
                f"the {metres:.3g} m that is needed. Use finer imagery, or mend its CRS if that size is wrong."
            )
        return replace(self, grid=native.grid.at_pixel_size(metres))

    def on(self, grid: Grid) -> "Raster":
        """These bands resampled to a grid that has the same CRS and axes."""
        return replace(self, grid=grid)

    def read(self, row: int = 0, col: int = 0, height: int | None = None, width: int | None = None) -> np.ndarray:
        """Bands × rows × columns. Where any band has no data, under clouds and beyond the edge, all are NaN."""
        window = window_of(self.grid, row, col, height, width)
        if len(self._layers) == 1:
            image = self._layers[0].read(window)
        else:
            image = np.empty((self.count, window.height, window.width), np.float32)
            for layer in self._layers:
                image[layer.channels] = layer.read(window)
            _blank(image, np.isnan(image).any(axis=0))
        for cover in self.scene.covers:
            _blank(image, cover.hidden(self.grid, window))
        return image

    @cached_property
    def _layers(self) -> list["_Layer"]:
        groups: dict[tuple[object, str], list[int]] = {}
        for channel, band in enumerate(self.bands):
            groups.setdefault((band.file, band.dtype), []).append(channel)
        return [_Layer(self, channels) for channels in groups.values()]


class _Layer:
    """The bands of a raster that one call to GDAL can read."""

    def __init__(self, raster: Raster, channels: list[int]) -> None:
        self.channels = channels
        self.bands = [raster.bands[channel] for channel in channels]
        self.file = self.bands[0].file
        alphas = {band.index for band in raster.scene.alphas if band.file is self.file}
        self.alpha_indexes = sorted(alphas - {band.index for band in self.bands})
        self.to_source: Affine | None = None
        if not raster.grid.matches(self.file.grid):
            self._prepare_resampling(raster.grid)

    def _prepare_resampling(self, grid: Grid) -> None:
        to_source = grid.pixels_to(self.file.grid)
        turn = max(abs(to_source.b) * grid.height, abs(to_source.d) * grid.width)
        if turn > 0.01 or needs_reprojection(grid.crs, self.file.grid.crs):
            raise DataError(f"{self.file.name} has another CRS or rotation than the grid that it is read on")
        # The last halving is always ours, so that it matters little how an overview was made.
        self.file = self.file.reduced(min(abs(to_source.a), abs(to_source.e)) / 2)
        self.to_source = grid.pixels_to(self.file.grid)

    def read(self, window: Window) -> np.ndarray:
        if self.to_source is None:
            return self._read_padded(window)
        return read_smoothly(self._read_padded, len(self.bands), self.to_source, window)

    def _read_padded(self, window: Window) -> np.ndarray:
        inside = window.clipped(self.file.grid)
        if inside == window:
            return self._read_inside(window)
        image = np.full((len(self.bands), window.height, window.width), np.nan, np.float32)
        if inside.height and inside.width:
            image[:, *inside.slices_in(window)] = self._read_inside(inside)
        return image

    def _read_inside(self, window: Window) -> np.ndarray:
        stored = self.file.read([band.index for band in self.bands], window)
        gaps = list(self._gaps(stored, window))
        with np.errstate(over="ignore", invalid="ignore"):
            image = stored.astype(np.float32, copy=False)
            for band, values, plane in zip(self.bands, stored, image, strict=True):
                if band.palette:
                    plane[:] = np.take(band.palette, values, mode="clip")
                elif band.is_scaled:
                    # In float64, so that the same quantity comes out the same under any offset.
                    plane[:] = values * np.float64(band.scale) + band.offset
        for gap in gaps:
            _blank(image, gap)
        return image

    def _gaps(self, stored: np.ndarray, window: Window) -> Iterator[np.ndarray]:
        filled = [values == b.nodata for b, values in zip(self.bands, stored, strict=True) if b.nodata is not None]
        if filled:
            # In 8-bit colour, a shadow or a highlight takes single bands to 0 or 255.
            is_colour = stored.dtype == np.uint8 and self.file.count <= 4
            yield np.all(filled, axis=0) if is_colour else np.any(filled, axis=0)
        if stored.dtype.kind == "f":
            yield ~(np.abs(stored) < LARGEST_VALUE).all(axis=0)
        if stored.dtype.kind != "u" and (stored <= CUSTOMARY_NODATA).any():
            yield from (np.isin(values, band.fill_values) for band, values in zip(self.bands, stored, strict=True))
        top = np.iinfo(stored.dtype).max if stored.dtype in (np.uint16, np.int16) else None
        if top and stored.max(initial=0) == top and all(band.top_is_fill for band in self.bands):
            yield (stored == top).all(axis=0)
        if self.alpha_indexes:
            yield (self.file.read(self.alpha_indexes, window) == 0).any(axis=0)
        if self.file.has_mask_band:
            yield self.file.read_mask_band(window) == 0


def _blank(image: np.ndarray, gap: np.ndarray) -> None:
    if gap.any():
        np.copyto(image, np.nan, where=gap)
