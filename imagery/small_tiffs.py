"""Shortcuts for small GeoTIFFs: GDAL takes longer to open a tile's files than a sample takes to make from them.

What a header means is left to GDAL. This only tells which files have the same one, so that GDAL reads just the first.
"""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tifffile

LARGEST_FILE = 2**23
_TIE_POINT = "ModelTiepointTag"
_VARYING = "StripOffsets", "StripByteCounts", "TileOffsets", "TileByteCounts", _TIE_POINT

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # GDAL says what is wrong with a file.


@dataclass(frozen=True, eq=False)
class RawPixels:
    """Values that lie in a file as they are, in strips of rows."""

    path: str
    dtype: np.dtype
    starts: np.ndarray  # Planes × strips: one plane for each band, or one for all.
    strip_shape: tuple[int, int, int]  # Rows, columns, and the bands of a plane.

    def read(self, indexes: Sequence[int], row: int, col: int, height: int, width: int) -> np.ndarray:
        """Bands are numbered from 1. A file that has been cut short gives a ValueError."""
        strip_rows, strip_cols, depth = self.strip_shape
        pixel, bands = depth * self.dtype.itemsize, [index - 1 for index in indexes]
        strips, rows = np.divmod(np.arange(row, row + height), strip_rows)
        lines = self.starts[bands if depth == 1 else [0]][:, strips] + (rows * strip_cols + col) * pixel
        first = int(lines.min())
        size = int(lines.max()) - first + width * pixel
        with open(self.path, "rb", buffering=0) as file:
            file.seek(first)
            data = np.frombuffer(file.read(size), np.uint8, size)
        line_at_each_byte = np.ndarray((size - width * pixel + 1, width * pixel), np.uint8, data, strides=(1, 1))
        values = line_at_each_byte[lines - first].view(self.dtype)
        return values if depth == 1 else np.stack([values[0, :, band::depth] for band in bands])


@dataclass(frozen=True)
class SmallTiff:
    path: str
    byte_order: Literal["<", ">"]
    tags: dict[str, Any]

    @classmethod
    def at(cls, path: str) -> "SmallTiff | None":
        """None unless it is one image with one tie point, and no file beside it adds to its header."""
        sidecars = f"{path}.aux.xml", f"{path}.msk", f"{path}.aux", f"{os.path.splitext(path)[0]}.aux"
        try:
            if os.path.getsize(path) > LARGEST_FILE:
                return None
            with tifffile.TiffFile(path) as file:
                found = cls(path, file.byteorder, {tag.name: tag.value for tag in file.pages.first.tags})
                is_plain = not file.pages.is_multipage and len(found.tags.get(_TIE_POINT, ())) == 6
        except Exception:  # Another format, or a broken file. Both are GDAL's business.
            return None
        return found if is_plain and not any(os.access(each, os.F_OK) for each in sidecars) else None

    @property
    def kind(self) -> str:
        """The same for files that differ only in their pixels and their `origin`."""
        fixed = {name: value for name, value in self.tags.items() if name not in _VARYING}
        whole = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fixed.items()}
        return repr((self.tags[_TIE_POINT][:3], whole))

    @property
    def origin(self) -> tuple[float, ...]:
        return self.tags[_TIE_POINT][3:5]

    def raw_pixels(self, dtype: str, count: int, height: int, width: int) -> RawPixels | None:
        """Where the file's bytes are the values that GDAL would give, of that type and shape."""
        tag, stored = self.tags.get, np.dtype(dtype).newbyteorder(self.byte_order)
        # GDAL converts the colour models after PALETTE.
        is_converted = tag("PhotometricInterpretation", 0) > tifffile.PHOTOMETRIC.PALETTE or tag("FillOrder", 1) != 1
        if tag("Compression", 1) != tifffile.COMPRESSION.NONE or is_converted or not stored.isnative:
            return None
        planes, depth = (count, 1) if tag("PlanarConfiguration") == tifffile.PLANARCONFIG.SEPARATE else (1, count)
        starts, strip_rows = np.array(tag("StripOffsets", ()), np.int64), tag("RowsPerStrip") or height
        is_whole = np.sum(tag("StripByteCounts", 0)) == count * height * width * stored.itemsize
        if not is_whole or starts.size != planes * math.ceil(height / strip_rows):
            return None
        return RawPixels(self.path, np.dtype(dtype), starts.reshape(planes, -1), (strip_rows, width, depth))
