"""`mansard init`: look at the data and the machine, and write a config that suits them."""

import argparse
import itertools
import logging
import os
import shlex
from pathlib import Path

from engine.cli import command
from engine.data_options import (
    SHARED_KEYS,
    add_data_options,
    classes_from,
    naming_options,
    number_or_text,
    require_images_first,
)
from engine.files import safe_name
from engine.starter.findings import CLASSIFICATION, LAND_COVER, TASKS

DATASET_KEYS = *SHARED_KEYS, "selected_bands"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mansard init",
        usage="mansard init IMAGES [LABELS] [options]",
        description="Look at the data and this machine, and write a config that suits them.",
    )
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="IMAGES [LABELS]",
        help="rasters, folders or patterns, and then vectors, class rasters or a PostGIS table. "
        "Or, alone: a CSV index, a COCO file, a folder of class folders, or a folder with train/ and val/",
    )
    parser.add_argument("-o", "--output", metavar="YAML", type=Path, help="a new file (default: <task>.yaml)")
    parser.add_argument("--task", choices=TASKS, help="by default, what the labels look like")

    add = add_data_options(parser).add_argument
    add("--selected-bands", metavar="BAND", type=number_or_text, nargs="+", help="names, or numbers from 1")
    return parser


@command
def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(argv)
    if args.output and os.path.lexists(args.output):
        raise ValueError(f"{args.output} exists, and init replaces nothing. Choose another --output.")

    from engine.starter.hardware import Hardware
    from engine.starter.layout import look_at
    from engine.starter.recipes import make_config
    from engine.starter.writing import ConfigText

    logging.getLogger("imagery").setLevel(logging.WARNING)  # The summary says the rest.
    args.classes = classes_from(args.classes)
    keys = {key: getattr(args, key) for key in DATASET_KEYS if getattr(args, key) is not None}
    require_images_first(args.paths)
    with naming_options(DATASET_KEYS):
        data = look_at(list(map(os.path.expanduser, args.paths)), args.task, keys)
    data.reason = "--task says so" if args.task else data.reason

    hardware = Hardware.find()
    name = _free_name(safe_name(args.output.stem) if args.output else data.task, also_as_config=not args.output)
    path = args.output or Path(f"{name}.yaml")
    summary = [*data.summary(), f"Machine: {hardware}."]
    config = ConfigText(summary, {"output_dir": f"runs/{name}", **make_config(data, hardware)})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(config.text)

    inputs = [f'"${config.variables[each]}"' if each in config.variables else shlex.quote(each) for each in data.inputs]
    best, output = shlex.quote(f"runs/{name}/checkpoints/best.ckpt"), shlex.quote(f"maps/{name}")
    polygons = " --polygons" if data.task == LAND_COVER else ""
    result = "a table of classes" if data.task == CLASSIFICATION else "a GeoPackage"
    print(*config.header, sep="\n")
    print(f"\nWrote {path}. Train, and then turn these images, or any others, into {result}:\n")
    print(f"  mansard train {shlex.quote(str(path))}")
    print(f"  mansard predict {best} {' '.join(inputs)} --output {output}{polygons}")
    return 0


def _free_name(stem: str, also_as_config: bool) -> str:
    """One that no earlier run has."""
    for name in itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2))):
        if not (os.path.lexists(f"runs/{name}") or (also_as_config and os.path.lexists(f"{name}.yaml"))):
            break
    return name


if __name__ == "__main__":
    raise SystemExit(main())
