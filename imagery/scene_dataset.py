"""Samples straight from whole scenes and their labels, with no tiling step."""

import glob
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS

from .class_rasters import open_classes
from .classes import ClassSpec, Value, some
from .errors import DataError
from .labels import Layer, Query, RasterLabels, VectorLabels
from .pairing import pair_by_name
from .sampling import GridWindows
from .site_dataset import SiteDataset, require_count
from .sites import Frame, Site, by_frame, crs_of, overlay
from .sources import Source, SourceLike, find_rasters
from .vectors import is_vector_file, read_vectors

log = logging.getLogger(__name__)

File = str | os.PathLike[str]
# A vector file, several, or {"path": ..., "layer": ..., "where": ...}.
Polygons = File | dict[str, str] | Sequence[File | dict[str, str]]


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
        self._area, self._ignore = _selections("area", area), _selections("ignore", ignore)
        self._query = Query(layer, where, class_field)
        self._images = find_rasters(images)
        self._label_files, self._vectors = _find_labels(labels, self._images)
        if not self._vectors and self._query != Query():
            raise ValueError(
                f"layer, where and class_field are for vector labels, but {self._label_files[0]} is a raster"
            )
        self._pairs = self._pair(in_order=isinstance(images, list | tuple) and isinstance(labels, list | tuple))

    def _pair(self, in_order: bool) -> list[str] | None:
        """Each image's own label file, or None if they all share the vector files."""
        files, names = self._label_files, [image.path for image in self._images]
        if len(files) == 1:
            return None if self._vectors else files * len(names)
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

    def _find_sites(self) -> list[Site]:
        pairs = self._pairs or [None] * len(self._images)
        sites = self._each(zip(self._images, pairs, strict=True), lambda pair: self._open_site(*pair))
        if not self._pairs:
            sites = self._with_shared_layers(sites)
        if self._area:
            sites = _cut(sites, Site.within, _polygons_of(self._area))
        if self._ignore:
            sites = _cut(sites, Site.without, _polygons_of(self._ignore))
        if not sites:
            raise DataError(
                f"No labelled ground of {some(self._images, 3)} is left. Check `labels`, `area` and `ignore`, and that "
                "each has the right CRS."
            )
        return sites

    def _open_site(self, source: Source, label_file: str | None) -> Site:
        image = self._open_image(source)
        if self._vectors or label_file is None:
            return Site(
                image, VectorLabels(tuple([label_file] if label_file else self._label_files), self._query, image.grid)
            )
        raster = open_classes(label_file, image, keep_nodata=True)
        site = Site(image, RasterLabels(raster))
        if raster.file_grid.matches(image.grid):
            return site
        pixel = abs(image.transform.determinant) ** 0.5
        return site.within(raster.file_grid.footprint(image.crs).buffer(pixel / 2, join_style="mitre")) or site

    def _with_shared_layers(self, sites: list[Site]) -> list[Site]:
        groups: dict[CRS | None, list[Site]] = {}
        for frame, numbers in by_frame(sites).items():
            groups.setdefault(crs_of(frame), []).extend(sites[number] for number in numbers)
        layers, overlap = {}, not sites
        for crs, group in groups.items():
            footprints = [site.ground for site in group]
            layers[crs] = Layer(self._label_files, self._query, crs, tuple(shapely.total_bounds(footprints)))
            overlap |= layers[crs].touches(footprints)
        if not overlap:
            chosen = f" where {self._query.where}" if self._query.where else ""
            raise DataError(
                f"No polygon of {some(self._label_files, 3)}{chosen} overlaps {some(self._images, 3)}. "
                "Check that each has the right CRS."
            )
        files = tuple(self._label_files)
        sites = [replace(s, labels=VectorLabels(files, self._query, s.image.grid, layers[s.image.crs])) for s in sites]
        if self._area:
            return sites
        kept = _cut(sites, Site.within, lambda frame: layers[crs_of(frame)].extents)
        if (lost := _share_lost(sites, kept)) > 1e-4:
            log.info(
                "%.3g%% of %s lies beyond the labels' extent and is ignored. `area` can say what is labelled.",
                100 * lost,
                some(self._images, 3),
            )
        return kept

    def hold_out(self, others: Iterable[object]) -> None:
        """Cut the other datasets' ground out of this one, imagery included, unless `allow_overlap` is set."""
        if self.allow_overlap:
            return
        sites, places = self._sites, self._ground_shared_with(others)
        kept = [cut for site, place in zip(sites, places, strict=True) if (cut := site.without(place, hide=True))]
        if not kept:
            raise DataError(
                f"All the labelled ground of {some(self._images, 3)} is also validation or test ground, so none is "
                "left to train on. Give each dataset its own `area`, or set `allow_overlap: true` on the training set."
            )
        if (lost := _share_lost(sites, kept)) > 1e-4:
            log.info("%.3g%% of the training ground is also validation or test ground, and is cut out", 100 * lost)
        self._keep(kept)

    @property
    def has_outlines(self) -> bool:
        return self._vectors and self.samples_per_epoch is None

    def outlines(self, index: int) -> np.ndarray:
        """The true objects that touch a window of the grid, whole, in its pixels (x is the column)."""
        if isinstance(self._windows, GridWindows):
            number, window, _ = self._windows[index]
            if isinstance(labels := self.sites[number].labels, VectorLabels):
                polygons = labels.objects(window, self.classes).geometries()
                return polygons[shapely.intersects(polygons, shapely.box(0, 0, window.width, window.height))]
        raise ValueError("Outlines need vector labels and a grid, so no samples_per_epoch")


