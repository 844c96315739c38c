"""From inputs to jobs: which are one scene, what is to be written where, and what is there already."""

import copy
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rasterio.crs import CRS

import callbacks
from callbacks.polygonizers import FrameFieldPolygonizerCallback, PolygonizerCallback
from engine.errors import suggestion
from engine.events import name_of
from engine.prediction.area import Area
from engine.prediction.box_layer import BoxLayer
from engine.prediction.ledger import Ledger, files_behind, fingerprint, place_of, stamp
from engine.prediction.legend import Legend
from engine.prediction.naming import Namer, distinct_stems
from engine.prediction.predictor import Predictor
from imagery import DataError, Mosaic, Raster, Source, group_sheets
from imagery.ground import Bounds, bounds_by_crs
from imagery.postgis import is_same_table

log = logging.getLogger(__name__)
SUFFIXES = ".tif", ".preview.png", ".maps.tif"


@dataclass(frozen=True)
class Products:
    """What to write."""

    maps: bool = False  # The probabilities, and the frame field.
    # The names or label values of the classes to outline, or True for all. By default, an object model's objects.
    polygons: Sequence[str | int] | bool | None = None
    area: str | Path | None = None  # A vector file: all else is nodata.
    separate: bool = False  # Don't join sheets that adjoin.
    overwrite: bool = False  # Redo what is finished.
    variant: str = ""  # Whatever else a finished output must have been made with, such as the handlers' settings.
    boxes: str | Path | None = None  # A vector file of the boxes that a PolygonRNN outlines.
    table: str | None = None  # The address of a PostGIS table that gets the polygons too.

    def outlined(self, legend: Legend) -> dict[int, str]:
        """The names of the classes that get polygons, by index."""
        classes = dict(enumerate(legend.classes.items()))
        if self.polygons is None or isinstance(self.polygons, bool):
            wanted = legend.finds_objects if self.polygons is None else self.polygons
            chosen = list(classes)[legend.finds_objects :] if wanted else []
        else:
            known = {str(item[part]): index for part in (0, 1) for index, item in classes.items()}
            known = {word: index for word, index in known.items() if index or not legend.finds_objects}
            if unknown := [word for word in map(str, self.polygons) if word not in known]:
                names = ", ".join(classes[index][1] for index in sorted(set(known.values())))
                raise ValueError(f"the model outlines {names}, not {unknown[0]!r}.{suggestion(unknown[0], known)}")
            chosen = sorted({known[str(word)] for word in self.polygons})
        return {index: classes[index][1] for index in chosen}


@dataclass
class Job:
    """One scene, and what remains to be written for it."""

    name: str
    mosaic: Mosaic
    key: str
    # By the sheet's index: its classes, its preview, and its maps if they are wanted. An object model has one entry
    # for all sheets: its layer and its preview.
    sheets: dict[int, list[Path]]
    polygons: Path | None
    polygons_key: str

    @property
    def paths(self) -> list[Path]:
        return [*itertools.chain(*self.sheets.values()), *filter(None, [self.polygons])]

    @property
    def pixels(self) -> int:
        scale = abs(self.mosaic.grid.transform.determinant)
        return round(sum(sheet.grid.footprint().area for sheet in self.mosaic.sheets) / scale)


@dataclass
class Report:
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)  # Finished by an earlier run.
    failed: dict[str, str] = field(default_factory=dict)  # The reason, by input.
    stopped: str | None = None  # Why a handler ended the run early.
    outputs: dict[str, list[Path]] = field(default_factory=dict)  # What belongs to each input's path, made or not.

    @classmethod
    def join(cls, reports: Sequence["Report"]) -> "Report":
        return cls(
            [path for report in reports for path in report.written],
            [path for report in reports for path in report.skipped],
            {name: reason for report in reports for name, reason in report.failed.items()},
            next(filter(None, (report.stopped for report in reports)), None),
            reports[0].outputs,
        )


