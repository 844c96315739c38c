"""The truth about an image, from a class raster or from polygons, as masks and targets for any window."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import shapely
from rasterio.crs import CRS

from . import targets
from .class_rasters import IGNORE, NO_LABEL, ClassRaster
from .classes import BACKGROUND, Classes, Value, as_value, in_order, some
from .errors import DataError
from .ground import Bounds, Grid
from .outlines import Outlines, Shapes, grown
from .postgis import is_table
from .raster_file import Window
from .redaction import redact
from .vectors import read_vectors

log = logging.getLogger(__name__)

MaskReader = Callable[[Window], np.ndarray]


class Labels(ABC):
    """Labels on an image's grid. Wherever `outside` is given and true, they are not looked at."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def on(self, grid: Grid) -> "Labels":
        """The same labels for the resampled image."""

    @abstractmethod
    def values(self, window: Window, outside: np.ndarray | None) -> set[Value]:
        """Label values that occur: at least those in the window."""

    @abstractmethod
    def mask(self, window: Window, classes: Classes, outside: np.ndarray | None) -> np.ndarray:
        """Class indices as bytes."""

    @abstractmethod
    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def weighting(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]: ...

    @property
    def settings(self) -> object:
        """Whatever, besides the files, decides what the labels say."""
        return None

    @property
    def bytes_per_pixel(self) -> int:
        """What `read_ahead` holds at most."""
        return 0

    def read_ahead(self) -> "Labels":
        """The same labels, with as much in memory as is cheap to hold."""
        return self

    def check(self, window: Window) -> None:  # noqa: B027
        """Read whatever `mask` does not."""


@dataclass(frozen=True, eq=False)
class RasterLabels(Labels):
    """A class raster, opened with `keep_nodata`: its nodata value is ignored unless the classes give it a meaning."""

    raster: ClassRaster

    @property
    def name(self) -> str:
        return self.raster.name

    def on(self, grid: Grid) -> "RasterLabels":
        return self if grid == self.raster.grid else replace(self, raster=replace(self.raster, grid=grid, held=None))

    @property
    def bytes_per_pixel(self) -> int:
        return 1

    def read_ahead(self) -> "RasterLabels":
        return replace(self, raster=self.raster.read_ahead())

    def values(self, window: Window, outside: np.ndarray | None) -> set[Value]:
        values = self.raster.read_compactly(window)
        values = values.ravel() if outside is None else values[~outside]
        changes = values[1:][values[1:] != values[:-1]]  # Far fewer to sort.
        return {*values[:1].tolist(), *np.unique(changes).tolist()} - {NO_LABEL, self.raster.nodata}

    def mask(self, window: Window, classes: Classes, outside: np.ndarray | None) -> np.ndarray:
        values, nodata = self.raster.read_compactly(window), self.raster.nodata
        if nodata is not None and nodata not in classes.indices and (gaps := values == nodata).any():
            outside = gaps if outside is None else gaps | outside
        if outside is not None:
            values = np.where(outside, np.int64(NO_LABEL), values)
        return classes.index(values, self.name)

    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        return targets.frame_field_targets(targets.trace(read_mask(grown(window, targets.TRACING_MARGIN))), window[2:])

    def weighting(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        return targets.weighting_targets(targets.number_blobs(read_mask(grown(window, targets.DISTANCE_REACH))))


@dataclass(frozen=True)
class Query:
    """Which polygons of a vector file are labels, and which attribute holds their class."""

    layer: str | None = None
    where: str | None = None
    field: str | None = None


class Layer:
    """The polygons of some vector files in one CRS, ready to draw."""

    def __init__(self, files: Sequence[str], query: Query, crs: CRS | None, bounds: Bounds | None = None) -> None:
        self.name = redact(some(files, 3))
        read = [read_vectors(file, crs, query.layer, query.where, query.field, bounds) for file in files]
        self.extents = np.array([shapely.box(*each.extent) for each in read if each.extent], object)
        self.polygons = np.concatenate([each.polygons for each in read])
        # Each polygon's number is 1 + its place in `values`, or 0 if it has no value.
        self.values: list[Value] | None = None
        numbers = np.ones(len(self.polygons), np.int32)
        if query.field:
            cells = [cell for each in read if each.values is not None for cell in each.values.tolist()]
            spelt = {cell: as_value(cell) for cell in set(cells) if cell is not None and cell == cell}
            self.values = in_order(set(spelt.values()) - {""})
            places = {value: number for number, value in enumerate(self.values, 1)}
            numbers = np.array([places.get(spelt.get(cell, ""), 0) for cell in cells], np.int32)
            if blank := np.count_nonzero(numbers == 0):
                log.warning("%s: %d polygons have no `%s`, so their ground is ignored", self.name, blank, query.field)
        self._numbers = numbers
        # Small polygons go on top: a pond is often drawn over its forest, with no hole cut for it.
        order = np.argsort(-shapely.area(self.polygons), kind="stable")
        self.outlines = Outlines(self.polygons[order], numbers[order])
        self._table: tuple[Classes, np.ndarray] | None = None

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.polygons)

    @cached_property
    def digest(self) -> str:
        parts = [*shapely.to_wkb(self.polygons), self._numbers.tobytes(), repr(self.values).encode()]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def touches(self, ground: shapely.Geometry) -> bool:
        return bool(self._tree.query(ground, predicate="intersects").size)

    def table(self, classes: Classes) -> np.ndarray:
        """The class index of each polygon number."""
        if self._table is None or self._table[0] is not classes:
            if self.values is None and not classes.binary:
                raise DataError(
                    f"{self.name}: with {len(classes.names)} classes, `class_field` must name an attribute."
                )
            indices = [1] if self.values is None else classes.look_up(self.values, self.name)
            self._table = classes, np.array([IGNORE, *indices], np.uint8)
        return self._table[1]


