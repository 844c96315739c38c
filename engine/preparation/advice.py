"""The lines of a config that train on a prepared folder."""

import logging
from typing import Any

from engine.preparation.folder import Folder
from engine.preparation.indexes import Row, index_name, rows_of
from engine.preparation.recipe import Recipe
from engine.preparation.records import BOXES, IMAGE, POLYGONS, TRAIN, VAL
from engine.starter.findings import Because
from engine.starter.writing import ConfigText
from imagery.classes import Classes
from imagery.soft_targets import SOFT

log = logging.getLogger(__name__)

# The first dataset whose column every tile has.
DATASETS = {
    POLYGONS: Because("imagery.InstanceSegmentationDataset", "ObjectDetectionDataset for a detector of boxes"),
    BOXES: "imagery.ObjectDetectionDataset",
    SOFT: Because("imagery.FrameFieldSegmentationDataset", "SegmentationDataset for a model without a frame field"),
}


def config_lines(folder: Folder, index: str, classes: Classes, recipe: Recipe) -> str:
    columns = _shared_columns(rows_of(folder, index), index)
    target = next((DATASETS[column] for column in DATASETS if column in columns), "imagery.SegmentationDataset")
    splits = [split for split in (TRAIN, VAL) if rows_of(folder, index, split)]
    blocks: dict[str, Any] = {}
    for split in splits:
        path = folder.path / index_name(index, split if VAL in splits else None)
        block = {
            "_target_": target,
            "input_csv_path": str(path),
            "root_dir": None if path.parent == folder.path else str(folder.path),
            "classes": dict(zip(classes.label_values, classes.names, strict=True)),
            "nodata": recipe.nodata,  # The model must know it, to predict on the scenes.
        }
        blocks[f"{split}_dataset"] = {key: value for key, value in block.items() if value is not None}
    return ConfigText([], blocks).text.strip()


def _shared_columns(rows: list[Row], index: str) -> set[str]:
    kinds = [set(columns) - {IMAGE} for columns in {tuple(tile.columns) for _, tile in rows}]
    shared = set.intersection(*kinds)
    if partial := sorted(set.union(*kinds) - shared):
        log.warning(
            "Only some tiles of %s have %s. Prepare all its scenes with the same options.", index, ", ".join(partial)
        )
    return shared
