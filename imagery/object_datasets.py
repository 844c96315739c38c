"""Tiles whose objects are listed in JSON: COCO's one file, or a CSV index with a file for each tile."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import shapely

from .annotations import Annotation, AnnotationLabels, read_annotations
from .box_formats import USUAL, format_of, in_format
from .catalogue import attempt_each
from .class_rasters import open_classes
from .classes import FOREGROUND, Classes, ClassSpec, Value
from .coco import read_coco
from .errors import DataError
from .object_samples import OBJECTS
from .objects import largest_part, traced
from .preprocessing import evenly_spaced
from .rasters import Raster
from .site_dataset import require_count
from .sites import Site
from .tile_datasets import TileDataset
from .tile_index import locate, read_index, start_folders

File = str | os.PathLike[str]
BOX_FILES_ASKED = 128


class CocoDataset(TileDataset):
    """Boxes, polygons and run-length masks. Crowds are ground to ignore.

    Args:
        annotations: the JSON file.
        root_dir: where its file names start. By default its own folder, or else the working folder.
        classes: {category id: name}, to merge or ignore some. By default the file's own.

    The other arguments are those of `SegmentationDataset`.
    """

    def __init__(
        self,
        annotations: File,
        root_dir: File | None = None,
        classes: ClassSpec | None = None,
        crop_size: int | None = None,
        samples_per_epoch: int | None = None,
        *,
        oversample: float = 0.0,
        selected_bands: Sequence[int | str] | None = None,
        pixel_size: float | None = None,
        nodata: float | None = None,
        augmentation_list: Sequence[Any] | None = None,
        bbox_params: Any = None,
    ) -> None:
        path = os.path.expanduser(annotations)
        categories, self._images = read_coco(path)
        folders = start_folders(path, root_dir)
        rows = [{"image": locate(image.file_name, folders, path)} for image in self._images]
        options = samples_per_epoch, oversample, selected_bands, pixel_size, nodata
        lists = {"augmentation_list": augmentation_list, "bbox_params": bbox_params}
        super().__init__(path, rows, crop_size, classes or categories, None, *options, **lists)
        self._targets.add(OBJECTS)

    @property
    def _files(self) -> list[str]:
        return [self.index_path, *super()._files]

    def _open_site(self, number: int) -> Site:
        listed = self._images[number]
        return annotated_site(
            self._open_image(self.rows[number]["image"]), self.index_path, listed.annotations(), listed.size
        )


class _IndexedObjects(TileDataset):
    """The arguments are those of `SegmentationDataset`.

    `sequence_length`, `dataset_type` and `grid_size` have no effect: the model has `max_vertices` and `grid_size`.
    """

    # A row's objects are listed in the first of these columns that it fills.
    _columns: ClassVar[Sequence[str]]

    def __init__(
        self,
        input_csv_path: File,
        root_dir: File | None = None,
        *,
        image_key: str | None = None,
        mask_key: str | None = None,
        n_first_rows_to_read: int | None = None,
        selected_bands: Sequence[int | str] | None = None,
        classes: ClassSpec | None = None,
        ignore_index: Value | None = None,
        crop_size: int | None = None,
        samples_per_epoch: int | None = None,
        oversample: float = 0.0,
        pixel_size: float | None = None,
        nodata: float | None = None,
        augmentation_list: Sequence[Any] | None = None,
        bbox_params: Any = None,
        sequence_length: int | None = None,
        dataset_type: str | None = None,
        grid_size: int | None = None,
    ) -> None:
        require_count("n_first_rows_to_read", n_first_rows_to_read)
        path, required = os.fspath(input_csv_path), {"image": [image_key or "image"]}
        required |= {"mask": [mask_key]} if mask_key and "mask" in self._columns else {}
        rows = read_index(
            path, required, [c for c in self._columns if c not in required], root_dir, n_first_rows_to_read
        )
        options = samples_per_epoch, oversample, selected_bands, pixel_size, nodata
        lists = {"augmentation_list": augmentation_list, "bbox_params": bbox_params}
        super().__init__(path, rows, crop_size, classes, ignore_index, *options, **lists)
        self._targets.add(OBJECTS)
        limits = bbox_params if isinstance(bbox_params, Mapping) else vars(bbox_params) if bbox_params else {}
        self._declared_format = limits.get("format", USUAL)

    @cached_property
    def _box_format(self) -> str:
        rows = evenly_spaced([row for row in self.rows if self._has_boxes(row)], BOX_FILES_ASKED)

        def read(row: Mapping[str, str]) -> tuple[list[Annotation], tuple[int, int]]:
            image = self._open_image(row["image"])
            return read_annotations(self._list_of(row))[0], (image.width, image.height)

        files = (attempt_each([row], read, [])[0] for row in rows)  # A bad one is named when its site is opened.
        return format_of(filter(None, files), self._declared_format, self.index_path)

    @staticmethod
    def _has_boxes(row: Mapping[str, str]) -> bool:
        return "bounding_boxes" in row and "polygon_lists" not in row

    def _read_list(self, row: Mapping[str, str], image: Raster) -> tuple[list[Annotation], tuple[int, int] | None]:
        listed, size = read_annotations(self._list_of(row))
        return in_format(listed, self._box_format if self._has_boxes(row) else USUAL, (image.width, image.height)), size

    def _list_of(self, row: Mapping[str, str]) -> str:
        if path := next((row[column] for column in self._columns if column in row), None):
            return path
        raise DataError(f"{self.index_path}: the row of {row['image']} has no `{'` or `'.join(self._columns)}`.")

    def _open_site(self, number: int) -> Site:
        row = self.rows[number]
        image = self._open_image(row["image"])
        return annotated_site(image, self._list_of(row), *self._read_list(row, image))

    @cached_property
    def _classes(self) -> tuple[Classes, Classes]:
        # Every file is read, because a sample could miss a class; and here 0 is a class like any other.
        if self._numbering.spec is None and not self._numbering.training:
            lists = attempt_each(self.rows, lambda row: read_annotations(self._list_of(row))[0], self._problems)
            values = {each.value for listed in lists for each in listed or ()} - {self._numbering.ignore_index}
            self._numbering = replace(self._numbering, spec={value: str(value) for value in values} or [FOREGROUND])
        return super()._classes


class ObjectDetectionDataset(_IndexedObjects):
    """A CSV index with the columns `image` and `polygon_lists` or `bounding_boxes`. Polygons give tighter boxes."""

    _columns = "polygon_lists", "bounding_boxes"


class InstanceSegmentationDataset(_IndexedObjects):
    """A CSV index with the columns `image` and `polygon_lists`, or else `bounding_boxes` and a mask."""

    _columns = "polygon_lists", "bounding_boxes", "mask", "polygon_mask"

    def _list_of(self, row: Mapping[str, str]) -> str:
        if "polygon_lists" not in row and not ("bounding_boxes" in row and row.keys() & {"mask", "polygon_mask"}):
            raise DataError(
                f"{self.index_path}: the row of {row['image']} needs `polygon_lists`, or `bounding_boxes` and a mask."
            )
        return super()._list_of(row)

    def _open_site(self, number: int) -> Site:
        row = self.rows[number]
        if "polygon_lists" in row:
            return super()._open_site(number)
        image, path = self._open_image(row["image"]), self._list_of(row)
        ground = traced(open_classes(row.get("mask") or row["polygon_mask"], image, keep_nodata=True).read() > 0)
        # A neighbour may reach into the box, so the object is the largest patch in it.
        boxes, size = self._read_list(row, image)
        shapes = [each._replace(shape=largest_part(ground & each.shape).simplify(0.9)) for each in boxes]
        return annotated_site(image, path, [each for each in shapes if each.shape.area], size)


class PolygonRNNDataset(_IndexedObjects):
    """A CSV index with a row for each object: `image` is its crop, and `mask` the JSON file of its polygon."""

    _columns = ("mask",)


def annotated_site(image: Raster, path: str, annotations: list[Annotation], size: tuple[int, int] | None) -> Site:
    if size not in (None, (image.width, image.height)):
        raise DataError(
            f"{path} describes an image of {size} pixels, but {image.name} has {image.width, image.height}."
        )
    if (
        annotations
        and not shapely.intersects(shapely.box(0, 0, image.width, image.height), [a.shape for a in annotations]).any()
    ):
        raise DataError(f"No object of {path} lies on {image.name}. Coordinates must be the image's pixels.")
    return Site(image, AnnotationLabels(path, annotations, image.grid, image.grid))
