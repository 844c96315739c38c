"""Datasets of ready-made tiles, listed in a CSV index."""

import logging
import math
import os
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .angle_masks import TANGENTS, usual_axis
from .catalogue import Catalogue, attempt_each
from .class_rasters import open_classes
from .classes import FOREGROUND, Classes, ClassSpec, Value, some
from .errors import DataError
from .labels import Labels, RasterLabels
from .paths import is_virtual
from .rasters import Raster
from .redaction import redact
from .site_dataset import SiteDataset, ground_under, require_count
from .sites import Site
from .soft_targets import HARD, SOFT, labels_of_tile
from .targets import FRAME_FIELD
from .tile_index import read_index, read_weights
from .tile_labels import ANGLE, BOUNDARY, COLUMNS, DISTANCE, SIZE, VERTEX, TileLabels

log = logging.getLogger(__name__)


class TileDataset(SiteDataset):
    """A site for each row of an index. A row names its files, among them its `image`. `options` are `SiteDataset`'s."""

    def __init__(
        self, index_path: str, rows: list[dict[str, str]], crop_size: int | None, *options: Any, **lists: Any
    ) -> None:
        require_count("crop_size", crop_size)
        super().__init__(*options, **lists)
        self.index_path, self.rows, self._crop_size = index_path, rows, crop_size

    @abstractmethod
    def _open_site(self, number: int) -> Site: ...

    @cached_property
    def _shape(self) -> tuple[int, int]:
        if self._crop_size:
            return self._crop_size, self._crop_size
        sizes = np.array([(site.image.height, site.image.width) for site in self._sites.sites])
        # A few huge tiles are cut up, and don't make all the others mostly padding.
        height, width = np.where(sizes <= 2 * np.median(sizes, axis=0), sizes, 0).max(axis=0).tolist()
        return height, width

    @property
    def _files(self) -> list[str]:
        return [path for row in self.rows for path in row.values()]

    @property
    def _needs_every_site(self) -> bool:
        """Tiles that each fill one window need no grid: a row is a sample."""
        sizes = {(site.image.height, site.image.width) for site in self._found.sites}
        one_each = len(sizes) == 1 and not self.pixel_size and max(sizes.pop()) <= (self._crop_size or math.inf)
        return super()._needs_every_site and (self.oversample > 0 or not one_each)

    def _find_sites(self) -> Catalogue:
        # Looking for a file costs far less than opening it.
        local = [path for path in self._files if not is_virtual(path)]
        attempt_each(local, os.stat, self._problems)
        found = Catalogue.of([row["image"] for row in self.rows], self._open_site, self._problems)
        if not found.sites:
            raise DataError(f"No tile of {self.index_path} can be read. Is `root_dir` right?")
        return found

    def draw_by_weight(self) -> None:
        """Draw rows at random, with odds that follow the column `sampler_weight`. An epoch keeps its length."""
        self._weights = np.array(read_weights(self.index_path, len(self.rows)))
        self._use(self._found)

    def hold_out(self, others: Iterable[object]) -> None:
        """Report the tiles whose ground the other datasets have too. An index says what to train on, so they stay."""
        others = list(others)
        ground = ground_under(others)
        listed = {row["image"] for other in others if isinstance(other, TileDataset) for row in other.rows}
        shared = [
            redact(row["image"])
            for number, row in enumerate(self.rows)
            if row["image"] in listed or ((site := self._found.opened.get(number)) and ground.keep(site))
        ]
        if shared:
            log.warning(
                "%s%d of the %d training tiles in %s share ground with validation or test data, so scores will be too "
                "high: %s",
                "" if self._found.is_whole else "At least ",
                len(shared),
                len(self.rows),
                self.index_path,
                some(shared),
            )


