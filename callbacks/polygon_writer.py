"""From a scene's maps to a vector file: the one path of the commands and the polygonizer handlers."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

import polygonizers
from imagery import Grid, VectorWriter
from imagery.postgis import SceneKey
from polygonizers import Method

FIELDS = {"score": float, "class": str}


class MapSource(Protocol):
    """An `imagery.Raster`, or maps that are still being predicted."""

    @property
    def grid(self) -> Grid: ...

    @property
    def band_names(self) -> Sequence[str]: ...

    def read(self, row: int, col: int, height: int, width: int) -> np.ndarray: ...


def write_polygons(
    source: MapSource,
    output: str | os.PathLike[str],
    method: str | Method = "walls",
    class_names: Mapping[int, str] | None = None,
    progress: Callable[[int], object] | None = None,
    scene: str | SceneKey = "",
) -> int:
    """Write each polygon with its score and class, and return their number. `progress` is told the rows done.

    Objects are class 1. For a class map, only the classes in `class_names` are written, or else all, by number.
    In a PostGIS table, the polygons replace those of the same `scene`.
    """
    grid = source.grid
    transform, ground = tuple(grid.transform), grid.ground_matrix()
    # Looked up only now: it loads numba and SciPy, which a run without polygons does without.
    polygonizer = polygonizers.Polygonizer(grid.height, grid.width, source.band_names, transform, ground, method)
    if polygonizer.method.finds_objects:
        class_names = {1: list(class_names.values())[-1] if class_names else "building"}
    with VectorWriter(output, grid.crs, FIELDS, scene=scene) as writer:
        for found in polygonizer.pull(source.read):
            kept = np.isin(found.classes, list(class_names) if class_names else found.classes)
            names = [class_names[kind] if class_names else str(kind) for kind in found.classes[kept].tolist()]
            writer.write(found.geometries[kept], {"score": found.scores[kept].round(4), "class": names})
            if progress:
                progress(polygonizer.rows_done)
    return writer.count
