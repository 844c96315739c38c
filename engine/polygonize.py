"""Turn saved maps, or anyone's mask or probability raster, into polygons."""

import argparse
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from engine.cli import command
from imagery.redaction import redact

if TYPE_CHECKING:
    import numpy as np

    from imagery import Grid, Raster

log = logging.getLogger(__name__)

SURVEY_BLOCK = 2048


@command
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mansard polygonize", description=__doc__)
    add = parser.add_argument
    add("maps", help="maps from `predict --maps`, or a raster with a mask, probabilities or classes")
    add("--output", "-o", required=True, metavar="FILE", help="a .gpkg, .geojson, .shp or .fgb, or a PostGIS table")
    methods = "walls", "asm", "acm", "simple", "classes"
    add("--method", choices=methods, default="walls", help="default: walls; `classes` outlines a land-cover map")
    add("--threshold", type=float, help="the probability above which a pixel is inside (default: 0.5)")
    add("--min-area", type=float, metavar="M2", help="drop smaller polygons and holes (default: 2; for classes, 0)")
    add("--band", help="read only this band: its name, or its number from 1")
    add("--value", type=float, help="outline the pixels that have this value")
    add("--full-scale", type=float, metavar="VALUE", help="the value that means a probability of 1, such as 100")
    add("--nodata", type=float, help="the value that means no data, in place of what the file declares")
    add("--class-name", metavar="NAME", help="what to call the objects (default: building)")
    options = vars(parser.parse_args(argv))
    count = polygonize_file(**options)
    log.info("Wrote %s polygon%s to %s", f"{count:,}", "s" * (count != 1), redact(options["output"]))
    return 0


def polygonize_file(
    maps: str | os.PathLike[str],
    output: str | os.PathLike[str],
    method: str = "walls",
    *,
    threshold: float | None = None,
    min_area: float | None = None,
    band: str | int | None = None,
    value: float | None = None,
    full_scale: float | None = None,
    nodata: float | None = None,
    class_name: str | None = None,
) -> int:
    """Do what the command does, and return the number of polygons."""
    from rich.console import Console
    from rich.progress import Progress

    from callbacks.polygon_writer import MapSource, write_polygons
    from imagery import DataError, open_raster
    from imagery.postgis import SceneKey
    from polygonizers import make_method

    for_objects = {"threshold": threshold, "value": value, "full-scale": full_scale, "class-name": class_name}
    if method == "classes" and (given := [name for name, option in for_objects.items() if option is not None]):
        raise ValueError(f"--{given[0]} doesn't apply to --method classes")
    fitter = make_method(method, **{} if threshold is None else {"threshold": threshold})
    if min_area is not None:
        fitter.min_area = min_area
    bands = None if band is None else [int(band) if str(band).isdecimal() else band]
    raster = open_raster(os.fspath(maps), bands, nodata=nodata)
    if any(Path(output).resolve() == Path(file).resolve() for file in raster.source.files):
        raise ValueError(f"{output} is part of the input")
    if raster.crs is None and fitter.finds_objects:
        log.warning("%s has no CRS, so its pixels are taken to be 0.3 m wide", raster.name)

    source: MapSource = raster
    if fitter.finds_objects and (raster.count == 1 or value is not None or full_scale is not None):
        source = _as_probability(raster, value, full_scale)
    elif fitter.finds_objects and "interior" not in raster.band_names:
        raise DataError(
            f"{raster.name} has the bands {', '.join(raster.band_names)}, and none is named 'interior': "
            "choose one with --band, or use --method classes if each is the probability of a class"
        )
    names = {1: class_name or "building"} if fitter.finds_objects else _class_names(raster)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Polygonizing", total=raster.height)
        try:
            count = write_polygons(
                source, output, fitter, names, lambda rows: bar.update(task, completed=rows), SceneKey.of(raster)
            )
        except ValueError as error:
            error.add_note(f"while polygonizing {raster.name}")
            raise
    if not count and raster.count == 1 and raster.bands[0].nodata == 255 and not _class_names(raster):
        log.warning("%s has 255 as its nodata value. If 255 marks the objects, give --nodata 0", raster.name)
    return count


@dataclass(frozen=True)
class _Probability:
    """A lone band, brought to the range from 0 to 1."""

    raster: "Raster"
    full_scale: float = 1.0
    value: float | None = None
    nodata_is_background: bool = False
    band_names = ("interior",)

    @property
    def grid(self) -> "Grid":
        return self.raster.grid

    def read(self, row: int, col: int, height: int, width: int) -> "np.ndarray":
        import numpy as np

        values = self.raster.read(row, col, height, width)
        if self.value is not None:
            return np.where(np.isnan(values), values, values == self.value)
        return (np.nan_to_num(values) if self.nodata_is_background else values) / self.full_scale


def _as_probability(raster: "Raster", value: float | None, full_scale: float | None) -> _Probability:
    from imagery import DataError
    from polygonizers.maps import find_full_scale

    if raster.count > 1:
        raise DataError(f"{raster.name} has {raster.count} bands: for --value or --full-scale, choose one with --band")
    if full_scale is not None and not full_scale > 0:
        raise ValueError(f"--full-scale must be above 0, not {full_scale:g}")
    if value is not None or full_scale is not None:
        return _Probability(raster, full_scale or 1, value)
    blocks = [
        (row, col, min(SURVEY_BLOCK, raster.height - row), min(SURVEY_BLOCK, raster.width - col))
        for row in range(0, raster.height, SURVEY_BLOCK)
        for col in range(0, raster.width, SURVEY_BLOCK)
    ]
    try:
        full_scale, is_uniform = find_full_scale(raster.read(*block) for block in blocks)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(
            f"{raster.name}: {error}. Pick one class with --value, outline all with --method classes, "
            "give the value that means certain with --full-scale, or the one that means no data with --nodata"
        ) from None
    if full_scale != 1:
        log.info("%s: reading %g as a probability of 1", raster.name, full_scale)
    # Many tools tag a mask's background as nodata.
    return _Probability(raster, full_scale, nodata_is_background=is_uniform)


def _class_names(raster: "Raster") -> dict[int, str] | None:
    """The names of the bands, or those that `predict` stores with a class map."""
    from imagery import open_classes

    if raster.count > 1:
        return dict(enumerate(raster.band_names))
    tags = open_classes(raster.source).tags if len(raster.scene.bands) == 1 else {}
    numbers = {key: key.removeprefix("CLASS_") for key in tags if key.startswith("CLASS_")}
    return {int(number): tags[key] for key, number in numbers.items() if number.lstrip("-").isdecimal()} or None


if __name__ == "__main__":
    raise SystemExit(main())