class SegmentationDataset(TileDataset):
    """One sample for each row of a CSV index, which has the columns `image` and `mask` (or `polygon_mask`).

    Args:
        root_dir: where the index's paths start. By default its own folder, or else the working folder.
        image_key, mask_key: other names for the two columns.
        n_classes: the masks hold 0 to n_classes − 1, or 0 and 255 for two classes. `classes` can name them instead.
        use_rasterio: has no effect, because rasterio reads every file.
        crop_size: by default the tiles' size. Smaller tiles are padded, and larger ones give several samples.

    The other arguments are those of `SceneDataset`.
    """

    _optional_columns: Sequence[str] = ()

    def __init__(
        self,
        input_csv_path: str | os.PathLike[str],
        root_dir: str | os.PathLike[str] | None = None,
        *,
        image_key: str | None = None,
        mask_key: str | None = None,
        n_first_rows_to_read: int | None = None,
        n_classes: int | None = None,
        use_rasterio: bool = True,
        selected_bands: Sequence[int | str] | None = None,
        classes: ClassSpec | None = None,
        ignore_index: Value | None = None,
        crop_size: int | None = None,
        samples_per_epoch: int | None = None,
        oversample: float = 0.0,
        pixel_size: float | None = None,
        nodata: float | None = None,
        augmentation_list: Sequence[Any] | None = None,
    ) -> None:
        require_count("n_first_rows_to_read", n_first_rows_to_read)
        require_count("n_classes", n_classes)
        if n_classes and classes is None:
            classes = [str(value) for value in range(n_classes)] if n_classes > 2 else [FOREGROUND]
        elif n_classes and classes and len(names := Classes.named(classes).names) != max(n_classes, 2):
            raise ValueError(f"n_classes is {n_classes}, but classes names {len(names)}: {some(names)}")
        path = os.fspath(input_csv_path)
        columns = {"image": [image_key or "image"], "mask": [mask_key] if mask_key else ["mask", "polygon_mask"]}
        rows = read_index(path, columns, self._optional_columns, root_dir, n_first_rows_to_read)
        options = samples_per_epoch, oversample, selected_bands, pixel_size, nodata
        super().__init__(path, rows, crop_size, classes, ignore_index, *options, augmentation_list=augmentation_list)

    def _open_site(self, number: int) -> Site:
        row = dict(self.rows[number])
        image = self._open_image(row.pop("image"))
        return Site(image, self._open_labels(image, row.pop("mask"), row))

    def _open_labels(self, image: Raster, mask: str, others: dict[str, str]) -> Labels:
        return RasterLabels(open_classes(mask, image, keep_nodata=True))


class FrameFieldSegmentationDataset(SegmentationDataset):
    """Tiles with frame-field targets, from the index's further columns or else worked out from the mask.

    Args:
        angles_from: the axis that `crossfield_mask` measures from: "row" or "column". By default each tile tells.
        return_boundary_mask, return_vertex_mask, return_crossfield_mask: false leaves that column unread.
        return_distance_mask, return_size_mask: true gives the target even if no loss asks for it.

    The other arguments are those of `SegmentationDataset`.
    """

    def __init__(
        self,
        input_csv_path: str | os.PathLike[str],
        root_dir: str | os.PathLike[str] | None = None,
        *,
        angles_from: str = "auto",
        return_boundary_mask: bool = True,
        return_vertex_mask: bool = True,
        return_crossfield_mask: bool = True,
        return_distance_mask: bool | None = None,
        return_size_mask: bool | None = None,
        n_classes: int = 2,
        classes: ClassSpec | None = None,
        **options: Any,
    ) -> None:
        if angles_from not in ("auto", *TANGENTS):
            raise ValueError(f"angles_from must be 'auto', 'row' or 'column', not {angles_from!r}")
        if n_classes > 2:
            raise ValueError(f"A frame field has one class of objects, so n_classes can't be {n_classes}")
        used = {
            BOUNDARY: return_boundary_mask,
            VERTEX: return_vertex_mask,
            ANGLE: return_crossfield_mask,
            DISTANCE: return_distance_mask,
            SIZE: return_size_mask,
        }
        self.angles_from = angles_from
        self._optional_columns = [column for column in COLUMNS if used[column] is not False]
        self._optional_columns += [SOFT] if set(self._optional_columns) >= HARD else []
        super().__init__(input_csv_path, root_dir, n_classes=n_classes, classes=classes, **options)
        self._targets = {
            *FRAME_FIELD,
            *(key for key, column in [("distances", DISTANCE), ("sizes", SIZE)] if used[column]),
        }

    def _open_labels(self, image: Raster, mask: str, others: dict[str, str]) -> Labels:
        return labels_of_tile(open_classes(mask, image, keep_nodata=True), image, others)

    def _find_sites(self) -> Catalogue:
        found = super()._find_sites()
        stated = None if self.angles_from == "auto" else self.angles_from
        tiles = [site.labels for site in found.sites if isinstance(site.labels, TileLabels)]
        if not (tiles := [tile for tile in tiles if ANGLE in tile.others]):
            return found.then(partial(_measured_from, stated, True)) if stated else found
        shuffled = ([tiles[number]] for number in np.random.default_rng(0).permutation(len(tiles)))
        votes = (attempt_each(tile, TileLabels.angle_votes, self._problems)[0] for tile in shuffled)
        axis = usual_axis((each for each in votes if each is not None), self.index_path, stated)
        return found.then(partial(_measured_from, axis, bool(stated)))


def _measured_from(axis: str, is_sure: bool, site: Site) -> Site:
    assert isinstance(site.labels, TileLabels)
    return replace(site, labels=replace(site.labels, angles_from=axis, axis_is_sure=is_sure))