def _cut(
    sites: list[Site], cut: Callable[[Site, shapely.Geometry], Site | None], polygons_in: Callable[[Frame], np.ndarray]
) -> list[Site]:
    return [kept for site, place in zip(sites, overlay(sites, polygons_in), strict=True) if (kept := cut(site, place))]


def _share_lost(before: list[Site], after: list[Site]) -> float:
    had, left = (sum(site.pixel_ground.area for site in sites) for sites in (before, after))
    return 1 - left / had if had else 0.0


def _selections(name: str, polygons: Polygons | None) -> list[dict[str, str]]:
    entries = [polygons] if isinstance(polygons, str | os.PathLike | dict) else polygons or []
    selections = [entry if isinstance(entry, dict) else {"path": os.fspath(entry)} for entry in entries]
    for selection in selections:
        if "path" not in selection or set(selection) - {"path", "layer", "where"}:
            raise ValueError(f"{name} takes a vector file, or the keys path, layer and where, not {some([*selection])}")
    return selections


def _polygons_of(selections: list[dict[str, str]]) -> Callable[[Frame], np.ndarray]:
    @cache
    def read(crs: CRS | None) -> np.ndarray:
        found = [read_vectors(each["path"], crs, each.get("layer"), each.get("where")) for each in selections]
        return np.concatenate([vectors.polygons for vectors in found])

    return lambda frame: read(crs_of(frame))


def _find_labels(labels: File | Sequence[File], images: list[Source]) -> tuple[list[str], bool]:
    """The label files, and whether they are vectors."""
    vectors, rasters = [], []
    for entry in [labels] if isinstance(labels, str | os.PathLike) else labels:
        path = os.path.expanduser(entry)
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True)) or [path]
        if any(map(is_vector_file, matches)):
            vectors += filter(is_vector_file, matches)
            continue
        inside = [
            str(f) for m in matches if os.path.isdir(m) for f in sorted(Path(m).rglob("[!.]*")) if is_vector_file(f)
        ]
        try:
            # Labels may share their folder with the images.
            found = {os.path.abspath(s.path): s.path for s in find_rasters(path)}
        except DataError:
            if not inside:
                raise
            found = {}
        for image in images:
            found.pop(os.path.abspath(image.path), None)
        # A stray metadata.json doesn't make a folder of masks a folder of vectors.
        vectors += [] if len(found) > len(inside) else inside
        rasters += found.values() if len(found) >= len(inside) else []
    if vectors and rasters:
        raise DataError(f"The labels are both vectors ({vectors[0]}) and rasters ({rasters[0]}). Choose one kind.")
    if not vectors and not rasters:
        raise DataError(f"`labels` ({labels}) names no file that isn't among `images`.")
    return vectors or rasters, bool(vectors)