class Order:
    """All that a run has been asked for, checked and ready for use."""

    def __init__(
        self,
        predictor: Predictor,
        products: Products,
        ledger: Ledger,
        polygonizer: PolygonizerCallback | None,
        handlers: Sequence[Any],
    ) -> None:
        self.predictor, self.products, self.ledger = predictor, products, ledger
        self.outlined = products.outlined(predictor.legend)
        self._bounds: dict[CRS | None, Bounds] = {}
        self.area = Area(products.area, self._bounds) if products.area else None
        if predictor.gives_objects and (products.maps or not self.outlined):
            raise ValueError("an object model gives a layer and no rasters, so --maps and --no-polygons don't apply")
        if products.boxes and products.polygons not in (None, True):
            raise ValueError("--polygons doesn't apply to --boxes: every box is outlined")
        self.boxes = BoxLayer(products.boxes, list(self.outlined.values()), self._bounds) if products.boxes else None
        kind = polygonizer_class(predictor)
        self.polygonizer = polygonizer or kind()
        if not isinstance(self.polygonizer, kind):
            raise ValueError(f"this model's polygonizer handler is {kind.__name__}, not {name_of(self.polygonizer)}")
        self.table = products.table or self.polygonizer.table
        if self.table:
            self._check_table(self.table)
        self.layers: dict[Path, list[Raster]] = {}  # The sheets of each layer, finished or not. `plan` fills it.
        if predictor.legend.threshold != 0.5:
            self.polygonizer = copy.copy(self.polygonizer)
            self.polygonizer.options = {"threshold": predictor.legend.threshold, **self.polygonizer.options}
        shapes = self.area and self.area.key
        self.key = fingerprint(predictor.settings, shapes, list(map(name_of, handlers)), products.variant)
        self.polygons_key = fingerprint(self.outlined, self.polygonizer.method, self.polygonizer.options)
        if predictor.gives_objects:
            self.key = fingerprint(self.key, self.polygons_key, self.boxes and self.boxes.key)

    def focus(self, sheets: Iterable[Raster]) -> None:
        """Read only what lies near these of the area and the boxes."""
        self._bounds |= bounds_by_crs((sheet.crs, sheet.grid.footprint()) for sheet in sheets)

    def rows_on(self, sheets: Sequence[Raster]) -> list[object]:
        """What `key` leaves out: the part of each table that matters to these sheets."""
        tables = [layer for layer in (self.area, self.boxes) if layer and layer.key is None]
        return [table.key_on(sheet.grid) for table in tables for sheet in sheets]

    def _check_table(self, address: str) -> None:
        if not self.outlined:
            raise ValueError("a table is for polygons, and this run gives none: see --polygons")
        if any(is_same_table(address, read) for read in (self.products.area, self.products.boxes)):
            raise DataError(f"{address} is also an input: write to another table")
        self.polygonizer.check_table(address)


def polygonizer_class(predictor: Predictor) -> Any:
    return callbacks.ModPolymapperPolygonizerCallback if predictor.gives_objects else FrameFieldPolygonizerCallback


def plan(order: Order, sources: Sequence[Source], report: Report) -> list[Job]:
    opened = _open_all(order.predictor, sources, report)
    order.focus(opened)
    if order.area and opened:
        opened = _within(order.area, opened)
    read_layers = [path for path in (order.products.area, order.products.boxes) if path]
    rasters, namer = list(opened), Namer(order.ledger, sources, read_layers)
    files = {raster: files_behind(raster) for raster in rasters}
    namer.protect(itertools.chain(*files.values()))
    stamps = {raster: stamp(raster, behind) for raster, behind in files.items()}
    places = {raster: place_of(raster.source) for raster in rasters}

    def reserve(sheets: list[Raster], *suffixes: str) -> list[Path]:
        stem = opened[sheets[0]] if len(sheets) == 1 else "mosaic"
        return namer.reserve(stem, suffixes, {places[sheet]: stamps[sheet] for sheet in sheets})

    groups = [[index] for index in range(len(rasters))] if order.products.separate else group_sheets(rasters)
    jobs = []
    for group in groups:
        sheets = [rasters[index] for index in group]
        key = fingerprint(order.key, [stamps[sheet] for sheet in sheets], *order.rows_on(sheets))
        if order.predictor.gives_objects:
            own = reserve(sheets, order.polygonizer.suffix, SUFFIXES[1])
            job = replace(_job(order, sheets, key, [], None), sheets={0: own})
        elif len(sheets) == 1:
            *paths, layer = reserve(sheets, *SUFFIXES, order.polygonizer.suffix)
            job = _job(order, sheets, key, [paths], layer)
        else:
            common = reserve(sheets, order.polygonizer.suffix)[0] if order.outlined else None
            job = _job(order, sheets, key, [reserve([sheet], *SUFFIXES) for sheet in sheets], common)
        order.layers[job.polygons or job.paths[0]] = sheets
        for index, sheet in enumerate(sheets):
            own = job.sheets[0 if order.predictor.gives_objects else index]
            report.outputs[sheet.source.path] = [*own, *filter(None, [job.polygons])]
        if not order.products.overwrite:
            _drop_finished(job, order.ledger, report)
        if job.sheets or job.polygons:
            jobs.append(job)
    order.ledger.note_origins(namer.origins)
    if jobs:
        order.ledger.claim(path for job in jobs for path in job.paths)
    if not order.products.overwrite and (old := [path for job in jobs for path in job.paths if path.exists()]):
        others = f" and {len(old) - 1} more" if len(old) > 1 else ""
        log.warning("Replacing %s%s: the model, the settings or the files have changed since.", old[0], others)
    _describe(jobs)
    return jobs


