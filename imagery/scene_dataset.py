"""Samples straight from whole scenes and their labels, with no tiling step."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely

from .catalogue import Catalogue
from .class_rasters import open_classes
from .classes import ClassSpec, Value, some
from .errors import DataError
from .labels import Query, RasterLabels, SharedLayers, VectorLabels
from .pairing import find_labels, pair_by_name
from .places import File, Places, Polygons
from .raster_file import RasterFile, Window
from .sampling import GridWindows
from .site_dataset import SiteDataset, ground_under, require_count
from .sites import Site
from .sources import SourceLike, find_rasters

log = logging.getLogger(__name__)


class SceneDataset(SiteDataset):
    """Random crops, or a grid that counts every pixel once, from rasters of any size, bands and type.

    Args:
        images: a file, a folder, a pattern or a list.
        labels: vectors or class rasters in any CRS: one file for all images, or one for each, paired by name.
        classes: {label value: name}. Values may share a name, or have `ignore`. By default, from the training labels.
        samples_per_epoch: how many random crops make an epoch. Without it, the samples are the grid.
        area: the ground that is labelled. Without it, that is the extent of a label layer that all images share.
        ignore: ground to leave out.
        layer, where, class_field: the vector layer, an SQL condition on its features, and their class attribute.
        ignore_index: a label value to leave out.
        oversample: the share of crops that go to a class drawn at random, so that rare ones are seen more.
        selected_bands: names, or numbers from 1.
        pixel_size: metres on the ground. By default the median of the training images.
        nodata, cloud_mask: as for `open_raster`.
        allow_overlap: train on validation and test ground too.
    """

    def __init__(
        self,
        images: SourceLike | Sequence[SourceLike],
        labels: File | Sequence[File],
        classes: ClassSpec | None = None,
        crop_size: int = 256,
        samples_per_epoch: int | None = None,
        *,
        area: Polygons | None = None,
        ignore: Polygons | None = None,
        layer: str | None = None,
        where: str | None = None,
        class_field: str | None = None,
        ignore_index: Value | None = None,
        oversample: float = 0.0,
        selected_bands: Sequence[int | str] | None = None,
        pixel_size: float | None = None,
        nodata: float | None = None,
        cloud_mask: bool | str = True,
        allow_overlap: bool = False,
    ) -> None:
        super().__init__(
            classes, ignore_index, samples_per_epoch, oversample, selected_bands, pixel_size, nodata, cloud_mask
        )
        require_count("crop_size", crop_size)
        self._crop_size, self.allow_overlap = crop_size, allow_overlap
        self._area = Places.from_files("area", area) if area else None
        self._ignore = Places.from_files("ignore", ignore) if ignore else None
        self._query = Query(layer, where, class_field)
        self._images = find_rasters(images)
        self._label_files, self._vectors = find_labels(labels, self._images)
        if not self._vectors and self._query != Query():
            raise ValueError(
                f"layer, where and class_field are for vector labels, but {self._label_files[0]} is a raster"
            )
        self._pairs = self._pair(in_order=isinstance(images, list | tuple) and isinstance(labels, list | tuple))
        self._shared = None if self._pairs else SharedLayers(self._label_files, self._query)

    def _pair(self, in_order: bool) -> list[str] | None:
        """Each image's own label file, or None if they all share the vector files."""
        files, names = self._label_files, [image.path for image in self._images]
        if len(files) == 1:
            if self._vectors:
                return None
            # A mask that has no place, and is named after one of the images, is not the others' too.
            is_shared = len(names) == 1 or RasterFile(files[0]).grid.is_placed
            return (None if is_shared else pair_by_name(names, files)) or files * len(names)
        if (pairs := pair_by_name(names, files)) or self._vectors:
            return pairs
        if in_order and len(files) == len(names):
            return files
        raise DataError(
            f"No label file ({some(files, 3)}) is named like an image ({some(names, 3)}). Rename them, give two lists "
            "in the same order, or join the labels into one mosaic with gdalbuildvrt."
        )

    @property
    def _shape(self) -> tuple[int, int]:
        return self._crop_size, self._crop_size

    @property
    def _files(self) -> Iterator[File]:
        for image in self._images:
            yield from image.files or [Path(image.path)]
        for path in self._label_files:
            stem, suffix = os.path.splitext(path)
            yield from [path, f"{stem}.dbf", f"{stem}.prj"] if suffix == ".shp" else [path]

    def _find_sites(self) -> Catalogue:
        found = Catalogue.of([image.path for image in self._images], self._open_site, self._problems)
        if self._shared and found.sites:
            found = self._on_labelled_ground(found, self._shared)
        if self._area:
            found = found.then(self._area.keep)
        if self._ignore:
            found = found.then(self._ignore.remove)
        if not found.sites:
            raise DataError(
                f"No labelled ground of {some(self._images, 3)} is left. Check `labels`, `area` and `ignore`, and that "
                "each has the right CRS."
            )
        return found

    def _open_site(self, number: int) -> Site:
        image = self._open_image(self._images[number])
        files = [self._pairs[number]] if self._pairs else self._label_files
        if self._vectors:
            return Site(image, VectorLabels(files, self._query, image.grid, self._shared))
        raster = open_classes(files[0], image, keep_nodata=True)
        site = Site(image, RasterLabels(raster))
        if raster.file_grid.matches(image.grid):
            return site
        pixel = abs(image.transform.determinant) ** 0.5
        return site.within(raster.file_grid.footprint(image.crs).buffer(pixel / 2, join_style="mitre")) or site

    def _on_labelled_ground(self, found: Catalogue, layers: SharedLayers) -> Catalogue:
        """Check that the shared layer lies on the images. Without `area`, keep to its extent."""
        if found.is_whole:  # A country's layer need not be held for one town.
            for crs in {site.image.crs for site in found.sites}:
                grounds = [site.ground for site in found.sites if site.image.crs == crs]
                layers.bounds[crs] = tuple(shapely.total_bounds(grounds))
        if not any(layers[site.image.crs].touches(site.ground) for site in found.sites):
            if not found.is_whole:
                return self._on_labelled_ground(found.whole(), layers)
            chosen = f" where {self._query.where}" if self._query.where else ""
            raise DataError(
                f"No polygon of {some(self._label_files, 3)}{chosen} overlaps {some(self._images, 3)}. "
                "Check that each has the right CRS."
            )
        if self._area:
            return found
        kept = found.then(Places(layers.extents).keep)
        self._tell_loss(found, kept, "lies beyond the labels' extent and is ignored. `area` can say what is labelled")
        return kept

    def _tell_loss(self, before: Catalogue, after: Catalogue, reason: str) -> None:
        if (lost := 1 - after.area / before.area) > 1e-4:
            log.info("%.3g%% of %s %s.", 100 * lost, some(self._images, 3), reason)

    def hold_out(self, others: Iterable[object]) -> None:
        """Cut the other datasets' ground out of this one, imagery included, unless `allow_overlap` is set."""
        if self.allow_overlap:
            return
        kept = self._found.then(ground_under(others).hide)
        if not kept.sites:
            raise DataError(
                f"All the labelled ground of {some(self._images, 3)} is also validation or test ground, so none is "
                "left to train on. Give each dataset its own `area`, or set `allow_overlap: true` on the training set."
            )
        self._tell_loss(self._found, kept, "is validation or test ground, and is cut out of training")
        self._use(kept)

    @property
    def has_outlines(self) -> bool:
        return self._vectors and self.samples_per_epoch is None

    def outlines(self, index: int) -> np.ndarray:
        """The true objects that touch a window of the grid, in its pixels. Only the scene's edge cuts them."""
        if isinstance(self._windows, GridWindows):
            site, (row, col, height, width), _ = self._windows[index]
            if isinstance(site.labels, VectorLabels):
                polygons = site.labels.objects(Window(row, col, height, width), self.classes).geometries()
                scene = shapely.box(-col, -row, site.image.width - col, site.image.height - row)
                cut = ~shapely.covers(scene, polygons)
                polygons[cut] = shapely.intersection(shapely.make_valid(polygons[cut]), scene)
                parts = shapely.get_parts(polygons)
                return parts[shapely.intersects(parts, shapely.box(0, 0, width, height)) & (shapely.area(parts) > 0)]
        raise ValueError("Outlines need vector labels and a grid, so no samples_per_epoch")
