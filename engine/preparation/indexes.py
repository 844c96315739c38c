"""The CSV indexes and COCO files, which are written whole from the folder's records."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, TextIO

from engine.preparation.folder import Folder
from engine.preparation.recipe import DEFAULT_INDEX
from engine.preparation.records import FOLDERS, IMAGE, POLYGONS, TRAIN, VAL, Scene, Tile
from imagery.annotations import read_annotations
from imagery.classes import Classes
from imagery.coco import coco_entry

Row = tuple[Scene, Tile]


def index_name(index: str, split: str | None, coco: bool = False) -> str:
    """index.csv goes with train.csv and train.coco.json; any other.csv with other_train.csv."""
    path = PurePath(index)
    if split:
        path = path.with_stem(split if path.name == DEFAULT_INDEX else f"{path.stem}_{split}")
    return str(path.with_suffix(".coco.json") if coco else path)


def rows_of(folder: Folder, index: str, split: str | None = None) -> list[Row]:
    rows = [(scene, tile) for scene in folder.scenes if index in scene.indexes for tile in scene.finished_tiles]
    return [(scene, tile) for scene, tile in rows if tile.split and split in (None, tile.split)]


def write_indexes(folder: Folder, indexes: Iterable[str]) -> None:
    for index in indexes:
        is_split = any(scene.validation for scene, _ in rows_of(folder, index)) or bool(rows_of(folder, index, VAL))
        for split in None, TRAIN, VAL:
            rows = rows_of(folder, index, split)
            for coco, listed in (False, rows), (True, [row for row in rows if row[0].in_coco]):
                name = index_name(index, split, coco)
                # One that is no longer wanted is kept up to date, so that it never lists what has moved or gone.
                if (listed and (is_split or not split)) or folder.has_written(name):
                    with folder.replacing(name) as draft, draft.open("w", encoding="utf-8", newline="") as file:
                        _write_coco(file, listed, folder) if coco else _write_csv(file, listed)


def _write_csv(file: TextIO, rows: list[Row]) -> None:
    used = {column for _, tile in rows for column in tile.columns}
    masks = [column for column in FOLDERS if column in used - {IMAGE}]
    writer = csv.DictWriter(file, [IMAGE, "width", "height", *masks, "split"], lineterminator="\n")
    writer.writeheader()
    for scene, tile in rows:
        writer.writerow(scene.cells(tile) | _size(tile) | {"split": tile.split})


def _size(tile: Tile) -> dict[str, Any]:
    return {"width": tile.window.width, "height": tile.window.height}


def _write_coco(file: TextIO, rows: list[Row], folder: Folder) -> None:
    """The annotations are streamed from the tiles' polygon lists, because there may be millions."""
    assert folder.classes
    images = [
        {"id": number, "file_name": scene.cells(tile)[IMAGE], **_size(tile)}
        for number, (scene, tile) in enumerate(rows, 1)
    ]
    head = json.dumps({"info": {}, "categories": _categories(folder.classes[0]), "images": images})
    file.write(f'{head[:-1]}, "annotations": [')
    for number, entry in enumerate(_annotations(rows, folder.path), 1):
        file.write(("\n" if number == 1 else ",\n") + json.dumps({"id": number, **entry}))
    file.write("]}\n")


def _categories(classes: Classes) -> list[dict[str, Any]]:
    return [{"id": value, "name": name} for value, name in zip(classes.label_values, classes.names, strict=True)][1:]


def _annotations(rows: list[Row], folder: Path) -> Iterator[dict[str, Any]]:
    for number, (_, tile) in enumerate(rows, 1):
        for shape, value, _ in read_annotations(str(folder / tile.files[POLYGONS]))[0]:
            yield {"image_id": number, "category_id": value, **coco_entry(shape, *tile.window[2:])}
