"""Everything that a source holds: its image bands, and the bands that only say where there is data."""

import os
from dataclasses import dataclass, replace

from .band_files import parse_band_file
from .bands import Band, bands_of, palette_colours
from .clouds import CloudMask, Cover, is_cloud_mask
from .errors import DataError
from .paths import existing_path
from .products import sentinel2_bands, sentinel2_metadata, stacked_bands
from .raster_file import RasterFile
from .sources import Source, SourceLike, one_source


@dataclass(frozen=True)
class Scene:
    """`bands` has the image bands first, then alpha and cloud masks, which are read as values only on request."""

    source: Source
    bands: tuple[Band, ...]
    image_band_count: int
    alphas: tuple[Band, ...]
    covers: tuple[Cover, ...]
    # The user's choices, which prediction must repeat.
    nodata: float | None
    masks_clouds: bool

    @property
    def name(self) -> str:
        return str(self.source)

    def with_nodata(self, nodata: float | None) -> "Scene":
        """With the user's value for no data, in place of what the files declare."""
        if nodata is None:
            return self
        nodata = float(nodata)
        return replace(self, bands=tuple(replace(band, nodata=nodata) for band in self.bands), nodata=nodata)


def open_scene(
    source: SourceLike, nodata: float | None, cloud_mask: bool | str | os.PathLike[str], expand_palette: bool
) -> Scene:
    source = one_source(source)
    if source.band_files:
        bands = stacked_bands(source.band_files)
    elif metadata := sentinel2_metadata(source.path):
        bands = sentinel2_bands(metadata)
    else:
        bands = bands_of(RasterFile(source.path))
    if expand_palette and bands[0].file.colours == ("palette",):
        bands = palette_colours(bands[0])

    # A lone band is the image, whatever it is called.
    alphas = [band for band in bands if len(bands) > 1 and band.is_alpha]
    clouds = [band for band in bands if len(bands) > 1 and is_cloud_mask(band.label)]
    image = [band for band in bands if band not in alphas + clouds]
    if not image:
        raise DataError(f"{source} has only alpha bands and cloud masks")
    if isinstance(cloud_mask, bool):
        masks = clouds if cloud_mask else []
    else:
        masks = [_cloud_band(existing_path(cloud_mask), image[0].file)]
    ordered = (*image, *alphas, *clouds)
    scene = Scene(source, ordered, len(image), tuple(alphas), tuple(map(CloudMask, masks)), None, bool(cloud_mask))
    return scene.with_nodata(nodata)


def _cloud_band(path: str, image: RasterFile) -> Band:
    band = bands_of(RasterFile(path))[0]
    if not band.file.grid.overlaps(image.grid):
        raise DataError(f"The cloud mask {path} doesn't overlap {image.name}")
    named = parse_band_file(path)
    return replace(band, label=named.band) if named else band
