"""Writing a cloud-optimized GeoTIFF of any size, a block at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.windows import Window

from .ground import Grid

Colour = tuple[int, int, int]


class RasterWriter:
    """Collects blocks in the tiled GeoTIFF `draft`, which `save` turns into a COG. What is never written is nodata.

    GDAL's own COG writer would hold the whole raster in memory. The draft is open only while a block is written, so
    thousands of writers can be under way at once.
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
        self._overviews = "average" if scales else "nearest"
        self.written = 0  # Values that are not nodata.
        place = {"width": grid.width, "height": grid.height, "transform": grid.transform, "crs": grid.crs}
        layout = {"tiled": True, "sparse_ok": True, "compress": "zstd", "zstd_level": 1, "bigtiff": "yes"}
        bands = {"count": len(band_names), "dtype": dtype, "nodata": nodata, "photometric": "minisblack"}
        draft.unlink(missing_ok=True)  # GDAL would try to read what a killed run left.
        with self._open(draft, "w", driver="GTiff", **place, **layout, **bands) as raster:
            raster.descriptions = tuple(band_names)
            raster.update_tags(**tags or {})
            if scales and offsets:
                raster.scales, raster.offsets = scales, offsets
            if colours:
                raster.write_colormap(1, dict(colours))

    def write(self, row: int, col: int, block: np.ndarray) -> None:
        """Store a C×h×w block. Blocks must not overlap."""
        with self._open(self.draft, "r+") as raster:
            raster.write(block, window=Window(col, row, block.shape[2], block.shape[1]))
        self.written += int(np.count_nonzero(block != self.nodata))

    def save(self, path: Path) -> None:
        """Write the COG, and remove the draft."""
        with self._open(self.draft) as draft:
            rasterio.shutil.copy(
                draft, path, driver="COG", compress="deflate", level=3, predictor="yes" if draft.count > 1 else "no",
                bigtiff="if_safer", overview_resampling=self._overviews,
            )  # fmt: skip
        self.draft.unlink()
        # GDAL only logs what goes wrong while a file is closed, and then reads the missing tiles as nodata.
        with self._open(path) as saved:
            found = sum(np.count_nonzero(saved.read(window=part) != self.nodata) for _, part in saved.block_windows())
        if found != self.written:
            raise OSError(f"only a part of {path} could be written: is the disk full?")

    @staticmethod
    @contextmanager
    def _open(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
        try:
            with rasterio.open(path, mode, **profile) as raster:
                yield raster
        except (RasterioError, CPLE_BaseError) as error:
            raise OSError(f"writing {path} failed: is the disk full? ({error.__cause__ or error})") from error
