"""Between an object model's tensors and `Objects`."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import contourpy
import numpy as np
import shapely
import torch
from torch import Tensor

from imagery.objects import Objects, largest_part, repaired


def as_objects(found: Mapping[str, Tensor]) -> Objects:
    """One image's predictions, each with a valid polygon: its ring, its mask's contour, or else its box."""
    arrays = {
        key: (each.float() if each.is_floating_point() else each).numpy(force=True) for key, each in found.items()
    }
    boxes = arrays["boxes"].astype(np.float64)
    polygons = shapely.box(*boxes.T)
    if "rings" in arrays and len(boxes):
        counted = np.arange(arrays["rings"].shape[1]) < arrays["vertex_counts"][:, None]
        rings = shapely.linearrings(np.nan_to_num(arrays["rings"][counted]), indices=counted.nonzero()[0])
        # A ring that crosses itself falls into pieces.
        outlines = [largest_part(each) for each in repaired(shapely.polygons(rings))]
        polygons = np.where(shapely.is_empty(outlines), polygons, outlines)
    elif "masks" in arrays:
        polygons[:] = [_contour(mask[0], box) for mask, box in zip(arrays["masks"], boxes, strict=True)]
    return Objects(boxes, polygons, arrays["labels"], arrays["scores"].astype(np.float64))


def _contour(mask: np.ndarray, box: np.ndarray) -> shapely.Geometry:
    """The outline of a mask that fills its box."""
    cell = (box[2:] - box[:2]) / mask.shape[::-1]
    contours = contourpy.contour_generator(z=np.pad(mask, 1), fill_type="ChunkCombinedOffsetOffset")
    (points,), (rings,), (parts,) = cast(Any, contours.filled(0.5, np.inf))
    if points is None:
        return shapely.Polygon()
    pieces = shapely.from_ragged_array(shapely.GeometryType.POLYGON, (points - 0.5) * cell + box[:2], (rings, parts))
    shape = (shapely.multipolygons(pieces) if len(pieces) > 1 else pieces[0]).simplify(cell.min() / 4)
    return shape if shape.is_valid else repaired(shape)  # Rings may touch where a value is exactly 0.5.


def as_tensors(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    return {key: _tensor(array, device) for key, array in arrays.items()}


def box_tensors(boxes: Sequence[Any], device: torch.device) -> list[Tensor]:
    return [torch.as_tensor(each, dtype=torch.float32, device=device).reshape(-1, 4) for each in boxes]


def _tensor(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.float() if tensor.is_floating_point() else tensor).to(device, non_blocking=True)
