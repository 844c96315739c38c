import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from affine import Affine
from rasterio.warp import transform_geom

WEST, NORTH, UTM = 500_000, 4_000_000, "EPSG:32631"


class Files:
    """Writes rasters and vectors. Places are given in metres right of and below one origin, so as (column, row)."""

    def __init__(self, folder):
        self.folder = folder

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def raster(self, name, values, at=(0, 0), pixel=1, palette=None, **profile):
        values = values[None] if values.ndim == 2 else values
        count, height, width = values.shape
        place = {"crs": UTM, "transform": Affine(pixel, 0, WEST + at[0], 0, -pixel, NORTH - at[1])}
        profile = ({} if name.endswith(".png") else place) | profile
        with rasterio.open(self.path(name), "w", None, width, height, count, dtype=values.dtype, **profile) as file:
            file.write(values)
            if palette:
                file.write_colormap(1, palette)
        return self.path(name)

    def image(self, name="image.tif", shape=(32, 32), **options):
        """Each pixel holds its own row and column, from 1."""
        return self.raster(name, (np.indices(shape) + 1).astype(np.uint16), **options)

    def mask(self, name, values, shape=(32, 32), dtype=np.uint8, **options):
        """Equally wide stripes of those values, from left to right."""
        stripes = np.array(values, dtype)[np.arange(shape[1]) * len(values) // shape[1]]
        return self.raster(name, np.tile(stripes, (shape[0], 1)), **options)

    def vectors(self, name, shapes, crs=UTM, layer=None, **fields):
        shapes = [shapely.box(*shape) if isinstance(shape, tuple) else shape for shape in shapes]
        placed = [s and shapely.affinity.affine_transform(s, [1, 0, 0, -1, WEST, NORTH]) for s in shapes]
        if crs != UTM:
            placed = [shapely.geometry.shape(transform_geom(UTM, crs, shape)) for shape in placed]
        columns = [np.array(values) for values in fields.values()]
        columns = [column.astype(object) if column.dtype.kind == "U" else column for column in columns]
        wkb = shapely.to_wkb(np.array(placed, object))
        pyogrio.raw.write(self.path(name), wkb, columns, [*fields], layer=layer, crs=crs, geometry_type="Unknown")
        return self.path(name)

    def everywhere(self):
        return self.vectors("everywhere.gpkg", [(-9999, -9999, 9999, 9999)])


@pytest.fixture
def files(tmp_path):
    torch.manual_seed(0)
    return Files(tmp_path)


@pytest.fixture
def times_counted():
    """How often a dataset of `files.image` counts each pixel."""

    def count(dataset, shape):
        counts = np.zeros(shape, int)
        for sample in dataset:
            rows, cols = sample["image"][:, sample["valid"]].long().numpy() - 1
            counts[rows, cols] += 1
        return counts

    return count
