"""The ground that the user asked for."""

from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from imagery import DataError, Grid, read_vectors
from imagery.mosaic import cropped
from imagery.raster_file import Window


class Area:
    def __init__(self, path: str | Path) -> None:
        self.path = path
        self._trees: dict[CRS | None, shapely.STRtree] = {}
        if not len(self.polygons(None)):
            raise DataError(f"the area {path} holds no polygon")

    def polygons(self, crs: CRS | None) -> np.ndarray:
        return self._tree(crs).geometries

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
            self._trees[crs] = shapely.STRtree(read_vectors(self.path, crs).polygons)
        return self._trees[crs]
