"""Whole pictures of any size and mode as a classifier's input, in training and prediction alike."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageOps

from .bands import RGB
from .errors import DataError
from .paths import suffix_of
from .preprocessing import Preprocessing, T, evenly_spaced
from .rasters import Raster, open_raster
from .sources import PICTURE_SUFFIXES, SourceLike, one_source

# Pictures keep the size that most have, up to a limit. Otherwise they get the one that pretrained networks know.
LARGEST_SIDE = 512
USUAL_SIZE = (224, 224)
SAMPLED_PICTURES, SAMPLED_PIXELS = 256, 4096


def read_picture(source: SourceLike, preprocessing: Preprocessing) -> np.ndarray:
    """Raw float32 bands × rows × columns at `preprocessing.size`, with NaN for no data, as `Raster.read` gives."""
    source = one_source(source)
    count = len(preprocessing.band_names)
    is_photo = preprocessing.dtype == "uint8" and (preprocessing.band_names == RGB or count == 1)
    if is_photo and suffix_of(source) in PICTURE_SUFFIXES and os.path.isfile(source):
        image = _read_photo(source.path, count, preprocessing.size)
        if image is not None:
            return image
    raster = preprocessing.open_unmatched(source)
    if is_photo and raster.count == 1 and raster.dtype == "uint8":
        raster = Raster.of(raster.scene, raster.positions * count)
    else:
        raster = preprocessing.open(raster, resample=False)
    return (raster.on(raster.grid.resized(*preprocessing.size[::-1])) if preprocessing.size else raster).read()


def _read_photo(path: str, count: int, size: tuple[int, int] | None) -> np.ndarray | None:
    """Pillow is several times quicker than GDAL here, and turns a photo upright. None if it isn't 8-bit."""
    try:
        with Image.open(path) as stored:
            if stored.mode.startswith(("I", "F")):
                return None
            ImageOps.exif_transpose(stored, in_place=True)
            mode = "L" if count == 1 else "RGB"
            picture = stored.convert(f"{mode}A" if stored.has_transparency_data else mode)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} can't be read as a picture; it may be truncated or damaged: {error}") from None
    if size:
        picture = picture.resize(size[::-1], Image.Resampling.BILINEAR)
    bands = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1).astype(np.float32, order="C")
    return np.where(bands[count] == 0, np.nan, bands[:count]) if len(bands) > count else bands


def measure_pictures(
    sources: Sequence[SourceLike], bands: Sequence[int | str] | None = None, size: tuple[int, int] | None = None
) -> Preprocessing:
    """Describe a classifier's training pictures from an even sample."""
    sampled = evenly_spaced(sources, SAMPLED_PICTURES)
    rasters = list(_where_readable(partial(open_raster, bands=bands, expand_palette=True), sampled))
    if size is None:
        size, times = Counter((raster.height, raster.width) for raster in rasters).most_common(1)[0]
        size = size if 2 * times > len(rasters) and max(size) <= LARGEST_SIDE else USUAL_SIZE
    # Grey pictures among colour ones are read as colour.
    model = max(rasters, key=lambda raster: raster.count)
    layout = replace(Preprocessing.describe(model, model.read(0, 0, 64, 64).reshape(model.count, -1)), size=size)
    step = max(1, size[0] * size[1] // SAMPLED_PIXELS)
    pictures = _where_readable(partial(read_picture, preprocessing=layout), sampled)
    values = np.hstack([picture.reshape(model.count, -1)[:, ::step].copy() for picture in pictures])
    return replace(Preprocessing.describe(model, values), size=size)


def _where_readable(read: Callable[[SourceLike], T], sources: Sequence[SourceLike]) -> Iterator[T]:
    """Pass over bad files, unless all are bad, so that a check of the dataset gets to list every one."""
    errors = []
    for source in sources:
        try:
            yield read(source)
        except DataError as error:
            errors.append(error)
    if len(errors) == len(sources):
        raise errors[0]
