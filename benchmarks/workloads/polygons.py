"""Polygonizing a small network's maps of Banepa."""

from collections.abc import Callable

import polygonizers
from benchmarks.workloads import DATA
from imagery import open_raster


def polygonize(method: str = "walls") -> Callable[[], polygonizers.Polygons]:
    """From seven bands of 2048×512 pixels in memory to polygons."""
    maps = open_raster(DATA / "banepa" / "maps-network.tif")
    values, ground = maps.read(), maps.grid.ground_matrix()

    def work() -> polygonizers.Polygons:
        return polygonizers.polygonize(values, maps.band_names, maps.transform, ground, method)

    work()  # Loads the compiled loops.
    return work