def _job(order: Order, sheets: list[Raster], key: str, paths: list[list[Path]], layer: Path | None) -> Job:
    predictor, trained = order.predictor, order.predictor.preprocessing
    return Job(
        name=sheets[0].name + (f" and {len(sheets) - 1} more" if len(sheets) > 1 else ""),
        mosaic=Mosaic(sheets, trained.pixel_size, trained.zoom) if predictor.resample else Mosaic(sheets),
        key=key,
        sheets={index: own if order.products.maps else own[:-1] for index, own in enumerate(paths)},
        polygons=layer if order.outlined else None,
        polygons_key=fingerprint(key, order.polygons_key),
    )


def _open_all(predictor: Predictor, sources: Sequence[Source], report: Report) -> dict[Raster, str]:
    """Each raster that suits the model, with the stem of its outputs."""
    opened = {}
    for source, stem in zip(sources, distinct_stems(sources), strict=True):
        try:
            raster = predictor.open(source)
            # Bytes have only one range, so they needn't be read for this.
            if raster.dtype != "uint8" and (doubt := predictor.preprocessing.doubt(raster.native)):
                log.warning("%s", doubt)
            opened[raster] = stem
        except (ValueError, OSError) as error:
            report.failed[str(source)] = str(error)
    return opened


def _within(area: Area, opened: dict[Raster, str]) -> dict[Raster, str]:
    inside = {raster: stem for raster, stem in opened.items() if area.touches(raster.grid)}
    if not inside:
        raise DataError(f"the area {area.path} touches none of the inputs: is its CRS right?")
    if len(inside) < len(opened):
        log.info("%d of the %d inputs lie outside the area, and are left out.", len(opened) - len(inside), len(opened))
    return inside


def _drop_finished(job: Job, ledger: Ledger, report: Report) -> None:
    for index, paths in list(job.sheets.items()):
        if ledger.is_finished(paths, job.key):
            report.skipped += job.sheets.pop(index)
    if job.polygons and ledger.is_finished([job.polygons], job.polygons_key):
        report.skipped.append(job.polygons)
        job.polygons = None


def _describe(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if len(job.mosaic.sheets) > 1:
            log.info("%s adjoin, and are predicted as one scene.", job.name)
    resampled = [job for job in jobs if job.mosaic.is_resampled and job.mosaic.grid.pixel_size]
    sizes = ["{:.3g} × {:.3g}".format(*job.mosaic.sheets[0].grid.pixel_sides or (0, 0)) for job in resampled]
    for size, count in Counter(sizes).items():
        job = resampled[sizes.index(size)]
        log.info(
            "%s%s: resampled from pixels of %s m to the %.3g m of training. Outputs keep the input's grid.",
            job.name, f" (and {count - 1} more)" if count > 1 else "", size, job.mosaic.grid.pixel_size,
        )  # fmt: skip