class SharedLayers:
    """Vector files that label all images, read once for each CRS. `bounds` may say which part of them is needed."""

    def __init__(self, files: Sequence[str], query: Query, bounds: Mapping[CRS | None, Bounds]) -> None:
        self.files, self.query, self.bounds = files, query, bounds
        self._layers: dict[CRS | None, Layer] = {}

    def __getitem__(self, crs: CRS | None) -> Layer:
        if crs not in self._layers:
            self._layers[crs] = Layer(self.files, self.query, crs, self.bounds.get(crs))
        return self._layers[crs]

    def extents(self, crs: CRS | None) -> np.ndarray:
        return self[crs].extents


@dataclass(frozen=True, eq=False)
class VectorLabels(Labels):
    """Polygons: a layer that images share, or else an image's own file, which is read when first needed."""

    paths: Sequence[str]
    query: Query
    grid: Grid
    shared: SharedLayers | None = None
    min_area: float = 0  # In square pixels. Smaller polygons are left out.

    @cached_property
    def layer(self) -> Layer:
        if self.shared:
            return self.shared[self.grid.crs]
        layer = Layer(self.paths, self.query, self.grid.crs)
        if len(layer.polygons) and not layer.touches(self.grid.footprint()):
            raise DataError(f"{layer.name} doesn't overlap its image. Check that each has the right CRS.")
        # Longitude and latitude may pass for a column and a row, but whole buildings then shrink to specks.
        if len(layer.polygons) and not self.grid.is_placed and shapely.length(layer.polygons).max() < 0.1:
            raise DataError(f"{layer.name} is in longitude and latitude, but its image has no georeference.")
        return layer

    @property
    def name(self) -> str:
        return redact(some(self.paths, 3))

    @property
    def settings(self) -> object:
        # A table has no file to fingerprint, and only its rows near the images matter.
        return (self.query, self.layer.digest) if any(map(is_table, self.paths)) else self.query

    def on(self, grid: Grid) -> "VectorLabels":
        return replace(self, grid=grid)

    def values(self, window: Window, outside: np.ndarray | None) -> set[Value]:
        return set(self.layer.values or ()) if self.query.field else set()

    def shapes(self, window: Window, classes: Classes) -> Shapes:
        """The polygons in and around a window, each with its class index."""
        shapes = _near(self, window)
        if self.min_area:
            shapes = shapes.where(shapely.area(shapes.geometries()) >= self.min_area)
        return shapes._replace(values=self.layer.table(classes)[shapes.values])

    def objects(self, window: Window, classes: Classes) -> Shapes:
        shapes = self.shapes(window, classes)
        return shapes.where((shapes.values != 0) & (shapes.values != IGNORE))

    def mask(self, window: Window, classes: Classes, outside: np.ndarray | None) -> np.ndarray:
        # Between objects lies background. Between land-cover polygons lies ground that nobody labelled.
        gaps = 0 if classes.names[0] == BACKGROUND or not self.query.field else IGNORE
        mask = self.shapes(window, classes).fill(np.full(window[2:], gaps, np.uint8))
        if outside is not None:
            mask[outside] = IGNORE
        return mask

    def frame_field(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        left, top = -float(window.col), -float(window.row)
        border = (left, top, left + self.grid.width, top + self.grid.height)
        return targets.frame_field_targets(self.objects(window, classes), window[2:], border)

    def weighting(self, window: Window, classes: Classes, read_mask: MaskReader) -> dict[str, np.ndarray]:
        wide = grown(window, targets.DISTANCE_REACH)
        return targets.weighting_targets(targets.number_shapes(self.objects(wide, classes), wide[2:]))


@lru_cache(maxsize=1)  # A sample's mask and its targets ask for the same polygons.
def _near(labels: VectorLabels, window: Window) -> Shapes:
    return labels.layer.outlines.within(labels.grid.transform, window, targets.OUTLINE_MARGIN)
