"""What a frame-field network learns from: interior, edge, vertex and tangent, and the loss's distances and sizes."""

import math

import numpy as np
import shapely
from affine import Affine
from rasterio import features

from . import drawing
from .class_rasters import IGNORE
from .outlines import Outlines, Shapes, grown
from .raster_file import Window

FRAME_FIELD = frozenset({"gt_polygons_image", "gt_field"})
WEIGHTING = frozenset({"distances", "sizes"})

EDGE_WIDTH = 2.6  # In pixels: wide enough to part adjoining buildings, narrow enough to leave a shed its interior.
VERTEX_RADIUS = 1.75
CORNER_TURN = math.radians(15)  # A node on a straight wall or a smooth curve is no corner: the image shows none.
OUTLINE_MARGIN = 3  # An outline this far outside a window leaves no mark in it.
TRACING_MARGIN = 16
DISTANCE_REACH = 40  # Farther objects count as this far. The usual weight, exp(−d² / 10²), is 1e-7 by then.
NO_BORDER = (-math.inf, -math.inf, math.inf, math.inf)


def frame_field_targets(
    shapes: Shapes, shape: tuple[int, int], border: tuple[float, ...] = NO_BORDER
) -> dict[str, np.ndarray]:
    """Draw whole polygons, given in a window's pixels.

    `border` is the image's (left, top, right, bottom) in the same pixels. Sides along it are cuts, not walls.
    """
    maps, tangent = np.zeros((3, *shape), np.float32), np.zeros((2, *shape), np.float32)
    drawing.cover(maps[0], shapes.points, shapes.rings, shapes.polygons)
    drawing.stroke(maps[1], tangent, shapes.points, shapes.rings, EDGE_WIDTH, border)
    maps[1].clip(0, 1, out=maps[1])
    drawing.dot_corners(maps[2], shapes.points, shapes.rings, VERTEX_RADIUS, CORNER_TURN, border)
    return {"gt_polygons_image": maps, "gt_field": tangent}


def weighting_targets(objects: np.ndarray) -> dict[str, np.ndarray]:
    """Distances and sizes, from objects numbered from 1 on a window grown by DISTANCE_REACH."""
    inner = objects[DISTANCE_REACH:-DISTANCE_REACH, DISTANCE_REACH:-DISTANCE_REACH]
    shares = np.minimum(np.bincount(objects.ravel()) / inner.size, 1).astype(np.float32)
    shares[0] = 1
    return {"distances": drawing.two_nearest(objects, DISTANCE_REACH)[None], "sizes": shares[inner][None]}


def number_shapes(shapes: Shapes, shape: tuple[int, int]) -> np.ndarray:
    numbers = np.arange(1, len(shapes.values) + 1, dtype=np.int32)
    return shapes._replace(values=numbers).fill(np.zeros(shape, np.int32))


def number_blobs(mask: np.ndarray) -> np.ndarray:
    from scipy import ndimage

    return ndimage.label(mask == 1, output=np.int32)[0]


def trace(mask: np.ndarray) -> Shapes:
    """The outlines of a 0/1/IGNORE mask on a window grown by TRACING_MARGIN, in the pixels of the window itself."""
    from scipy import ndimage

    unknown = mask == IGNORE
    if unknown.any():  # An object that runs into unknown ground has no wall there, so let it run on.
        mask = mask[tuple(ndimage.distance_transform_edt(unknown, return_distances=False, return_indices=True))]
    solid = mask == 1
    stairs = [shapely.geometry.shape(blob) for blob, _ in features.shapes(solid.view(np.uint8), solid)]
    # Steps of one pixel are the grid's, not the object's.
    walls = shapely.simplify(np.array(stairs, object), 1.2)
    return Outlines(walls).within(Affine.identity(), grown(Window(0, 0, *mask.shape), -TRACING_MARGIN), OUTLINE_MARGIN)
