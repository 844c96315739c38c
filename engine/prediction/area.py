"""The ground that the user asked for."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from imagery import DataError, Grid, is_table, read_vectors
from imagery.ground import Bounds
from imagery.mosaic import cropped
from imagery.raster_file import Window


class Area:
    """`bounds` says which part of it is needed in each CRS, and may be filled in until it is first asked about that."""

    def __init__(self, path: str | Path, bounds: Mapping[CRS | None, Bounds]) -> None:
        self.path, self._bounds = path, bounds
        self._trees: dict[CRS | None, shapely.STRtree] = {}
        # All of a file. A table may be a whole country's, so only its rows near the inputs are ever read.
        self.key = None if is_table(path) else shapely.to_wkb(read_vectors(path).polygons).tolist()
        if self.key == []:
            raise DataError(f"the area {path} holds no polygon")

    def key_on(self, grid: Grid) -> object:
        return sorted(shapely.to_wkb(self.near(grid)))

    def touches(self, grid: Grid, window: Window | None = None) -> bool:
        return bool(len(self.near(cropped(grid, window) if window else grid)))

    def mask(self, grid: Grid, window: Window) -> np.ndarray:
        """Whether each pixel's centre is inside."""
        part = cropped(grid, window)
        near, shape = self.near(part), (part.height, part.width)
        return geometry_mask(near, shape, part.transform, invert=True) if len(near) else np.zeros(shape, bool)

    def holds(self, points: np.ndarray, crs: CRS | None) -> np.ndarray:
        return np.isin(np.arange(len(points)), self._tree(crs).query(points, "intersects")[0])

    def near(self, grid: Grid) -> np.ndarray:
        tree = self._tree(grid.crs)
        return tree.geometries[tree.query(grid.footprint(), "intersects")]

    def _tree(self, crs: CRS | None) -> shapely.STRtree:
        if crs not in self._trees:
            self._trees[crs] = shapely.STRtree(read_vectors(self.path, crs, bounds=self._bounds.get(crs)).polygons)
        return self._trees[crs]
