"""Samples straight from whole scenes and their labels, with no tiling step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from .catalogue import Catalogue
from .classes import ClassSpec, Value, some
from .errors import DataError
from .labelled_scenes import LabelledScenes
from .labels import Query, VectorLabels
from .places import File, Polygons
from .raster_file import Window
from .site_dataset import SiteDataset, ground_under, require_count
from .sources import SourceLike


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
        augmentation_list: albumentations transforms, which run on each sample.
        bbox_params: albumentations' limits, such as `min_visibility`, on the objects that the list leaves.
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
        augmentation_list: Sequence[Any] | None = None,
        bbox_params: Any = None,
    ) -> None:
        options = samples_per_epoch, oversample, selected_bands, pixel_size, nodata, cloud_mask
        super().__init__(classes, ignore_index, *options, augmentation_list, bbox_params)
        require_count("crop_size", crop_size)
        self._crop_size, self.allow_overlap = crop_size, allow_overlap
        self._scenes = LabelledScenes(images, labels, Query(layer, where, class_field), area, ignore)

    @property
    def _shape(self) -> tuple[int, int]:
        return self._crop_size, self._crop_size

    @property
    def _files(self) -> Iterator[File]:
        return self._scenes.files

    def _find_sites(self) -> Catalogue:
        return self._scenes.find_sites(self._open_image, self._problems)

    def hold_out(self, others: Iterable[object]) -> None:
        """Cut the other datasets' ground out of this one, imagery included, unless `allow_overlap` is set."""
        if self.allow_overlap:
            return
        kept = self._found.then(ground_under(others).hide)
        if not kept.sites:
            raise DataError(
                f"All the labelled ground of {some(self._scenes.images, 3)} is also validation or test ground, so none "
                "is left to train on. Give each dataset its own `area`, or set `allow_overlap: true` on the training "
                "set."
            )
        self._scenes.tell_loss(self._found, kept, "is validation or test ground, and is cut out of training")
        self._use(kept)

    @property
    def has_outlines(self) -> bool:
        is_moved = self._augmentation and self._augmentation.warps
        return self._scenes.has_vectors and self.samples_per_epoch is None and not is_moved

    def outlines(self, index: int) -> np.ndarray:
        """The true objects that touch a window of the grid, in its pixels. Only the scene's edge cuts them."""
        if (grid := self._cutouts.grid) is not None:
            site, (row, col, height, width), _ = grid[index]
            if isinstance(site.labels, VectorLabels):
                polygons = site.labels.objects(Window(row, col, height, width), self.classes).geometries()
                scene = shapely.box(-col, -row, site.image.width - col, site.image.height - row)
                cut = ~shapely.covers(scene, polygons)
                polygons[cut] = shapely.intersection(shapely.make_valid(polygons[cut]), scene)
                parts = shapely.get_parts(polygons)
                return parts[shapely.intersects(parts, shapely.box(0, 0, width, height)) & (shapely.area(parts) > 0)]
        raise ValueError("Outlines need vector labels and a grid, so no samples_per_epoch")
