"""`mansard prepare`: from scenes and their labels to tiles, masks and a CSV index."""

import argparse
import logging
import time
from dataclasses import fields
from typing import TYPE_CHECKING

from engine.cli import command
from engine.machine import keep_freed_memory, rare_garbage_collection
from engine.preparation.recipe import MASKS, OBJECT_FORMATS, Recipe

if TYPE_CHECKING:
    from engine.preparation import Report

log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    description = (
        "Cut scenes and their labels into tiles, masks and a CSV index. Run it again to go on, or to add more."
    )
    parser = argparse.ArgumentParser("mansard prepare", description=description)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="rasters, folders or patterns")
    parser.add_argument("labels", metavar="LABELS", help="vectors or class rasters: a file, folder, pattern or table")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write to")

    group = parser.add_argument_group("what to write")
    add = group.add_mutually_exclusive_group().add_argument
    add("--tile-size", type=int, default=Recipe.tile_size, metavar="PX", help="a tile's side (default: %(default)s)")
    add("--no-tiling", dest="tile_size", action="store_const", const=None, help="the images are tiles already")
    add = group.add_argument
    add("--masks", nargs="+", choices=MASKS, help="default: all for one class of objects, or else polygon")
    add("--objects", nargs="+", choices=OBJECT_FORMATS, default=(), help="also list each tile's objects")
    add("--validation", type=float, default=Recipe.validation, metavar="SHARE", help="for val.csv (default: 0.2)")
    add("--seed", type=int, default=0, help="chooses the places to validate on")
    add("--pixel-size", type=float, metavar="METRES", help="resample the images")
    add("--index", default="index.csv", metavar="CSV", help="the index's path from DIR (default: %(default)s)")
    add("--overwrite", action="store_true", help="also redo the tiles that are up to date")
    add("--workers", type=int, metavar="N", help="processes (default: one for each core)")

    add = parser.add_argument_group("how to read the inputs").add_argument
    add("--layer", help="the labels' layer")
    add("--where", metavar="SQL", help="a condition on its features")
    add("--class-field", metavar="FIELD", help="the attribute that holds the class")
    add("--classes", nargs="+", metavar="VALUE=NAME", help="as in 10=building 99=ignore, or one name for all objects")
    add("--min-area", type=float, default=0, metavar="PX", help="leave out polygons of fewer square pixels")
    add("--area", metavar="FILE", help="the labelled ground: polygons, or `all` (default: the labels' extent)")
    add("--ignore", metavar="FILE", help="polygons of ground to leave out")
    add("--ignore-index", metavar="VALUE", help="a label value to leave out")
    add("--nodata", type=float, metavar="VALUE", help="the images' value for no data")
    add("--no-cloud-mask", dest="cloud_mask", action="store_false", help="keep what a product's cloud mask hides")
    return parser


@command
def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    started = time.monotonic()
    args.classes = args.classes and _classes(args.classes)
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})

    keep_freed_memory()
    with rare_garbage_collection():
        from engine.preparation import prepare

        options = {"index": args.index, "workers": args.workers, "overwrite": args.overwrite}
        report = prepare(args.images, args.labels, args.output, recipe, **options)
    _summarize(report, time.monotonic() - started)
    return 0


def _classes(words: list[str]) -> list[str] | dict[str, str]:
    if not any("=" in word for word in words):
        return words
    pairs = {value: name for value, _, name in (word.rpartition("=") for word in words) if value and name}
    if len(pairs) < len(words):
        raise ValueError(f"--classes takes each value once, as VALUE=NAME, not {' '.join(words)}")
    return pairs


def _summarize(report: "Report", seconds: float) -> None:
    kept = f", and kept {report.tiles - report.made} that are up to date" if report.made < report.tiles else ""
    log.info("Made %d tiles in %.1f s%s.", report.made, seconds, kept)
    train, val, unused = (report.splits.get(split, 0) for split in ("train", "val", "unused"))
    between = f" Another {unused} would share ground between the two, and serve neither." if unused else ""
    log.info("%s lists %d tiles for training and %d for validation.%s", report.index, train, val, between)
    log.info(
        "Look at %s to see that the labels lie on the imagery. To train, put this in a config:\n", report.contact_sheet
    )
    print(report.advice)


if __name__ == "__main__":
    raise SystemExit(main())
