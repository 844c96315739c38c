"""The objects of a dataset's window, from whichever labels it has."""

import numpy as np
import shapely
from rasterio import features

from .annotations import AnnotationLabels
from .class_rasters import IGNORE
from .classes import BACKGROUND, Classes
from .labels import Labels, VectorLabels
from .objects import Objects, repaired, traced
from .raster_file import Window

OBJECTS = "objects"


def with_background(classes: Classes, rasters: bool) -> Classes:
    """Detectors keep class 0 for the ground between objects."""
    if classes.names[0] == BACKGROUND:
        return classes
    if rasters and classes.names[0] == "0":  # A mask's 0, which nobody has named.
        return Classes((BACKGROUND, *classes.names[1:]), classes.indices)
    indices = {value: index + (index != IGNORE) for value, index in classes.indices.items()}
    return Classes((BACKGROUND, *classes.names), indices)


def take_objects(labels: Labels, window: Window, classes: Classes, image: np.ndarray, mask: np.ndarray) -> Objects:
    """The objects on the ground that counts. The rest of `image` is blanked: a detector can't ignore pixels."""
    if isinstance(labels, VectorLabels):
        shapes = labels.objects(window, classes)
        objects = Objects.of(shapes.geometries(), shapes.values)
    elif isinstance(labels, AnnotationLabels):
        objects = labels.objects(window, classes)
    else:
        objects = _blobs(mask)
    if not (ignored := mask == IGNORE).any():
        return objects.cut_to(shapely.box(0, 0, window.width, window.height))
    np.copyto(image, np.nan, where=ignored)
    return objects.cut_to(repaired(traced(~ignored).simplify(1.0)))


def _blobs(mask: np.ndarray) -> Objects:
    """In a class raster, each connected patch of a class is an object."""
    found = list(features.shapes(mask, (mask != 0) & (mask != IGNORE)))
    return Objects.of(
        [shapely.geometry.shape(shape).simplify(0.9) for shape, _ in found], [index for _, index in found]
    )
