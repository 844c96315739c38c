"""A look at imagery with vector or raster labels."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from engine.starter.findings import BUILDINGS, LAND_COVER, Because, Findings
from engine.starter.polygons import Attributes, Shapes, cover_the_ground
from imagery import IGNORE, DataError, Preprocessing, Raster, open_raster
from imagery.catalogue import Catalogue
from imagery.class_rasters import ClassRaster
from imagery.classes import FOREGROUND, Classes, Numbering, Value, in_order, some
from imagery.labelled_scenes import LabelledScenes
from imagery.labels import Query, RasterLabels
from imagery.places import choose_blocks
from imagery.preprocessing import evenly_spaced
from imagery.sites import Site
from imagery.survey import Survey

WINDOWS_FOR_VALUES, WINDOWS_FOR_SHARES, WINDOWS_FOR_SPLITS, WINDOWS_FOR_BORDERS = 1024, 128, 64, 32
SAMPLED_IMAGES, SEEDS_TRIED = 16, 8
BUILDING_SIDE, LARGEST_BUILDING_SIDE = 48, 96  # Pixels. Past the second, a crop would show too little of a street.
BLANK_BLOCK = 16
NO_VALIDATION = 0.75  # As a split's unfairness: only a class that training lacks is worse.

Keys = dict[str, Any]  # Of a dataset's block.


def image_opener(keys: Keys) -> Callable[..., Raster]:
    return partial(open_raster, bands=keys.get("selected_bands"), nodata=keys.get("nodata"), expand_palette=True)


def look_at_scenes(images: list[str], labels: str, task: str | None, keys: Keys) -> Findings:
    def find(query: Query) -> tuple[LabelledScenes, Catalogue]:
        scenes = LabelledScenes(images, labels, query, keys.get("area"))
        return scenes, scenes.find_sites(image_opener(keys))

    query = Query(keys.get("layer"), keys.get("where"), keys.get("class_field"))
    scenes, found = find(query)
    dataset: Keys = {
        "_target_": "imagery.SceneDataset",
        "images": images if images[1:] else images[0],
        "labels": labels,
    }
    # A folder that also holds the labels can't be predicted as a whole.
    inputs = [scenes.images[0].path] if scenes.had_labels_among_images else images
    if not scenes.has_vectors:
        return look_at_sites(found, task or LAND_COVER, "the labels are class rasters", dataset | keys, inputs)

    shapes, attributes = Shapes.on(found.sites), Attributes(found.sites, query)
    chosen, reason, field = LAND_COVER, f"`{query.field}` holds the polygons' classes", query.field
    if not field:
        chosen, reason, field = _judge(found, shapes, attributes, task)
        found = find(replace(query, field=field))[1] if field else found
    if field:
        gaps = "ground between the polygons is ignored, unless a class is named background"
        dataset |= keys | {"class_field": Because(field, gaps)}
    else:
        dataset |= {"classes": ["building" if chosen == BUILDINGS else FOREGROUND]} | keys
        if "area" not in keys:
            hint = "if only some districts are labelled, give them as `area`"
            dataset["labels"] = Because(labels, hint)
    data = look_at_sites(found, task or chosen, reason, dataset, inputs, attributes.names(field) if field else {})
    data.object_side = shapes.side if data.task != LAND_COVER else 0
    if data.task == BUILDINGS and shapes.side > LARGEST_BUILDING_SIDE and data.imagery.pixel_size:
        _coarsen(data, data.imagery.pixel_size)
    return data


def _judge(found: Catalogue, shapes: Shapes, attributes: Attributes, task: str | None) -> tuple[str, str, str | None]:
    """The task, the reason for it, and the class field."""
    covering = cover_the_ground(found, WINDOWS_FOR_SHARES)
    fields = attributes.candidates(any_name=covering or task == LAND_COVER)
    if task == BUILDINGS or (task != LAND_COVER and shapes.are_buildings and not (covering and fields)):
        others = "".join(f" (--class-field {field} would map their kinds instead)" for field in fields[:1])
        return BUILDINGS, f"the polygons are small and have square corners{others}", None
    if len(fields) > 1:
        raise DataError(attributes.ask_which(fields))
    if fields:
        return LAND_COVER, f"the polygons have classes, in `{fields[0]}`", fields[0]
    return LAND_COVER, "the polygons are of one kind, and not like buildings (--task buildings says they are)", None


def look_at_sites(
    found: Catalogue, task: str, reason: str, dataset: Keys, inputs: list[str], names: dict[Value, str] | None = None
) -> Findings:
    """Learn the imagery and the classes, and refuse what training would refuse."""
    imagery = measure([site.image for site in found.sites])
    labels, survey = found.sites[0].labels, Survey(found, WINDOWS_FOR_SHARES)
    numbering = Numbering(dataset.get("classes"), dataset.get("ignore_index"))
    classes = Survey(found, WINDOWS_FOR_VALUES).classes(numbering)[1]
    if "classes" not in dataset:
        named = tagged_names(labels.raster) if isinstance(labels, RasterLabels) else names or {}
        spec = {value: named.get(value) or _name_of(classes, value) for value in in_order(classes.indices)}
        if isinstance(labels, RasterLabels) and 255 in spec and not _holds(survey, 255) and spec[255] == "ignore":
            del spec[255]
        classes = Survey(found, WINDOWS_FOR_SHARES).classes(replace(numbering, spec=spec))[1]
        dataset = dataset | {"classes": Because(spec, "label value: name. Rename them, merge them, or write `ignore`")}
    if task == BUILDINGS and not classes.binary:
        raise DataError(
            f"Buildings are one class, but {labels.name} has {some(classes.names)}. Use --task land-cover, or under "
            "`classes` give the buildings' values one name, and the others `background` or `ignore`."
        )
    survey.vet(classes)
    if "nodata" not in dataset and _has_black_border(survey):
        dataset = dataset | {"nodata": Because(0, "the imagery has solid black parts, and doesn't declare them")}

    pixels = _class_pixels(found, classes, WINDOWS_FOR_SHARES)
    if not pixels.any():
        raise DataError(f"No pixel of {found.sites[0].image.name} has both data and a label.")
    sides = [min(bottom - top, right - left) for top, left, bottom, right in map(Site.extent, found.sites)]
    shares = dict(zip(classes.names, (pixels / pixels.sum()).tolist(), strict=True))
    data = Findings(
        task, reason, dataset, inputs, found.count, imagery, pixels.sum().item(), float(np.median(sides)), shares
    )
    if found.is_whole:  # Among more tiles than were opened, any split is fair.
        data.fairest_seed = partial(_fairest_seed, found, classes, pixels)
    return data


def _class_pixels(found: Catalogue, classes: Classes, windows: int) -> np.ndarray:
    """Those with data on all the ground, estimated from a sample of it."""
    survey = Survey(found, windows)
    counts = survey.counts(classes, with_imagery=True)
    masks = (site.outside(window) for site, window in survey.windows)
    outside = sum(int(mask.sum()) for mask in masks if mask is not None)
    return counts[: len(classes.names)] / max(counts.sum() - outside, 1) * found.area * found.count


def _fairest_seed(found: Catalogue, classes: Classes, totals: np.ndarray, share: float) -> int:
    """A few random blocks may hold all of a rare class, or nothing but nodata."""

    def unfairness(seed: int) -> float:
        held_out = _class_pixels(found.then(choose_blocks(found.sites, share, seed).keep), classes, WINDOWS_FOR_SPLITS)
        return np.abs(held_out[totals > 0] / totals[totals > 0] - share).max() if held_out.any() else NO_VALIDATION

    tried = {}
    for seed in range(SEEDS_TRIED):
        tried[seed] = unfairness(seed)
        if tried[seed] < share / 2:
            break
    return min(tried, key=tried.__getitem__)


def measure(images: list[Raster]) -> Preprocessing:
    kinds = {image.count: image for image in images}
    try:
        return Preprocessing.measure([*evenly_spaced(images, SAMPLED_IMAGES), *kinds.values()])
    except DataError as error:
        if len(kinds) == 1:
            raise
        listed = ", ".join(f"{image.name} has {count}" for count, image in kinds.items())
        raise DataError(f"The images differ in their bands: {listed}. Name only those to train on.") from error


def tagged_names(raster: ClassRaster) -> dict[Value, str]:
    """As `mansard prepare` and `mansard predict` write them."""
    tags = {key.removeprefix("CLASS_"): name for key, name in raster.tags.items() if re.fullmatch(r"CLASS_-?\d+", key)}
    return {int(value): tags[value] for value in sorted(tags, key=int)}


def _name_of(classes: Classes, value: Value) -> str:
    return "ignore" if classes.indices[value] == IGNORE else classes.names[classes.indices[value]]


def _holds(survey: Survey, value: Value) -> bool:
    return any(value in values for values in survey.values().values())


def _has_black_border(survey: Survey) -> bool:
    """Solid blocks of 0 in every band, which no shadow gives."""
    solid, zeros, everywhere = [], 0, 0
    for site, window in evenly_spaced(survey.windows, WINDOWS_FOR_BORDERS):
        rows, cols = window.height // BLANK_BLOCK, window.width // BLANK_BLOCK
        is_zero = site.image.read(*window)[:, : rows * BLANK_BLOCK, : cols * BLANK_BLOCK] == 0
        solid += is_zero.all(axis=0).reshape(rows, BLANK_BLOCK, cols, BLANK_BLOCK).all(axis=(1, 3)).ravel().tolist()
        zeros, everywhere = zeros + is_zero.any(axis=0).sum(), everywhere + is_zero.all(axis=0).sum()
    # Except in 8-bit colour, one band's 0 would then blank a pixel.
    is_safe = (site.image.dtype == "uint8" and site.image.count <= 4) or zeros < 1.05 * everywhere
    return site.image.count >= 3 and is_safe and sum(solid) > 0.01 * len(solid)


def _coarsen(data: Findings, pixel_size: float) -> None:
    coarser = float(f"{pixel_size * data.object_side / BUILDING_SIDE:.2g}")
    data.dataset["pixel_size"] = Because(
        coarser, "metres: coarser than the imagery, so that crops hold whole buildings"
    )
    scale = pixel_size / coarser
    data.pixels, data.side, data.object_side = data.pixels * scale**2, data.side * scale, data.object_side * scale
