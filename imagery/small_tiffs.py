"""Shortcuts for small GeoTIFFs: GDAL takes longer to open a tile's files than a sample takes to make from them.

What a header means is left to GDAL. This only tells which files have the same one, so that GDAL reads just the first.
"""

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

LARGEST_FILE = 2**23
_CLASSIC_LITTLE_ENDIAN = b"II*\0"
_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 7: 1, 11: 4, 12: 8}
_COMPRESSION, _PHOTOMETRIC, _FILL_ORDER, _PLANAR, _TIE_POINT = 259, 262, 266, 284, 33922
_STRIP_STARTS, _STRIP_ROWS, _STRIP_SIZES, _TILE_STARTS, _TILE_SIZES = 273, 278, 279, 324, 325
_PALETTE = 3  # GDAL converts the colour models after this one.
_VARYING = _STRIP_STARTS, _STRIP_SIZES, _TILE_STARTS, _TILE_SIZES, _TIE_POINT

Tags = dict[int, tuple[int, bytes]]  # By each tag's number, its type and its bytes.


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
    tags: Tags

    @classmethod
    def at(cls, path: str) -> "SmallTiff | None":
        """None unless it is one image with one tie point, and no file beside it adds to its header."""
        sidecars = f"{path}.aux.xml", f"{path}.msk", f"{path}.aux", f"{os.path.splitext(path)[0]}.aux"
        try:
            if os.path.getsize(path) > LARGEST_FILE:
                return None
            with open(path, "rb") as file:
                tags = _read_tags(file)
        except (OSError, KeyError, struct.error):  # GDAL will say what is wrong, if anything is.
            return None
        is_placed = _TIE_POINT in tags and len(tags[_TIE_POINT][1]) == 6 * 8
        return cls(path, tags) if is_placed and not any(os.access(each, os.F_OK) for each in sidecars) else None

    @property
    def kind(self) -> tuple[object, ...]:
        """The same for files that differ only in their pixels and their `origin`."""
        return self.tags[_TIE_POINT][1][:24], *(item for item in self.tags.items() if item[0] not in _VARYING)

    @property
    def origin(self) -> tuple[float, ...]:
        return struct.unpack_from("<2d", self.tags[_TIE_POINT][1], 24)

    def raw_pixels(self, dtype: str, count: int, height: int, width: int) -> RawPixels | None:
        """Where the file's bytes are the values that GDAL would give, of that type and shape."""
        if self._number(_COMPRESSION, 1) != 1 or self._number(_PHOTOMETRIC, 0) > _PALETTE or _FILL_ORDER in self.tags:
            return None
        stored, starts = np.dtype(dtype).newbyteorder("<"), self._numbers(_STRIP_STARTS)
        planes, depth = (count, 1) if self._number(_PLANAR, 1) == 2 else (1, count)
        strip_rows = self._number(_STRIP_ROWS, height) or height
        is_whole = self._numbers(_STRIP_SIZES).sum() == count * height * width * stored.itemsize
        if not is_whole or len(starts) != planes * math.ceil(height / strip_rows):
            return None
        return RawPixels(self.path, stored, starts.reshape(planes, -1), (strip_rows, width, depth))

    def _numbers(self, tag: int) -> np.ndarray:
        kind, data = self.tags.get(tag, (3, b""))
        return np.frombuffer(data, f"<u{_TYPE_SIZES[kind]}")

    def _number(self, tag: int, default: int) -> int:
        return int.from_bytes(self.tags[tag][1], "little") if tag in self.tags else default


def _read_tags(file: BinaryIO) -> Tags:
    """None of them for another format, or where overviews or a mask follow the image."""
    magic, start = struct.unpack("<4sI", file.read(8))
    if magic != _CLASSIC_LITTLE_ENDIAN:
        return {}
    file.seek(start)
    [count] = struct.unpack("<H", file.read(2))
    entries, next_image = struct.unpack(f"<{12 * count}sI", file.read(12 * count + 4))
    tags: Tags = {}
    for tag, kind, length, data in struct.iter_unpack("<HHI4s", b"" if next_image else entries):
        if (size := length * _TYPE_SIZES[kind]) > 2**16:
            return {}
        if size > 4:
            file.seek(int.from_bytes(data, "little"))
            data = file.read(size)
        tags[tag] = kind, struct.unpack_from(f"{size}s", data)[0]
    return tags
