"""Putting a prediction's results where a config of the peer says."""

import functools
import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from callbacks.polygon_writer import FIELDS
from engine.config.peer import predicting_blocks as blocks
from engine.config.peer.predicting_request import Request
from engine.errors import ConfigError
from engine.files import atomic_path
from engine.prediction import Report
from engine.prediction.ledger import Ledger, fingerprint
from engine.prediction.naming import distinct_stems
from imagery import Source, VectorWriter, read_features, read_vectors

log = logging.getLogger(__name__)
_SHAPEFILE_PARTS = ".shp", ".shx", ".dbf", ".prj", ".cpg"


class Delivery:
    """Our predictor keeps its own files, so that it can skip what is finished. These are copied from them."""

    def __init__(self, request: Request, sources: Sequence[Source]) -> None:
        self.request = request
        # The folder of images may hold what an earlier run made of them.
        ledger_of = functools.cache(Ledger)
        self.sources = [each for each in sources if not ledger_of(Path(each).parent).owns(Path(each))] or sources
        self._stems = dict(zip((source.path for source in self.sources), distinct_stems(self.sources), strict=True))
        inputs = {Path(path).resolve() for path in self._stems}
        for path in filter(None, map(self._raster_path, self._stems.values())):
            if path.resolve() in inputs:
                raise ConfigError(f"export_strategy: {path} is one of the images, and would be overwritten.")
        if isinstance(request.rasters, blocks.OneRaster) and len(self.sources) > 1:
            log.info("output_file_path is one file, so each image's name is put in front of it.")

    def deliver(self, report: Report) -> list[Path]:
        """Return the files written."""
        done = {*report.written, *report.skipped}
        copies: dict[Path, Path] = {}
        layers: dict[Path, dict[str, Path]] = defaultdict(dict)
        for source, stem in self._stems.items():
            made = [path for path in report.outputs.get(source, ()) if path in done]
            rasters = [path for path in made if path.suffix == ".tif"]
            targets = self._raster_path(stem), self._maps_path(stem)
            copies |= {target: raster for target, raster in zip(targets, rasters, strict=False) if target}
            if layer := self._layer_path(stem):
                layers[layer] |= {os.path.realpath(source): path for path in made if path.suffix == ".gpkg"}
        layers = {layer: parts for layer, parts in layers.items() if parts}
        _claim([*copies, *layers])
        for target, raster in copies.items():
            with atomic_path(target) as draft:
                shutil.copyfile(raster, draft)
            Path(f"{target}.aux.xml").unlink(missing_ok=True)  # A GIS's statistics of the earlier file.
        for layer, parts in layers.items():
            _join_layers(parts, layer)
        return [*copies, *layers]

    def _raster_path(self, stem: str) -> Path | None:
        rasters = self.request.rasters
        if rasters is None:
            return None
        if isinstance(rasters, blocks.ManyRasters):
            path = rasters.output_folder / f"seg_{stem}_{rasters.output_basename}"
        else:
            path = rasters.output_file_path
            path = path.with_name(f"{stem}_{path.name}") if len(self.sources) > 1 else path
        return path if path.suffix.lower() in (".tif", ".tiff") else path.with_name(f"{path.name}.tif")

    def _maps_path(self, stem: str) -> Path | None:
        folder = self.request.processor.output_probs_dir
        return folder / f"{stem}.maps.tif" if folder else None

    def _layer_path(self, stem: str) -> Path | None:
        layer = self.request.layer
        return layer.parent / stem / layer.name if layer and self.request.layer_for_each_image else layer


def _claim(paths: Iterable[Path]) -> None:
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
    for folder, inside in by_folder.items():
        Ledger(folder).claim(inside)


def _join_layers(parts: Mapping[str, Path], layer: Path) -> None:
    """`parts` are by image. The peer appends, so a file made from other images may be the only copy of that work."""
    ledger, key = Ledger(layer.parent), fingerprint(sorted(parts))
    if layer.exists() and not ledger.is_finished([layer], key):
        _set_aside(layer)
    ledger.forget([layer])
    with ExitStack() as stack:
        writer = crs = None
        for part in dict.fromkeys(parts.values()):  # Images that adjoin share one.
            vectors, columns = read_vectors(part, crs), read_features(part, fields=list(FIELDS)).columns
            if writer is None:
                crs = vectors.crs
                writer = stack.enter_context(VectorWriter(layer, crs, FIELDS))
            writer.write(vectors.polygons, {name: values[vectors.features] for name, values in columns.items()})
    ledger.finish([layer], key)


def _set_aside(layer: Path) -> None:
    kept = layer.with_suffix(f".before-{time.time_ns()}{layer.suffix}")
    for suffix in _SHAPEFILE_PARTS if layer.suffix.lower() == ".shp" else [layer.suffix]:
        if layer.with_suffix(suffix).exists():
            layer.with_suffix(suffix).rename(kept.with_suffix(suffix))
    log.warning("%s held other polygons, so it is kept as %s.", layer, kept.name)
