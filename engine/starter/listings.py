"""A look at data that lists itself: a CSV index, a COCO file, or a folder for each class."""

from pathlib import Path

import numpy as np

from engine.starter.findings import BUILDINGS, CLASSIFICATION, DETECTION, INSTANCES, LAND_COVER, Findings
from engine.starter.scenes import Keys, image_opener, look_at_sites, measure, tagged_names
from imagery import DataError, open_classes
from imagery.annotations import Annotation, read_annotations
from imagery.catalogue import Catalogue
from imagery.coco import read_coco
from imagery.labels import RasterLabels
from imagery.paths import is_hidden
from imagery.pictures import measure_pictures
from imagery.preprocessing import evenly_spaced
from imagery.sites import Site
from imagery.sources import scenes_inside
from imagery.tile_index import locate, read_index, start_folders

SAMPLED_TILES = 32
MASKS, OUTLINES = ("mask", "polygon_mask"), ("boundary_mask", "crossfield_mask")
OBJECT_LISTS = "polygon_lists", "bounding_boxes"
INDEX_DATASETS = {
    BUILDINGS: "imagery.FrameFieldSegmentationDataset",
    LAND_COVER: "imagery.SegmentationDataset",
    DETECTION: "imagery.ObjectDetectionDataset",
    INSTANCES: "imagery.InstanceSegmentationDataset",
}


def look_at_index(path: str, task: str | None, keys: Keys) -> Findings:
    rows = read_index(path, {"image": ["image"]}, (*MASKS, *OUTLINES, *OBJECT_LISTS), keys.get("root_dir"))
    mask, outline, listing = (next((c for c in kind if c in rows[0]), None) for kind in (MASKS, OUTLINES, OBJECT_LISTS))
    if mask and outline:
        chosen, reason = BUILDINGS, f"the index has a `{outline}`"
    elif mask:
        chosen, reason = LAND_COVER, "the index lists masks of classes"
    else:
        chosen, reason = INSTANCES if listing == OBJECT_LISTS[0] else DETECTION, f"the index has `{listing}`"
    task = task or chosen
    column, wanted = (mask, MASKS) if task in (BUILDINGS, LAND_COVER) else (listing, OBJECT_LISTS)
    if not column:
        raise DataError(f"{path} has no labels for {task}: it needs the column `{'` or `'.join(wanted)}`.")
    first_mask = rows[0][mask] if mask else None
    rows = read_index(path, {"image": ["image"], "labels": [column]}, (), keys.get("root_dir"))
    dataset = {"_target_": INDEX_DATASETS[task], "input_csv_path": path} | keys
    images = [row["image"] for row in rows]
    if column == listing:
        if first_mask and (names := tagged_names(open_classes(first_mask))):
            dataset = {**dataset, "classes": names} | keys
        objects = [each for row in evenly_spaced(rows, SAMPLED_TILES) for each in read_annotations(row["labels"])[0]]
        return _look_at_objects(task, reason, dataset, images, objects)

    def open_site(number: int) -> Site:
        image = image_opener(keys)(images[number])
        return Site(image, RasterLabels(open_classes(rows[number]["labels"], image, keep_nodata=True)))

    return look_at_sites(Catalogue.of(images, open_site, None), task, reason, dataset, images[:1])


def look_at_coco(path: str, task: str | None, keys: Keys) -> Findings:
    if task not in (None, DETECTION, INSTANCES):
        raise DataError(f"{path} is a COCO file, so --task is {DETECTION} or {INSTANCES}.")
    _, listed = read_coco(path)
    folders = start_folders(path, keys.get("root_dir"))
    outlined = any(entry.get("segmentation") for image in listed for entry in image.entries)
    sampled = evenly_spaced([image for image in listed if image.entries], SAMPLED_TILES)
    return _look_at_objects(
        task or (INSTANCES if outlined else DETECTION),
        f"the COCO file has {'outlines' if outlined else 'only boxes'}",
        {"_target_": "imagery.CocoDataset", "annotations": path} | keys,
        [locate(image.file_name, folders, path) for image in listed],
        [each for image in sampled for each in image.annotations()],
    )


def _look_at_objects(task: str, reason: str, dataset: Keys, images: list[str], objects: list[Annotation]) -> Findings:
    if not objects:
        raise DataError(f"{dataset.get('annotations') or dataset['input_csv_path']} lists no objects.")
    rasters = list(map(image_opener(dataset), evenly_spaced(images, SAMPLED_TILES)))
    sizes = np.array([(raster.height, raster.width) for raster in rasters])
    pixels, side = float(sizes.prod(axis=1).mean() * len(images)), float(np.median(sizes.min(axis=1)))
    data = Findings(task, reason, dataset, images[:1], len(images), measure(rasters), pixels, side)
    data.object_side = float(np.median([each.shape.envelope.area for each in objects])) ** 0.5
    return data


def class_folders(root: str) -> list[Path]:
    return sorted(path for path in Path(root).iterdir() if path.is_dir() and not is_hidden(path))


def look_at_class_folders(root: str, task: str | None, keys: Keys) -> Findings:
    found = {folder.name: sources for folder in class_folders(root) if (sources := scenes_inside(str(folder)))}
    if len(found) < 2 or task not in (None, CLASSIFICATION):
        raise DataError(
            f"{root} needs LABELS after it: a vector file, class rasters or a PostGIS table. "
            "Only for classification is a folder enough, if it holds a folder of pictures for each class."
        )
    sources = [source for each in found.values() for source in each]
    imagery = measure_pictures(sources, keys.get("selected_bands"))
    assert imagery.size
    dataset = {"_target_": "imagery.ClassFolders", "root_dir": root}
    dataset |= {"bands": keys["selected_bands"]} if "selected_bands" in keys else {}
    pixels = len(sources) * imagery.size[0] * imagery.size[1]
    shares = {name: len(each) / len(sources) for name, each in found.items()}
    reason = "there is a folder of pictures for each class"
    return Findings(CLASSIFICATION, reason, dataset, [root], len(sources), imagery, pixels, min(imagery.size), shares)
