"""What a model expects of its input, measured on the training data and applied to every later scene."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from math import ceil, sqrt
from typing import Any, TypeVar

import numpy as np

from .bands import RGB, choose_bands, find_band, name_key, names_of
from .errors import DataError
from .ground import UNZOOMED, Zoom
from .raster_file import spread_windows
from .rasters import Raster, open_raster
from .satellites import satellite_named, satellite_of, unlike_bands
from .scenes import Scene
from .sources import SourceLike

log = logging.getLogger(__name__)

T = TypeVar("T")

# Statistics come from about this many values, in at most this many rasters.
SAMPLED_VALUES, SAMPLED_RASTERS = 2**23, 128
# Enough pixels to tell what units a raster is in.
GLIMPSE = 2**16
# Values further than this factor from the training data's are in other units.
UNIT_FACTOR = 20


@dataclass(frozen=True)
class Preprocessing:
    """A model's input. Values are those after a file's scale and offset; tuples have one entry a band."""

    band_names: tuple[str, ...]
    dtype: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # The range that colour operations see as 0..1.
    low: tuple[float, ...]
    high: tuple[float, ...]
    pixel_size: float | None = None
    # The largest scale that the training files declared.
    scale: float = 1.0
    # All the image bands of the training files, if the model takes only some of them or in another order.
    file_bands: tuple[str, ...] | None = None
    # As given to `open_raster` in training.
    nodata: float | None = None
    cloud_mask: bool = True
    # The height and width that a classifier's pictures are brought to.
    size: tuple[int, int] | None = None
    # The model's bands by their numbers from 1, where nothing else is known of the training files.
    band_numbers: tuple[int, ...] | None = None
    # How much a Resize in training enlarged the rows and the columns, once they were at the pixel size.
    zoom: Zoom = UNZOOMED
    # Whose numbers the bands' names go by, if that is known.
    satellite: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Preprocessing":
        fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
        return cls(**fields)

    @classmethod
    def measure(cls, rasters: Sequence[Raster | SourceLike]) -> "Preprocessing":
        """Describe training data from a bounded, even sample. Bands follow the first; the pixel size is the median."""
        if not len(rasters):
            raise DataError("There is no image to measure band statistics on")
        picked = evenly_spaced(rasters, SAMPLED_RASTERS)
        opened = [item if isinstance(item, Raster) else open_raster(item, expand_palette=True) for item in picked]
        if slow := [raster.name for raster in opened if raster.bands[0].file.is_slow_to_crop]:
            log.warning("Crops of %s decode slowly. `gdal_translate -of COG` makes a copy that trains faster.", slow[0])
        sizes = sorted(raster.pixel_size for raster in opened if raster.pixel_size)
        first = cls.describe(
            opened[0], _sample(opened[0].native, GLIMPSE), sizes[(len(sizes) - 1) // 2] if sizes else None
        )
        areas = np.array([raster.width * raster.height for raster in opened])
        shares = SAMPLED_VALUES / opened[0].count * areas / areas.sum()
        values = np.hstack([_sample(first.open(r, resample=False), n) for r, n in zip(opened, shares, strict=True)])
        if not values.size:
            raise DataError(f"The training images, such as {opened[0].name}, hold nothing but nodata")
        return cls.describe(opened[0], values, first.pixel_size)

    @classmethod
    def describe(cls, raster: Raster, values: np.ndarray, pixel_size: float | None = None) -> "Preprocessing":
        """The bands of a raster, with the statistics of bands × pixels `values`."""
        values = values.compress(~np.isnan(values[0]), axis=1)
        values = values if values.size else np.zeros((raster.count, 1))
        mean, std = np.transpose([(band.mean(dtype=np.float64), band.std(dtype=np.float64)) for band in values])
        if _is_plain_bytes(raster):
            low, high = np.zeros_like(mean), np.full_like(mean, 255)
        else:
            low, high = np.percentile(values, [0.1, 99.9], axis=1)
        scene = raster.scene
        file_bands = tuple(names_of(scene.bands)[: max(scene.image_band_count, max(raster.positions) + 1)])
        # A constant band must not be divided by zero.
        mean, std, low, high = np.array([mean, np.where(std > 0, std, 1), low, np.where(high > low, high, low + 1)])
        return cls(
            raster.band_names,
            raster.dtype,
            tuple(mean.tolist()),
            tuple(std.tolist()),
            tuple(low.tolist()),
            tuple(high.tolist()),
            pixel_size,
            scale=max(band.scale for band in raster.bands),
            file_bands=None if file_bands == raster.band_names else file_bands,
            nodata=scene.nodata,
            cloud_mask=scene.masks_clouds,
            satellite=satellite_of(scene.bands),
        )

    def open(self, source: Raster | SourceLike, resample: bool = True) -> Raster:
        """A scene with the model's bands in the model's order and, if `resample`, at the model's pixel size."""
        scene = (source if isinstance(source, Raster) else self.open_unmatched(source)).scene
        if scene.nodata is None:
            scene = scene.with_nodata(self.nodata)
        raster = self._in_model_units(Raster.of(scene, self._positions_in(scene)))
        raster = raster.at_pixel_size(self.pixel_size if resample else None)
        return raster.on(raster.grid.zoomed(self.zoom)) if resample else raster

    def open_unmatched(self, source: SourceLike) -> Raster:
        """A scene with its own bands, and with nodata, clouds and a palette treated as in training."""
        colour = len(self.file_bands or self.band_names) == 3
        return open_raster(source, nodata=self.nodata, cloud_mask=self.cloud_mask, expand_palette=colour)

    def _positions_in(self, scene: Scene) -> list[int]:
        """Each band is found by name. Where either side has no name for it, its place among the bands decides."""
        if self.band_numbers:
            return choose_bands(scene.bands, self.band_numbers, scene.name)
        names = names_of(scene.bands)
        count = scene.image_band_count
        layout = self.file_bands or self.band_names
        # In a tile with no data, near infrared that is tagged as alpha looks like alpha.
        if count + 1 == len(layout) and scene.alphas and scene.alphas[0].opacity is None:
            count += 1
        layout = layout if count == len(layout) else self.band_names
        has = f"{scene.name} has {count} bands ({', '.join(names[:count])})"
        needs = f"the model takes {len(self.band_names)} ({', '.join(self.band_names)})"
        trained, given = self.satellite or satellite_named(layout), satellite_of(scene.bands)
        if unlike := unlike_bands(self.band_names, trained, given):
            raise DataError(
                f"{has}, numbered as on {given}, but {needs} of {trained}, where {', '.join(unlike)} are other "
                "wavelengths. If the bands do match the model's, give the file the model's names for them."
            )
        positions = []
        for name in self.band_names:
            position = find_band(scene.bands, name)
            if position is None:
                if count != len(layout):
                    raise DataError(f"{has}, but {needs}")
                position = layout.index(name)
                band = scene.bands[position]
                named_otherwise = band.has_own_label or (band.colour and name_key(name) in RGB)
                if named_otherwise and not name.startswith("band ") and names[position] == band.name:
                    raise DataError(f"{has}, but {needs}: it has no band named {name}")
            positions.append(position)
        if len(set(positions)) < len(set(self.band_names)):
            raise DataError(f"{has}, and {needs}: too few of them are named to tell which is which")
        if positions != list(range(count)) and tuple(names[:count]) != self.file_bands:
            _say_once(f"Of the bands {', '.join(names[:count])}, the model takes {', '.join(self.band_names)}")
        return positions

    def _in_model_units(self, raster: Raster) -> Raster:
        """Refuse values that mean something else than in training. How they are stored matters only as evidence."""
        scale = max(band.scale for band in raster.bands)
        if (raster.dtype, scale) == (self.dtype, self.scale):
            return raster
        undeclared = self.scale == 1 and not any(band.is_scaled for band in raster.bands)
        if undeclared and "uint8" in (raster.dtype, self.dtype):
            raise DataError(
                f"{raster.name} holds {raster.dtype} values, but the model was trained on {self.dtype}. "
                "Convert it as the training images were (gdal_translate -ot -scale)."
            )
        if (doubt := self.doubt(raster)) is None:
            return raster
        if self.scale == 1 and scale != 1:
            # Sentinel-2 exports hold reflectance × 10,000 without saying so, while the products declare the scale.
            bands = tuple(replace(b, scale=1.0, offset=b.offset / b.scale) for b in raster.scene.bands)
            unscaled = replace(raster, scene=replace(raster.scene, bands=bands))
            if self.doubt(unscaled) is None:
                _say_once(f"A declared scale of {scale:g} is left out, because the training images had none")
                return unscaled
        raise DataError(doubt)

    def doubt(self, raster: Raster) -> str | None:
        """What to tell the user if a sample of the raster seems to be in other units than the training data."""
        values = _sample(raster, GLIMPSE)
        expected = np.hypot(self.mean, self.std).mean()
        found = np.sqrt(np.square(values, dtype=np.float64).mean(axis=1)).mean() if values.any() else expected
        if expected / UNIT_FACTOR <= found <= expected * UNIT_FACTOR:
            return None
        return (
            f"{raster.name} holds {raster.dtype} values of about {found:.3g}, but the model was trained on "
            f"{self.dtype} values of about {expected:.3g}. Declare its scale and offset (gdal_edit -scale -offset)."
        )


@lru_cache
def _say_once(message: str) -> None:
    log.info("%s", message)


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(len(items), limit))]


def _is_plain_bytes(raster: Raster) -> bool:
    return raster.dtype == "uint8" and not any(band.is_scaled for band in raster.bands)


def _sample(raster: Raster, pixels: float) -> np.ndarray:
    """Bands × about that many pixels, without nodata."""
    # A window costs a whole block, so files with large blocks give fewer and larger ones.
    side = int(np.clip(min(raster.bands[0].file.block_shape) // 2, 64, 256))
    per_side = ceil(sqrt(pixels) / side)
    while True:
        spread = spread_windows(raster.grid, per_side, side)
        values = np.hstack([raster.read(*window).reshape(raster.count, -1) for window in spread])
        values = values.compress(~np.isnan(values[0]), axis=1)
        # Look closer at a scene that is nearly all nodata, such as a survey along a road.
        if values.size or per_side >= 32 or len(spread) < per_side:
            return values
        per_side *= 2
