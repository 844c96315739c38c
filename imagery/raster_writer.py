"""Writing a cloud-optimized GeoTIFF of any size, a block at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioError
from rasterio.io import MemoryFile
from rasterio.windows import Window

from .ground import Grid
from .raster_file import GDAL_OPTIONS

Colour = tuple[int, int, int]
COG_BLOCKS = 128, 256, 512


class RasterWriter:
    """Collects blocks in the file `draft`, which `save` turns into a COG. What is never written is nodata.

    GDAL's own COG writer would hold the whole raster in memory. The draft is open only while a block is written, so
    thousands of writers can be under way at once. It is a tiled GeoTIFF, but for a raster of one COG block it holds
    the bare values: there, opening a GeoTIFF again and again would be most of the work.
    """

    def __init__(
        self,
        draft: Path,
        grid: Grid,
        band_names: Sequence[str],
        dtype: str,
        nodata: int,
        *,
        scales: Sequence[float] | None = None,
        offsets: Sequence[float] | None = None,
        colours: Mapping[int, Colour] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self.draft, self.nodata = draft, nodata
        self.written = 0  # Values that are not nodata.
        self._shape, self._dtype = (len(band_names), grid.height, grid.width), dtype
        self._description = tuple(band_names), tags or {}, scales, offsets, colours
        place = {"width": grid.width, "height": grid.height, "transform": grid.transform, "crs": grid.crs}
        self._profile = {**place, "count": len(band_names), "dtype": dtype, "nodata": nodata}
        self._cog = {"driver": "COG", "compress": "deflate", "level": 3, "bigtiff": "if_safer"}
        self._cog["predictor"] = "yes" if len(band_names) > 1 else "no"
        self._cog["overview_resampling"] = "average" if scales else "nearest"
        self._only_block = next((side for side in COG_BLOCKS if side >= max(grid.height, grid.width)), None)
        draft.unlink(missing_ok=True)  # What a killed run left.
        if not self._only_block:
            layout = {"tiled": True, "sparse_ok": True, "compress": "zstd", "zstd_level": 1, "bigtiff": "yes"}
            with _open(draft, "w", driver="GTiff", photometric="minisblack", **self._profile, **layout) as raster:
                self._describe(raster)

    def write(self, row: int, col: int, block: np.ndarray) -> None:
        """Store a C×h×w block. Blocks must not overlap."""
        window = Window(col, row, block.shape[2], block.shape[1])
        if self._only_block:
            values = self._bare_values()
            values[:, *window.toslices()] = block
            self.draft.write_bytes(values.data)
        else:
            with _open(self.draft, "r+") as raster:
                raster.write(block, window=window)
        self.written += int(np.count_nonzero(block != self.nodata))

    def save(self, path: Path) -> None:
        """Write the COG, and remove the draft."""
        if self._only_block:
            with rasterio.Env(**GDAL_OPTIONS), MemoryFile() as memory:
                with memory.open(blocksize=self._only_block, **self._profile, **self._cog) as raster:
                    self._describe(raster)
                    raster.write(self._bare_values())
                path.write_bytes(memory.getbuffer())
            self.draft.unlink(missing_ok=True)
            return
        with _open(self.draft) as draft:
            rasterio.shutil.copy(draft, path, **self._cog)
        self.draft.unlink()
        # GDAL only logs what goes wrong while a file is closed, and then reads the missing tiles as nodata.
        with _open(path) as saved:
            found = sum(np.count_nonzero(saved.read(window=part) != self.nodata) for _, part in saved.block_windows())
        if found != self.written:
            raise OSError(f"only a part of {path} could be written: is the disk full?")

    def _bare_values(self) -> np.ndarray:
        if not self.written:
            return np.full(self._shape, self.nodata, self._dtype)
        return np.fromfile(self.draft, self._dtype).reshape(self._shape)

    def _describe(self, raster: Any) -> None:
        raster.descriptions, tags, scales, offsets, colours = self._description
        raster.update_tags(**tags)
        if scales and offsets:
            raster.scales, raster.offsets = scales, offsets
        if colours:
            raster.write_colormap(1, dict(colours))
        else:
            raster.colorinterp = [ColorInterp.gray] + [ColorInterp.undefined] * (raster.count - 1)


@contextmanager
def _open(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    try:
        with rasterio.Env(**GDAL_OPTIONS), rasterio.open(path, mode, **profile) as raster:
            yield raster
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(f"writing {path} failed: is the disk full? ({error.__cause__ or error})") from error
