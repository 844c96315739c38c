"""Which labels go with which scenes, and what ground they cover."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import filterfalse
from pathlib import Path

from rasterio.crs import CRS

from .catalogue import Catalogue
from .class_rasters import open_classes
from .classes import some
from .errors import DataError
from .ground import Bounds, bounds_by_crs
from .labels import Query, RasterLabels, SharedLayers, VectorLabels
from .pairing import find_labels, pair_by_name
from .places import File, Places, Polygons
from .postgis import is_table
from .raster_file import RasterFile
from .rasters import Raster
from .sites import Site
from .sources import Source, SourceLike, find_rasters

log = logging.getLogger(__name__)


class LabelledScenes:
    """The arguments are those of `SceneDataset`."""

    def __init__(
        self,
        images: SourceLike | Iterable[SourceLike],
        labels: File | Sequence[File],
        query: Query,
        area: Polygons | None = None,
        ignore: Polygons | None = None,
    ) -> None:
        self._bounds: dict[CRS | None, Bounds] = {}  # Of the images, once they are all open.
        self._names_its_area = bool(area)
        self._area = Places.from_files("area", area, self._bounds) if area and area != "all" else None
        self._ignore = Places.from_files("ignore", ignore, self._bounds) if ignore else None
        self._query = query
        rasters = find_rasters(images)
        self.label_files, self.has_vectors = find_labels(labels, rasters)
        label_paths = set(map(os.path.abspath, self.label_files))
        self.images = [source for source in rasters if os.path.abspath(source.path) not in label_paths]
        self.had_labels_among_images = len(self.images) < len(rasters)
        if not self.has_vectors and self._query != Query():
            raise ValueError(
                f"layer, where and class_field are for vector labels, but {self.label_files[0]} is a raster"
            )
        self._pairs = self._pair(in_order=isinstance(images, list | tuple) and isinstance(labels, list | tuple))
        self._shared = None if self._pairs else SharedLayers(self.label_files, self._query, self._bounds)

    def _pair(self, in_order: bool) -> list[str] | None:
        """Each image's own label file, or None if they all share the vector files."""
        files, names = self.label_files, [image.path for image in self.images]
        if len(files) == 1 or any(map(is_table, files)):
            if self.has_vectors:
                return None
            # A mask that has no place, and is named after one of the images, is not the others' too.
            is_shared = len(names) == 1 or RasterFile(files[0]).grid.is_placed
            return (None if is_shared else pair_by_name(names, files)) or files * len(names)
        if (pairs := pair_by_name(names, files)) or self.has_vectors:
            return pairs
        if in_order and len(files) == len(names):
            return files
        raise DataError(
            f"No label file ({some(files, 3)}) is named like an image ({some(names, 3)}). Rename them, give two lists "
            "in the same order, or join the labels into one mosaic with gdalbuildvrt."
        )

    @property
    def files(self) -> Iterator[File]:
        for image in self.images:
            yield from image.files or [Path(image.path)]
        for path in filterfalse(is_table, self.label_files):  # A table's rows are in the labels' `settings`.
            stem, suffix = os.path.splitext(path)
            yield from [path, f"{stem}.dbf", f"{stem}.prj"] if suffix == ".shp" else [path]

    def find_sites(
        self, open_image: Callable[[Source], Raster], problems: list[str] | None = None, whole: bool = False
    ) -> Catalogue:
        """The images on their files' own grids, each cut to its labelled ground. `whole` opens every one now."""
        found = Catalogue.of([image.path for image in self.images], partial(self._open_site, open_image), problems)
        if whole or any(map(is_table, self.label_files)):
            found = found.whole()
        self._note_bounds(found)
        if self._shared and found.sites:
            found = self._on_labelled_ground(found, self._shared)
        if self._area:
            found = found.then(self._area.keep)
        if self._ignore:
            found = found.then(self._ignore.remove)
        if not found.sites:
            raise DataError(
                f"No labelled ground of {some(self.images, 3)} is left. Check `labels`, `area` and `ignore`, and that "
                "each has the right CRS."
            )
        return found

    def _open_site(self, open_image: Callable[[Source], Raster], number: int) -> Site:
        image = open_image(self.images[number])
        files = [self._pairs[number]] if self._pairs else self.label_files
        if self.has_vectors:
            return Site(image, VectorLabels(files, self._query, image.grid, self._shared))
        raster = open_classes(files[0], image, keep_nodata=True)
        site = Site(image, RasterLabels(raster))
        if raster.file_grid.matches(image.grid):
            return site
        pixel = abs(image.transform.determinant) ** 0.5
        return site.within(raster.file_grid.footprint(image.crs).buffer(pixel / 2, join_style="mitre")) or site

    def _note_bounds(self, found: Catalogue) -> None:
        """A country's layer need not be held for one town."""
        if found.is_whole:
            self._bounds |= bounds_by_crs((site.image.crs, site.ground) for site in found.sites)

    def _on_labelled_ground(self, found: Catalogue, layers: SharedLayers) -> Catalogue:
        """Check that the shared layer lies on the images. Without `area`, keep to its extent."""
        if not any(layers[site.image.crs].touches(site.ground) for site in found.sites):
            if not found.is_whole:
                return self._on_labelled_ground(found.whole(), layers)
            chosen = f" where {self._query.where}" if self._query.where else ""
            raise DataError(
                f"No polygon of {some(self.label_files, 3)}{chosen} overlaps {some(self.images, 3)}. "
                "Check that each has the right CRS."
            )
        if self._names_its_area:
            return found
        kept = found.then(Places(layers.extents).keep)
        self.tell_loss(found, kept, "lies beyond the labels' extent and is ignored. `area` can say what is labelled")
        return kept

    def tell_loss(self, before: Catalogue, after: Catalogue, reason: str) -> None:
        if (lost := 1 - after.area / before.area) > 1e-4:
            log.info("%.3g%% of %s %s.", 100 * lost, some(self.images, 3), reason)
