"""The lines of a config that train on a prepared folder."""

import json

from engine.preparation.folder import Folder
from engine.preparation.indexes import index_name, rows_of
from engine.preparation.recipe import Recipe
from engine.preparation.records import BOXES, POLYGONS, TRAIN, VAL
from imagery.classes import Classes
from imagery.soft_targets import SOFT

# The first dataset whose column was written.
DATASETS = {
    POLYGONS: "imagery.InstanceSegmentationDataset  # ObjectDetectionDataset for a detector of boxes",
    BOXES: "imagery.ObjectDetectionDataset",
    SOFT: "imagery.FrameFieldSegmentationDataset  # SegmentationDataset for a model without a frame field",
}


def config_lines(folder: Folder, index: str, columns: list[str], classes: Classes, recipe: Recipe) -> str:
    target = next((DATASETS[column] for column in DATASETS if column in columns), "imagery.SegmentationDataset")
    names = ", ".join(
        f"{value}: {_text(name)}" for value, name in zip(classes.label_values, classes.names, strict=True)
    )
    splits = [split for split in (TRAIN, VAL) if rows_of(folder, index, split)]
    lines = []
    for split in splits:
        path = folder.path / index_name(index, split if VAL in splits else None)
        lines += [f"{split}_dataset:", f"  _target_: {target}", f"  input_csv_path: {_text(path)}"]
        if path.parent != folder.path:
            lines.append(f"  root_dir: {_text(folder.path)}")
        lines.append(f"  classes: {{{names}}}")
        if recipe.nodata is not None:  # The model must know it, to predict on the scenes.
            lines.append(f"  nodata: {'.nan' if recipe.nodata != recipe.nodata else recipe.nodata}")
    return "\n".join(lines)


def _text(value: object) -> str:
    """Quoted, so that a class named `no` or `1e3` stays text."""
    return json.dumps(str(value).replace("${", "\\${"), ensure_ascii=False)
