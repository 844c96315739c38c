"""Which kind of data the command's paths name."""

import os
from collections.abc import Iterable
from pathlib import Path

from engine.starter.findings import CLASSIFICATION, Because, Findings
from engine.starter.listings import class_folders, look_at_class_folders, look_at_coco, look_at_index
from engine.starter.scenes import Keys, look_at_scenes
from imagery import DataError, find_rasters
from imagery.annotations import read_json
from imagery.paths import suffix_of

# The names under which a folder may hold the parts of a dataset.
SPLITS = {
    "train_dataset": ("train", "training", "train.csv"),
    "val_dataset": ("val", "valid", "validation", "val.csv"),
    "test_dataset": ("test", "testing", "test.csv"),
}
IMAGES, LABELS = ("images", "image", "img", "imgs"), ("labels", "label", "masks", "mask", "gt", "annotations")
INDEX = ("index.csv",)
SELECTING = "layer", "where", "class_field", "area"
READING = "selected_bands", "nodata", "classes", "ignore_index"
OPTIONS = {  # Those that each kind of dataset takes.
    "scenes": (*READING, *SELECTING),
    "a CSV index": READING,
    "a COCO file": READING[:3],
    "class folders": READING[:1],
}


def look_at(paths: list[str], task: str | None, keys: Keys) -> Findings:
    """`paths` are images and then their labels, or one thing that holds both. `keys` are the user's dataset keys."""
    splits = {key: path for key, names in SPLITS.items() if _is_one_folder(paths) and (path := _child(paths[0], names))}
    if "train_dataset" not in splits:
        return _look_at_one(_parts(paths), task, keys)
    data = _look_at_one(_parts([splits.pop("train_dataset")]), task, keys)
    # Classes, bands and pixel size follow the training set's by themselves.
    shared = {key: each.value if isinstance(each, Because) else each for key, each in data.dataset.items()}
    shared = {key: value for key, value in shared.items() if key in ("_target_", *SELECTING)}
    for key, path in splits.items():
        places = _places(_parts([path]))
        if list(places) != ["images"] and places.keys() <= data.dataset.keys():  # A test folder often has no labels.
            data.held_out[key] = shared | places
        if "input_csv_path" not in places:
            data.inputs = [places.get("images", path)]
    return data


def _parts(paths: list[str]) -> list[str]:
    """What a folder stands for: its index, its images and labels, or itself."""
    if not _is_one_folder(paths):
        return paths
    index, images, labels = (_child(paths[0], names) for names in (INDEX, IMAGES, LABELS))
    return [index] if index else [images, labels] if images and labels else paths


def _places(parts: list[str]) -> dict[str, str]:
    if _is_one_folder(parts):
        return {"root_dir" if class_folders(parts[0]) else "images": parts[0]}
    return dict(zip(("images", "labels") if parts[1:] else ("input_csv_path",), parts, strict=True))


def _look_at_one(paths: list[str], task: str | None, keys: Keys) -> Findings:
    *images, labels = paths
    if _is_one_folder(paths):
        _check_options("class folders", None, keys)
        return look_at_class_folders(labels, task, keys)
    is_index = suffix_of(labels) == ".csv"
    if is_index or _is_coco(labels):
        _check_options("a CSV index" if is_index else "a COCO file", task, keys)
        if images and not _is_one_folder(images):
            raise DataError(f"{labels} lists its images. Give it alone, or after the folder where its paths start.")
        keys = keys | {"root_dir": images[0]} if images else keys
        return (look_at_index if is_index else look_at_coco)(labels, task, keys)
    if not images:
        find_rasters(labels)  # A mistyped name is the likelier mistake.
        raise DataError(f"Give the images first and then their labels, not only {labels}")
    _check_options("scenes", task, keys)
    return look_at_scenes(images, labels, task, keys)


def _is_one_folder(paths: list[str]) -> bool:
    return len(paths) == 1 and os.path.isdir(paths[0])


def _child(folder: str, names: Iterable[str]) -> str | None:
    found = {name.casefold(): name for name in os.listdir(folder)}
    return next((str(Path(folder, found[name])) for name in names if name in found), None)


def _is_coco(path: str) -> bool:
    content = read_json(path) if suffix_of(path) == ".json" and os.path.isfile(path) else None
    return isinstance(content, dict) and "annotations" in content


def _check_options(kind: str, task: str | None, keys: Keys) -> None:
    if task == CLASSIFICATION:
        raise DataError("For classification, give only a folder that holds a folder of pictures for each class.")
    if unused := [key for key in keys if key not in OPTIONS[kind]]:
        raise DataError(f"--{unused[0].replace('_', '-')} has no meaning for {kind}.")
