"""From an object model's predictions to a vector file: the one path of `engine.predict` and of the handler."""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from callbacks.polygon_writer import FIELDS
from callbacks.polygonizers import PolygonizerCallback, original_grid
from callbacks.reporter import class_names
from engine import State
from imagery import Grid, VectorWriter
from imagery.ground import apply_affine
from imagery.objects import Objects, largest_part, repaired


class ObjectWriter(VectorWriter):
    """Writes objects, given in a grid's pixels, as one valid polygon each. `names` go with their labels."""

    def __init__(self, path: Path, grid: Grid, names: Sequence[str]) -> None:
        super().__init__(path, grid.crs, FIELDS)
        self._grid, self._names = grid, np.array(names, object)

    def add(self, objects: Objects) -> None:
        grid = self._grid
        objects = objects.cut_to(shapely.box(0, 0, grid.width, grid.height))
        shapes = shapely.transform(objects.polygons, lambda x, y: apply_affine(grid.transform, x, y), interleaved=False)
        # Rounding to map coordinates can make a vertex cross a side that it nearly touched.
        awkward = ~shapely.is_valid(shapes) | (shapely.get_type_id(shapes) != shapely.GeometryType.POLYGON)
        shapes[awkward] = [largest_part(shape) for shape in repaired(shapes[awkward])]
        kept = ~shapely.is_empty(shapes)
        self.write(shapes[kept], {"score": objects.scores[kept].round(4), "class": self._names[objects.labels[kept]]})


class ModPolymapperPolygonizerCallback(PolygonizerCallback):
    """Writes the objects whose score reaches `threshold` (0.5), from a ModPolyMapper or any other object model.

    Without `convert_output_to_world_coords`, coordinates are the input raster's columns and rows.
    """

    def __init__(
        self,
        convert_output_to_world_coords: bool = True,
        write_interval: str = "batch",
        threshold: float | None = None,
        file_format: str = "gpkg",
        output_dir: str | None = None,
        queue_size: int = 16,
        table: str | None = None,
    ) -> None:
        super().__init__(write_interval, file_format, output_dir, queue_size, table)
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"the threshold must lie between 0 and 1, not {threshold}")
        self.method = "objects"
        self.options = {"on_map": convert_output_to_world_coords}
        self.options |= {} if threshold is None else {"threshold": threshold}

    @property
    def threshold(self) -> float:
        return self.options.get("threshold", 0.5)

    def open(self, path: Path, seen: Grid, original: Grid, names: Sequence[str]) -> ObjectWriter:
        """A layer for objects in the pixels that the network has `seen` of the `original` raster."""
        in_pixels = Grid(seen.width, seen.height, None, seen.pixels_to(original))
        return ObjectWriter(path, seen if self.options["on_map"] else in_pixels, names)

    def split(self, state: State) -> Sequence[Any]:
        if not isinstance(state.outputs, list) or not all(isinstance(each, Objects) for each in state.outputs):
            raise ValueError(f"{type(self).__name__} needs an object model. For maps: FrameFieldPolygonizerCallback.")
        return state.outputs

    def submit_image(self, state: State, output: Objects, source: str | None, path: Path) -> Future[int]:
        height, width = state.batch["image"].shape[-2:]
        original = original_grid(source, height, width)
        names = class_names(state, output.labels.max(initial=0) + 1)

        def write() -> int:
            with self.open(path, original.resized(width, height), original, names) as layer:
                layer.add(output[output.scores >= self.threshold])
            return layer.count

        return self.enqueue(write)
