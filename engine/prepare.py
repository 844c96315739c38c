"""`mansard prepare`: from scenes and their labels to tiles, masks and a CSV index."""

import argparse
import logging
import shlex
import time
from dataclasses import fields
from typing import TYPE_CHECKING

from engine.cli import command
from engine.data_options import SHARED_KEYS, add_data_options, classes_from, naming_options, require_images_first
from engine.machine import keep_freed_memory, rare_garbage_collection
from engine.preparation.recipe import DEFAULT_INDEX, MASKS, OBJECT_FORMATS, Recipe
from engine.starter.findings import DETECTION, INSTANCES, counted

if TYPE_CHECKING:
    from engine.preparation import Report

log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    description = (
        "Cut scenes and their labels into tiles and masks, list them in index.csv, and split them by place into "
        "train.csv and val.csv. Run it again to go on, or to add more scenes."
    )
    usage = "mansard prepare IMAGES... LABELS --output DIR [options]"
    parser = argparse.ArgumentParser("mansard prepare", usage, description)
    parser.add_argument("images", metavar="IMAGES", nargs="+", help="rasters, folders or patterns")
    parser.add_argument("labels", metavar="LABELS", help="vectors or class rasters: a file, folder, pattern or table")
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write to")

    group = parser.add_argument_group("what to write")
    add = group.add_mutually_exclusive_group().add_argument
    add("--tile-size", type=int, default=Recipe.tile_size, metavar="PX", help="a tile's side (default: %(default)s)")
    add("--no-tiling", dest="tile_size", action="store_const", const=None, help="the images are tiles already")
    add = group.add_argument
    masks = f"of {', '.join(MASKS)} (default: all for one class of objects, or else polygon, which holds the classes)"
    add("--masks", nargs="+", choices=MASKS, metavar="KIND", help=masks)
    objects = "also list the objects: `boxes` or `polygons` as JSON for each tile, `coco` as COCO JSON for each split"
    add("--objects", nargs="+", choices=OBJECT_FORMATS, default=(), metavar="FORMAT", help=objects)
    share = "of the ground, for val.csv (default: %(default)s). With 0 there is no split"
    add("--validation", type=float, default=Recipe.validation, metavar="SHARE", help=share)
    add("--seed", type=int, default=0, help="chooses the places to validate on")
    add("--pixel-size", type=float, metavar="METRES", help="resample the images")
    add("--index", default=DEFAULT_INDEX, metavar="CSV", help="the index's path from DIR (default: %(default)s)")
    add("--overwrite", action="store_true", help="also redo the tiles that are up to date")
    add("--workers", type=int, metavar="N", help="processes (default: one for each core)")

    add = add_data_options(parser).add_argument
    add("--ignore", metavar="FILE", help="polygons of ground to leave out")
    add("--min-area", type=float, default=0, metavar="PX", help="leave out polygons of fewer square pixels")
    add("--no-cloud-mask", dest="cloud_mask", action="store_false", help="keep what a product's cloud mask hides")
    return parser


@command
def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    started = time.monotonic()
    args.classes = classes_from(args.classes)
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in fields(Recipe)})

    keep_freed_memory()
    with rare_garbage_collection(), naming_options((*SHARED_KEYS, "ignore")):
        from engine.preparation import prepare

        require_images_first([*args.images, args.labels])
        options = {"index": args.index, "workers": args.workers, "overwrite": args.overwrite}
        report = prepare(args.images, args.labels, args.output, recipe, **options)
    _summarize(report, recipe, time.monotonic() - started)
    return 0


def _summarize(report: "Report", recipe: Recipe, seconds: float) -> None:
    kept = f", and kept {report.tiles - report.made:,} as up to date" if report.made < report.tiles else ""
    log.info("Made %s in %.1f s%s.", counted(report.made, "tile"), seconds, kept)
    train, val, unused = (report.splits.get(split, 0) for split in ("train", "val", "unused"))
    between = f" Another {unused} would share ground between the two, and serve neither." if unused else ""
    log.info("%s lists %s for training and %d for validation.%s", report.index, counted(train, "tile"), val, between)
    if recipe.validation and not val:
        log.warning("There are too few places to validate on. Add scenes, or choose a smaller --tile-size.")
    log.info("Look at %s to see that the labels lie on the imagery.", report.contact_sheet)
    if train and report.index == report.contact_sheet.with_name(DEFAULT_INDEX):
        words = ["mansard", "init", str(report.index.parent)]
        words += ["--task", DETECTION if set(recipe.objects) == {"boxes"} else INSTANCES] * bool(recipe.objects)
        words += [f"--nodata={recipe.nodata}"] * (recipe.nodata is not None)
        log.info("To write a config for these tiles, run: %s", shlex.join(words))
    log.info("A config of your own needs these lines:\n")
    print(report.advice)


if __name__ == "__main__":
    raise SystemExit(main())
