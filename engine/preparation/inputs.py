"""The sites and classes of a run, found as `SceneDataset` finds them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from engine.preparation.folder import Folder
from engine.preparation.recipe import Recipe
from engine.preparation.records import FOLDERS, IMAGE
from engine.starter.polygons import Attributes, cover_the_ground
from imagery import DataError, Source, open_raster
from imagery.catalogue import Catalogue
from imagery.classes import Classes, Numbering, as_value, some
from imagery.labelled_scenes import LabelledScenes
from imagery.labels import Query, VectorLabels
from imagery.places import File
from imagery.sites import Site
from imagery.survey import Survey

WINDOWS_FOR_NAMED_CLASSES = 256  # They only have to tell what 255 means.
WINDOWS_FOR_COVER = 16


def without_outputs(sources: list[Source], folder: Folder) -> list[Source]:
    """A folder of images may hold the output folder, or be it."""
    root, ours = os.path.realpath(folder.path), folder.own_files()
    mask_folders = set(FOLDERS.values()) - {FOLDERS[IMAGE]}
    names = [within(root, source.path) or "" for source in sources]
    is_output = [name in ours or name.partition("/")[0] in mask_folders for name in names]
    if all(is_output):
        raise DataError(f"The images are all outputs of an earlier run into {folder.path}. Choose another folder.")
    return [source for source, skipped in zip(sources, is_output, strict=True) if not skipped]


def within(root: str, path: str) -> str | None:
    """A file's path from a real folder that holds it."""
    real, prefix = os.path.realpath(path), os.path.join(root, "")
    return real.removeprefix(prefix).replace(os.sep, "/") if real.startswith(prefix) else None


def find_sites(images: Iterable[Source], labels: File | Sequence[File], recipe: Recipe, folder: Folder) -> Catalogue:
    query = Query(recipe.layer, recipe.where, recipe.class_field)
    scenes = LabelledScenes(images, labels, query, recipe.area, recipe.ignore)
    root, ours = os.path.realpath(folder.path), folder.own_files()
    if outputs := [file for file in scenes.label_files if within(root, file) in ours]:
        raise DataError(f"The labels {outputs[0]} are an output of an earlier run into {folder.path}.")
    if recipe.min_area and not scenes.has_vectors:
        raise ValueError(f"min_area is for vector labels, but {scenes.label_files[0]} is a raster")
    open_image = partial(open_raster, nodata=recipe.nodata, cloud_mask=recipe.cloud_mask, expand_palette=True)
    return scenes.find_sites(open_image, whole=True).then(partial(_as_asked, recipe))


def _as_asked(recipe: Recipe, site: Site) -> Site:
    image, labels = site.image, site.labels
    if recipe.pixel_size is not None:
        image = image.at_pixel_size(recipe.pixel_size)
        labels = labels.on(image.grid)
    if recipe.min_area and isinstance(labels, VectorLabels):
        labels = replace(labels, min_area=recipe.min_area)
    return site if labels is site.labels else replace(site, image=image, labels=labels)


def find_classes(found: Catalogue, recipe: Recipe, earlier: tuple[Classes, Classes] | None) -> tuple[Classes, Classes]:
    """As `Survey.classes`. `earlier` are those of the folder's other scenes: a value means one thing in all masks."""
    has_values = recipe.class_field or not isinstance(found.sites[0].labels, VectorLabels)
    if not (has_values or recipe.classes or earlier):
        _refuse_land_cover(found, recipe)
    survey = Survey(found, None if has_values and recipe.classes is None else WINDOWS_FOR_NAMED_CLASSES)
    numbering = Numbering(recipe.classes, recipe.ignore_index)
    if earlier and recipe.classes is None:
        known = {*earlier[0].indices, 255, as_value(recipe.ignore_index)}
        if all(values <= known for values in survey.values().values()):
            numbering = replace(numbering, training=earlier)
    stated, assumed = survey.classes(numbering, for_objects=bool(recipe.objects))
    if earlier and _legend(stated) != _legend(earlier[0]):
        raise DataError(
            f"These labels have the classes {_legend(stated)}, but the folder's other scenes have "
            f"{_legend(earlier[0])}. Prepare all of them in one run, or choose another folder."
        )
    return stated, assumed


def _refuse_land_cover(found: Catalogue, recipe: Recipe) -> None:
    """Without its field of classes, it would be drawn as one object that fills every tile."""
    if cover_the_ground(found, WINDOWS_FOR_COVER):
        attributes = Attributes(found.sites, Query(recipe.layer, recipe.where))
        if fields := attributes.candidates(any_name=True):
            raise DataError(
                f"{attributes.ask_which(fields)} If all the polygons are of one class, name it under `classes`."
            )


def _legend(classes: Classes) -> str:
    return some([f"{value}={name}" for value, name in zip(classes.label_values, classes.names, strict=True)], 255)
